package e2e_test

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

func TestOriginNormalizationAndValidation(t *testing.T) {
	runWithFakeClock(t, "case, spaces and default ports are normalized", func(t *testing.T) {
		server := startOrigins(t, injectAlways(serviceUnavailable))
		result := doGet(t.Context(), server.newClient(unkeyed, idem.WithReplicas(" HTTP://A.Test:80/ ", "http://B.test/")), "http://a.TEST:80/x?y=1")
		result.requireStatus(t, 200, idem.Applied)
		assert.Equal(t, urlB, result.Origin)
		assert.Equal(t, "b.test/x?y=1", server.requests[1].Host+server.requests[1].RequestURI)
	})
	for expected, opts := range map[string][]idem.Option{
		`origin "http://a.test/v1" has a path`:    {idem.WithReplicas(urlA+"/v1", urlB)},
		`origin "http://b.test" is in two groups`: {idem.WithReplicas(urlA, urlB), idem.WithFallbacks("http://B.test:80", urlC)},
		`origin "https://a.test" is listed twice`: {idem.WithReplicas("a.test", "https://a.test:443")},
		`"ftp://a.test" is not an origin`:         {idem.WithFallbacks("ftp://a.test", urlB)},
		`"a.test,b.test" is not an origin`:        {idem.WithFallbacks("a.test,b.test")},
		"must contain no credentials":             {idem.WithFallbacks("http://user:secret@a.test", urlB)},
		"need at least two":                       {idem.WithFallbacks(urlB)},
	} {
		err := idem.Validate(keyed, opts...)
		require.ErrorContains(t, err, expected)
		assert.NotContains(t, err.Error(), "secret")
	}
	require.NoError(t, idem.Validate(keyed, replicas))
	require.ErrorContains(t, idem.Validate(idem.KeysHonoredBy()), "no hosts")
}

func TestDownloadAcrossOrigins(t *testing.T) {
	serveTaggedFile := func(data []byte) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("ETag", `"1"`)
			http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(data))
		})
	}
	data := generateBytes(1, 100_000)
	abortThenFail := func() http.Handler {
		return serveInSequence(idemtest.Always(idemtest.CutBody(5000)).Handler(serveTaggedFile(data)), injectAlways(serviceUnavailable))
	}
	runWithFakeClock(t, "resumes from a replica", func(t *testing.T) {
		server := startOrigins(t, abortThenFail(), serveTaggedFile(data))
		doGet(t.Context(), server.newClient(unkeyed, replicas), urlA).requireBody(t, data)
		assert.Equal(t, []string{"", "bytes=5000-", "bytes=5000-"}, server.headerValues("Range"))
	})
	runWithFakeClock(t, "a fallback must return identical bytes", func(t *testing.T) {
		doGet(t.Context(), startOrigins(t, abortThenFail(), serveTaggedFile(data)).newClient(unkeyed, fallbacks), urlA).requireBody(t, data)
		result := doGet(t.Context(), startOrigins(t, abortThenFail(), serveTaggedFile(generateBytes(2, len(data)))).newClient(unkeyed, fallbacks), urlA)
		require.ErrorContains(t, result.readErr, "does not continue")
		assert.Equal(t, string(data[:5000]), result.body)
	})
}

