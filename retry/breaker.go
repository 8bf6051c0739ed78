package retry

import (
	"cmp"
	"context"
	"math"
	"sync"
	"time"
)

const (
	// arrivalsPerProbe makes the probe rate follow the load, so a busy client sees a recovery sooner.
	arrivalsPerProbe = 60
	// minLastChanceInterval is the time between a last-chance probe and the probe before it.
	minLastChanceInterval = 250 * time.Millisecond
	// In the half-open state a success returns its permit and adds up to one more. It adds less as
	// its latency exceeds the minimum, and none when the excess is 1/latencyGain of the timeout.
	latencyGain = 3
	// unusedPermitsToClose is the number of unused permits that ends the half-open state.
	unusedPermitsToClose = 8
)

// BreakerConfig holds the parameters of a [CircuitBreaker].
type BreakerConfig struct {
	// FailureThreshold is the number of consecutive failures that opens the breaker.
	FailureThreshold int
	// IsAdaptive raises that threshold with the usual failure rate, and adds the half-open state.
	IsAdaptive bool
	// The interval between probes is about half of the outage so far, within these limits.
	MinProbeInterval, MaxProbeInterval time.Duration
	// IdleTimeout closes a breaker that has had neither a result nor a waiter for so long. With 0 it never does.
	IdleTimeout time.Duration
	Random      Random
}

// AcquireRequest holds the parameters of [CircuitBreaker.Acquire]. The zero value does not wait.
type AcquireRequest struct {
	// Resource identifies what the operation addresses. If the same few resources keep
	// failing, an open breaker stops only the operations on those.
	Resource uint64
	// Timeout is how long the operation would wait for its result, or 0 for no limit. A breaker that
	// timeouts have opened does not stop an operation that would wait over twice as long.
	Timeout time.Duration
	// MaxWait limits the time in the queue.
	MaxWait time.Duration
	// LastChance, unless 0, is the time in the queue after which the operation may be an extra probe.
	LastChance time.Duration
	// MinProbeInterval and MaxProbeInterval, unless 0, override the interval for this operation.
	MinProbeInterval, MaxProbeInterval time.Duration
}

// An Admission is the result of [CircuitBreaker.Acquire].
type Admission uint8

const (
	// Rejected means that the operation must not proceed.
	Rejected Admission = iota
	// Admitted means that it may proceed, because the breaker is closed or has a permit for it.
	Admitted
	// Probe means that it may proceed, to test whether the dependency has recovered.
	Probe
	// Released means that the breaker has released many waiters at once, usually by closing. Spread
	// these operations out, with a [Budget] for example.
	Released
)

// A Failure describes an operation that found its dependency unavailable.
type Failure struct {
	Resource  uint64 // as in AcquireRequest
	Latency   time.Duration
	IsTimeout bool
}

type breakerState uint8

const (
	closed   breakerState = iota // admits everything
	open                         // admits only probes
	halfOpen                     // after timeouts, an adaptive concurrency limit that serves the newest first
)

// A CircuitBreaker queues operations while their dependency is unavailable, and lets occasional
// probes through until one succeeds. It is safe for concurrent use.
type CircuitBreaker struct {
	config BreakerConfig

	mu       sync.Mutex
	state    breakerState
	detector failureDetector
	cause    failureStreak // that opened the breaker
	queue    waitQueue

	permits    float64
	minLatency time.Duration

	lastResultAt  time.Time
	lastProbeAt   time.Time
	probeInterval time.Duration // before the overrides of a request
	arrivalCount  int           // since the last probe
	probesNewest  bool          // probes alternate between the ends of the queue
}

// NewCircuitBreaker returns a closed breaker.
func NewCircuitBreaker(config BreakerConfig) *CircuitBreaker {
	return &CircuitBreaker{config: config, detector: failureDetector{minFailures: config.FailureThreshold, isAdaptive: config.IsAdaptive}}
}

// Acquire waits until the operation may proceed, req.MaxWait has passed or ctx has ended.
func (b *CircuitBreaker) Acquire(ctx context.Context, req AcquireRequest) Admission {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.closeIfIdle()
	switch {
	case b.state == closed || !b.cause.predictsFailure(&req):
		return Admitted
	case b.permits >= 1:
		b.permits--
		return Admitted
	case b.untilProbe(&req) <= 0:
		b.startProbe()
		return Probe
	case req.MaxWait <= 0:
		return Rejected
	}
	return b.wait(ctx, req)
}

func (b *CircuitBreaker) wait(ctx context.Context, req AcquireRequest) Admission {
	w := b.queue.push(0)
	w.request = &req
	b.arrivalCount++
	b.dispatch()
	if req.LastChance > 0 {
		if w.await(ctx, &b.mu, req.LastChance) {
			return w.admission
		}
		if ctx.Err() == nil && time.Since(b.lastProbeAt) >= minLastChanceInterval {
			b.queue.remove(w)
			b.startProbe()
			return Probe
		}
	}
	if w.await(ctx, &b.mu, req.MaxWait-req.LastChance) {
		return w.admission
	}
	b.queue.remove(w)
	return Rejected
}

