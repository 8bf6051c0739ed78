package retryable_test

import (
	"bytes"
	"io"
	"log"
	"net/http"
	"net/http/cookiejar"
	"reflect"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-retryablehttp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

type (
	client   = retryablehttp.Client
	postFunc func(*client) (*http.Response, error)
)

// runForEachEntryPoint runs test with a fake clock, for Client.Post and for StandardClient.
func runForEachEntryPoint(t *testing.T, test func(*testing.T, postFunc)) {
	for name, post := range map[string]postFunc{
		"Post": func(c *client) (*http.Response, error) { return c.Post(chargesURL, "", []byte("x")) },
		"StandardClient": func(c *client) (*http.Response, error) {
			standardClient := c.StandardClient()
			// As with go-retryablehttp alone, this outer client would follow a redirect that HTTPClient returns.
			standardClient.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
			return standardClient.Post(chargesURL, "", strings.NewReader("x"))
		},
	} {
		t.Run(name, func(t *testing.T) { synctest.Test(t, func(t *testing.T) { test(t, post) }) })
	}
}

type transportFunc func(*http.Request) (*http.Response, error)

func (f transportFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

func ignoreRequest(retryablehttp.Logger, *http.Request, int) {}

func TestUnsupportedAssignmentFailsCallBeforeSending(t *testing.T) {
	for name, c := range map[string]struct {
		assign         func(c *client, base http.RoundTripper)
		expectedOption string
	}{
		"RetryMax":          {func(c *client, _ http.RoundTripper) { c.RetryMax = 5 }, "idem.WithMaxAttempts"},
		"zero RetryMax":     {func(c *client, _ http.RoundTripper) { c.RetryMax = 0 }, "idem.WithMaxAttempts"},
		"zero RetryWaitMin": {func(c *client, _ http.RoundTripper) { c.RetryWaitMin = 0 }, "idem.WithBackoff"},
		"RetryWaitMax":      {func(c *client, _ http.RoundTripper) { c.RetryWaitMax = time.Second }, "idem.WithBackoff"},
		"Backoff":           {func(c *client, _ http.RoundTripper) { c.Backoff = retryablehttp.DefaultBackoff }, "retryable.WithBackoff"},
		"CheckRetry":        {func(c *client, _ http.RoundTripper) { c.CheckRetry = retryablehttp.DefaultRetryPolicy }, "retryable.WithCheckRetry"},
		"PrepareRetry": {func(c *client, _ http.RoundTripper) {
			c.PrepareRetry = func(*http.Request) error { return nil }
		}, "idem.WithBeforeAttempt"},
		"retry loop with both log fields": {func(c *client, _ http.RoundTripper) {
			c.RetryMax, c.CheckRetry, c.Logger, c.RequestLogHook = 5, retryablehttp.DefaultRetryPolicy, nil, ignoreRequest
		}, "retryable.WithCheckRetry"},
		"Transport":  {func(c *client, base http.RoundTripper) { c.HTTPClient.Transport = base }, "idem.WithBase"},
		"HTTPClient": {func(c *client, base http.RoundTripper) { c.HTTPClient = &http.Client{Transport: base} }, "idem.WithBase"},
		"wrapped Transport": {func(c *client, _ http.RoundTripper) {
			c.HTTPClient.Transport = transportFunc(c.HTTPClient.Transport.RoundTrip)
		}, "idem.WithBase"},
		"Transport and Logger": {func(c *client, base http.RoundTripper) { c.HTTPClient.Transport, c.Logger = base, nil }, "idem.WithBase"},
		"Transport and RequestLogHook": {func(c *client, base http.RoundTripper) {
			c.HTTPClient.Transport, c.RequestLogHook = base, ignoreRequest
		}, "idem.WithBase"},
	} {
		t.Run(name, func(t *testing.T) {
			runForEachEntryPoint(t, func(t *testing.T, post postFunc) {
				faults := idemtest.Script()
				handler := faults.Handler(idemtest.NewAPI(nil))
				retryClient := newClient(t, handler)
				resp, err := post(retryClient) // an assignment after the first call is detected too
				require.NoError(t, err)
				resp.Body.Close()

				c.assign(retryClient, idemtest.InMemory(t, handler))
				var calls sync.WaitGroup
				for range 4 {
					calls.Go(func() {
						resp, err := post(retryClient)
						assert.Equal(t, idem.NotApplied, idem.Inspect(resp, err).Outcome)
						assert.ErrorContains(t, err, c.expectedOption)
					})
				}
				calls.Wait()

				assert.Equal(t, 1, faults.Requests())
			})
		})
	}
}

func TestAssignedHTTPClientIsNotModified(t *testing.T) {
	base := idemtest.InMemory(t, idemtest.NewAPI(nil))
	retryClient, sharedClient := newClient(t, idemtest.NewAPI(nil)), &http.Client{Transport: base}
	retryClient.HTTPClient = sharedClient

	_, err := retryClient.Post(chargesURL, "", nil)

	require.Error(t, err)
	assert.Same(t, base, sharedClient.Transport)
}

func TestUndetectableReplacementIsLoggedAndNeverRetried(t *testing.T) {
	runForEachEntryPoint(t, func(t *testing.T, post postFunc) {
		var output bytes.Buffer
		defer log.SetOutput(log.Writer())
		log.SetOutput(&output)
		faults := idemtest.Script(idemtest.LoseReply())
		retryClient := newClient(t, idemtest.NewAPI(nil))
		retryClient.Logger, retryClient.RequestLogHook, retryClient.RetryMax = nil, ignoreRequest, 5
		retryClient.HTTPClient.Transport = idemtest.InMemory(t, faults.Handler(idemtest.NewAPI(nil)))

		_, err := post(retryClient)
		require.Error(t, err)
		resp, err := post(retryClient)
		require.NoError(t, err, "an applied write must not be reported as a failure")
		resp.Body.Close()

		assert.Equal(t, 2, faults.Requests())
		assert.Equal(t, 1, strings.Count(output.String(), "idem.WithBase"))
	})
}

func TestRetryLoopCannotResendWithoutIdem(t *testing.T) {
	runForEachEntryPoint(t, func(t *testing.T, post postFunc) {
		faults := idemtest.Script(idemtest.LoseReply())
		retryClient := newClient(t, idemtest.NewAPI(nil))
		retryClient.Logger, retryClient.RequestLogHook = nil, ignoreRequest
		retryClient.RetryMax, retryClient.CheckRetry = 5, retryablehttp.DefaultRetryPolicy
		retryClient.HTTPClient.Transport = idemtest.InMemory(t, faults.Handler(idemtest.NewAPI(nil)))

		resp, err := post(retryClient)

		require.ErrorContains(t, err, "idem.WithBase")
		assert.Equal(t, idem.Unknown, idem.Inspect(resp, err).Outcome)
		assert.Equal(t, 1, faults.Requests())
	})
}

func TestErrorHandlerReceivesResponseAfterLastAttempt(t *testing.T) {
	runForEachEntryPoint(t, func(t *testing.T, post postFunc) {
		faults := idemtest.Script(serviceUnavailable, serviceUnavailable, idemtest.Status(http.StatusBadRequest), serviceUnavailable, serviceUnavailable)
		retryClient := newClient(t, faults.Handler(nil), idem.WithMaxAttempts(2))
		retryClient.ErrorHandler = func(resp *http.Response, _ error, _ int) (*http.Response, error) {
			defer resp.Body.Close()
			assert.Equal(t, http.StatusServiceUnavailable, resp.StatusCode)
			return nil, assert.AnError
		}

		_, err := post(retryClient)
		require.ErrorIs(t, err, assert.AnError)

		resp, err := post(retryClient)
		require.NoError(t, err, "status 400 is not retryable, so ErrorHandler is not called")
		resp.Body.Close()

		retryClient.ErrorHandler = nil
		_, err = post(retryClient)
		require.ErrorContains(t, err, "giving up")
		assert.Equal(t, 5, faults.Requests())
	})
}

func TestLogFieldsRunOncePerCall(t *testing.T) {
	runForEachEntryPoint(t, func(t *testing.T, post postFunc) {
		var output bytes.Buffer
		api := idemtest.NewAPI(nil)
		retryClient := newClient(t, idemtest.Script(idemtest.LoseReply()).Handler(api))
		retryClient.Logger = log.New(&output, "", 0)
		retryClient.RequestLogHook = func(logger retryablehttp.Logger, _ *http.Request, _ int) { logger.Printf("request") }
		retryClient.ResponseLogHook = func(logger retryablehttp.Logger, resp *http.Response) { logger.Printf("%d", resp.StatusCode) }

		resp, err := post(retryClient)

		require.NoError(t, err)
		resp.Body.Close()
		assert.Equal(t, "[DEBUG] POST "+chargesURL+"\nrequest\n201\n", output.String())
		assert.Equal(t, 1, api.Effects())
	})
}

func TestHTTPClientFieldsTakeEffect(t *testing.T) {
	runForEachEntryPoint(t, func(t *testing.T, post postFunc) {
		retryClient := newClient(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			if len(r.Cookies()) > 0 {
				<-r.Context().Done()
			}
			http.SetCookie(w, &http.Cookie{Name: "session", Value: "1"})
			http.Redirect(w, r, "/result", http.StatusSeeOther)
		}))
		jar, err := cookiejar.New(nil)
		require.NoError(t, err)
		retryClient.HTTPClient = &http.Client{
			Transport: retryClient.HTTPClient.Transport, Jar: jar, Timeout: time.Second,
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		}

		resp, err := post(retryClient)
		require.NoError(t, err)
		resp.Body.Close()
		assert.Equal(t, http.StatusSeeOther, resp.StatusCode)

		start := time.Now()
		_, err = post(retryClient)
		require.Error(t, err)
		assert.Equal(t, time.Second, time.Since(start))
	})
}

// A field added by a later go-retryablehttp must be supported or rejected, and tested above.
func TestEveryExportedFieldIsCovered(t *testing.T) {
	var names []string
	for field := range reflect.TypeFor[client]().Fields() {
		if field.IsExported() {
			names = append(names, field.Name)
		}
	}
	assert.ElementsMatch(t, []string{
		"HTTPClient", "Logger", "RetryWaitMin", "RetryWaitMax", "RetryMax", "RequestLogHook", "ResponseLogHook",
		"CheckRetry", "Backoff", "ErrorHandler", "PrepareRetry",
	}, names)
}
