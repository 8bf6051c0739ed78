package idem

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"net/url"
	"slices"

	"github.com/idemhttp/idem/transport"
)

// A Decision is the result of a rule given to [WithRetryRule].
type Decision uint8

const (
	// NoOpinion leaves the decision to the next rule, and finally to idem.
	NoOpinion = Decision(transport.NoOpinion)
	// Retry asks for another attempt, if that is safe and within the policy.
	Retry = Decision(transport.Retry)
	// Stop makes this attempt the last.
	Stop = Decision(transport.Stop)
)

// For a response, these decisions also determine the outcome. For an error they are Stop and Retry.
const (
	// StopApplied says that the write is applied, as a 409 for "already created" may.
	StopApplied = Decision(transport.StopApplied)
	// StopDeclined says that this attempt had no effect, and that no other would. It also resolves
	// earlier attempts and runs, if all had a key and the status is one that comes from the operation:
	// 2xx or 4xx, but not 401, 403, 404, 407 to 409, 421, 425, 429 or 499.
	StopDeclined = Decision(transport.StopDeclined)
	// RetryNotApplied says that this attempt had no effect, and asks for another, which is then safe
	// even without a key.
	RetryNotApplied = Decision(transport.RetryNotApplied)
)

// WithRetryRule adds a rule that is asked about every attempt. It takes precedence over idem's own
// classification and over rules added earlier. It may read the response body, which the caller still
// gets in full. If it returns an error, the call fails with that error.
//
// Only [RetryNotApplied] can resend a write that is not repeatable and may have been applied. A 2xx
// that gets Retry or an error counts as [Unknown], not [Applied].
//
// Before a slow write is hedged or an attempt at an unresponsive origin is canceled, the rule is asked
// about that timeout, on another goroutine. Stop or an error then prevents that step.
func WithRetryRule(rule func(Attempt) (Decision, error)) Option {
	return newOption("WithRetryRule", requireNonNil(rule == nil), func(c *transport.Config) {
		c.Hooks.Rules = append(slices.Clip(c.Hooks.Rules), func(a transport.Attempt) (transport.Decision, error) {
			decision, err := rule(convertAttempt(a))
			return transport.Decision(decision), err
		})
	})
}

// WithBeforeAttempt adds a hook that runs before each attempt, outside its timeout, for example to sign
// the request or wait for a rate limiter. It gets the attempt's own copy of the request, including the
// key, and may change its URL and headers. It may read Body or GetBody without consuming the body, but
// at most [WithBodyLimit] bytes of a one-shot body. An error fails the call.
//
// If a first attempt is then queued for over a second, the hook runs again.
//
// The contract is checked for the URL after the hook has run. A hook that sets an idempotency key fails
// the call unsent: use [WithKey]. It may copy the request's key into another header.
//
// It also runs for redirects. Once those lead to another host or port, or from https to http, the
// headers and the query that it sets are not sent.
func WithBeforeAttempt(hook func(*http.Request) error) Option {
	return newOption("WithBeforeAttempt", requireNonNil(hook == nil), func(c *transport.Config) {
		c.Hooks.BeforeAttempt = append(slices.Clip(c.Hooks.BeforeAttempt), hook)
	})
}

// AttemptNumber returns the number, from 1, of the attempt whose request has this context, or 0 for any
// other context. It is for base transports and [WithBeforeAttempt].
func AttemptNumber(ctx context.Context) int { return transport.AttemptNumber(ctx) }

// WithObserver adds a function that is called with each attempt and the decision that follows it. An
// attempt whose response body fails is reported a second time, with that error. Calls may run it
// concurrently, and wait for it.
func WithObserver(observer func(Attempt)) Option {
	return newOption("WithObserver", requireNonNil(observer == nil), func(c *transport.Config) {
		c.Hooks.Observers = append(slices.Clip(c.Hooks.Observers), func(a transport.Attempt) { observer(convertAttempt(a)) })
	})
}

// WithDone adds a function that is called once for each request, however it ends: when it fails, when
// its response body is read to the end or closed, or when its context ends. Each redirect hop is a
// request, and only the outcome of the last is final.
//
// Given to one call, it reports the outcome even if an SDK hides the response. Calls may run it
// concurrently, and wait for it.
func WithDone(done func(Report)) Option {
	trace := WithTrace(Trace{Done: func(_ *http.Request, r Report, _ error) { done(r) }})
	return newOption("WithDone", requireNonNil(done == nil), trace.configure)
}

