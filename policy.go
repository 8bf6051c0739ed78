package idem

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v7"

	"github.com/idemhttp/idem/internal/failover"
	originpkg "github.com/idemhttp/idem/internal/origin"
	"github.com/idemhttp/idem/retry"
	"github.com/idemhttp/idem/transport"
)

// disabled is the value of a transport.Config limit that an option has set to zero, since zero there
// selects the default.
const disabled = -1

// WithBase sets the transport that sends each attempt. The default is a copy of http.DefaultTransport
// with 512 idle connections for each host and probes for dead connections, or http.DefaultTransport
// itself if the program has replaced it. To change only its settings, use [WithTransportConfig].
//
// A wrapper must not change the request that it is given, and must pass its context on, since idem
// learns from httptrace that nothing was sent. For a write that is not repeatable, GetBody fails once
// the body has been read and any request has been written under that context.
//
// A wrapper's error that holds an *http.Response, as oauth2's does, is retried only if that response
// would be. Three consecutive errors whose type and text show no network failure or outage end the
// call, unless [WithMaxAttempts] is set. Neither proves that nothing was sent, so the outcome is
// [Unknown]. With [WithTokens], a failed fetch is known to have sent nothing.
func WithBase(base http.RoundTripper) Option {
	t, isPlain := base.(*http.Transport)
	return newOption("WithBase", requireNonNil(base == nil || isPlain && t == nil), func(c *transport.Config) { c.Base = base })
}

// WithTransportConfig edits the default base, for example to set TLS options, a proxy or a dialer. Unlike
// [WithBase], it keeps idem's connection pool and its probes for dead connections, which replace the
// keep-alive settings of a dialer. configure runs once, when the client is created, and several run in order.
//
// configure gets a copy of http.DefaultTransport, or of net/http's original if the program has replaced
// that with another type. The client then ignores http.DefaultTransport, so that nothing can bypass
// these settings. It is for a client only, and an error if that client also has WithBase.
func WithTransportConfig(configure func(*http.Transport)) Option {
	return newClientOption("WithTransportConfig", requireNonNil(configure == nil), func(c *transport.Config) {
		previous := c.ConfigureBase
		c.ConfigureBase = func(t *http.Transport) {
			if previous != nil {
				previous(t)
			}
			configure(t)
		}
	})
}

// WithMaxAttempts limits the attempts, including the first. With 1, the call is neither retried nor
// queued. The default is 10, not counting those that get a 429. A request that a closing connection
// did not process is resent without counting as an attempt, as net/http resends it.
func WithMaxAttempts(n int) Option {
	return newOption("WithMaxAttempts", requireAtLeast(n, 1), func(c *transport.Config) { c.MaxAttempts = n })
}

// WithBackoff sets the delays between attempts. They start around first, double, vary by 50% either
// way, and never exceed limit, although the server may request a longer one. The defaults are 40 ms and 10 s.
//
// limit also bounds the wait for a retry token, and the interval between circuit breaker probes.
func WithBackoff(first, limit time.Duration) Option {
	policy := &retry.Policy{InitialDelay: min(first, limit), MaxDelay: limit, MaxThrottledDelay: limit}
	return newOption("WithBackoff", requireAtLeast(min(first, limit), 0), func(c *transport.Config) { c.Backoff, c.Delay = policy, nil })
}

// WithSchedule replaces [WithBackoff] with any backoff.BackOff, from any major version of that module.
// Since those have state, newSchedule is called for each call that retries. backoff.Stop ends the call.
func WithSchedule[B backoff.BackOff](newSchedule func() B) Option {
	policy := &retry.Policy{NewSchedule: func() backoff.BackOff { return newSchedule() }}
	return newOption("WithSchedule", requireNonNil(newSchedule == nil), func(c *transport.Config) { c.Backoff, c.Delay = policy, nil })
}

// WithDelay replaces [WithBackoff] with a delay that depends on the failed attempt. A negative delay
// ends the call.
func WithDelay(delay func(Attempt) time.Duration) Option {
	return newOption("WithDelay", requireNonNil(delay == nil), func(c *transport.Config) {
		c.Delay = func(a transport.Attempt) time.Duration { return delay(convertAttempt(a)) }
	})
}

// WithMaxWait limits the sum of a call's waits: in backoff, in a queue, and between polls. A wait that
// would exceed it or the context's deadline is not begun, and the call returns its last result.
//
// By default a call retries for 30 s after its first failure, or 19 s at an origin that was never
// reached. It may also wait for 1 minute for an open circuit, and for 5 minutes for rate limits.
func WithMaxWait(total time.Duration) Option {
	return newOption("WithMaxWait", requireAtLeast(total, 0), func(c *transport.Config) { c.MaxWait = cmp.Or(total, disabled) })
}

// WithAttemptTimeout cancels an attempt that has waited this long for the server without progress. It
// never cancels an upload that is progressing, or an open stream. Zero means no timeout.
//
// By default a keyed write of at most 1 MiB gets a hedged attempt after 30 s. If the call has no
// deadline, any other repeatable request is canceled and retried after 10 minutes, and a resumable
// response body after 30 s. Each default doubles when it expires.
func WithAttemptTimeout(d time.Duration) Option {
	return newOption("WithAttemptTimeout", requireAtLeast(d, 0), func(c *transport.Config) { c.AttemptTimeout = cmp.Or(d, disabled) })
}

