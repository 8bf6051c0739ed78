package retry

import (
	"context"
	"sync"
	"time"
)

// BudgetConfig holds the parameters of a [Budget].
type BudgetConfig struct {
	// InitialTokens and MaxTokens are the number of tokens at the start, and at most. Keep them
	// small in a fleet, since total retries scale with the process count.
	InitialTokens, MaxTokens float64
	// RefillInterval is the time in which one token is added. With 0, tokens come only from
	// [Budget.Deposit].
	RefillInterval time.Duration
}

// A Budget is a token bucket with a wait queue. Each retry takes a token and each success deposits
// some, so retries stay proportional to successes. It is safe for concurrent use.
type Budget struct {
	config BudgetConfig

	mu     sync.Mutex
	tokens float64
	// refilledAt is the time up to which tokens includes the refill. While it is in the
	// future, the budget is paused and grants nothing.
	refilledAt time.Time
	queue      waitQueue
}

// NewBudget returns a Budget that holds config.InitialTokens.
func NewBudget(config BudgetConfig) *Budget {
	return &Budget{config: config, tokens: config.InitialTokens, refilledAt: time.Now()}
}

// Acquire takes a token, and reports whether it got one before maxWait had passed or ctx had ended.
// Waiters with a lower priority, such as the number of attempts made, are served first.
func (b *Budget) Acquire(ctx context.Context, priority int, maxWait time.Duration) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.dispatch()
	if b.withdraw() {
		return true
	}
	if maxWait <= 0 {
		return false
	}
	w := b.queue.push(priority)
	b.dispatch()
	if w.await(ctx, &b.mu, maxWait) {
		return true
	}
	b.queue.remove(w)
	return false
}

// Deposit adds tokens, which go to waiters first. A negative amount removes tokens, down to 0.
func (b *Budget) Deposit(tokens float64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.refill()
	b.tokens = max(b.tokens+tokens, 0)
	b.dispatch()
}

// HasWaiters reports whether any goroutine is waiting for a token.
func (b *Budget) HasWaiters() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.queue.length > 0
}

// pause grants no token for d.
func (b *Budget) pause(d time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.refill()
	if until := time.Now().Add(d); until.After(b.refilledAt) {
		b.refilledAt = until
	}
}

// isFull reports whether the budget holds MaxTokens and is not paused.
func (b *Budget) isFull() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.dispatch()
	return b.tokens >= b.config.MaxTokens && !b.isPaused()
}

func (b *Budget) isPaused() bool { return time.Now().Before(b.refilledAt) }

func (b *Budget) withdraw() bool {
	if b.tokens < 1 || b.isPaused() {
		return false
	}
	b.tokens--
	return true
}

func (b *Budget) refill() {
	now := time.Now()
	if elapsed := now.Sub(b.refilledAt); elapsed > 0 && b.config.RefillInterval > 0 {
		b.tokens = min(b.tokens+float64(elapsed)/float64(b.config.RefillInterval), b.config.MaxTokens)
		b.refilledAt = now
	}
}

// dispatch gives the available tokens to waiters, and schedules itself for the next refill.
func (b *Budget) dispatch() {
	b.refill()
	for b.queue.length > 0 && b.withdraw() {
		b.queue.release(b.queue.front())
	}
	b.tokens = min(b.tokens, b.config.MaxTokens)
	if b.queue.length > 0 && b.config.RefillInterval > 0 {
		untilNextToken := time.Duration(max(1-b.tokens, 0)*float64(b.config.RefillInterval)) + 1
		b.queue.schedule(time.Until(b.refilledAt.Add(untilNextToken)), &b.mu, b.dispatch)
	}
}