// IsOpen reports whether the breaker stops the operations that it expects to fail, except for probes.
func (b *CircuitBreaker) IsOpen() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.closeIfIdle()
	return b.state == open
}

// RecordSuccess records an operation that found its dependency available.
func (b *CircuitBreaker) RecordSuccess(latency time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	now := time.Now()
	if b.state == open && now.Add(-latency).Before(b.cause.firstSentAt) {
		return // it was sent before the failures began
	}
	b.detector.recordSuccess()
	b.lastResultAt, b.minLatency = now, min(latency, cmp.Or(b.minLatency, latency))
	switch {
	case b.state == closed:
	case b.config.IsAdaptive && b.cause.isOverload():
		b.state, b.probeInterval = halfOpen, b.config.MinProbeInterval
		b.permits += max(0, 2-latencyGain*float64(latency-b.minLatency)/float64(b.cause.maxTimeout+1))
		b.dispatch()
		if b.permits >= unusedPermitsToClose {
			b.close()
		}
	default:
		b.close()
	}
}

// RecordFailure records an operation that found its dependency unavailable.
func (b *CircuitBreaker) RecordFailure(f Failure) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.closeIfIdle()
	b.lastResultAt = time.Now()
	if isOutage := b.detector.recordFailure(f); isOutage || b.state == open {
		b.open()
	}
}

// Trip is RecordFailure for a failure that opens the breaker by itself.
func (b *CircuitBreaker) Trip(f Failure) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.lastResultAt = time.Now()
	b.detector.recordFailure(f)
	b.open()
}

// open opens the breaker, or keeps it open after another failure.
func (b *CircuitBreaker) open() {
	if b.state != open {
		b.lastProbeAt = time.Now()
	}
	wasWidespread := b.cause.isWidespread()
	b.state, b.cause, b.permits = open, b.detector.streak, 0
	if wasWidespread && !b.cause.isWidespread() {
		b.releaseUnaffected()
	}
	interval := b.config.Random.Jitter(min(time.Since(b.cause.firstFailedAt)/2, b.config.MaxProbeInterval))
	b.probeInterval = min(max(interval, b.config.MinProbeInterval), b.config.MaxProbeInterval)
	b.dispatch()
}

// releaseUnaffected releases the waiters whose failure is no longer predicted.
func (b *CircuitBreaker) releaseUnaffected() {
	for _, w := range b.queue.listWaiters() {
		if !b.cause.predictsFailure(w.request) {
			b.release(w, Released)
		}
	}
}

func (b *CircuitBreaker) close() {
	b.state, b.cause, b.permits = closed, failureStreak{}, 0
	for b.queue.length > 0 {
		b.release(b.queue.front(), Released)
	}
}

func (b *CircuitBreaker) closeIfIdle() {
	if b.config.IdleTimeout == 0 || b.detector.streak.length() == 0 && b.state == closed || b.queue.length > 0 {
		return
	}
	if time.Since(b.lastResultAt)-b.cause.maxTimeout > b.config.IdleTimeout {
		b.detector.streak = failureStreak{}
		b.close()
	}
}

// untilProbe returns the time until an operation with req may be a probe.
func (b *CircuitBreaker) untilProbe(req *AcquireRequest) time.Duration {
	interval := min(max(b.probeInterval, req.MinProbeInterval), cmp.Or(req.MaxProbeInterval, math.MaxInt64))
	return interval - time.Since(b.lastProbeAt)
}

// startProbe shortens the interval until the probe fails, since a slow result may be a success.
func (b *CircuitBreaker) startProbe() {
	b.lastProbeAt, b.probeInterval, b.arrivalCount = time.Now(), b.config.MinProbeInterval, 0
}

// dispatch releases the waiters that permits and the probe interval allow, and schedules the next probe.
func (b *CircuitBreaker) dispatch() {
	for b.queue.length > 0 && b.permits >= 1 {
		b.permits--
		b.lastProbeAt = time.Now()
		b.release(b.queue.back(), Admitted)
	}
	for b.queue.length > 0 {
		oldest, newest := b.queue.front(), b.queue.back()
		delay := min(b.untilProbe(oldest.request), b.untilProbe(newest.request))
		if delay > 0 && b.arrivalCount < arrivalsPerProbe {
			b.queue.schedule(delay, &b.mu, b.dispatch)
			return
		}
		b.startProbe()
		b.probesNewest = !b.probesNewest || b.cause.isOverload()
		if b.probesNewest {
			b.release(newest, Probe)
		} else {
			b.release(oldest, Probe)
		}
	}
}

func (b *CircuitBreaker) release(w *waiter, admission Admission) {
	w.admission = admission
	b.queue.release(w)
}
