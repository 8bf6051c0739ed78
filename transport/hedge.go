package transport

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"github.com/idemhttp/idem/classify"
	"github.com/idemhttp/idem/internal/failover"
	"github.com/idemhttp/idem/internal/roundtrip"
	"github.com/idemhttp/idem/internal/upstream"
	"github.com/idemhttp/idem/retry"
)

var errLostHedge = errors.New("a concurrent attempt got its response first")

// A hedgeGroup drives a call while the caller's goroutine is blocked in a slow attempt. It starts
// hedged attempts, and cancels the slow one if its origin is unresponsive and another is healthy.
type hedgeGroup struct {
	call  *call
	first *attempt

	inFlight  []*attempt
	completed chan *attempt
	interrupt atomic.Pointer[context.CancelFunc] // ends the wait for the next hedge

	lastHedgeAt    time.Time // of the last timeout hedge
	hasUsedHedging bool      // idem.WithHedging allows one hedge
	isHedgingOver  bool

	done       chan struct{} // closed when winner or panicValue is set
	winner     *attempt
	panicValue any
}

// OnStall implements roundtrip.StallHandler. The stalled attempt stays on the caller's goroutine, so
// a call that never stalls starts none.
func (a *attempt) OnStall() {
	g := &hedgeGroup{call: a.call, first: a, inFlight: []*attempt{a}, completed: make(chan *attempt, 1), done: make(chan struct{})}
	a.hedgeGroup = g
	go func() {
		defer close(g.done)
		defer func() { g.panicValue = recover() }()
		g.winner = g.run()
	}()
}

// awaitWinner is called when the first attempt has its result. If a hook has panicked, so does
// awaitWinner, on the goroutine where the user can recover.
func (g *hedgeGroup) awaitWinner() *attempt {
	g.complete(g.first)
	<-g.done
	if g.panicValue != nil {
		panic(g.panicValue)
	}
	return g.winner
}

// run returns the attempt that won, or else the last to fail, classified and recorded.
func (g *hedgeGroup) run() *attempt {
	defer g.cancelInFlight() // also if a hook panics
	g.first.exchange.SetTimeout(g.call.responseTimeout(g.first))

	for {
		a := g.awaitCompletion()
		g.inFlight = slices.DeleteFunc(g.inFlight, func(other *attempt) bool { return other == a })
		g.call.classifyAttempt(a)
		if len(g.inFlight) == 0 || g.isWinner(a) {
			g.recordWinner(a)
			return a
		}
		g.recordLoser(a)
		a.discard()
		g.isHedgingOver = g.isHedgingOver || !a.classification.IsRetryable && a.classification.Reason != classify.ReasonClientError
	}
}

// awaitCompletion returns the next attempt that has a result, and acts on timeouts meanwhile.
func (g *hedgeGroup) awaitCompletion() *attempt {
	ctx, cancel := context.WithCancel(g.first.ctx)
	defer cancel()
	g.interrupt.Store(&cancel)
	for len(g.completed) == 0 && ctx.Err() == nil && !g.cancelIfUnresponsive() {
		untilHedge := g.hedgeIfDue(ctx)
		delay := minNonZero(untilHedge, g.first.candidate.SilenceThreshold()/2)
		if delay == 0 {
			break
		}
		_ = retry.Sleep(ctx, delay)
	}
	return <-g.completed
}

func (g *hedgeGroup) complete(a *attempt) {
	g.completed <- a // blocks only if another has completed too, which has interrupted already
	if cancel := g.interrupt.Load(); cancel != nil {
		(*cancel)()
	}
}

// cancelIfUnresponsive cancels the only attempt if its origin is unresponsive and the retry could go
// to another. A write that may not move can still do so if it has no connection yet.
func (g *hedgeGroup) cancelIfUnresponsive() bool {
	a, c := g.inFlight[0], g.call
	if len(g.inFlight) > 1 || a.candidate == nil {
		return false
	}
	exchange := &a.exchange
	idleTime, isConnecting := exchange.IdleTime(), exchange.IsConnecting()
	isEquivalentElsewhere := a.target.selector.Relation() == failover.Replicas && (c.op.IsRead() || a.params.API != nil)
	isOverdue := a.permit.IsOverdue(idleTime, isEquivalentElsewhere)
	if !a.candidate.IsUnresponsive(idleTime, isConnecting, isOverdue) || !c.hasAttemptsLeft() || !c.body.IsReplayable() {
		return false
	}
	isAllowed := c.op.MaySendTo
	if isConnecting {
		isAllowed = c.op.MaySendToInstead
	}
	if !a.candidate.HasUntriedAlternativeUnder(isAllowed) || !g.wouldRetryTimeout(idleTime) {
		return false
	}
	exchange.Abort(roundtrip.TimeoutError(idleTime))
	return true
}

