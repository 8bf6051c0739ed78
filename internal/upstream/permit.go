package upstream

import (
	"time"

	"github.com/idemhttp/idem/classify"
	"github.com/idemhttp/idem/internal/roundtrip"
	"github.com/idemhttp/idem/retry"
)

// A Permit allows one attempt.
type Permit struct {
	table       *Table
	origin      *originState
	route       Route
	throttleKey string

	// Waited is the duration of Acquire, and LimiterWaited the part of it spent in the rate limiter.
	Waited, LimiterWaited time.Duration
	// IsThrottled says that a retry proceeds without a token.
	IsThrottled bool
	// IsLastChance says that the call was queued until its wait was nearly spent.
	IsLastChance bool
	// IsHedged is set by the caller if the attempt ran beside another. Its success then deposits
	// little, or a slow origin would get two of every request.
	IsHedged bool

	kind      Kind
	hasToken  bool
	isGrouped bool
}

// A Result is how an attempt ended.
type Result struct {
	Health  classify.Health
	Latency time.Duration
	// RetryAfter is the delay that the server requested.
	RetryAfter time.Duration
	// Err describes a failure to the calls that it keeps from being sent.
	Err error
	// MayBeLongPoll says that a read ended by its caller's deadline, as an idle long poll does. That
	// is no evidence against its route.
	MayBeLongPoll bool
}

const (
	// maxLimiterPause is the longest Retry-After that pauses a throttle key. Calls could not wait out
	// a longer one, so each gets its own response at once.
	maxLimiterPause = 2 * time.Minute
	// minLimitedTime is how long after a rate limit an origin is reported as limited, at least.
	minLimitedTime = 10 * time.Second
)

// Connections returns the connection health of the attempt's origin.
func (p *Permit) Connections() *roundtrip.ConnectionHealth { return &p.origin.connections }

// RecordGroupSend records that the attempt is sent to an origin of a group, whose latency is tracked.
func (p *Permit) RecordGroupSend() {
	p.isGrouped = true
	p.origin.latency.recordSend()
}

// IsOverdue reports whether idleTime without a response is abnormal for the attempt's method and path.
// They may be much slower than others. So without a sample it is true only if the origin has never
// succeeded, or if isEquivalentElsewhere says that another origin would give the same response.
func (p *Permit) IsOverdue(idleTime time.Duration, isEquivalentElsewhere bool) bool {
	if latency := p.findPatternLatency(); latency.isSampled() {
		return idleTime >= latency.silenceThreshold()
	}
	return isEquivalentElsewhere || !p.origin.latency.isSampled()
}

func (p *Permit) findPatternLatency() *latencyTracker {
	return p.table.findOrAdd(patternKey(&p.route)).latency
}

// Record records the result of the attempt. Call it at most once.
func (p *Permit) Record(r Result) {
	if r.Health == classify.HealthUnknown {
		return
	}
	hasResponded := r.Health == classify.HealthOK || r.Health == classify.HealthRateLimited || r.Health == classify.HealthServerError
	if p.isGrouped && hasResponded {
		p.origin.latency.recordResponse(r.Latency, r.Health == classify.HealthOK)
		p.findPatternLatency().recordResponse(r.Latency, r.Health == classify.HealthOK)
	}
	degraded := p.origin.findDegraded()
	if r.Health != classify.HealthOK {
		degraded = p.origin.markDegraded(&p.table.config, 0)
	}
	if degraded == nil {
		p.origin.reserve.recordSuccess()
		return
	}
	p.recordForOrigin(degraded, r)
	p.recordForRoute(r)
	p.recordForThrottleKey(r)
}

func (p *Permit) recordForOrigin(d *degradedState, r Result) {
	failure := retry.Failure{Latency: r.Latency, IsTimeout: r.Health == classify.HealthTimeout}
	switch r.Health {
	case classify.HealthOK, classify.HealthRateLimited:
		d.failoverBreaker.RecordSuccess(r.Latency)
		d.failFastBreaker.RecordSuccess(r.Latency)
	case classify.HealthUnreachable:
		d.failoverBreaker.Trip(retry.Failure{Latency: r.Latency})
	default:
		d.failFastBreaker.RecordFailure(failure)
		// A deadline that is too short for this origin says nothing about it.
		if r.Health != classify.HealthTimeout || r.Latency >= p.origin.latency.silenceThreshold() {
			d.failoverBreaker.RecordFailure(retry.Failure{Latency: r.Latency})
		}
	}
	if r.Health == classify.HealthOK {
		p.deposit(d.fixedBudget)
	}

	d.mu.Lock()
	defer d.mu.Unlock()
	d.attemptRate.add()
	if r.Health == classify.HealthRateLimited {
		d.limitedUntil = time.Now().Add(max(r.RetryAfter, minLimitedTime))
	}
}

func (p *Permit) recordForRoute(r Result) {
	if r.Health == classify.HealthOK {
		if e := p.table.find(routeKey(&p.route)); e != nil {
			e.route.breaker.RecordSuccess(r.Latency)
			p.deposit(e.route.budget)
		}
		return
	}
	route := p.table.findOrAdd(routeKey(&p.route)).route
	switch {
	case r.Health == classify.HealthRateLimited || r.Health == classify.HealthServerError:
		route.breaker.RecordSuccess(r.Latency) // the server is available
	case r.Health != classify.HealthUnreachable && !r.MayBeLongPoll && p.kind == FirstAttempt: // a retry may fail because of its own request
		route.lastFailure.Store(&r.Err)
		route.breaker.RecordFailure(retry.Failure{Resource: p.route.resource, Latency: r.Latency, IsTimeout: r.Health == classify.HealthTimeout})
	}
}

func (p *Permit) recordForThrottleKey(r Result) {
	switch {
	case p.throttleKey == "":
	case r.Health == classify.HealthRateLimited && r.RetryAfter <= maxLimiterPause:
		p.table.findOrAdd(limiterKey(&p.route, p.throttleKey)).limiter.RecordRejection(r.RetryAfter)
	case r.Health == classify.HealthOK:
		if e := p.table.find(limiterKey(&p.route, p.throttleKey)); e != nil {
			e.limiter.RecordSuccess()
		}
	}
}

// deposit adds the tokens for a success to budget.
func (p *Permit) deposit(budget *retry.Budget) {
	switch {
	case p.hasToken:
		budget.Deposit(tokensPerBudgetedSuccess)
	case p.IsHedged || budget.HasWaiters():
		budget.Deposit(tokensPerSuccessInBacklog)
	default:
		budget.Deposit(tokensPerSuccess)
	}
}

// RecordHedgeWin records that the attempt did better than the one that it hedged. That shows a
// stalled connection rather than a slow server, so it allows two more hedges.
func (p *Permit) RecordHedgeWin() {
	if p.kind == TimeoutHedge {
		p.origin.markDegraded(&p.table.config, 0).timeoutHedgeBudget.Deposit(2)
	}
}
