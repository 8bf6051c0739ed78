package retry

import (
	"cmp"
	"context"
	"math"
	"math/rand/v2"
	"time"

	"github.com/cenkalti/backoff/v7"
)

// A Random returns a number in [0, 1), and must be safe for concurrent use. A nil Random uses
// math/rand/v2. Set one to make delays reproducible.
type Random func() float64

// Scale returns a random duration in [0, d).
func (r Random) Scale(d time.Duration) time.Duration {
	if r == nil {
		r = rand.Float64
	}
	return time.Duration(r() * float64(d))
}

// Jitter returns a random duration within 50% of d.
func (r Random) Jitter(d time.Duration) time.Duration {
	d = min(d, math.MaxInt64/2) // so that the sum cannot overflow
	return d/2 + r.Scale(d)
}

// A Policy describes the delays between attempts. Any number of operations may share one.
type Policy struct {
	// InitialDelay is the mean of the first delay. Delays double, vary by 50% either way, and
	// never exceed MaxDelay. A MaxDelay of 0 is the same as InitialDelay.
	InitialDelay, MaxDelay time.Duration
	// MaxThrottledDelay limits [Backoff.ThrottledDelay].
	MaxThrottledDelay time.Duration
	// NewSchedule, if set, replaces InitialDelay and MaxDelay. It is called at most once for each Backoff.
	NewSchedule func() backoff.BackOff
	Random      Random
}

// DefaultPolicy returns delays from 40 ms to 10 s, and throttled delays of up to 45 s.
func DefaultPolicy() Policy {
	return Policy{InitialDelay: 40 * time.Millisecond, MaxDelay: 10 * time.Second, MaxThrottledDelay: 45 * time.Second}
}

// A Backoff gives the delays of one operation. It is not safe for concurrent use.
type Backoff struct {
	policy         Policy
	schedule       backoff.BackOff // created by the first Next
	throttledDelay time.Duration   // the mean
}

// The mean of a throttled delay starts long and grows fast, because a client without tokens
// may be one of thousands that retry at the same server.
const initialThrottledDelay, throttledDelayFactor = 2500 * time.Millisecond, 3

// NewBackoff returns the Backoff of an operation that has not failed yet.
func (p Policy) NewBackoff() *Backoff {
	p.MaxDelay = cmp.Or(p.MaxDelay, p.InitialDelay)
	return &Backoff{policy: p, throttledDelay: initialThrottledDelay}
}

// Next returns the delay before the next attempt. It returns false if the policy's schedule has ended.
func (b *Backoff) Next() (time.Duration, bool) {
	p := &b.policy
	if p.NewSchedule != nil {
		return b.nextScheduled()
	}
	initialDelay := min(p.InitialDelay, p.MaxDelay)
	if initialDelay == 0 {
		return 0, true // the library would substitute its default
	}
	if b.schedule == nil {
		b.schedule = &backoff.ExponentialBackOff{InitialInterval: initialDelay, MaxInterval: p.MaxDelay, Multiplier: 2}
	}
	return min(p.Random.Jitter(b.schedule.NextBackOff()), p.MaxDelay), true
}

func (b *Backoff) nextScheduled() (time.Duration, bool) {
	if b.schedule == nil {
		b.schedule = b.policy.NewSchedule()
		if b.schedule == nil {
			return 0, false
		}
		b.schedule.Reset()
	}
	delay := b.schedule.NextBackOff()
	return max(delay, 0), delay >= 0
}

// ThrottledDelay returns how long after a failure a retry may proceed without a token from its
// [Budget]. It starts around 2.5 s, and triples with each [Backoff.RecordThrottled].
func (b *Backoff) ThrottledDelay() time.Duration {
	return b.policy.Random.Jitter(b.meanThrottledDelay())
}

// RecordThrottled records a retry that proceeded without a token.
func (b *Backoff) RecordThrottled() {
	b.throttledDelay = min(b.meanThrottledDelay(), math.MaxInt64/throttledDelayFactor) * throttledDelayFactor
}

// meanThrottledDelay leaves room for the jitter below the policy's limit.
func (b *Backoff) meanThrottledDelay() time.Duration {
	return min(b.throttledDelay, b.policy.MaxThrottledDelay/3*2)
}

// Sleep waits for d or until ctx ends, and returns the error of ctx.
func Sleep(ctx context.Context, d time.Duration) error {
	if d > 0 {
		select {
		case <-time.After(d):
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}
