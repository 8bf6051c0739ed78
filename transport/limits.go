package transport

import (
	"context"
	"math"
	"time"

	"github.com/idemhttp/idem/retry"
)

// The default limits of a call. A MaxWait of the user's replaces all of these durations.
const (
	defaultMaxAttempts = 10
	// defaultMaxWait limits the sum of the waits in backoff and for the circuit breaker.
	defaultMaxWait = time.Minute
	// Under the default policy, a call also ends this long after its first failure. The window is
	// shorter at an origin that was never reached, which is more likely a typing error than an outage.
	retryWindow, unreachedRetryWindow = 30 * time.Second, 19 * time.Second
	// maxRateLimitWait limits the sum of the waits for a rate limit, and maxRetryAfter each of them.
	maxRateLimitWait, maxRetryAfter = 5 * time.Minute, 2 * time.Minute
	// maxPollWait limits the polling of a call without a deadline.
	maxPollWait = 10 * time.Minute
	// maxTransparentRetries is how often an unprocessed request is resent without counting as an attempt.
	maxTransparentRetries = 3

	unlimited time.Duration = math.MaxInt64
)

// A waitKind is a reason to wait. Each has its own limit.
type waitKind uint8

const (
	failureWait waitKind = iota
	rateLimitWait
	pollWait
	waitKindCount
)

// retryState is what a call has spent of its limits. The zero value is that of a new call.
type retryState struct {
	backoff *retry.Backoff // nil until the first retry

	retryCount            int // attempts after the first that count toward MaxAttempts
	transparentRetryCount int
	rateLimitCount        int
	pollCount             int
	opaqueErrorCount      int // consecutive attempts whose roundtrip.Result.IsOpaque is set

	waited [waitKindCount]time.Duration
	// windowSpent is the part of the retry window that waits and failed retries have used.
	windowSpent time.Duration
	hasFailed   bool // the window has begun
	// wasReached says that an origin of the call has ever accepted a connection.
	wasReached bool
	// isExhausted says that the call has used the last chance of its wait.
	isExhausted bool

	notBefore     time.Time // the latest time that a server has requested
	lastMalformed string    // the roundtrip.Result.MalformedDetail of the last retryable attempt
}

func (c *call) hasAttemptsLeft() bool { return 1+c.retries.retryCount < c.settings.maxAttempts() }

// remainingWait returns how much longer the call may wait for this reason.
func (c *call) remainingWait(ctx context.Context, kind waitKind) time.Duration {
	waited, untilDeadline := &c.retries.waited, timeUntilDeadline(ctx)
	var remaining time.Duration
	switch {
	case c.settings.MaxWait != 0:
		remaining = max(c.settings.MaxWait, 0) - waited[failureWait] - waited[rateLimitWait] - waited[pollWait]
	case kind == failureWait:
		remaining = defaultMaxWait - waited[kind]
	case kind == rateLimitWait:
		remaining = maxRateLimitWait - waited[kind]
	case untilDeadline == unlimited:
		remaining = maxPollWait - waited[kind]
	default:
		remaining = unlimited
	}
	return max(min(remaining, untilDeadline), 0)
}

// remainingWindow returns what is left of the retry window, which may be negative.
func (c *call) remainingWindow() time.Duration {
	switch {
	case !c.settings.hasDefaultPolicy():
		return unlimited
	case c.retries.wasReached:
		return retryWindow - c.retries.windowSpent
	}
	return unreachedRetryWindow - c.retries.windowSpent
}

// recordRetryAfter keeps the longest of the delays that concurrent attempts were given.
func (s *retryState) recordRetryAfter(delay time.Duration) {
	s.notBefore = time.Now().Add(max(delay, s.remainingRetryAfter()))
}

// remainingRetryAfter returns what is left of the delays that servers have requested.
func (s *retryState) remainingRetryAfter() time.Duration {
	if s.notBefore.IsZero() {
		return 0
	}
	return max(time.Until(s.notBefore), 0)
}

// takeTransparentRetry reports whether an unprocessed request may be resent without counting as an attempt.
func (s *retryState) takeTransparentRetry() bool {
	s.transparentRetryCount++
	return s.transparentRetryCount <= maxTransparentRetries
}

// recordOpaqueError records whether an attempt failed with an opaque error, and reports whether
// maxOpaqueErrors consecutive attempts have.
func (s *retryState) recordOpaqueError(isOpaque bool) (isAtLimit bool) {
	if s.opaqueErrorCount++; !isOpaque {
		s.opaqueErrorCount = 0
	}
	return s.opaqueErrorCount >= maxOpaqueErrors
}

// isRepeatedMalformed records detail, and reports whether the previous response was malformed in the same way.
func (s *retryState) isRepeatedMalformed(detail string) bool {
	isRepeated := detail != "" && detail == s.lastMalformed
	s.lastMalformed = detail
	return isRepeated
}

// timeUntilDeadline returns how long a call may wait and still return its last response before the
// deadline of ctx.
func timeUntilDeadline(ctx context.Context) time.Duration {
	deadline, ok := ctx.Deadline()
	if !ok {
		return unlimited
	}
	remaining := time.Until(deadline)
	return remaining - min(remaining/10, 100*time.Millisecond)
}