func TestRedirectsInOriginGroup(t *testing.T) {
	group := idem.WithFallbacks(urlA, urlB)
	runWithFakeClock(t, "an indeterminate write is not redirected to a fallback, and reports its origin", func(t *testing.T) {
		server := startOrigins(t, injectFaults(dropResponse, newRedirectFault(307, urlB+"/pay")))
		result := doPost(t.Context(), server.newClient(keyed, group), urlA+"/pay")
		result.requireError(t, idem.Unknown)
		assert.Equal(t, urlA, result.Origin)
		assert.Equal(t, "aa", server.hostSequence())
	})
	runWithFakeClock(t, "an indeterminate write is not redirected into the group", func(t *testing.T) {
		server := startOrigins(t, echoHandler, echoHandler, injectFaults(dropResponse, newRedirectFault(307, urlA)))
		server.refusedHosts.Store("a.test", true)
		doPost(t.Context(), server.newClient(keyed, group), urlC).requireError(t, idem.Unknown)
		assert.Equal(t, "cc", server.hostSequence())
	})
	runWithFakeClock(t, "a named write is not redirected to a fallback", func(t *testing.T) {
		server := startOrigins(t, injectAlways(newRedirectFault(307, urlB)))
		doPost(idem.NewContext(t.Context(), idem.WithOperation("pay")), server.newClient(keyed, group), urlA).requireError(t, idem.Unknown)
		assert.Equal(t, "a", server.hostSequence())
	})
	runWithFakeClock(t, "Origin is that of the write after a 303 or a client timeout", func(t *testing.T) {
		server := startOrigins(t, echoHandler, injectFaults(newRedirectFault(303, urlC), stallForever))
		server.refusedHosts.Store("a.test", true)
		client := server.newClient(keyed, group)
		client.Timeout = 5 * time.Second
		assert.Equal(t, urlB, doPost(t.Context(), client, urlA).Origin)
		assert.Equal(t, urlB, doPost(t.Context(), client, urlA).Origin)
	})
	runWithFakeClock(t, "a redirect to the leader is followed", func(t *testing.T) {
		server := startOrigins(t, injectAlways(newRedirectFault(307, urlB+"/pay")), injectFaults(serviceUnavailable, serviceUnavailable, serviceUnavailable))
		doPost(t.Context(), server.newClient(keyed, idem.WithReplicas(urlA, urlB)), urlA+"/pay").requireStatus(t, 200, idem.Applied)
		assert.Equal(t, "abababab", server.hostSequence(), "each retry starts at the first origin, in case the leader has changed")
	})
	runWithFakeClock(t, "a replica's redirect to itself keeps the credentials", func(t *testing.T) {
		server := startOrigins(t, injectAlways(serviceUnavailable), injectFaults(newRedirectFault(307, urlB+"/v2?x=1")))
		doPost(t.Context(), server.newClient(keyed, replicas), urlA, "Authorization", "caller-token")
		assert.Equal(t, "abb", server.hostSequence())
		assert.Equal(t, "caller-token /v2?x=1", server.headerValues("Authorization")[2]+" "+server.requests[2].RequestURI)
	})
}

