package upstream

import (
	"cmp"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idemhttp/idem/internal/roundtrip"
	"github.com/idemhttp/idem/retry"
)

// recoveryPeriod is how long an origin must go without a failure or a waiting call to count as healthy.
const recoveryPeriod = 2 * time.Minute

// A routeState throttles the calls of one route.
type routeState struct {
	budget      *retry.Budget
	breaker     *retry.CircuitBreaker
	lastFailure atomic.Pointer[error] // to explain why a call was not sent
}

const (
	// A new route has one retry, because total retries scale with the process count.
	initialRouteTokens, maxRouteTokens = 1.5, 12
	// A success deposits tokensPerSuccess. One that took a token deposits more, so that a backlog
	// drains at a growing rate. One that overtook a backlog deposits less, since the server carries both.
	tokensPerSuccess, tokensPerBudgetedSuccess, tokensPerSuccessInBacklog = 1, 1.25, 0.2
)

func newRouteState(random retry.Random) *routeState {
	return &routeState{
		budget: retry.NewBudget(retry.BudgetConfig{InitialTokens: initialRouteTokens, MaxTokens: maxRouteTokens}),
		breaker: retry.NewCircuitBreaker(retry.BreakerConfig{
			FailureThreshold: 3, IsAdaptive: true, IdleTimeout: 10 * time.Second, Random: random,
			MinProbeInterval: 100 * time.Millisecond, MaxProbeInterval: 3 * time.Second,
		}),
	}
}

// An originState is kept for every origin in use, so it is small until the origin fails.
type originState struct {
	connections roundtrip.ConnectionHealth
	latency     latencyTracker // only for an origin of a group
	reserve     tokenReserve
	degraded    atomic.Pointer[degradedState]
}

// A tokenReserve holds the retry tokens that successes have deposited at a healthy origin, for whichever
// routes fail first. It needs no lock, and no write once it is full.
type tokenReserve struct{ successCount atomic.Int32 }

const successesPerReserveToken, maxReserveTokens = 10, 10

func (r *tokenReserve) recordSuccess() {
	if r.successCount.Load() < successesPerReserveToken*maxReserveTokens {
		r.successCount.Add(1)
	}
}

func (r *tokenReserve) tryWithdraw() bool {
	if r.successCount.Add(-successesPerReserveToken) >= 0 {
		return true
	}
	r.successCount.Add(successesPerReserveToken)
	return false
}

// A degradedState is the state of an origin that has failed or been waited for within recoveryPeriod.
type degradedState struct {
	// failoverBreaker says whether calls should prefer another origin of the group.
	failoverBreaker *retry.CircuitBreaker
	// failFastBreaker replaces the route's breaker for idem.WithFailFast.
	failFastBreaker *retry.CircuitBreaker
	// fixedBudget replaces the route's budget for idem.WithFailFast and idem.WithBudget.
	fixedBudget *retry.Budget
	// timeoutHedgeBudget limits the hedges that the default timeout starts, so that a server which
	// is only slow gets almost no extra load.
	timeoutHedgeBudget *retry.Budget

	mu           sync.Mutex
	expiresAt    time.Time
	limitedUntil time.Time
	attemptRate  rateMeter
}

var defaultFailFastBudget = retry.BudgetConfig{InitialTokens: 20, MaxTokens: 20, RefillInterval: 250 * time.Millisecond}

const maxFailoverProbeInterval = 8 * time.Second

func newDegradedState(config *Config) *degradedState {
	fixed := cmp.Or(config.FixedBudget, &defaultFailFastBudget)
	return &degradedState{
		failoverBreaker: retry.NewCircuitBreaker(retry.BreakerConfig{
			FailureThreshold: 3, IdleTimeout: recoveryPeriod, Random: config.Random,
			MinProbeInterval: time.Second, MaxProbeInterval: maxFailoverProbeInterval,
		}),
		failFastBreaker: retry.NewCircuitBreaker(retry.BreakerConfig{
			FailureThreshold: 20, IdleTimeout: recoveryPeriod, Random: config.Random,
			MinProbeInterval: fixed.RefillInterval, MaxProbeInterval: fixed.RefillInterval,
		}),
		fixedBudget:        retry.NewBudget(*fixed),
		timeoutHedgeBudget: retry.NewBudget(retry.BudgetConfig{InitialTokens: 1, MaxTokens: 1, RefillInterval: time.Minute}),
		expiresAt:          time.Now().Add(recoveryPeriod),
	}
}

// findDegraded returns nil if the origin is healthy.
func (o *originState) findDegraded() *degradedState {
	d := o.degraded.Load()
	if d == nil {
		return nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if time.Now().After(d.expiresAt) {
		o.degraded.CompareAndSwap(d, nil)
		return nil
	}
	return d
}

// markDegraded keeps the origin degraded for recoveryPeriod after extraTime.
func (o *originState) markDegraded(config *Config, extraTime time.Duration) *degradedState {
	d := o.findDegraded()
	for ; d == nil; d = o.findDegraded() {
		o.degraded.CompareAndSwap(nil, newDegradedState(config))
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if expiresAt := time.Now().Add(extraTime).Add(recoveryPeriod); expiresAt.After(d.expiresAt) {
		d.expiresAt = expiresAt
	}
	return d
}
