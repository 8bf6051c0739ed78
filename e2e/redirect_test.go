package e2e_test

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

func TestRedirectPreservesKeyAndIndeterminateOutcome(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		server := startServer(t, proto, injectFaults(newRedirectFault(307, "/b"), newRedirectFault(308, "/c"), dropResponse))
		result := doPost(t.Context(), server.newClient(keyed), server.URL)
		assert.Equal(t, "payload", result.body)
		assert.Equal(t, idem.Report{Key: server.requireSameKey(t, 4), Attempts: 4, Outcome: idem.Applied}, summarizeReport(result.Report))

		server = startServer(t, proto, injectFaults(dropResponse, newRedirectFault(307, "/b"), idemtest.Status(400)))
		doPost(t.Context(), server.newClient(keyed), server.URL).requireStatus(t, 400, idem.Unknown)

		server = startServer(t, proto, injectFaults(newRedirectFault(307, "/b"), idemtest.Status(400)))
		doPost(t.Context(), server.newClient(keyed), server.URL).requireStatus(t, 400, idem.NotApplied)
	})
}

func TestRedirectToOriginOutsideContract(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		for _, callerKey := range []string{"", "caller-key"} {
			unlistedServer := startServer(t, proto, injectFaults(passThrough, dropResponse))
			listedServer := startServer(t, proto, injectAlways(newRedirectFault(307, unlistedServer.URL)))
			client := listedServer.newClient(idem.KeysHonoredBy(listedServer.URL))
			doGet(t.Context(), client, unlistedServer.URL) // net/http retries transparently only on a reused connection

			result := doPost(t.Context(), client, listedServer.URL, keyHeader, callerKey)
			result.requireError(t, idem.Unknown)
			assert.Equal(t, listedServer.requireSameKey(t, 1), result.Key)
			assert.Equal(t, []string{"", callerKey}, unlistedServer.headerValues(keyHeader))
		}

		unlistedServer := startServer(t, proto, echoHandler)
		listedServer := startServer(t, proto, injectFaults(dropResponse, newRedirectFault(307, unlistedServer.URL)))
		doPost(t.Context(), listedServer.newClient(idem.KeysHonoredBy(listedServer.URL)), listedServer.URL).requireError(t, idem.Unknown)
		assert.Zero(t, unlistedServer.requestCount(), "an indeterminate write must not reach an origin outside the contract")
	})
}

func TestCallerCanStopAtARedirect(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		server := startServer(t, proto, injectFaults(newRedirectFault(302, "/b")))
		client := server.newClient(keyed)
		client.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
		doPost(t.Context(), client, server.URL).requireStatus(t, 302, idem.Unknown)
	})
}

func TestRedirectedGetDoesNotDetermineWriteOutcome(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		server := startServer(t, proto, injectFaults(newRedirectFault(303, "http://"+closedAddress)))
		result := doPost(t.Context(), server.newClient(keyed), server.URL)
		result.requireError(t, idem.Unknown)
		assert.Equal(t, server.requireSameKey(t, 1), result.Key)

		server = startServer(t, proto, injectFaults(newRedirectFault(303, "/login")))
		doPost(t.Context(), server.newClient(keyed), server.URL).requireStatus(t, 200, idem.Unknown)

		server = startServer(t, proto, injectFaults(newRedirectFault(301, "/b"), newRedirectFault(302, "/c")))
		doPost(t.Context(), server.newClient(keyed), server.URL).requireStatus(t, 200, idem.Unknown)
		assert.Equal(t, []string{"", ""}, server.headerValues(keyHeader)[1:])

		server = startServer(t, proto, injectFaults(newRedirectFault(301, "/b")))
		doGet(t.Context(), server.newClient(keyed), server.URL).requireStatus(t, 200, idem.Applied)
	})
}

func TestInspectReturnsZeroReportForUnrelatedCall(t *testing.T) {
	server := startServer(t, http1, echoHandler)
	assert.Zero(t, idem.Inspect(nil, nil))
	assert.Zero(t, idem.Inspect(&http.Response{}, assert.AnError))

	resp, err := server.newClient(keyed).Post(server.URL, "", strings.NewReader("payload"))
	require.NoError(t, err)
	resp.Body.Close()
	require.NoError(t, resp.Request.Context().Err(), "the context outlives the body, as with net/http")
	assert.Zero(t, doPost(resp.Request.Context(), &http.Client{Transport: server.base}, server.URL).Report)
}

func TestIndeterminateWriteChangesOriginOnlyAmongReplicas(t *testing.T) {
	for _, method := range []string{"POST", "PATCH", "PUT", "DELETE"} {
		for _, status := range []int{307, 308} {
			runWithFakeClock(t, fmt.Sprint(method, status), func(t *testing.T) {
				for _, contract := range []keys.Contract{keyed, idem.KeysHonoredBy(urlA, urlB)} {
					for _, failure := range []idemtest.Fault{dropResponse, idemtest.StatusAfterEffect(502)} {
						server := startOrigins(t, injectFaults(failure, newRedirectFault(status, urlB)))
						result := doRequest(server.newClient(contract), newRequest(t.Context(), method, urlA, nil))
						result.requireError(t, idem.Unknown)
						assert.Equal(t, "aa", server.hostSequence())
						assert.Equal(t, []string{urlA, server.requireSameKey(t, 2)}, []string{result.Origin, result.Key})
					}
					server := startOrigins(t, injectFaults(newRedirectFault(307, "/new"), dropResponse, newRedirectFault(status, urlB)))
					doRequest(server.newClient(contract, idem.WithReplicas(urlA, urlB)), newRequest(t.Context(), method, urlA, nil)).requireStatus(t, 200, idem.Applied)
				}
			})
		}
	}
}

func TestRedirectToAFailedLeader(t *testing.T) {
	for _, method := range []string{"GET", "POST"} {
		for _, newLeader := range []string{"b.test", "c.test", "none"} {
			runWithFakeClock(t, method+" "+newLeader, func(t *testing.T) {
				var leader atomic.Value
				leader.Store("b.test")
				api := idemtest.NewAPI(nil)
				node := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					if r.Host == leader.Load() {
						api.ServeHTTP(w, r)
					} else {
						http.Redirect(w, r, fmt.Sprint("http://", leader.Load(), r.URL.Path), http.StatusTemporaryRedirect)
					}
				})
				server := startOrigins(t, node, node, node)
				server.refusedHosts.Store("b.test", true)
				if newLeader != "none" {
					time.AfterFunc(3*time.Second, func() {
						leader.Store(newLeader)
						server.refusedHosts.Delete(newLeader)
					})
				}
				result := doRequest(server.newClientWithDefaults(unkeyed, replicas), newRequest(t.Context(), method, urlA+"/orders", nil))
				if newLeader == "none" {
					result.requireError(t, idem.NotApplied)
					assert.LessOrEqual(t, result.Attempts, 11)
					return
				}
				result.requireStatus(t, 201, idem.Applied)
				assert.Equal(t, map[string]int{"POST": 1}[method], api.Effects())
			})
		}
	}
}

func TestInvalidLocationPreservesReport(t *testing.T) {
	for status, expected := range map[int]idem.Outcome{307: idem.NotApplied, 303: idem.Unknown} {
		server := startServer(t, http1, injectAlways(newRedirectFault(status, "/%zz?secret")))
		result := doPost(t.Context(), server.newClient(keyed), server.URL)
		result.requireError(t, expected)
		assert.Equal(t, server.requireSameKey(t, 1), result.Key)
		require.ErrorContains(t, result.err, "invalid Location")
		assert.NotContains(t, result.err.Error(), "secret")
	}
}
