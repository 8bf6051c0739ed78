package e2e_test

import (
	"context"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

func TestWithKey(t *testing.T) {
	newNestedContext := func(t *testing.T, opts ...idem.Option) context.Context {
		ctx := t.Context()
		for _, opt := range opts {
			ctx = idem.NewContext(ctx, opt)
		}
		return ctx
	}
	runWithFakeClock(t, "is sent in the contract's header on every attempt", func(t *testing.T) {
		server := startInMemoryServer(t, injectFaults(dropResponse))
		client := server.newClient(keys.Custom(keys.API{Hosts: []string{"*"}, Header: "Request-Id", Quoted: true}))
		doPost(newNestedContext(t, idem.WithKey(` a"b `)), client, server.URL, "Request-Id", "sdk-key").requireStatus(t, 200, idem.Applied)
		doPost(newNestedContext(t, idem.WithKey(`"quoted"`)), client, server.URL)
		assert.Equal(t, []string{`"a\"b"`, `"a\"b"`, `"quoted"`}, server.headerValues("Request-Id"))
	})
	runWithFakeClock(t, "a key in Idempotency-Key is copied to the contract's header", func(t *testing.T) {
		server := startInMemoryServer(t, echoHandler)
		doPost(t.Context(), server.newClient(keys.Custom(keys.API{Hosts: []string{"*"}, Header: "Request-Id"})), server.URL, keyHeader, "k")
		assert.Equal(t, []string{"k"}, server.headerValues("Request-Id"))
	})
	runWithFakeClock(t, "the innermost option takes precedence", func(t *testing.T) {
		server := startInMemoryServer(t, echoHandler)
		order, key, pay := idem.WithOperation("order"), idem.WithKey("k"), idem.WithOperation("pay")
		doPost(newNestedContext(t, order, key, shortBackoff), server.newClient(keyed), server.URL)
		doPost(newNestedContext(t, order, key, pay), server.newClient(keyed), server.URL)
		doPost(idem.NewContext(t.Context(), key, pay), server.newClient(keyed), server.URL)
		assert.Equal(t, []string{"k", keys.Derive("order", "k", "pay"), keys.Derive("k", "pay")}, server.headerValues(keyHeader))
	})
	runWithFakeClock(t, "cannot be reused for a different write", func(t *testing.T) {
		server, ctx := startInMemoryServer(t, echoHandler), newNestedContext(t, idem.WithKey("k"))
		doPost(ctx, server.newClient(keyed), server.URL)
		require.ErrorIs(t, doPost(ctx, server.newClient(keyed), server.URL+"/other").err, idem.ErrOperationReused)
	})
	runWithFakeClock(t, "an invalid key fails before sending", func(t *testing.T) {
		server := startInMemoryServer(t, echoHandler)
		client, maxLengthKey := server.newClient(keys.Custom(keys.API{Hosts: []string{"*"}, MaxKeyLength: 40})), strings.Repeat("k", 40)
		for key, expected := range map[string]string{maxLengthKey + "k": "limit of 40 bytes", "a\r\nb: c": "byte 2", "né": "byte 2", "": "blank"} {
			result := doPost(newNestedContext(t, idem.WithKey(key)), client, server.URL)
			result.requireError(t, idem.NotApplied)
			require.ErrorContains(t, result.err, expected)
			assert.Equal(t, idem.ReasonInvalid, result.Reason)
		}
		require.ErrorContains(t, doPost(t.Context(), client, server.URL, keyHeader, maxLengthKey+"k").err, "longer than")
		require.ErrorContains(t, doPost(newNestedContext(t, idem.WithKey("k")), server.newClient(unkeyed), server.URL).err, "the contract lists its server")
		assert.Zero(t, server.requestCount())
		doPost(newNestedContext(t, idem.WithKey(maxLengthKey)), client, server.URL).requireStatus(t, 200, idem.Applied)
	})
}

func TestFirstRun(t *testing.T) {
	firstRun := idem.WithFirstRun()
	runWithFakeClock(t, "applies once for each key", func(t *testing.T) {
		server := startInMemoryServer(t, injectAlways(idemtest.Status(400)))
		client, ctx := server.newClient(keyed), idem.NewContext(t.Context(), firstRun)
		doPost(t.Context(), client, server.URL, keyHeader, "a").requireStatus(t, 400, idem.Unknown)
		doPost(ctx, client, server.URL, keyHeader, "a").requireStatus(t, 400, idem.NotApplied)
		doPost(ctx, client, server.URL, keyHeader, "b").requireStatus(t, 400, idem.NotApplied)
		doPost(ctx, client, server.URL, keyHeader, "a").requireStatus(t, 400, idem.Unknown)
		doPost(idem.NewContext(ctx, idem.WithOperation("pay")), client, server.URL).requireStatus(t, 400, idem.NotApplied)
		doPost(idem.NewContext(t.Context(), firstRun, idem.WithKey("a")), client, server.URL).requireStatus(t, 400, idem.NotApplied)
	})
	runWithFakeClock(t, "uses the key in the contract's header", func(t *testing.T) {
		server, ctx := startInMemoryServer(t, injectAlways(idemtest.Status(400))), idem.NewContext(t.Context(), firstRun)
		client := server.newClient(keys.Custom(keys.API{Hosts: []string{"*"}, Header: "Request-Id"}))
		doPost(ctx, client, server.URL, "Request-Id", "a", keyHeader, "y").requireStatus(t, 400, idem.NotApplied)
		doPost(ctx, client, server.URL, "Request-Id", "a", keyHeader, "z").requireStatus(t, 400, idem.Unknown)
	})
	runWithFakeClock(t, "does not apply to a generated key that is resubmitted", func(t *testing.T) {
		server, ctx := startInMemoryServer(t, injectFaults(dropResponse, idemtest.Status(401))), idem.NewContext(t.Context(), firstRun)
		client := server.newClient(keyed, idem.WithMaxAttempts(1))
		doPost(idem.NewContext(ctx, idem.WithKey(doPost(ctx, client, server.URL).Key)), client, server.URL).requireStatus(t, 401, idem.Unknown)
	})
	runWithFakeClock(t, "does not clear an indeterminate attempt or allow fallback", func(t *testing.T) {
		server := startOrigins(t, injectFaults(dropResponse, idemtest.Status(400)))
		client := server.newClient(keyed, fallbacks)
		doPost(idem.NewContext(t.Context(), firstRun, idem.WithKey("a")), client, urlA).requireStatus(t, 400, idem.Unknown)
		server.refusedHosts.Store("a.test", true)
		doPost(idem.NewContext(t.Context(), firstRun, idem.WithKey("b")), client, urlA).requireError(t, idem.NotApplied)
		assert.Equal(t, "aa", server.hostSequence())
	})
}

func TestReadOnly(t *testing.T) {
	readOnly := idem.WithReadOnly()
	runWithFakeClock(t, "sends no key, does not use the operation name, and is retried and resumed", func(t *testing.T) {
		server := startInMemoryServer(t, injectFaults(dropResponse, idemtest.CutBody(3)))
		client, namedCtx := server.newClient(keyed), idem.NewContext(t.Context(), idem.WithOperation("pay"))
		doPost(idem.NewContext(namedCtx, readOnly), client, server.URL+"/search").requireBody(t, []byte("payload"))
		doPost(namedCtx, client, server.URL).requireStatus(t, 200, idem.Applied)
		assert.Equal(t, []string{"", "", "", keys.Derive("pay")}, server.headerValues(keyHeader))
		assert.Equal(t, []string{"", "", "", ""}, server.headerValues("Range"))
	})
	runWithFakeClock(t, "is overridden by WithKey in an inner context", func(t *testing.T) {
		server := startInMemoryServer(t, echoHandler)
		doPost(idem.NewContext(idem.NewContext(t.Context(), readOnly), idem.WithKey("k")), server.newClient(keyed), server.URL)
		assert.Equal(t, []string{"k"}, server.headerValues(keyHeader))
	})
	runWithFakeClock(t, "is hedged", func(t *testing.T) {
		server := startInMemoryServer(t, injectFaults(stallForever))
		result := doPost(t.Context(), server.newClient(unkeyed, readOnly, idem.WithHedging(time.Second)), server.URL)
		result.requireBody(t, []byte("payload"))
		assert.Equal(t, time.Second, result.elapsed)
	})
	runWithFakeClock(t, "applies only to POST", func(t *testing.T) {
		server := startInMemoryServer(t, injectAlways(dropResponse))
		doRequest(server.newClient(unkeyed, readOnly), newRequest(t.Context(), http.MethodPatch, server.URL, nil)).requireError(t, idem.Unknown)
		assert.Equal(t, 1, server.requestCount())
	})
}

var requestIDContract = keys.Custom(keys.API{Hosts: []string{"*"}, Header: "Request-Id", MaxKeyLength: 40})

// useRequestIDAsKey wraps api so that it takes the idempotency key from the Request-Id header only.
func useRequestIDAsKey(api http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r = r.Clone(r.Context())
		r.Header.Set(keyHeader, r.Header.Get("Request-Id"))
		api.ServeHTTP(w, r)
	})
}