// WithUploadProgress adds a function that is called each time the base transport reads part of a request
// body. sent is the number of bytes read so far, which the server may not have received yet. total is
// the size of the body, or -1 if that is unknown. Unlike a wrapper around the body, it keeps the body
// replayable.
//
// sent starts again from zero with each retry or redirect. Of hedged attempts, the one that is furthest
// ahead is reported. One call runs report on other goroutines, but never concurrently or after the call
// has ended. The upload waits for it.
func WithUploadProgress(report func(sent, total int64)) Option {
	return newOption("WithUploadProgress", requireNonNil(report == nil), func(c *transport.Config) {
		c.Hooks.UploadProgress = append(slices.Clip(c.Hooks.UploadProgress), report)
	})
}

// A Trace follows calls for a tracing or metrics library, such as package otelidem. Any of its
// functions may be nil or return nil, and calls may run them concurrently.
type Trace struct {
	// Send is called just before each attempt with its final request, to which it may add headers. ended
	// is called at the response header or the error, before it is known whether the policy allows a retry.
	Send func(*http.Request) (ended func(Attempt))
	// Queue is called when a call starts to wait beyond its own backoff, and left when that wait ends.
	Queue func(*http.Request) (left func())
	// Done is as for [WithDone]. err is the failure of the call or of its response body.
	Done func(req *http.Request, r Report, err error)
}

// WithTrace adds t. Unlike a wrapper given to [WithBase], it keeps the default connection pool.
func WithTrace(t Trace) Option {
	return Option{configure: func(c *transport.Config) {
		if t.Send != nil {
			c.Hooks.Send = append(slices.Clip(c.Hooks.Send), func(req *http.Request) func(transport.Attempt) {
				if ended := t.Send(req); ended != nil {
					return func(a transport.Attempt) { ended(convertAttempt(a)) }
				}
				return nil
			})
		}
		if t.Queue != nil {
			c.Hooks.Queue = append(slices.Clip(c.Hooks.Queue), t.Queue)
		}
		if t.Done != nil {
			c.Hooks.Done = append(slices.Clip(c.Hooks.Done), func(req *http.Request, r transport.Report, err error) { t.Done(req, convertReport(r), err) })
		}
	}}
}

// WithLogger logs each attempt, at Info if it is retried and otherwise at Debug, and logs each failed
// call once at Warn. A call fails with an error, a 5xx or a 429, or when a retry is prevented. Apart
// from the key, a record holds no query, credentials, header values or bodies.
func WithLogger(logger *slog.Logger) Option {
	logAttempts := WithObserver(func(a Attempt) { logAttempt(logger, a) })
	logFailures := WithTrace(Trace{Done: func(req *http.Request, r Report, err error) { logFailure(logger, req, r, err) }})
	return newOption("WithLogger", requireNonNil(logger == nil), func(c *transport.Config) {
		logAttempts.configure(c)
		logFailures.configure(c)
	})
}

func logAttempt(logger *slog.Logger, a Attempt) {
	ctx, level := a.Request.Context(), slog.LevelDebug
	if a.Retry {
		level = slog.LevelInfo
	}
	if !logger.Enabled(ctx, level) {
		return
	}
	var status int
	if a.Err == nil {
		status = a.Response.StatusCode
	}
	logger.LogAttrs(ctx, level, "idem attempt",
		slog.String("method", a.Request.Method),
		slog.String("host", a.Request.URL.Host),
		slog.String("path", a.Request.URL.EscapedPath()),
		slog.Int("attempt", a.Number),
		newResultAttr(status, a.Err),
		slog.Duration("took", a.Took),
		slog.String("key", a.Key),
		slog.String("outcome", a.Outcome.String()),
		slog.Bool("retry", a.Retry),
		slog.String("reason", string(a.Reason)),
		slog.Duration("wait", a.Wait),
	)
}

func logFailure(logger *slog.Logger, req *http.Request, r Report, err error) {
	switch r.Reason {
	case ReasonUnsafe, ReasonNoReplay, ReasonNoAttempts, ReasonNoTime, ReasonKeyExpired, ReasonHostDown, ReasonQueueFull:
	default:
		if err == nil && r.Status < 500 && r.Status != http.StatusTooManyRequests {
			return
		}
	}
	logger.LogAttrs(req.Context(), slog.LevelWarn, "idem call failed",
		slog.String("method", req.Method),
		slog.String("origin", r.Origin),
		slog.String("path", req.URL.EscapedPath()),
		slog.Int("attempts", r.Attempts),
		newResultAttr(r.Status, err),
		slog.Duration("took", r.Took),
		slog.Duration("waited", r.Waited),
		slog.String("key", r.Key),
		slog.String("outcome", r.Outcome.String()),
		slog.String("reason", string(r.Reason)),
	)
}

func newResultAttr(status int, err error) slog.Attr {
	if wrapped, ok := errors.AsType[*url.Error](err); ok {
		err = wrapped.Err // the text of a url.Error includes the query
	}
	if err != nil {
		return slog.Any("error", err)
	}
	return slog.Int("status", status)
}
