package e2e_test

import (
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

func TestNamedOperationReusesKeyOnRerun(t *testing.T) {
	api := idemtest.NewAPI(nil)
	server := startServer(t, http1, idemtest.Script(dropResponse).Handler(api))
	doPost(withOperationName(t.Context(), "charge", "42"), server.newClient(keyed, idem.WithMaxAttempts(1)), server.URL, keyHeader, "random-1").requireError(t, idem.Unknown)
	result := doPost(withOperationName(t.Context(), "charge", "42"), server.newClient(keyed), server.URL, keyHeader, "random-2")
	result.requireStatus(t, 201, idem.Applied)
	assert.True(t, result.Replayed)
	assert.Equal(t, keys.Derive("charge", "42"), server.requireSameKey(t, 2))
	assert.Equal(t, 1, api.Effects())

	server = startServer(t, http1, injectAlways(idemtest.Status(401)))
	doPost(withOperationName(t.Context(), "charge", "42"), server.newClient(keyed), server.URL).requireStatus(t, 401, idem.Unknown)
}

func TestNestedOperationNames(t *testing.T) {
	server := startServer(t, http1, injectFaults(newRedirectFault(307, "/b")))
	order := withOperationName(t.Context(), "order", "42")
	for _, step := range []string{"pay", "mail"} {
		result := doPost(idem.NewContext(withOperationName(order, step), idem.WithMaxAttempts(2)), server.newClient(keyed), server.URL+"/"+step)
		result.requireStatus(t, 200, idem.Applied)
		assert.Equal(t, keys.Derive("order", "42", step), result.Key)
	}
	assert.Equal(t, server.headerValues(keyHeader)[0], server.headerValues(keyHeader)[1], "across the redirect")
}

func TestOperationNameRejectsDifferentWrite(t *testing.T) {
	bodies := map[string]func(string) io.Reader{
		"in memory": func(s string) io.Reader { return strings.NewReader(s) },
		"file":      func(s string) io.Reader { return createTempFile(t, []byte(s)) },
		"one-shot":  func(s string) io.Reader { return &closeCountingBody{Reader: strings.NewReader(s)} },
	}
	for firstKind, first := range bodies {
		for secondKind, second := range bodies {
			t.Run(firstKind+" then "+secondKind, func(t *testing.T) {
				server := startServer(t, http1, echoHandler)
				client, ctx := server.newClient(keyed), withOperationName(t.Context(), "charge")
				doRequest(client, newRequest(ctx, "POST", server.URL, first("payload"))).requireBody(t, []byte("payload"))

				inner := idem.NewContext(ctx, idem.WithMaxAttempts(2))
				for _, other := range []*http.Request{
					newRequest(ctx, "PUT", server.URL, second("payload")),
					newRequest(ctx, "POST", server.URL+"/other", second("payload")),
					newRequest(ctx, "POST", server.URL+"?other", second("payload")),
					newRequest(ctx, "POST", server.URL, second("PAYLOAD")),
					newRequest(ctx, "POST", server.URL, second("payloads")),
					newRequest(ctx, "POST", server.URL, nil),
					newRequest(inner, "POST", server.URL, second("pay")),
				} {
					err := doRequest(client, other).err
					require.ErrorIs(t, err, idem.ErrOperationReused)
					require.ErrorContains(t, err, "give each step its own")
				}
				doRequest(client, newRequest(ctx, "POST", server.URL, second("payload"))).requireBody(t, []byte("payload"))
				server.requireSameKey(t, 2)

				result := doGet(ctx, client, server.URL+"/read")
				result.requireStatus(t, 200, idem.Applied)
				assert.Empty(t, result.Key)
			})
		}
	}
}

func TestNamedOperationWithStreamingBody(t *testing.T) {
	newStream := func() io.Reader { return &closeCountingBody{Reader: strings.NewReader("payload")} }
	server := startServer(t, http1, echoHandler)
	server.dialsToRefuse.Store(1)
	ctx := withOperationName(t.Context(), "upload")
	doRequest(server.newClient(keyed, idem.WithMaxAttempts(1)), newRequest(ctx, "POST", server.URL, newStream())).requireError(t, idem.Unknown)
	doRequest(server.newClient(keyed), newRequest(ctx, "POST", server.URL, newStream())).requireBody(t, []byte("payload"))
	require.ErrorContains(t, doRequest(server.newClient(keyed, idem.WithBodyLimit(3)), newRequest(ctx, "POST", server.URL, newStream())).err, "WithBodyLimit")
}

func TestConcurrentWritesWithSameOperationName(t *testing.T) {
	server := startServer(t, http1, echoHandler)
	client, ctx := server.newClient(keyed), withOperationName(t.Context(), "charge")
	var wg sync.WaitGroup
	for i := range 20 {
		wg.Go(func() {
			doRequest(client, newRequest(ctx, "POST", server.URL, strings.NewReader(strings.Repeat("x", i))))
		})
	}
	wg.Wait()
	assert.Equal(t, 1, server.requestCount())
}

func TestNamedWriteRequiresKey(t *testing.T) {
	server := startServer(t, http1, echoHandler)
	result := doPost(withOperationName(t.Context(), "charge"), server.newClient(unkeyed), server.URL)
	result.requireError(t, idem.Unknown)
	require.ErrorContains(t, result.err, "needs a key")
	require.Error(t, doPost(idem.NewContext(t.Context(), idem.WithFirstSent(time.Now())), server.newClient(keyed), server.URL).err, "a random key")
	assert.Zero(t, server.requestCount())

	doRequest(server.newClient(unkeyed), newRequest(withOperationName(t.Context(), "put"), "PUT", server.URL, nil)).requireStatus(t, 200, idem.Applied)
	safeToRepeat := idem.WithSafeToRepeat()
	doPost(idem.NewContext(withOperationName(t.Context(), "marked"), safeToRepeat), server.newClient(unkeyed), server.URL).requireStatus(t, 200, idem.Applied)
	doPost(withOperationName(t.Context(), "from an SDK"), server.newClient(unkeyed), server.URL, keyHeader, "random").requireError(t, idem.Unknown)
	doPost(idem.NewContext(withOperationName(t.Context(), "both"), safeToRepeat), server.newClient(unkeyed), server.URL, keyHeader, "random").requireStatus(t, 200, idem.Applied)
	assert.Equal(t, []string{"", "", keys.Derive("both")}, server.headerValues(keyHeader))
}

func TestExpiredKeyIsNotSent(t *testing.T) {
	runWithFakeClock(t, "after the retention", func(t *testing.T) {
		server := startInMemoryServer(t, echoHandler)
		start := time.Now()
		ctx := idem.NewContext(t.Context(), idem.WithOperation("charge"), idem.WithFirstSent(start))
		time.Sleep(23 * time.Hour)
		doPost(ctx, server.newClient(keyed), server.URL).requireStatus(t, 200, idem.Applied)
		time.Sleep(time.Hour)
		result := doPost(ctx, server.newClient(keyed), server.URL)
		result.requireError(t, idem.Unknown)
		var expired *idem.KeyExpiredError
		require.ErrorAs(t, result.err, &expired)
		assert.Equal(t, 24*time.Hour, expired.Retention)
		assert.True(t, start.Equal(expired.FirstSent))
		assert.Equal(t, 1, server.requestCount())
	})
	runWithFakeClock(t, "to resume a response body after the retention", func(t *testing.T) {
		server := startInMemoryServer(t, abortAfterBytes(10, serveBytes(201, generateBytes(1, 100))))
		resp, err := server.newClient(keyed).Post(server.URL, "", nil)
		require.NoError(t, err)
		defer resp.Body.Close()
		time.Sleep(25 * time.Hour)
		_, err = io.ReadAll(resp.Body)
		require.Error(t, err)
		assert.Equal(t, 1, server.requestCount())
	})
}

func TestNestedCallsDoNotInheritOperation(t *testing.T) {
	server := startServer(t, http1, echoHandler)
	tokenClient := server.newClient(keyed)
	fetchToken := func(r *http.Request) error { return doPost(r.Context(), tokenClient, server.URL+"/token").err }
	base := roundTripperFunc(func(r *http.Request) (*http.Response, error) {
		if err := fetchToken(r); err != nil {
			return nil, err
		}
		return server.base.RoundTrip(r)
	})
	result := doPost(withOperationName(t.Context(), "charge"), server.newClient(keyed, idem.WithBase(base), idem.WithBeforeAttempt(fetchToken)), server.URL)
	result.requireStatus(t, 200, idem.Applied)
	assert.NotContains(t, server.headerValues(keyHeader)[:2], result.Key)
}

func TestRerunPollsWhileEarlierRunIsInProgress(t *testing.T) {
	conflict := idemtest.Status(409)
	server := startServer(t, http1, injectFaults(conflict, conflict, idemtest.Status(201), conflict, idemtest.Status(201), conflict))
	doPost(withOperationName(t.Context(), "charge"), server.newClient(keyed), server.URL).requireStatus(t, 201, idem.Applied)
	doPost(t.Context(), server.newClient(keyed), server.URL, keyHeader, "caller-key").requireStatus(t, 201, idem.Applied)
	doPost(t.Context(), server.newClient(keyed), server.URL).requireStatus(t, 409, idem.NotApplied)
}

func TestKeyExpiresDuringCall(t *testing.T) {
	contract := keys.Custom(keys.API{Hosts: []string{"*"}, Retention: 4500 * time.Millisecond})
	for name, delayOption := range map[string]idem.Option{
		"in a backoff": idem.WithDelay(func(idem.Attempt) time.Duration { return time.Second }),
		"in a hook":    newHookFromAttempt(2, func(*http.Request) { time.Sleep(time.Second) }),
	} {
		runWithFakeClock(t, name, func(t *testing.T) {
			server := startInMemoryServer(t, injectAlways(dropResponse))
			result := doPost(t.Context(), server.newClient(contract, delayOption), server.URL)
			result.requireError(t, idem.Unknown)
			assert.Equal(t, 5, result.Attempts)
			require.ErrorAs(t, result.err, new(*idem.KeyExpiredError))
			require.ErrorIs(t, result.err, io.EOF, "the last failure")
			assert.NotContains(t, result.err.Error(), "not sent")
		})
	}
}

func TestNamedWriteOnReadOnlyClient(t *testing.T) {
	api := idemtest.NewAPI(nil)
	server := startServer(t, http1, idemtest.Script(dropResponse).Handler(api))
	doPost(idem.NewContext(t.Context(), idem.WithKey("k")), server.newClient(keyed, idem.WithReadOnly()), server.URL)
	assert.Equal(t, []string{"k", "k"}, server.headerValues(keyHeader))
	assert.Equal(t, 1, api.Effects())
}

func TestUnsentNamedWriteReportsItsKey(t *testing.T) {
	runWithFakeClock(t, "outage", func(t *testing.T) {
		server := startOrigins(t)
		server.refusedHosts.Store("a.test", true)
		client := server.newClientWithDefaults(keys.Custom(keys.API{Hosts: []string{"*"}, Quoted: true}))
		for range 5 {
			doPost(newTimeoutContext(t, time.Second), client, urlA)
		}
		results := make([]callResult, 50)
		var calls sync.WaitGroup
		for i := range results {
			calls.Go(func() {
				results[i] = doPost(withOperationName(newTimeoutContext(t, time.Second), "charge"), client, urlA)
			})
		}
		calls.Wait()
		var unsentCount int
		for _, result := range results {
			result.requireError(t, idem.Unknown)
			assert.Equal(t, `"`+keys.Derive("charge")+`"`, result.Key)
			unsentCount += 1 - min(result.Attempts, 1)
		}
		assert.Positive(t, unsentCount)
	})
}
