package e2e_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

// A counterResource is an integer resource that supports GET and PUT with If-Match.
type counterResource struct {
	mu             sync.Mutex
	value, version int
}

func (c *counterResource) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	c.mu.Lock()
	defer c.mu.Unlock()
	switch etag := fmt.Sprintf(`"%d"`, c.version); {
	case r.Method == http.MethodGet:
		w.Header().Set("ETag", etag)
		fmt.Fprint(w, c.value)
	case r.Header.Get("If-Match") != etag:
		w.WriteHeader(http.StatusPreconditionFailed)
	default:
		c.value, _ = strconv.Atoi(string(body))
		c.version++
	}
}

func incrementValue(current []byte) ([]byte, error) {
	n, err := strconv.Atoi(string(current))
	return strconv.AppendInt(nil, int64(n+1), 10), err
}

func doUpdate(ctx context.Context, client *http.Client, url string, change func([]byte) ([]byte, error)) callResult {
	resp, err := idem.Update(client, newRequest(ctx, "PUT", url, nil, "Authorization", "token", keyHeader, "stale"), change)
	result := callResult{Report: idem.Inspect(resp, err), err: err}
	if err == nil {
		resp.Body.Close()
		result.status = resp.StatusCode
	}
	return result
}

func TestUpdateWithLostResponses(t *testing.T) {
	for seed := range uint64(10) {
		runWithFakeClock(t, fmt.Sprint("seed ", seed), func(t *testing.T) {
			var resource counterResource
			server := startInMemoryServer(t, idemtest.Random(seed, 0.25, dropResponse).Handler(idemtest.NewAPI(&resource)))
			client := server.newClientWithDefaults(keyed)
			var wg sync.WaitGroup
			for range 20 {
				wg.Go(func() {
					assert.Equal(t, idem.Applied, doUpdate(t.Context(), client, server.URL, incrementValue).Outcome)
				})
			}
			wg.Wait()
			assert.Equal(t, 20, resource.value)
			assert.NotContains(t, server.headerValues("Authorization"), "")
		})
	}
}

func TestUpdateWithoutKeys(t *testing.T) {
	var resource counterResource
	server := startServer(t, http1, idemtest.Script(passThrough, dropResponse).Handler(&resource))
	doUpdate(t.Context(), server.newClient(unkeyed), server.URL, incrementValue).requireStatus(t, 412, idem.Unknown)
	assert.Equal(t, 1, resource.value, "applied once, although the outcome is Unknown")

	server = startServer(t, http1, idemtest.Script(passThrough, idemtest.Status(412)).Handler(&resource))
	doUpdate(t.Context(), server.newClient(unkeyed), server.URL, incrementValue).requireStatus(t, 200, idem.Applied)
	assert.Equal(t, 2, resource.value)
}

func TestUpdateDoesNotTrustA412AfterA5xx(t *testing.T) {
	for _, status := range []int{500, 408} {
		var resource counterResource
		// The write is committed, but the server stores only successful responses under the key.
		server := startServer(t, http1, idemtest.NewAPI(idemtest.Script(passThrough, idemtest.StatusAfterEffect(status)).Handler(&resource)))
		doUpdate(t.Context(), server.newClient(keyed), server.URL, incrementValue).requireStatus(t, 412, idem.Unknown)
		assert.Equal(t, 1, resource.value)
	}
}

func TestUpdateDoesNotTrustAKeyThatTheServerCannotFind(t *testing.T) {
	for header, contract := range map[string]keys.Contract{
		"Request-Id":    unkeyed,
		"Authorization": keys.Custom(keys.API{Hosts: []string{"*"}, PerCredential: true}),
	} {
		var resource counterResource
		server := startServer(t, http1, idemtest.Script(passThrough, dropResponse).Handler(&resource))
		hook := newHookFromAttempt(1, func(r *http.Request) { r.Header.Set(header, keys.Random()) })
		doUpdate(t.Context(), server.newClient(contract, hook), server.URL, incrementValue).requireStatus(t, 412, idem.Unknown)
		assert.Equal(t, 1, resource.value, header)
	}
}

func TestUpdateFollowsSeeOther(t *testing.T) {
	server := startServer(t, http1, serveInSequence(serveFile([]byte("1"), `"1"`), injectAlways(newRedirectFault(303, "/")), serveFile([]byte("2"), `"2"`)))
	doUpdate(t.Context(), server.newClient(keyed), server.URL, incrementValue).requireStatus(t, 200, idem.Unknown)
}

func TestUpdateUsesACallersKeyOnce(t *testing.T) {
	server := startServer(t, http1, idemtest.Script(passThrough, idemtest.Status(412)).Handler(&counterResource{}))
	client := server.newClient(keys.Custom(keys.API{Hosts: []string{"*"}, Header: "Request-Id"}))
	req := newRequest(t.Context(), "PUT", server.URL, nil, "Request-Id", "caller-key")
	resp, err := idem.Update(client, req, incrementValue)
	require.NoError(t, err)
	resp.Body.Close()
	assert.Equal(t, []string{"caller-key", "caller-key", "", idem.Inspect(resp, err).Key}, server.headerValues("Request-Id"))
	assert.Equal(t, "caller-key", req.Header.Get("Request-Id"))
}

