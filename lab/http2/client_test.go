package http2

import (
	"context"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/keys"
)

const payload = "payload"

var (
	keyedContract   = idem.KeysHonoredBy("*")
	unkeyedContract = idem.NoKeys()
)

// newClient returns a client with a short backoff.
func newClient(c keys.Contract, base http.RoundTripper, opts ...idem.Option) *http.Client {
	return idem.NewClient(c, append(opts, idem.WithBase(base), idem.WithBackoff(time.Millisecond, 5*time.Millisecond))...)
}

// A transportWrapper adds middleware between idem and the *http.Transport.
type transportWrapper func(http.RoundTripper) http.RoundTripper

func noWrapper(base http.RoundTripper) http.RoundTripper { return base }

func wrapWithCloning(base http.RoundTripper) http.RoundTripper { return cloningTransport{base} }

// A cloningTransport clones each request, as tracing middleware does.
type cloningTransport struct{ base http.RoundTripper }

func (c cloningTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	return c.base.RoundTrip(r.Clone(r.Context()))
}

// runRequestVariants runs test with and without a request body, on an unwrapped and a wrapped base
// transport.
func runRequestVariants(t *testing.T, test func(t *testing.T, body string, wrap transportWrapper)) {
	t.Helper()
	t.Run("body", func(t *testing.T) { test(t, payload, noWrapper) })
	t.Run("no body", func(t *testing.T) { test(t, "", noWrapper) })
	t.Run("body, wrapped", func(t *testing.T) { test(t, payload, wrapWithCloning) })
	t.Run("no body, wrapped", func(t *testing.T) { test(t, "", wrapWithCloning) })
}

func newTimeoutContext(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

// A result holds the report, status code and error of a completed call.
type result struct {
	idem.Report
	status int
	err    error
}

func sendRequest(ctx context.Context, client *http.Client, method, url string, body io.Reader) result {
	req, err := http.NewRequestWithContext(ctx, method, url, body)
	if err != nil {
		return result{err: err}
	}
	resp, err := client.Do(req)
	if err != nil {
		return result{Report: idem.Inspect(nil, err), err: err}
	}
	defer resp.Body.Close()
	_, err = io.Copy(io.Discard, resp.Body)
	return result{Report: idem.Inspect(resp, nil), status: resp.StatusCode, err: err}
}

func sendGet(ctx context.Context, client *http.Client, url string) result {
	return sendRequest(ctx, client, http.MethodGet, url, nil)
}

func sendPost(ctx context.Context, client *http.Client, url, body string) result {
	return sendRequest(ctx, client, http.MethodPost, url, strings.NewReader(body))
}

func (r result) requireSuccess(t *testing.T) {
	t.Helper()
	require.NoError(t, r.err)
	require.Equal(t, http.StatusOK, r.status)
	require.Equal(t, idem.Applied.String(), r.Outcome.String())
}

func (r result) requireUnknownOutcome(t *testing.T) {
	t.Helper()
	require.Error(t, r.err)
	require.Equal(t, idem.Unknown.String(), r.Outcome.String(), "%v", r.err)
}

// summarizeReport returns r with only Key, Attempts, Outcome and Replayed set.
func summarizeReport(r idem.Report) idem.Report {
	return idem.Report{Key: r.Key, Attempts: r.Attempts, Outcome: r.Outcome, Replayed: r.Replayed}
}