func newSetHeaderHook(name, value string) idem.Option {
	return newRequestHook(func(r *http.Request) { r.Header.Set(name, value) })
}

func TestKeyCopiedToContractHeaderIsCallerSupplied(t *testing.T) {
	t.Run("WithFirstSent", func(t *testing.T) {
		server := startServer(t, http1, echoHandler)
		ctx := idem.NewContext(t.Context(), idem.WithFirstSent(time.Now()))
		doPost(ctx, server.newClient(requestIDContract), server.URL, "Request-Id", "k").requireStatus(t, 200, idem.Applied)
		doPost(ctx, server.newClient(requestIDContract), server.URL, keyHeader, "k").requireStatus(t, 200, idem.Applied)
	})
	t.Run("too long", func(t *testing.T) {
		server, oversizedKey := startServer(t, http1, echoHandler), strings.Repeat("k", 41)
		require.ErrorContains(t, doPost(t.Context(), server.newClient(requestIDContract), server.URL, "Request-Id", oversizedKey).err, "longer than")
		require.ErrorContains(t, doPost(t.Context(), server.newClient(requestIDContract), server.URL, keyHeader, oversizedKey).err, "longer than")
	})
}

func TestCallerKeyWhenContractAppliesAfterOriginChange(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		checkRerun := func(t *testing.T, header string, newClient func(server *testServer, contract keys.Contract) (*http.Client, string)) {
			api := idemtest.NewAPI(nil)
			server := startServer(t, proto, idemtest.Script(dropResponse, idemtest.Status(401)).Handler(useRequestIDAsKey(api)))
			c, url := newClient(server, keys.Custom(keys.API{Hosts: []string{server.URL}, Header: "Request-Id"}))
			ctx := idem.NewContext(t.Context(), idem.WithMaxAttempts(1))
			doPost(ctx, c, url, header, "order-42").requireError(t, idem.Unknown)
			require.Equal(t, 1, api.Effects())
			doPost(ctx, c, url, header, "order-42").requireStatus(t, 401, idem.Unknown)
		}
		newDirectClient := func(server *testServer, contract keys.Contract) (*http.Client, string) {
			return server.newClient(contract), server.URL
		}
		t.Run("no origin change", func(t *testing.T) { checkRerun(t, "Request-Id", newDirectClient) })
		t.Run("by a redirect", func(t *testing.T) {
			checkRerun(t, "Request-Id", func(server *testServer, contract keys.Contract) (*http.Client, string) {
				return server.newClient(contract), startServer(t, proto, injectAlways(newRedirectFault(308, server.URL))).URL
			})
		})
		t.Run("by a hook", func(t *testing.T) {
			checkRerun(t, "Request-Id", func(server *testServer, contract keys.Contract) (*http.Client, string) {
				return server.newClient(contract, newHookFromAttempt(1, newURLRewriter(server))), "http://" + closedAddress
			})
		})
	})
}
