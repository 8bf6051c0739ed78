// Package retry has the parts that decide when to try again. They know nothing of HTTP, and
// each can be used alone.
//
//   - A [Backoff] gives the delays between the attempts of one operation, under a [Policy].
//   - A [Budget] is a token bucket that limits the retries of all operations on one dependency.
//   - A [CircuitBreaker] queues or rejects operations while their dependency is unavailable.
//   - A [RateLimiter] paces operations after their dependency has reported a rate limit.
//
// Package idem combines all four.
package retry
