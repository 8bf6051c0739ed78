// Package retryable provides a go-retryablehttp client that retries through idem. Migrating changes
// only the constructor call.
//
//	client := retryable.NewClient(idem.KeysHonoredBy("api.example.com"))
package retryable

import (
	"net/http"
	"net/url"
	"time"

	"github.com/hashicorp/go-retryablehttp"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/keys"
)

// NewClient returns a client that delegates retries to idem. All attempts of a call use one
// idempotency key. A call that exhausts its retries returns its last response, or passes it to an
// assigned ErrorHandler.
//
// Options replace the fields RetryMax, RetryWaitMin, RetryWaitMax, CheckRetry, Backoff, PrepareRetry
// and HTTPClient.Transport. After an assignment to one of them, every call fails before it is sent,
// with an error that names the option. The same applies to an HTTPClient with another Transport. The
// other fields are supported, and the log hooks run once per call.
//
// If Logger and RequestLogHook are both assigned, a replaced transport is detected only after
// the request was sent without idem. That is reported once to the standard logger.
func NewClient(c keys.Contract, opts ...idem.Option) *retryablehttp.Client {
	guard := new(fieldGuard)
	httpClient := idem.NewClient(c, append([]idem.Option{idem.WithBeforeAttempt(guard.rejectAssignments)}, opts...)...)
	guard.transport = httpClient.Transport
	guard.client = &retryablehttp.Client{
		HTTPClient:     httpClient,
		Logger:         guard,
		RequestLogHook: func(retryablehttp.Logger, *http.Request, int) { guard.restoreTransport() },
		RetryMax:       unset,
		RetryWaitMin:   unset,
		RetryWaitMax:   unset,
		CheckRetry:     guard.checkRetry,
		Backoff:        skipBackoff,
		PrepareRetry:   guard.rejectRetry,
		ErrorHandler:   retryablehttp.PassthroughErrorHandler,
	}
	return guard.client
}

// WithCheckRetry sets check as the retry rule, like idem.WithRetryRule. check cannot force a retry
// that might apply a write twice. If it returns false and an error, the call fails with that error.
func WithCheckRetry(check retryablehttp.CheckRetry) idem.Option {
	if check == nil {
		return idem.WithRetryRule(nil)
	}
	return idem.WithRetryRule(func(attempt idem.Attempt) (idem.Decision, error) {
		attemptErr := attempt.Err
		if attemptErr != nil {
			// Retry policies detect certificate errors only inside a *url.Error, which http.Client
			// returns.
			attemptErr = &url.Error{Op: attempt.Request.Method, URL: attempt.Request.URL.Redacted(), Err: attemptErr}
		}
		shouldRetry, err := check(attempt.Request.Context(), attempt.Response, attemptErr)
		switch {
		case shouldRetry:
			return idem.Retry, nil
		case err == nil && attempt.Retry && attempt.Response != nil && attempt.Response.StatusCode == http.StatusConflict:
			// check cannot know that this 409 means an earlier attempt is still in progress.
			return idem.NoOpinion, nil
		}
		return idem.Stop, err
	})
}

// WithBackoff computes retry delays with backoff, which receives minWait and maxWait in place of
// RetryWaitMin and RetryWaitMax.
func WithBackoff(backoff retryablehttp.Backoff, minWait, maxWait time.Duration) idem.Option {
	if backoff == nil {
		return idem.WithDelay(nil)
	}
	return idem.WithDelay(func(attempt idem.Attempt) time.Duration {
		return backoff(minWait, maxWait, attempt.Number-1, attempt.Response)
	})
}
