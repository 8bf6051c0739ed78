package retry

import (
	"context"
	"sync/atomic"
	"time"
)

const (
	// limiterTokensPerSuccess is more than an attempt costs, so the rate grows until the next rejection.
	limiterTokensPerSuccess = 1.3
	limiterMaxTokens        = 8
	limiterRefillInterval   = 100 * time.Millisecond
	maxPauseJitter          = 2 * time.Second
)

// A RateLimiter paces operations that share a rate limit whose size is unknown. It delays nothing
// until the first rejection. It then pauses for the delay that the server requested, and restarts
// at 10 operations a second plus 1.3 for each success, until the demand is met. It is safe for
// concurrent use.
type RateLimiter struct {
	random   Random
	bucket   *Budget
	isActive atomic.Bool
}

// NewRateLimiter returns a RateLimiter that jitters its pauses with random, which may be nil.
func NewRateLimiter(random Random) *RateLimiter {
	return &RateLimiter{random: random, bucket: NewBudget(BudgetConfig{MaxTokens: limiterMaxTokens, RefillInterval: limiterRefillInterval})}
}

// Acquire reports whether the operation may proceed before maxWait has passed or ctx has ended.
// Waiters with a lower priority are served first.
func (l *RateLimiter) Acquire(ctx context.Context, priority int, maxWait time.Duration) bool {
	return !l.IsActive() || l.bucket.Acquire(ctx, priority, maxWait)
}

// IsActive reports whether operations are being paced.
func (l *RateLimiter) IsActive() bool {
	if l.isActive.Load() && l.bucket.isFull() {
		l.isActive.Store(false)
	}
	return l.isActive.Load()
}

// RecordSuccess records an operation that the rate limit admitted.
func (l *RateLimiter) RecordSuccess() { l.bucket.Deposit(limiterTokensPerSuccess) }

// RecordRejection records an operation that exceeded the rate limit. retryAfter is the delay that
// the server requested, or 0.
func (l *RateLimiter) RecordRejection(retryAfter time.Duration) {
	l.bucket.pause(retryAfter + l.random.Scale(min(retryAfter/4, maxPauseJitter)))
	l.bucket.Deposit(-limiterMaxTokens)
	l.isActive.Store(true)
}
