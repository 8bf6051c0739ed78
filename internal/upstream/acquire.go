package upstream

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/idemhttp/idem/classify"
	"github.com/idemhttp/idem/retry"
)

const (
	// lastChanceLead is how long before the end of its wait a call makes its last attempt.
	lastChanceLead = 1500 * time.Millisecond
	// meanDrainTime is about how long a call waits for a token after its breaker has closed.
	meanDrainTime = 9 * time.Second
	// failoverPollInterval is the interval for Request.ShouldFailOver.
	failoverPollInterval = 250 * time.Millisecond
)

// TryAcquire returns the permit for a first attempt, and true if the origin is healthy. If it returns
// false, call [Table.Acquire].
func (t *Table) TryAcquire(route *Route, throttleKey string) (Permit, bool) {
	p := Permit{table: t, origin: t.findOrAdd(entryKey{origin: route.origin}).origin, route: *route, throttleKey: throttleKey}
	return p, p.origin.findDegraded() == nil
}

// Acquire waits until the attempt of req may be sent. An error wraps a classify.Reason, or is
// [ErrFailOver] or that of ctx. The permit's wait times are set in either case.
func (t *Table) Acquire(ctx context.Context, req *Request) (Permit, error) {
	req.Route.Resolve()
	a := acquisition{ctx: ctx, req: req, start: time.Now()}
	a.permit, _ = t.TryAcquire(&req.Route, req.ThrottleKey)
	a.permit.kind = req.Kind
	err := a.run()
	if a.reservation != nil {
		a.reservation.release()
	}
	a.permit.Waited = time.Since(a.start)
	if ctx.Err() != nil {
		err = ctx.Err()
	}
	return a.permit, err
}

// An acquisition is one call to Acquire.
type acquisition struct {
	ctx         context.Context
	req         *Request
	start       time.Time
	permit      Permit
	reservation *reservation // nil until the call waits
}

// parts are the breaker and the budget that apply to an attempt, with their parameters.
type parts struct {
	breaker     *retry.CircuitBreaker
	breakerWait retry.AcquireRequest
	budget      *retry.Budget
	reserve     *tokenReserve // nil with a fixed budget
	// tokenWait is how long after the start a retry stops waiting for a token. It then fails if
	// isTokenRequired, and otherwise proceeds.
	tokenWait       time.Duration
	isTokenRequired bool
}

func (a *acquisition) selectParts() parts {
	req, table := a.req, a.permit.table
	route := table.findOrAdd(routeKey(&req.Route)).route
	p := parts{
		breaker: route.breaker, budget: route.budget, reserve: &a.permit.origin.reserve, tokenWait: min(req.ThrottledDelay, a.lastChance()),
		breakerWait: retry.AcquireRequest{Resource: req.Route.resource, Timeout: req.Timeout, MaxProbeInterval: req.MaxProbeInterval},
	}
	if table.config.FixedBudget != nil || req.IsFailFast {
		p.budget, p.reserve = a.markDegraded().fixedBudget, nil
		p.tokenWait, p.isTokenRequired = req.MaxWait, !req.IsServerDelay
		if req.IsServerDelay {
			p.tokenWait = a.lastChance()
		}
	}
	if req.IsFailFast {
		p.breaker, p.breakerWait = a.markDegraded().failFastBreaker, retry.AcquireRequest{Timeout: req.Timeout}
	}
	return p
}

// markDegraded returns the origin's degraded state. Only a call that waits or is not a first
// attempt extends that state, or steady traffic would keep it forever.
func (a *acquisition) markDegraded() *degradedState {
	if d := a.permit.origin.findDegraded(); d != nil && a.req.Kind == FirstAttempt {
		return d
	}
	return a.permit.origin.markDegraded(&a.permit.table.config, a.req.Delay)
}

func (a *acquisition) run() error {
	req := a.req
	if req.Kind != FirstAttempt {
		a.markDegraded()
	}
	if err := a.waitForBackoff(); err != nil {
		return err
	}
	p := a.selectParts()
	if req.IsFailFast || req.Kind == FirstAttempt && !req.IsUnthrottled {
		if err := a.passBreaker(&p); err != nil {
			return err
		}
	}
	if req.IsUnthrottled {
		return nil
	}
	if err := a.passBudget(&p); err != nil {
		return err
	}
	return a.passLimiter()
}

func (a *acquisition) waitForBackoff() error {
	if a.req.Delay <= 0 {
		return nil
	}
	if !a.reserve() {
		return classify.ReasonQueueFull
	}
	if err := retry.Sleep(a.ctx, a.req.Delay); err != nil {
		return err
	}
	if a.req.ShouldFailOver != nil && a.req.ShouldFailOver(false) {
		return ErrFailOver
	}
	return nil
}

