package retryable_test

import (
	"context"
	"crypto/tls"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-retryablehttp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/retryable"
)

const chargesURL = "http://api.test/charges"

var serviceUnavailable = idemtest.Status(http.StatusServiceUnavailable)

func newClient(t *testing.T, h http.Handler, opts ...idem.Option) *retryablehttp.Client {
	return retryable.NewClient(idem.KeysHonoredBy("api.test"), append(opts, idem.WithBase(idemtest.InMemory(t, h)))...)
}

func TestEveryEntryPointReusesKeyAcrossAttempts(t *testing.T) {
	for name, call := range map[string]func(*retryablehttp.Client) (*http.Response, error){
		"Post": func(c *retryablehttp.Client) (*http.Response, error) {
			return c.Post(chargesURL, "", make([]byte, 2<<20))
		},
		"PostForm": func(c *retryablehttp.Client) (*http.Response, error) { return c.PostForm(chargesURL, nil) },
		"Do": func(c *retryablehttp.Client) (*http.Response, error) {
			req, _ := retryablehttp.NewRequest("PATCH", chargesURL, func() (io.Reader, error) { return io.MultiReader(strings.NewReader("x")), nil })
			return c.Do(req)
		},
		"StandardClient": func(c *retryablehttp.Client) (*http.Response, error) {
			return c.StandardClient().Post(chargesURL, "", strings.NewReader("x"))
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			api := idemtest.NewAPI(nil)
			resp, err := call(newClient(t, idemtest.Script(idemtest.LoseReply(), serviceUnavailable).Handler(api)))
			require.NoError(t, err, name)
			defer resp.Body.Close()
			assert.Equal(t, 1, api.Effects(), name)
			assert.Equal(t, 3, idem.Inspect(resp, err).Attempts, name)
		})
	}
}

func TestExhaustedRetriesReturnLastResponse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		faults := idemtest.Always(serviceUnavailable)
		resp, err := newClient(t, faults.Handler(nil), idem.WithMaxAttempts(2)).Post(chargesURL, "", nil)
		require.NoError(t, err)
		defer resp.Body.Close()
		body, _ := io.ReadAll(resp.Body)
		assert.Equal(t, "Service Unavailable", string(body))
		assert.Equal(t, 2, faults.Requests())
	})
}

func TestCheckRetryAndBackoff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		checkRetryOption := retryable.WithCheckRetry(func(ctx context.Context, resp *http.Response, err error) (bool, error) {
			if err == nil && resp.StatusCode == http.StatusPaymentRequired {
				return false, assert.AnError
			}
			shouldRetry, err := retryablehttp.DefaultRetryPolicy(ctx, resp, err)
			return shouldRetry || resp.StatusCode == http.StatusNotFound, err
		})
		backoffOption := retryable.WithBackoff(retryablehttp.DefaultBackoff, time.Second, time.Minute)
		faults := idemtest.Script(idemtest.Status(404), serviceUnavailable, idemtest.Status(409), idemtest.Pass(), idemtest.Status(402), serviceUnavailable)
		client := newClient(t, faults.Handler(idemtest.NewAPI(nil)), checkRetryOption, backoffOption)

		start := time.Now()
		resp, err := client.Post(chargesURL, "", nil)
		require.NoError(t, err)
		resp.Body.Close()
		assert.Equal(t, http.StatusCreated, resp.StatusCode)
		assert.Equal(t, (1+2+4)*time.Second, time.Since(start))

		_, err = client.Post(chargesURL, "", nil)
		require.ErrorIs(t, err, assert.AnError)

		resp, err = client.Post("http://no-keys.test", "", nil)
		require.NoError(t, err)
		resp.Body.Close()
		assert.Equal(t, http.StatusServiceUnavailable, resp.StatusCode, "CheckRetry must not retry a write without a key")
	})
}

func TestDefaultPolicyDoesNotRetryCertificateError(t *testing.T) {
	server := httptest.NewTLSServer(nil)
	defer server.Close()
	client := retryable.NewClient(idem.NoKeys(), idem.WithBase(&http.Transport{}), retryable.WithCheckRetry(retryablehttp.DefaultRetryPolicy))
	resp, err := client.Get(server.URL)
	require.ErrorAs(t, err, new(*tls.CertificateVerificationError))
	assert.Equal(t, 1, idem.Inspect(resp, err).Attempts)
}
