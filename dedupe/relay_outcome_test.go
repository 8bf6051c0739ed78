package dedupe_test

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
)

func (a *app) waitForDeadLetter() (call dedupe.UndeliveredCall) {
	require.Eventually(a.t, func() bool { return a.countRows("dedupe_outbox WHERE due_at IS NULL") == 1 }, waitTimeout, 5*time.Millisecond)
	for deadLetter, err := range a.Undelivered(a.t.Context()) {
		require.NoError(a.t, err)
		call = deadLetter
	}
	return call
}

// redirectingTransport follows redirects itself, as go-retryablehttp's transport does.
type redirectingTransport struct{}

func (redirectingTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	return new(http.Client).Do(r)
}

func TestRedirectFollowedByTheTransportIsNotADelivery(t *testing.T) {
	t.Parallel()
	a, mux := newApp(t, newSQLite(t)), http.NewServeMux()
	mux.Handle("/ship", http.RedirectHandler("/login", http.StatusSeeOther))
	mux.HandleFunc("/login", func(http.ResponseWriter, *http.Request) {})
	a.mustEnqueue(dedupe.Call{URL: newServer(t, mux).URL + "/ship"})
	a.startRelay(&http.Client{Transport: redirectingTransport{}}, time.Hour)
	assert.Contains(t, a.waitForDeadLetter().LastError, "303")
}

func TestCallThatNeverConnectedCanBeRequeued(t *testing.T) {
	t.Parallel()
	a := newApp(t, newSQLite(t))
	dial := func(context.Context, string, string) (net.Conn, error) { return nil, errors.New("connection refused") }
	ctx, cancel := context.WithCancel(t.Context())
	waitForRelay := runAsync(func() error {
		return a.Relay(ctx, &http.Client{Transport: &http.Transport{DialContext: dial}}, time.Hour,
			dedupe.WithBackoff(5*time.Millisecond, 50*time.Millisecond))
	})
	defer func() {
		cancel()
		assert.NoError(t, waitForRelay())
	}()
	a.mustEnqueue(dedupe.Call{URL: "http://host0.invalid"})
	a.waitForRowCount("dedupe_outbox WHERE attempts > 0", 1)
	a.ageCalls(time.Hour)
	call := a.waitForDeadLetter()
	assert.False(t, call.Expired)

	require.NoError(t, a.Requeue(t.Context(), call.ID))
	a.waitForRowCount("dedupe_outbox WHERE attempts > 0 AND due_at IS NOT NULL", 1)
}

func TestErrAskAgainResendsTheCall(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		a.HandleAnswers("f", func(ctx context.Context, tx *dedupe.Tx, call dedupe.Call, response dedupe.Answer) error {
			if response.Status != http.StatusBadRequest && response.Status != http.StatusCreated {
				return dedupe.ErrAskAgain
			}
			return recordAnswer(ctx, tx, call, response)
		})
		rc := newScriptedReceiver(t)
		for _, script := range []string{"401,400,201", "404,400,201", "200,400,201", "200,401,400,201"} {
			a.mustEnqueue(dedupe.Call{URL: rc.URL + "/" + script, OnAnswer: "f", State: []byte(script)})
		}
		a.startRelay(&http.Client{}, time.Hour)
		a.waitUntilNonePending()
		assert.ElementsMatch(t, []string{
			"401,400,201: 400 false", "404,400,201: 201 true", "200,400,201: 201 true", "200,401,400,201: 201 true",
		}, a.listEffects(), "after ErrAskAgain for a status other than 401 the outcome is unknown, so a 400 is not final")
	})
}

