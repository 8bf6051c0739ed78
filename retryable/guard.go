package retryable

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math"
	"net/http"
	"reflect"
	"sync"
	"time"

	"github.com/hashicorp/go-retryablehttp"

	"github.com/idemhttp/idem"
)

// unset is the initial value of the client's numeric fields. Zero would be indistinguishable
// from an assignment. A negative RetryMax also disables go-retryablehttp's retry loop.
const unset = math.MinInt32

// A fieldGuard detects assignments to the fields of a retryablehttp.Client that would remove
// idem or have no effect, and fails the client's calls before they are sent.
//
// Client.Do calls only Logger and RequestLogHook before it uses HTTPClient. The guard is
// installed as both, so it detects a replaced transport unless both are replaced too.
type fieldGuard struct {
	client    *retryablehttp.Client
	transport http.RoundTripper // the transport of idem.NewClient
	logOnce   sync.Once

	mu  sync.Mutex // protects err, and orders the guard's writes to client before Do's reads
	err error      // the result of the first failed validation
}

// Printf implements retryablehttp.Logger, and logs nothing.
func (g *fieldGuard) Printf(string, ...any) { g.restoreTransport() }

// restoreTransport routes the call through idem, where rejectAssignments fails it, if the
// transport was replaced. The assigned http.Client may be shared, so it is not modified.
func (g *fieldGuard) restoreTransport() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.hasTransport() {
		g.recordAssignments()
		g.client.HTTPClient = &http.Client{Transport: g.transport}
	}
}

// rejectAssignments is the idem.WithBeforeAttempt hook. It fails a call's first attempt if an
// unsupported field was assigned.
func (g *fieldGuard) rejectAssignments(req *http.Request) error {
	if idem.AttemptNumber(req.Context()) > 1 {
		return nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.recordAssignments()
	return g.err
}

// recordAssignments stores the first error of validateFields in g.err. The caller holds g.mu.
func (g *fieldGuard) recordAssignments() {
	if g.err != nil {
		return
	}
	g.err = g.validateFields()
	if g.err != nil {
		g.client.RetryMax = unset // a retry of the rejected call would discard its report
	}
}

// validateFields returns an error for each unsupported assignment. The caller holds g.mu.
func (g *fieldGuard) validateFields() (err error) {
	c := g.client
	for _, field := range []struct {
		name, option string
		assigned     bool
	}{
		{"HTTPClient or HTTPClient.Transport", "idem.WithBase(transport)", !g.hasTransport()},
		{"RetryMax", "idem.WithMaxAttempts(RetryMax + 1)", c.RetryMax != unset},
		{"RetryWaitMin or RetryWaitMax", "idem.WithBackoff(min, max)", c.RetryWaitMin != unset || c.RetryWaitMax != unset},
		{"Backoff", "retryable.WithBackoff", !isSameFunc(c.Backoff, skipBackoff)},
		{"CheckRetry", "retryable.WithCheckRetry", !isSameFunc(c.CheckRetry, g.checkRetry)},
		{"PrepareRetry", "idem.WithBeforeAttempt", c.PrepareRetry != nil && !isSameFunc(c.PrepareRetry, g.rejectRetry)},
	} {
		if field.assigned {
			err = errors.Join(err, fmt.Errorf("retryable: Client.%s was assigned; pass %s to NewClient instead", field.name, field.option))
		}
	}
	return err
}

func (g *fieldGuard) hasTransport() bool {
	return g.client.HTTPClient != nil && g.client.HTTPClient.Transport == g.transport
}

// checkRetry is the client's CheckRetry. With RetryMax unset, true causes no retry: it
// makes Client.Do pass the response to ErrorHandler.
func (g *fieldGuard) checkRetry(ctx context.Context, resp *http.Response, err error) (bool, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.hasTransport() {
		// The request was already sent. An error would report an applied write as a failure.
		g.logOnce.Do(func() { log.Printf("%v; requests are sent without idempotency keys or retries", g.validateFields()) })
		return false, nil
	}
	hasErrorHandler := !isSameFunc(g.client.ErrorHandler, retryablehttp.PassthroughErrorHandler)
	return err == nil && hasErrorHandler && isRetryableFailure(ctx, resp), nil
}

// rejectRetry is the client's PrepareRetry. It stops a retry loop that was enabled on a
// client whose replaced transport could not be detected earlier.
func (g *fieldGuard) rejectRetry(*http.Request) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	return errors.Join(errors.New("retryable: go-retryablehttp's retry loop could apply a write twice"), g.validateFields())
}

// isRetryableFailure reports whether go-retryablehttp would have exhausted its retries on resp.
func isRetryableFailure(ctx context.Context, resp *http.Response) bool {
	switch idem.Inspect(resp, nil).Reason {
	case idem.ReasonRule:
		return false
	case idem.ReasonNoAttempts, idem.ReasonNoTime, idem.ReasonUnsafe, idem.ReasonNoReplay, idem.ReasonKeyExpired:
		return true
	}
	retryable, _ := retryablehttp.DefaultRetryPolicy(context.WithoutCancel(ctx), resp, nil)
	return retryable
}

func skipBackoff(_, _ time.Duration, _ int, _ *http.Response) time.Duration { return 0 }

// isSameFunc compares the code pointers of two functions.
func isSameFunc[F retryablehttp.Backoff | retryablehttp.CheckRetry | retryablehttp.PrepareRetry | retryablehttp.ErrorHandler](a, b F) bool {
	return reflect.ValueOf(a).Pointer() == reflect.ValueOf(b).Pointer()
}
