package transport

import (
	"context"
	"time"

	"github.com/idemhttp/idem/classify"
	"github.com/idemhttp/idem/internal/upstream"
)

// This file computes the delay before each kind of retry, within the limits of limits.go.

const (
	// minPollDelay keeps "Retry-After: 0" from causing a busy loop.
	minPollDelay = 50 * time.Millisecond
	// maxFreePollBodySize is the largest body whose polls do not count as attempts.
	maxFreePollBodySize = 64 << 10
	maxRetryAfterJitter = 2 * time.Second
)

// planFreeRetry plans an attempt after delay that needs no retry token.
func (c *call) planFreeRetry(ctx context.Context, kind waitKind, delay time.Duration) (plan, error) {
	maxWait := c.remainingWait(ctx, kind)
	if delay > maxWait {
		return plan{}, classify.ReasonNoTime
	}
	return plan{kind: upstream.FreeRetry, waitKind: kind, delay: delay, maxWait: maxWait}, nil
}

// planPoll plans a request for the result of a keyed write that is still running at the server.
func (c *call) planPoll(ctx context.Context, retryAfter time.Duration) (plan, error) {
	s := &c.retries
	delay := max(retryAfter, minPollDelay, min(s.waited[pollWait]/8, time.Second))
	size, _ := c.body.Size()
	isLarge := size > maxFreePollBodySize
	if c.settings.maxAttempts() == 1 || isLarge && !c.hasAttemptsLeft() {
		return plan{}, classify.ReasonNoAttempts
	}
	if isLarge { // each poll uploads the body again
		delay = max(delay, time.Second<<min(s.pollCount, 8))
		s.retryCount++
	}
	s.pollCount++
	p, err := c.planFreeRetry(ctx, pollWait, delay)
	p.delay = c.addJitter(p.delay, p.maxWait)
	return p, err
}

// planRateLimitRetry plans the retry of a 429. It does not count as an attempt if the default policy
// and the default budget pace it.
func (c *call) planRateLimitRetry(ctx context.Context, a *attempt, retryAfter time.Duration) (plan, error) {
	if retryAfter > maxRetryAfter && c.settings.MaxWait == 0 {
		return plan{}, classify.ReasonNoTime
	}
	s := c.settings
	isFree := s.MaxAttempts == 0 && !s.hasCustomBackoff() && s.Budget == nil && !s.FailFast && !s.Unthrottled
	p, err := c.planBackoff(a, isFree, retryAfter, c.remainingWait(ctx, rateLimitWait))
	c.retries.rateLimitCount++
	// Retries become more frequent as the limit nears, or new calls would win every free slot.
	p.waitKind, p.throttledDelay = rateLimitWait, min(p.throttledDelay, c.remainingWait(context.Background(), rateLimitWait)/10)
	return p, err
}

// planFailureRetry plans the retry of any other failure, within the retry window.
func (c *call) planFailureRetry(ctx context.Context, a *attempt, retryAfter time.Duration) (plan, error) {
	s := &c.retries
	if a.result.Failure.HasTimedOut {
		c.timeoutCount++
	} else if s.hasFailed {
		s.windowSpent += a.result.Latency
	}
	s.hasFailed, s.wasReached = true, s.wasReached || a.permit.Connections().WasReached()

	maxWait, window := c.remainingWait(ctx, failureWait), c.remainingWindow()
	if c.hasAttemptsLeft() && (s.isExhausted || window <= 0) {
		return plan{}, classify.ReasonNoTime
	}
	isBeyondWindow := retryAfter >= window // the server's delay is honored even then, but nothing is added to it
	if !isBeyondWindow {
		maxWait = min(maxWait, window)
	}
	p, err := c.planBackoff(a, false, retryAfter, maxWait)
	if isBeyondWindow {
		p.maxWait = p.delay
	}
	return p, err
}

// planDefaultTimeoutRetry plans the retry of an attempt that a default timeout has canceled. That was
// idem's choice, so no limit on waiting may prevent it, and the timeout has served as its backoff.
func (c *call) planDefaultTimeoutRetry(ctx context.Context, a *attempt) (plan, error) {
	if !c.hasAttemptsLeft() {
		return plan{}, classify.ReasonNoAttempts
	}
	c.timeoutCount++
	c.retries.retryCount++
	p, err := c.planFreeRetry(ctx, failureWait, 0)
	p.stalled = &a.exchange
	return p, err
}

// planBackoff plans a retry after the policy's delay or retryAfter, whichever is longer. If isFree, it
// does not count as an attempt.
func (c *call) planBackoff(a *attempt, isFree bool, retryAfter, maxWait time.Duration) (plan, error) {
	s := &c.retries
	if !isFree && !c.hasAttemptsLeft() {
		return plan{}, classify.ReasonNoAttempts
	}
	if s.backoff == nil {
		s.backoff = c.settings.backoffPolicy().NewBackoff()
	}
	delay, ok := c.nextDelay(a)
	if !ok {
		return plan{}, classify.ReasonNoAttempts
	}
	if isFree && retryAfter > 0 {
		delay = 0 // the server's delay and the budget pace it, and a growing backoff would starve old calls
	}
	if max(delay, retryAfter) > maxWait {
		return plan{}, classify.ReasonNoTime
	}
	if !isFree {
		s.retryCount++
	}
	return plan{
		kind: upstream.Retry, delay: max(delay, c.addJitter(retryAfter, maxWait)), isServerDelay: retryAfter > 0,
		throttledDelay: s.backoff.ThrottledDelay(), maxWait: maxWait,
	}, nil
}

func (c *call) nextDelay(a *attempt) (time.Duration, bool) {
	if c.settings.Delay == nil {
		return c.retries.backoff.Next()
	}
	delay := c.settings.Delay(a.describe(&a.classification, c.op.State()))
	return delay, delay >= 0
}

// addJitter lengthens a delay that the server requested by up to a quarter, so that clients do not all
// return at once. The jitter shrinks with each rate limit, so a call that keeps losing goes first.
func (c *call) addJitter(delay, maxWait time.Duration) time.Duration {
	maxJitter := min(delay/4, maxRetryAfterJitter) >> (2 * min(c.retries.rateLimitCount, 16))
	return delay + c.transport.jitter.scale(min(maxJitter, maxWait-delay), c.settings.Random)
}