func TestUpdateErrors(t *testing.T) {
	for expected, handler := range map[string]http.Handler{
		"status 404":         serveBytes(404, nil),
		"no strong ETag":     serveBytes(200, []byte("1"), "ETag", `W/"1"`),
		"invalid syntax":     serveBytes(200, []byte("one"), "ETag", `"1"`),
		"larger than 32 MiB": serveBytes(200, make([]byte, 32<<20+1), "ETag", `"1"`),
	} {
		server := startServer(t, http1, handler)
		result := doUpdate(t.Context(), server.newClient(keyed), server.URL, incrementValue)
		result.requireError(t, idem.NotApplied)
		require.ErrorContains(t, result.err, expected)
		assert.Equal(t, 1, server.requestCount())
	}
	server := startServer(t, http1, idemtest.Script(passThrough, newRedirectFault(301, "/moved")).Handler(&counterResource{}))
	require.ErrorContains(t, doUpdate(withOperationName(t.Context(), "add"), server.newClient(keyed), server.URL, incrementValue).err, "WithOperation")
	doUpdate(t.Context(), server.newClient(keyed), server.URL, incrementValue).requireError(t, idem.Unknown)

	runWithFakeClock(t, "persistent conflict", func(t *testing.T) {
		server := startInMemoryServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			r.Header.Del("If-Match")
			new(counterResource).ServeHTTP(w, r)
		}))
		doUpdate(t.Context(), server.newClient(keyed), server.URL, incrementValue).requireStatus(t, 412, idem.NotApplied)
	})
}

func TestUpdateNeverWritesOneOriginsDataToAnother(t *testing.T) {
	for name, tc := range map[string]struct {
		faultsAtA            []idemtest.Fault
		group                idem.Option
		expectedA, expectedB int
	}{
		"the GET fails over":          {[]idemtest.Fault{serviceUnavailable}, fallbacks, 100, 901},
		"the PUT is rejected":         {[]idemtest.Fault{passThrough, idemtest.Status(421)}, fallbacks, 101, 900},
		"the GET's body is truncated": {[]idemtest.Fault{idemtest.CutBody(0)}, fallbacks, 101, 900},
		"the GET is redirected":       {[]idemtest.Fault{newRedirectFault(307, urlB)}, idem.Option{}, 101, 900},
		"the PUT is redirected":       {[]idemtest.Fault{passThrough, newRedirectFault(307, urlB)}, idem.Option{}, 101, 900},
		"both are redirected":         {[]idemtest.Fault{newRedirectFault(307, urlB), newRedirectFault(307, urlB)}, idem.Option{}, 100, 901},
		"the resumed GET gets a 503":  {[]idemtest.Fault{idemtest.CutBody(0), serviceUnavailable}, fallbacks, 101, 900},
	} {
		runWithFakeClock(t, name, func(t *testing.T) {
			a, b := &counterResource{value: 100}, &counterResource{value: 900}
			server := startOrigins(t, idemtest.Script(tc.faultsAtA...).Handler(a), b)
			doUpdate(t.Context(), server.newClient(keyed, tc.group), urlA, incrementValue).requireStatus(t, 200, idem.Applied)
			assert.Equal(t, []int{tc.expectedA, tc.expectedB}, []int{a.value, b.value}, server.hostSequence())
		})
	}
}

func TestPreconditionIsNotSentToAnotherOrigin(t *testing.T) {
	runWithFakeClock(t, "the caller's If-Match", func(t *testing.T) {
		b := &counterResource{value: 900}
		server := startOrigins(t, echoHandler, b)
		server.refusedHosts.Store("a.test", true)
		doRequest(server.newClient(keyed, fallbacks), newRequest(t.Context(), "PUT", urlA, strings.NewReader("101"), "If-Match", `"0"`)).requireError(t, idem.NotApplied)
		assert.Equal(t, 900, b.value)
	})
	runWithFakeClock(t, "fallbacks of a nested transport", func(t *testing.T) {
		a := &counterResource{value: 100}
		server := startOrigins(t, idemtest.Script(serviceUnavailable, serviceUnavailable, serviceUnavailable).Handler(a), &counterResource{value: 900})
		client := idem.NewClient(keyed, shortBackoff, idem.WithBase(server.newClient(keyed, fallbacks).Transport))
		doUpdate(t.Context(), client, urlA, incrementValue).requireStatus(t, 200, idem.Applied)
		assert.Equal(t, 101, a.value)
	})
	runWithFakeClock(t, "a hook rewrites the origin of the resumed GET", func(t *testing.T) {
		a := &counterResource{value: 100}
		server := startOrigins(t, idemtest.Script(idemtest.CutBody(0)).Handler(a), &counterResource{value: 900})
		toB := newHookFromAttempt(2, func(r *http.Request) { r.URL.Host, r.Host = "b.test", "" })
		doUpdate(t.Context(), server.newClient(keyed, toB), urlA, incrementValue).requireError(t, idem.NotApplied)
		assert.Equal(t, 100, a.value)
	})
	runWithFakeClock(t, "only the GET is redirected", func(t *testing.T) {
		mux := http.NewServeMux()
		mux.Handle("GET /", injectAlways(newRedirectFault(302, urlB)))
		mux.Handle("PUT /", &counterResource{})
		result := doUpdate(t.Context(), startOrigins(t, mux, &counterResource{}).newClient(keyed), urlA, incrementValue)
		result.requireError(t, idem.NotApplied)
		require.ErrorContains(t, result.err, "not its replica")
	})
}