func TestErrAskAgainDoesNotResendAfterTheRetention(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		var handlerError atomic.Pointer[error]
		a.HandleAnswers("f", func(context.Context, *dedupe.Tx, dedupe.Call, dedupe.Answer) error { return *handlerError.Load() })
		handlerError.Store(new(errors.New("handler failure")))
		rc := newScriptedReceiver(t)
		ids := a.mustEnqueue(dedupe.Call{URL: rc.URL + "/201", OnAnswer: "f"}, dedupe.Call{URL: rc.URL + "/500r", OnAnswer: "f"})
		stop := a.startRelayFor(rc.server, time.Hour)
		a.waitForRowCount("dedupe_outbox WHERE attempts > 0", 2)
		stop()

		// Both calls are dead letters whose keys may have expired at the receiver.
		a.exec(`UPDATE dedupe_outbox SET retry_until = 0, due_at = NULL`)
		handlerError.Store(&dedupe.ErrAskAgain)
		require.NoError(t, a.Requeue(t.Context(), ids[0]))
		require.NoError(t, a.Resolve(t.Context(), ids[1], dedupe.Answer{Status: http.StatusCreated}))
		a.startRelayFor(rc.server, time.Hour)
		a.waitForRowCount("dedupe_outbox WHERE due_at IS NULL OR attempts > 1", 2)
		for _, id := range ids {
			assert.Len(t, rc.listArrivalTimes(id), 1)
			assert.ErrorIs(t, a.Requeue(t.Context(), id), dedupe.ErrExpired)
		}
	})
}

func TestRequestWithAPendingCall(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		a := newApp(t, newSQLite(t))
		a.HandleAnswers("f", func(context.Context, *dedupe.Tx, dedupe.Call, dedupe.Answer) error { return nil })
		s := &server{httptest.NewTestServer(t, a.wrapHandler(func(w http.ResponseWriter, r *http.Request) {
			_, err := dedupe.TxFrom(r.Context()).Await(r.Context(), dedupe.Call{URL: "http://host0.invalid", OnAnswer: "f"})
			assert.NoError(t, err)
			w.WriteHeader(http.StatusAccepted)
		}, dedupe.WithOptionalKey(), dedupe.WithRouteTimeout(time.Second))), t}
		s.Client() // starts the in-memory server
		assert.Equal(t, http.StatusAccepted, s.post("", "x").status, "without a key it must not be told to retry")
		assert.Equal(t, http.StatusServiceUnavailable, s.post("k", "x").status)

		_, err := a.Erase(t.Context(), "alice")
		require.ErrorIs(t, err, dedupe.ErrCallsPending)
		a.ageKeys(1000 * time.Hour)
		_, err = a.Purge(t.Context())
		require.NoError(t, err)
		assert.Equal(t, dedupe.Erased, a.queryState(a.Settle, "alice", "k"))
	})
}

func TestRateLimitPausesItsURL(t *testing.T) {
	t.Parallel()
	a := newApp(t, newSQLite(t))
	var requestCount atomic.Int64
	rateLimited := newServer(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		requestCount.Add(1)
		w.Header().Set("Retry-After", "60")
		w.WriteHeader(http.StatusTooManyRequests)
	}))
	calls := make([]dedupe.Call, 500)
	for i := range calls {
		calls[i].URL = rateLimited.URL
	}
	a.mustEnqueue(calls...)
	a.startRelay(&http.Client{}, time.Hour)
	require.Eventually(t, func() bool { return requestCount.Load() > 0 }, waitTimeout, time.Millisecond)
	assert.Never(t, func() bool { return requestCount.Load() > 100 }, 500*time.Millisecond, 10*time.Millisecond)
}

func TestRateLimitAlsoPausesCallsEnqueuedLater(t *testing.T) {
	t.Parallel()
	a := newApp(t, newSQLite(t))
	var requestCount atomic.Int64
	rc := newReceiver(t, func(w http.ResponseWriter, _ *http.Request, _ int) {
		if requestCount.Add(1) == 1 {
			w.Header().Set("Retry-After", "0.3")
			w.WriteHeader(http.StatusTooManyRequests)
		}
	})
	first := a.mustEnqueue(dedupe.Call{URL: rc.URL})[0]
	a.startRelayFor(rc.server, time.Hour)
	a.waitForRowCount("dedupe_outbox WHERE attempts = 0", 0)
	later := a.mustEnqueue(dedupe.Call{URL: rc.URL})[0]
	a.waitUntilNonePending()
	assert.GreaterOrEqual(t, rc.listArrivalTimes(later)[0].Sub(rc.listArrivalTimes(first)[0]), 300*time.Millisecond)
}
