package e2e_test

import (
	"net/http"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

func newRequestIDContract(hosts ...string) keys.Contract {
	return keys.Custom(keys.API{Hosts: hosts, Header: "Request-Id"})
}

var rewriteHostToA = newRequestHook(func(r *http.Request) { r.URL.Host, r.Host = "a.test", "" })

func TestHookThatSetsKeyFailsBeforeSending(t *testing.T) {
	for name, tc := range map[string]struct {
		contract keys.Contract
		url      string
		setKey   idem.Option
	}{
		"Set":                   {keyed, urlA, newSetHeaderHook(keyHeader, "order-42")},
		"Add":                   {keyed, urlA, newRequestHook(func(r *http.Request) { r.Header.Add(keyHeader, "order-42") })},
		"lower case":            {keyed, urlA, newRequestHook(func(r *http.Request) { r.Header["idempotency-key"] = []string{"order-42"} })},
		"X-Idempotency-Key":     {keyed, urlA, newSetHeaderHook("X-Idempotency-Key", "order-42")},
		"outside the contract":  {unkeyed, urlA, newSetHeaderHook(keyHeader, "order-42")},
		"the contract's header": {newRequestIDContract("a.test"), urlA, newSetHeaderHook("Request-Id", "order-42")},
		"the standard header":   {newRequestIDContract("a.test"), urlA, newSetHeaderHook(keyHeader, "order-42")},
		"after a URL rewrite":   {newRequestIDContract("a.test"), "http://payments.test", newSetHeaderHook("Request-Id", "order-42")},
	} {
		runWithFakeClock(t, name, func(t *testing.T) {
			server := startOrigins(t)
			client := server.newClient(tc.contract, rewriteHostToA, tc.setKey)
			result := doPost(t.Context(), client, tc.url)
			result.requireError(t, idem.NotApplied)
			require.ErrorContains(t, result.err, "WithKey")
			require.ErrorContains(t, doPost(t.Context(), client, tc.url, keyHeader, "caller-key").err, "WithKey")
			require.ErrorContains(t, doPost(withOperationName(t.Context(), "charge"), client, tc.url).err, "WithKey")
			assert.Zero(t, server.requestCount())
			doGet(t.Context(), client, tc.url).requireStatus(t, 200, idem.Applied)
		})
	}
	runWithFakeClock(t, "on a retry", func(t *testing.T) {
		server := startOrigins(t, injectAlways(dropResponse))
		result := doPost(t.Context(), server.newClient(keyed, newHookFromAttempt(2, func(r *http.Request) { r.Header.Set(keyHeader, "order-42") })), urlA)
		result.requireError(t, idem.Unknown)
		assert.Equal(t, server.requireSameKey(t, 1), result.Key)
	})
}

func TestHookMayCopyOrDeleteTheKey(t *testing.T) {
	runWithFakeClock(t, "copy", func(t *testing.T) {
		server := startOrigins(t, injectFaults(dropResponse))
		copyKey := newRequestHook(func(r *http.Request) { r.Header.Set(keyHeader, strconv.Quote(r.Header.Get("Request-Id"))) })
		result := doPost(t.Context(), server.newClient(newRequestIDContract("*"), copyKey), urlA)
		result.requireStatus(t, 200, idem.Applied)
		assert.Equal(t, []string{result.Key, result.Key}, server.headerValues("Request-Id"))
		assert.Equal(t, strconv.Quote(result.Key), server.requireSameKey(t, 2))
	})
	runWithFakeClock(t, "delete", func(t *testing.T) {
		server := startOrigins(t, injectFaults(dropResponse))
		doPost(t.Context(), server.newClient(keyed, newRequestHook(func(r *http.Request) { r.Header.Del(keyHeader) })), urlA, keyHeader, "caller-key")
		assert.Equal(t, "caller-key", server.requireSameKey(t, 2))
	})
}

func TestWithKeyOverridesSDKKeyAfterURLRewrite(t *testing.T) {
	for name, url := range map[string]string{"same host": urlA, "rewritten host": "http://payments.test"} {
		runWithFakeClock(t, name, func(t *testing.T) {
			api := idemtest.NewAPI(nil)
			server := startOrigins(t, idemtest.Script(dropResponse).Handler(useRequestIDAsKey(api)))
			client := server.newClient(newRequestIDContract("a.test"), rewriteHostToA, idem.WithMaxAttempts(1))
			for range 2 {
				doPost(idem.NewContext(t.Context(), idem.WithKey("order-42")), client, url, "Request-Id", keys.Random())
			}
			assert.Equal(t, 1, api.Effects(), server.headerValues("Request-Id"))
		})
	}
}

func TestCallerKeyInVendorHeaderPreventsFallback(t *testing.T) {
	runWithFakeClock(t, "rerun", func(t *testing.T) {
		a, b := idemtest.NewAPI(nil), idemtest.NewAPI(nil)
		server := startOrigins(t, idemtest.Script(dropResponse).Handler(useRequestIDAsKey(a)), b)
		client := server.newClient(newRequestIDContract("a.test"), idem.WithFallbacks(urlA, urlB), idem.WithMaxAttempts(1))
		doPost(t.Context(), client, urlA, "Request-Id", "order-42").requireError(t, idem.Unknown)
		server.refusedHosts.Store("a.test", true)
		for range 4 {
			doPost(t.Context(), client, urlA, "Request-Id", "order-42").requireError(t, idem.Unknown)
		}
		assert.Equal(t, 1, a.Effects()+b.Effects(), server.hostSequence())
	})
}

func TestRerunIsUnknownWhenAHookFails(t *testing.T) {
	for name, url := range map[string]string{"same host": urlA, "rewritten host": "http://payments.test"} {
		runWithFakeClock(t, name, func(t *testing.T) {
			client := startOrigins(t).newClient(newRequestIDContract("a.test"), rewriteHostToA, idem.WithBeforeAttempt(func(*http.Request) error { return assert.AnError }))
			doPost(t.Context(), client, url).requireError(t, idem.NotApplied)
			result := doPost(t.Context(), client, url, "Request-Id", "order-42")
			result.requireError(t, idem.Unknown)
			assert.Equal(t, "order-42", result.Key)
		})
	}
}
