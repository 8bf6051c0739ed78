package e2e_test

import (
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

func newURLRewriter(server *testServer) func(*http.Request) {
	return func(r *http.Request) {
		r.URL, _ = url.Parse(server.URL)
		r.Host = ""
	}
}

func TestHookRewritesOrigin(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		for _, fault := range []idemtest.Fault{dropResponse, idemtest.StatusAfterEffect(502)} {
			serverA, serverB := startServer(t, proto, injectAlways(fault)), startServer(t, proto, echoHandler)
			for _, contract := range []keys.Contract{idem.KeysHonoredBy(serverA.URL), idem.KeysHonoredBy(serverA.URL, serverB.URL), keyed} {
				result := doPost(t.Context(), serverA.newClient(contract, newHookFromAttempt(2, newURLRewriter(serverB))), serverA.URL)
				assert.Equal(t, idem.Report{Key: result.Key, Attempts: 1}, summarizeReport(result.Report))
				assert.Zero(t, serverB.requestCount(), "an indeterminate write must not change origin")
			}
		}
	})
	t.Run("to an origin outside the contract, on the first attempt", func(t *testing.T) {
		serverB := startServer(t, http1, injectFaults(dropResponse))
		var hosts []string
		observer := idem.WithObserver(func(serverA idem.Attempt) { hosts = append(hosts, "http://"+serverA.Request.URL.Host) })
		result := doPost(t.Context(), serverB.newClient(idem.KeysHonoredBy("api.test"), newHookFromAttempt(1, newURLRewriter(serverB)), observer), apiURL)
		assert.Equal(t, idem.Report{Attempts: 1}, summarizeReport(result.Report))
		assert.Equal(t, []string{""}, serverB.headerValues(keyHeader))
		assert.Equal(t, []string{serverB.URL}, hosts)
	})
	t.Run("to an origin inside the contract", func(t *testing.T) {
		serverB := startServer(t, http1, injectFaults(dropResponse))
		doPost(t.Context(), serverB.newClient(idem.KeysHonoredBy(serverB.URL), newHookFromAttempt(1, newURLRewriter(serverB))), apiURL).requireStatus(t, 200, idem.Applied)
		serverB.requireSameKey(t, 2)
	})
	t.Run("after a rejection", func(t *testing.T) {
		serverA, serverB := startServer(t, http1, injectAlways(idemtest.Status(429))), startServer(t, http1, echoHandler)
		doPost(t.Context(), serverA.newClient(idem.KeysHonoredBy(serverA.URL), newHookFromAttempt(2, newURLRewriter(serverB))), serverA.URL).requireStatus(t, 200, idem.Applied)
	})
	runWithFakeClock(t, "for a hedged request while the first is in flight", func(t *testing.T) {
		server := startInMemoryServer(t, respondAfter(time.Minute))
		rewriteHost := newHookFromAttempt(2, func(r *http.Request) { r.URL.Host = "other.test" })
		doPost(t.Context(), server.newClient(idem.KeysHonoredBy("api.test"), rewriteHost), server.URL).requireStatus(t, 201, idem.Applied)
		assert.Equal(t, 1, server.requestCount())
	})
	runWithFakeClock(t, "throttling uses the rewritten origin", func(t *testing.T) {
		server := startInMemoryServer(t, injectAlways(serviceUnavailable))
		client := server.newClient(keyed, idem.WithFailFast(), idem.WithMaxAttempts(1))
		rewritingCtx := idem.NewContext(t.Context(), newHookFromAttempt(1, func(r *http.Request) { r.URL.Host = "other.test" }))
		for range 20 {
			doPost(rewritingCtx, client, apiURL)
		}
		require.ErrorIs(t, doPost(rewritingCtx, client, apiURL).err, idem.ErrHostDown)
		doPost(t.Context(), client, apiURL).requireStatus(t, 503, idem.Unknown)
	})
}

func TestHookSecretsAreNotSentCrossOrigin(t *testing.T) {
	addSecrets := newHookFromAttempt(1, func(r *http.Request) {
		r.Header.Set("Authorization", "secret")
		r.Header.Set("X-Api-Key", "secret")
		r.Header.Add("Accept", "secret")
		r.URL.RawQuery += "&secret"
		r.Host = "secret.test"
	})
	for _, tc := range []struct {
		from, to     string
		keepsSecrets bool
	}{
		{"https://api.test", "/moved", true},
		{"https://api.test", "https://API.test:443/moved", true},
		{"http://api.test", "https://api.test", true},
		{"https://api.test", "http://api.test", false},
		{"https://api.test", "https://api.test:8443", false},
		{"https://api.test", "https://files.api.test", false},
		{"https://api.test", "https://other.test", false},
	} {
		for _, status := range []int{302, 307} {
			runWithFakeClock(t, fmt.Sprint(tc.from, " ", status, " ", tc.to), func(t *testing.T) {
				server := startInMemoryServer(t, injectFaults(newRedirectFault(status, tc.to), newRedirectFault(status, tc.to)))
				doPost(t.Context(), server.newClient(keyed, addSecrets), tc.from, "Accept", "text/plain")
				require.Equal(t, 3, server.requestCount())
				for _, r := range server.requests[1:] {
					r.Header.Del("Referer")
					assert.Equal(t, "text/plain", r.Header.Get("Accept"))
					assert.Equal(t, map[bool]int{true: 5}[tc.keepsSecrets], strings.Count(fmt.Sprint(r.Host, r.URL, r.Header), "secret"))
				}
			})
		}
	}
}