func TestSlowAndUnresponsiveOrigins(t *testing.T) {
	group := idem.WithReplicas(urlA, urlB)
	runWithFakeClock(t, "an unreachable replica does not consume attempts", func(t *testing.T) {
		server := startOrigins(t, injectFaults(stallForever))
		server.refusedHosts.Store("b.test", true)
		doPost(newTimeoutContext(t, 2*time.Minute), server.newClientWithDefaults(keyed, group), urlA).requireStatus(t, 200, idem.Applied)

		server = startOrigins(t, serveInSequence(idemtest.Always(idemtest.Stall(20*time.Second)).Handler(injectAlways(serviceUnavailable)), echoHandler))
		server.refusedHosts.Store("b.test", true)
		doPost(t.Context(), server.newClientWithDefaults(keyed, group, idem.WithMaxAttempts(3)), urlA).requireStatus(t, 200, idem.Applied)
	})
	runWithFakeClock(t, "a 404 from a fallback does not override a slow response", func(t *testing.T) {
		server := startOrigins(t, respondAfter(5*time.Second), injectAlways(idemtest.Status(404)))
		assert.Equal(t, urlA, doGet(t.Context(), server.newClient(unkeyed, idem.WithFallbacks(urlA, urlB)), urlA).Origin)
	})
	runWithFakeClock(t, "many slow calls are not judged by the latency of another path", func(t *testing.T) {
		mux := http.NewServeMux()
		mux.Handle("/status", respondAfter(20*time.Millisecond))
		mux.Handle("/reports", respondAfter(2*time.Second))
		client := startOrigins(t, mux, injectAlways(idemtest.Status(404))).newClient(unkeyed, fallbacks)
		doGet(t.Context(), client, urlA+"/status")
		var calls sync.WaitGroup
		for range 20 {
			calls.Go(func() { assert.Equal(t, 201, doGet(t.Context(), client, urlA+"/reports").status) })
		}
		calls.Wait()
	})
	runWithFakeClock(t, "reads of new paths leave an unresponsive replica", func(t *testing.T) {
		client := startOrigins(t, serveInSequence(echoHandler, injectAlways(stallForever))).newClient(unkeyed, group)
		doGet(t.Context(), client, urlA)
		var calls sync.WaitGroup
		for _, name := range "abcdefghijklmnopqrst" {
			calls.Go(func() {
				assert.Equal(t, 200, doGet(newTimeoutContext(t, 2*time.Second), client, urlA+"/"+string(name)).status)
			})
		}
		calls.Wait()
	})
	runWithFakeClock(t, "a call leaves the rate limiter of one replica for another", func(t *testing.T) {
		client := startOrigins(t, injectAlways(newRetryAfterFault(429, "60"))).newClient(keyed, group, idem.WithThrottleKey("account"))
		for range 3 {
			assert.Less(t, doPost(t.Context(), client, urlA).elapsed, time.Second)
		}
	})
	runWithFakeClock(t, "a few slow calls do not trigger failover of writes", func(t *testing.T) {
		server := startOrigins(t, respondAfter(10*time.Second))
		client := server.newClient(unkeyed, fallbacks)
		var calls sync.WaitGroup
		for _, delay := range []time.Duration{0, 0, 5 * time.Second, 0} {
			calls.Go(func() { doPost(t.Context(), client, urlA) })
			time.Sleep(delay)
		}
		calls.Wait()
		assert.Equal(t, "aaaa", server.hostSequence())
	})
	runWithFakeClock(t, "an unkeyed write fails over from a stalled dial", func(t *testing.T) {
		server := startOrigins(t)
		dial := server.base.DialContext
		server.base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			if addr == "a.test:80" {
				<-t.Context().Done()
				return nil, assert.AnError
			}
			return dial(ctx, network, addr)
		}
		client := server.newClientWithDefaults(unkeyed, fallbacks)
		doPost(newTimeoutContext(t, 5*time.Second), client, urlA).requireStatus(t, 200, idem.Applied)
		result := doPost(idem.NewContext(newTimeoutContext(t, 5*time.Second), idem.WithSafeToRepeat()), client, urlA)
		assert.Equal(t, 1, result.Attempts, "a write that cannot fail over keeps waiting for the dial")
	})
	runWithFakeClock(t, "Retry-After applies when a hook restores the first origin", func(t *testing.T) {
		server := startOrigins(t, injectFaults(newRetryAfterFault(503, "20")))
		pinHost := idem.WithBeforeAttempt(func(r *http.Request) error { r.URL.Host = "a.test"; return nil })
		assert.GreaterOrEqual(t, doGet(t.Context(), server.newClient(unkeyed, group, pinHost), urlA).elapsed, 20*time.Second)
	})
}

func TestExpiredSignedURLInOriginGroup(t *testing.T) {
	for name, tc := range map[string]struct {
		linkOrigin    string
		isPrimaryDown bool
	}{"relative, after a failover": {"", true}, "absolute, after a failover": {urlB, true}, "at another origin": {urlB, false}} {
		runWithFakeClock(t, name, func(t *testing.T) {
			data := generateBytes(1, 90_000)
			var linkID atomic.Int64
			truncatingHandler := idemtest.Script(idemtest.CutBody(30_000)).Handler(serveFile(data, `"v1"`))
			handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				switch r.URL.Path {
				case "/file":
					http.Redirect(w, r, fmt.Sprint(tc.linkOrigin, "/link/", linkID.Load()), http.StatusFound)
				case fmt.Sprint("/link/", linkID.Load()):
					linkID.Add(1) // each signed URL is valid for one request
					truncatingHandler.ServeHTTP(w, r)
				default:
					w.WriteHeader(http.StatusForbidden)
				}
			})
			server := startOrigins(t, handler, handler)
			if tc.isPrimaryDown {
				server.refusedHosts.Store("a.test", true)
			}
			doGet(t.Context(), server.newClient(keyed, idem.WithReplicas(urlA, urlB)), urlA+"/file").requireBody(t, data)
		})
	}
}

func TestIndeterminateWriteDoesNotReachFallbackViaRedirectChain(t *testing.T) {
	runWithFakeClock(t, "indeterminate write", func(t *testing.T) {
		a, b := idemtest.NewAPI(nil), idemtest.NewAPI(nil)
		server := startOrigins(t, idemtest.Script(dropResponse, newRedirectFault(307, urlC)).Handler(a), b, injectAlways(newRedirectFault(307, urlB)))
		doPost(t.Context(), server.newClient(keyed, idem.WithFallbacks(urlA, urlB)), urlA)
		assert.Equal(t, 1, a.Effects()+b.Effects(), server.hostSequence())
	})
}
