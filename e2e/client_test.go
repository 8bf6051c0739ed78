package e2e_test

import (
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v7"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

func TestInvalidOptionsFailBeforeSending(t *testing.T) {
	server := startServer(t, http1, echoHandler)
	requireRejected := func(t *testing.T, name string, client *http.Client, opts ...idem.Option) {
		t.Helper()
		body := &closeCountingBody{Reader: strings.NewReader("payload")}
		result := doRequest(client, newRequest(idem.NewContext(t.Context(), opts...), "POST", server.URL, body))
		require.ErrorContains(t, result.err, name)
		assert.EqualValues(t, 1, body.closeCount.Load(), name)
		assert.Zero(t, server.requestCount(), name)
	}
	for name, opt := range map[string]idem.Option{
		"WithBase": idem.WithBase(nil), "WithMaxAttempts": idem.WithMaxAttempts(0), "WithBackoff": idem.WithBackoff(-1, 1),
		"WithSchedule": idem.WithSchedule[backoff.BackOff](nil), "WithDelay": idem.WithDelay(nil), "WithMaxWait": idem.WithMaxWait(-1),
		"WithAttemptTimeout": idem.WithAttemptTimeout(-1), "WithBodyLimit": idem.WithBodyLimit(-1),
		"WithBudget": idem.WithBudget(0, 0), "WithHedging": idem.WithHedging(-1), "WithRetryRule": idem.WithRetryRule(nil),
		"WithBeforeAttempt": idem.WithBeforeAttempt(nil), "WithObserver": idem.WithObserver(nil), "WithLogger": idem.WithLogger(nil),
		"WithOperation": idem.WithOperation("charge", ""), "WithFirstSent": idem.WithFirstSent(time.Time{}),
		"WithKey": idem.WithKey(" "), "WithDone": idem.WithDone(nil), "WithIdleTimeout": idem.WithIdleTimeout(-1),
		"WithReplicas": idem.WithReplicas("a.test"), "WithFallbacks": idem.WithFallbacks(), "WithTokens": idem.WithTokens("a.test", nil),
	} {
		requireRejected(t, name, server.newClient(keyed, opt))
		requireRejected(t, name, server.newClient(keyed), opt)
	}
	requireRejected(t, "WithOperation", server.newClient(keyed), idem.WithOperation())
	requireRejected(t, "WithOperation: is for one call", server.newClient(keyed, idem.WithOperation("charge")))
	requireRejected(t, "WithBudget: is for a client", server.newClient(keyed), idem.WithBudget(1, time.Second))
	requireRejected(t, "none given", server.newClient(keys.Contract{}))
	requireRejected(t, "use NoKeys", server.newClient(idem.KeysHonoredBy()))
	requireRejected(t, `host 2, "a b"`, server.newClient(idem.KeysHonoredBy("a", "a b")))
}

func TestOptionPrecedence(t *testing.T) {
	runWithFakeClock(t, "inner context overrides outer context overrides client", func(t *testing.T) {
		server := startInMemoryServer(t, injectAlways(serviceUnavailable))
		client := server.newClient(keyed, idem.WithMaxAttempts(5), idem.Option{})
		outer := idem.NewContext(t.Context(), idem.WithMaxAttempts(3), idem.WithDelay(func(idem.Attempt) time.Duration { return time.Second }))
		inner := idem.NewContext(outer, idem.WithMaxAttempts(2))

		result := doPost(inner, client, server.URL)
		assert.Equal(t, 2, result.Attempts)
		assert.Equal(t, time.Second, result.elapsed)
		assert.Equal(t, 3, doPost(outer, client, server.URL).Attempts)
		assert.Equal(t, 5, doPost(t.Context(), client, server.URL).Attempts)
	})
}

// setDefaultTransport replaces http.DefaultTransport until the test ends. The test must not be parallel.
func setDefaultTransport(t *testing.T, rt http.RoundTripper) {
	original := http.DefaultTransport
	http.DefaultTransport = rt
	t.Cleanup(func() { http.DefaultTransport = original })
}

func TestDefaultBase(t *testing.T) {
	t.Run("pools the connections of a burst", func(t *testing.T) {
		const burstSize = 200
		var arrived sync.WaitGroup
		server := startServer(t, http1, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
			arrived.Done()
			arrived.Wait()
		}))
		client := idem.NewClient(keyed)
		defer client.CloseIdleConnections()
		countConnections := func(callCount int) int {
			var wg sync.WaitGroup
			arrived.Add(callCount)
			for range callCount {
				wg.Go(func() { assert.NoError(t, doPost(t.Context(), client, server.URL).err) })
			}
			wg.Wait()
			remoteAddrs := map[string]bool{}
			for _, r := range server.requests {
				remoteAddrs[r.RemoteAddr] = true
			}
			return len(remoteAddrs)
		}
		assert.Equal(t, burstSize, countConnections(burstSize))
		assert.Less(t, countConnections(burstSize), burstSize+burstSize/4)
		previousCount := countConnections(0)
		client.CloseIdleConnections()
		assert.Equal(t, previousCount+1, countConnections(1))
	})
	t.Run("uses a DefaultTransport that is replaced later", func(t *testing.T) {
		client := idem.NewClient(keyed, shortBackoff)
		setDefaultTransport(t, idemtest.Always(idemtest.Status(418)).Transport(nil))
		doPost(t.Context(), client, "http://"+closedAddress).requireStatus(t, 418, idem.NotApplied)
	})
	t.Run("DefaultTransport may be an idem transport", func(t *testing.T) {
		server := startServer(t, http1, injectAlways(serviceUnavailable))
		setDefaultTransport(t, idem.NewClient(keyed, shortBackoff, idem.WithMaxAttempts(3)).Transport)
		doPost(t.Context(), http.DefaultClient, server.URL).requireStatus(t, 503, idem.Unknown)
		server.requireSameKey(t, 3)
		http.DefaultClient.CloseIdleConnections()
	})
}

func TestCloseIdleConnectionsIsForwardedToBase(t *testing.T) {
	server := startServer(t, http1, echoHandler)
	client := server.newClient(keyed)
	doPost(t.Context(), client, server.URL)
	client.CloseIdleConnections()
	doPost(t.Context(), client, server.URL)
	assert.EqualValues(t, 2, server.dialCount.Load())
}

func TestBaseReturnsIncompleteResponse(t *testing.T) {
	newStubClient := func(resp *http.Response) *http.Client {
		return idem.NewClient(unkeyed, idem.WithBase(roundTripperFunc(func(*http.Request) (*http.Response, error) { return resp, nil })))
	}
	doPost(t.Context(), newStubClient(&http.Response{StatusCode: http.StatusOK}), apiURL).requireStatus(t, 200, idem.Applied)
	doPost(t.Context(), newStubClient(nil), apiURL).requireError(t, idem.Unknown)
}