// wouldRetryTimeout asks the user's rules about a timeout of the first attempt.
func (g *hedgeGroup) wouldRetryTimeout(idleTime time.Duration) bool {
	if !g.isHedgingOver {
		timedOut := g.first.cloneWithError(roundtrip.TimeoutError(idleTime))
		cl := classify.Error(timedOut.result.Err, classify.Failure{HasTimedOut: true})
		g.isHedgingOver = !g.call.applyRules(timedOut, cl, g.call.op.State()).IsRetryable
	}
	return !g.isHedgingOver
}

// hedgeIfDue starts a hedged attempt if one is due. It returns the time until it should be called
// again, or 0 for never.
func (g *hedgeGroup) hedgeIfDue(ctx context.Context) time.Duration {
	c := g.call
	p, delay := plan{kind: upstream.TimeoutHedge, stalled: &g.first.exchange}, c.timeoutHedgeDelay(g.first)
	if c.op.IsRead() && !g.hasUsedHedging {
		p, delay = plan{kind: upstream.Hedge}, c.userHedgeDelay(g.first)
	}
	if g.isHedgingOver || delay == 0 {
		return 0
	}
	if remaining := delay - g.idleTime(); remaining > 0 {
		return remaining
	}

	if p.kind == upstream.Hedge {
		g.hasUsedHedging = true
	} else {
		if !c.isSmallKeyedWrite(g.first) || !c.body.IsReplayable() || !g.wouldRetryTimeout(delay) {
			return 0
		}
		c.timeoutCount++
		p.delay, p.maxWait = c.retries.remainingRetryAfter(), unlimited
	}
	g.startHedge(ctx, &p)
	g.lastHedgeAt = time.Now()
	return c.timeoutHedgeDelay(g.first)
}

func (g *hedgeGroup) startHedge(ctx context.Context, p *plan) {
	c := g.call
	a, err := c.prepareAttempt(g.first.ctx, ctx, g.first.target, p)
	if err != nil {
		return
	}
	c.retries.retryCount++
	a.permit.IsHedged, g.first.permit.IsHedged = true, true
	g.inFlight = append(g.inFlight, a)
	timeout := c.responseTimeout(a)
	go func() {
		a.roundTrip(timeout, nil)
		g.complete(a)
	}()
}

// idleTime returns the time since the last hedge or the last progress of any attempt.
func (g *hedgeGroup) idleTime() time.Duration {
	idleTime := time.Since(g.lastHedgeAt)
	for _, a := range g.inFlight {
		idleTime = min(idleTime, a.exchange.IdleTime())
	}
	return idleTime
}

// isWinner reports whether a ends the group although other attempts are in flight.
func (g *hedgeGroup) isWinner(a *attempt) bool {
	resp, cl := a.result.Response, a.classification
	switch {
	case a.ruleErr != nil:
		return true
	case cl.IsRetryable:
		return false
	case a == g.first:
		return true
	case resp == nil:
		return false
	case resp.StatusCode < 400 || cl.IsReplayed || cl.Effect == classify.Declined || cl.Effect == classify.Succeeded:
		return true
	case a.candidate != g.first.candidate && g.hasUsedHedging && g.first.candidate != nil && !g.first.candidate.IsFailing():
		return false // the first origin may only be slow, and have the resource
	}
	switch resp.StatusCode {
	case http.StatusUnauthorized, http.StatusForbidden, http.StatusConflict, http.StatusPreconditionFailed,
		http.StatusUnprocessableEntity, http.StatusLocked:
		return false // possibly rejected as a duplicate, because its nonce or key is in use
	}
	return resp.StatusCode < 500
}

// recordLoser records an attempt that does not end the group.
func (g *hedgeGroup) recordLoser(a *attempt) {
	g.call.recordAttempt(a)
	g.call.notifyObservers(a, &retryDecision{shouldRetry: a.classification.IsRetryable})
}

// recordWinner records the attempts that are still in flight as lost, and then winner.
func (g *hedgeGroup) recordWinner(winner *attempt) {
	for _, a := range g.inFlight {
		loser := a.cloneWithError(errLostHedge)
		loser.traceHooks, loser.result.Latency = a.traceHooks, time.Since(a.exchange.StartTime())
		loser.classification.Reason = classify.ReasonLostHedge
		if g.call.op.IsRead() {
			loser.classification.Effect = classify.NoEffect
		}
		g.recordLoser(loser)
	}
	g.call.recordAttempt(winner)
	if winner.result.Response != nil && !winner.classification.IsRetryable {
		winner.permit.RecordHedgeWin()
	}
}

func (g *hedgeGroup) cancelInFlight() {
	for _, a := range g.inFlight {
		a.exchange.Abort(errLostHedge)
		go func() { (<-g.completed).discard() }()
	}
}