// WithIdleTimeout limits how long one Read of a response body may wait for a byte, event streams
// included. The body is then resumed if possible, and otherwise fails with a timeout. It replaces the
// attempt timeout for bodies. Zero, the default, lets a stream be idle for any time.
func WithIdleTimeout(d time.Duration) Option {
	return newOption("WithIdleTimeout", requireAtLeast(d, 0), func(c *transport.Config) { c.IdleTimeout = d })
}

// WithBodyLimit sets how many bytes are buffered of a request body that can be read only once. A longer
// body is still sent, but not resent. Files and bodies with GetBody have no limit. The default is 1 MiB.
func WithBodyLimit(bytes int64) Option {
	return newOption("WithBodyLimit", requireAtLeast(bytes, 0), func(c *transport.Config) { c.BodyLimit = cmp.Or(bytes, disabled) })
}

// WithBudget gives each origin a fixed retry budget, in place of the default that only successes fill.
// It holds up to tokens retries, and gets more with each success and one every refill. A retry waits
// until it has a token. Every process has its own budget, so prefer the default in a fleet. It is for a
// client only.
func WithBudget(tokens int, refill time.Duration) Option {
	err := errors.Join(requireAtLeast(tokens, 1), requireAtLeast(refill, time.Microsecond))
	return newClientOption("WithBudget", err, func(c *transport.Config) {
		c.Budget = &retry.BudgetConfig{InitialTokens: float64(tokens), MaxTokens: float64(tokens), RefillInterval: refill}
		c.Unthrottled = false
	})
}

// WithoutBudget exempts a call from the retry budget, the circuit breaker and the rate limiter.
func WithoutBudget() Option {
	return Option{configure: func(c *transport.Config) { c.Unthrottled = true }}
}

// WithThrottleKey names the calls that share a rate limit at an origin, such as those with one API key.
// After a 429, all calls with that key wait for the server's delay, first attempts too, and then
// restart gradually. Without a throttle key a 429 delays only the call that got it. An empty key is none.
func WithThrottleKey(key string) Option {
	return Option{configure: func(c *transport.Config) { c.ThrottleKey = key }}
}

// WithFailFast sheds load instead of waiting. After 20 consecutive failures or timeouts at an origin,
// calls fail unsent with [ErrHostDown] until a probe succeeds. There is one probe every 250 ms, or
// every refill of [WithBudget]. No attempt queues for a retry token.
func WithFailFast() Option {
	return Option{configure: func(c *transport.Config) { c.FailFast = true }}
}

// WithHedging starts a second attempt at a read that has no response after delay, unless its body can
// be read only once. The first usable response wins, and the other attempt is canceled. A hedge counts
// as an attempt, and is skipped if the retry budget is empty. Zero, the default, turns hedging off.
func WithHedging(delay time.Duration) Option {
	return newOption("WithHedging", requireAtLeast(delay, 0), func(c *transport.Config) { c.HedgeDelay = delay })
}

// WithReplicas defines one group of origins, such as https://eu.example.com, that share their data and
// their idempotency keys. A request goes to the origin that it names or, if that is failing or
// unresponsive, to the first healthy one of its group. Whatever may be retried may fail over, with the
// same key and credentials, but never from https to http.
//
// The contract must cover each origin to which a keyed write is to fail over. It is for a client only.
func WithReplicas(origins ...string) Option {
	group := slices.Clone(origins)
	_, err := failover.ParseGroup(failover.Replicas, group)
	return newClientOption("WithReplicas", err, func(c *transport.Config) { c.Replicas = append(c.Replicas, group) })
}

// WithFallbacks is [WithReplicas] for origins that have the same API but do not share keys. Reads fail
// over, and so do writes that provably had no effect. A write that may have been applied stays where it
// was sent, which [Report.Origin] names. A write that is named, has the caller's key, is conditional or
// is marked [WithSafeToRepeat] never leaves its origin, since an earlier run may have been there.
func WithFallbacks(origins ...string) Option {
	group := slices.Clone(origins)
	_, err := failover.ParseGroup(failover.Fallbacks, group)
	return newClientOption("WithFallbacks", err, func(c *transport.Config) { c.Fallbacks = append(c.Fallbacks, group) })
}

// WithTokens sets the Authorization header of each request to an origin or its group, unless the caller
// or a hook has. fetch returns the whole value, such as "Bearer abc", and when it expires, or the zero
// time. It is for a client only.
//
// The value is cached until then. After a 401 it is fetched again and the request is resent, even with
// one attempt allowed. A token that no server has accepted yet is first retried until it is 2 s old.
// After a failed fetch, calls get its error during a backoff of up to 5 s.
//
// Calls share one fetch, which has a minute to finish and is not canceled with any of them. It may use
// this client under the context that it is given, and then gets no token. Under any other context, a
// request to the origin waits for the fetch.
//
// Under a contract with PerCredential, a write with a key or a name of the caller's fails unsent,
// unless it has [WithFirstRun] or this client has sent that key under the current token.
func WithTokens(origin string, fetch func(context.Context) (authorization string, expires time.Time, err error)) Option {
	_, err := originpkg.Parse(origin)
	return newClientOption("WithTokens", errors.Join(err, requireNonNil(fetch == nil)), func(c *transport.Config) {
		c.Tokens = append(c.Tokens, transport.TokenSource{Origin: origin, Fetch: fetch})
	})
}
