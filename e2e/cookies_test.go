package e2e_test

import (
	"fmt"
	"net/http"
	"net/http/cookiejar"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

func newSetCookieFault(status int, cookie string) idemtest.Fault {
	return idemtest.Status(status).WithHeader("Set-Cookie", cookie)
}

func addJar(t *testing.T, client *http.Client) *http.Client {
	t.Helper()
	jar, err := cookiejar.New(nil)
	require.NoError(t, err)
	client.Jar = jar
	return client
}

func listCookies(t *testing.T, client *http.Client, url string) string {
	return fmt.Sprint(client.Jar.Cookies(newRequest(t.Context(), "GET", url, nil).URL))
}

func TestCookieIsStoredOnlyForItsOrigin(t *testing.T) {
	toB := newHookFromAttempt(2, func(r *http.Request) { r.URL.Host, r.Host = "b.test", "" })
	for name, tc := range map[string]struct {
		option   idem.Option
		expected string
	}{"fallback": {fallbacks, "[a=1]"}, "hook": {toB, "[a=1]"}, "replica": {replicas, "[a=1 b=1]"}} {
		runWithFakeClock(t, name, func(t *testing.T) {
			server := startOrigins(t, injectFaults(newSetCookieFault(503, "a=1")), injectAlways(newSetCookieFault(200, "b=1")))
			client := addJar(t, server.newClient(keyed, tc.option))
			doGet(t.Context(), client, urlA).requireStatus(t, 200, idem.Applied)
			assert.Equal(t, "ab", server.hostSequence())
			assert.Equal(t, tc.expected, listCookies(t, client, urlA))
		})
	}
	runWithFakeClock(t, "a shared parent domain", func(t *testing.T) {
		const east, west = "http://a.example.com", "http://b.example.com"
		server := startOrigins(t, injectFaults(serviceUnavailable), injectAlways(newSetCookieFault(200, "shared=1; Domain=example.com").WithHeader("Set-Cookie", "forged=1; Domain=a.example.com")))
		client := addJar(t, server.newClient(keyed, idem.WithFallbacks(east, west)))
		doGet(t.Context(), client, east).requireStatus(t, 200, idem.Applied)
		assert.Equal(t, "[shared=1]", listCookies(t, client, east))
	})
}

func TestCookieOfRetriedResponseIsStored(t *testing.T) {
	for _, method := range []string{"GET", "POST"} {
		runWithFakeClock(t, method, func(t *testing.T) {
			server := startOrigins(t, injectFaults(newSetCookieFault(200, "session=1"), newSetCookieFault(503, "session=2"), newSetCookieFault(429, "other=1"), newSetCookieFault(200, "other=2")))
			client := addJar(t, server.newClient(keyed))
			for range 2 {
				doRequest(client, newRequest(t.Context(), method, urlA, nil)).requireStatus(t, 200, idem.Applied)
			}
			assert.Equal(t, []string{"", "session=1", "session=1", "session=1"}, server.headerValues("Cookie"), "retries send the original cookie, because a server may scope keys by session")
			assert.Equal(t, "[session=2 other=2]", listCookies(t, client, urlA))
		})
	}
}