// passBreaker waits while the breaker is open. The calls that it then releases are spread out by
// the budget, so that a backlog cannot overload a server that has just recovered.
func (a *acquisition) passBreaker(p *parts) error {
	admission := p.breaker.Acquire(a.ctx, p.breakerWait)
	if admission != retry.Rejected {
		return nil
	}
	err := a.queue(true, func(ctx context.Context) {
		req := p.breakerWait
		req.MaxWait, req.LastChance = a.until(a.req.MaxWait), a.until(a.lastChance())
		admission = p.breaker.Acquire(ctx, req)
		if admission == retry.Released {
			drainTime := a.permit.table.config.Random.Jitter(min(meanDrainTime, a.until(a.req.MaxWait)/3))
			a.permit.hasToken = p.budget.Acquire(ctx, 0, drainTime)
		}
	})
	switch {
	case err != nil || admission != retry.Rejected:
		return err
	case a.req.Kind != FirstAttempt:
		return classify.ReasonNoTime
	}
	if last := a.permit.table.findOrAdd(routeKey(&a.req.Route)).route.lastFailure.Load(); last != nil {
		return fmt.Errorf("not sent: %w; last failure: %w", classify.ReasonHostDown, *last)
	}
	return fmt.Errorf("not sent: %w", classify.ReasonHostDown)
}

func (a *acquisition) passBudget(p *parts) error {
	req := a.req
	switch req.Kind {
	case FirstAttempt, FreeRetry:
		return nil
	case Hedge:
		if !a.tryTakeToken(p) {
			return classify.ReasonNoTime
		}
		return nil
	case TimeoutHedge:
		if !a.markDegraded().timeoutHedgeBudget.Acquire(a.ctx, 0, req.MaxWait) {
			return classify.ReasonNoTime
		}
		return nil
	case Retry:
	}

	if req.ThrottleKey != "" && req.IsServerDelay && a.findActiveLimiter() != nil {
		return nil // the rate limiter paces it
	}
	a.permit.hasToken = a.tryTakeToken(p)
	if a.permit.hasToken {
		return nil
	}
	err := a.queue(false, func(ctx context.Context) {
		a.permit.hasToken = p.budget.Acquire(ctx, req.Priority, a.until(p.tokenWait))
	})
	if err == nil && !a.permit.hasToken && p.isTokenRequired {
		return classify.ReasonNoTime
	}
	a.permit.IsThrottled = !a.permit.hasToken
	return err
}

func (a *acquisition) tryTakeToken(p *parts) bool {
	return p.budget.Acquire(a.ctx, a.req.Priority, 0) || p.reserve != nil && p.reserve.tryWithdraw()
}

// passLimiter waits for the rate limiter of the throttle key. A rate limit only delays: at the end of
// its wait the call is sent, so that the caller gets the server's response.
func (a *acquisition) passLimiter() error {
	limiter := a.findActiveLimiter()
	priority := 0
	if a.req.Kind == FirstAttempt {
		priority = 1 // retries have waited longer
	}
	if limiter == nil || limiter.Acquire(a.ctx, priority, 0) {
		return nil
	}
	if a.req.Kind == Hedge || a.req.Kind == TimeoutHedge {
		return classify.ReasonNoTime
	}
	start := time.Now()
	defer func() { a.permit.LimiterWaited = time.Since(start) }()
	return a.queue(true, func(ctx context.Context) {
		limiter.Acquire(ctx, priority, a.until(withoutLastChanceLead(a.req.MaxLimiterWait)))
	})
}

func (a *acquisition) findActiveLimiter() *retry.RateLimiter {
	if a.req.ThrottleKey == "" {
		return nil
	}
	e := a.permit.table.find(limiterKey(&a.req.Route, a.req.ThrottleKey))
	if e == nil || !e.limiter.IsActive() {
		return nil
	}
	return e.limiter
}

// queue runs wait, unless the call fails fast, would exceed the memory limit or should fail over.
func (a *acquisition) queue(isBlocked bool, wait func(context.Context)) error {
	req := a.req
	switch {
	case req.ShouldFailOver != nil && req.ShouldFailOver(isBlocked):
		return ErrFailOver
	case req.IsFailFast:
		return nil
	case !a.reserve():
		return classify.ReasonQueueFull
	}
	if req.OnQueue != nil {
		defer req.OnQueue()()
	}
	ctx, cancel := context.WithCancelCause(a.ctx)
	var poller sync.WaitGroup
	if req.ShouldFailOver != nil {
		poller.Go(func() {
			for retry.Sleep(ctx, failoverPollInterval) == nil {
				if req.ShouldFailOver(isBlocked) {
					cancel(ErrFailOver)
				}
			}
		})
	}
	wait(ctx)
	err := context.Cause(ctx)
	cancel(nil)
	poller.Wait()
	a.permit.IsLastChance = a.until(a.lastChance()) <= 0
	return err
}

func (a *acquisition) reserve() bool {
	if a.reservation == nil {
		a.reservation = a.permit.table.reserve(a.req)
	}
	return a.reservation != nil
}

// until returns what is left of d, which counts from the start of the acquisition.
func (a *acquisition) until(d time.Duration) time.Duration { return max(d-time.Since(a.start), 0) }

func (a *acquisition) lastChance() time.Duration { return withoutLastChanceLead(a.req.MaxWait) }

func withoutLastChanceLead(maxWait time.Duration) time.Duration {
	return maxWait - min(lastChanceLead, maxWait/2)
}
