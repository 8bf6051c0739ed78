package dedupe_test

import (
	"context"
	"fmt"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
)

func TestQueuesHaveSeparateClientsRetentionsAndRetryRules(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		rc := newScriptedReceiver(t)
		attempts, deadLetters := make(chan dedupe.Attempt, 10), make(chan dedupe.Attempt, 10)
		a.startRelay(new(http.Client), time.Hour,
			dedupe.WithDeadLetterHook(func(_ context.Context, attempt dedupe.Attempt) { deadLetters <- attempt }))
		a.startRelay(new(http.Client), 72*time.Hour, dedupe.WithQueue(" Webhooks "),
			dedupe.WithRetryRule(func(int, http.Header) bool { return true }),
			dedupe.WithAttemptHook(func(_ context.Context, attempt dedupe.Attempt) { attempts <- attempt }))
		ids := a.mustEnqueue(dedupe.Call{URL: rc.URL + "/404,201", Queue: "webhooks"},
			dedupe.Call{URL: rc.URL + "/404,202"}, dedupe.Call{URL: rc.URL + "/201", Queue: "unserved"})

		require.Eventually(t, func() bool { return len(deadLetters) == 1 && len(attempts) == 2 }, waitTimeout, time.Millisecond)
		deadLetter := <-deadLetters
		assert.Equal(t, ids[1], deadLetter.ID)
		assert.Equal(t, http.StatusNotFound, deadLetter.Status)
		assert.Len(t, a.listDeadLetters(), 1)
		for i, status := range []int{http.StatusNotFound, http.StatusCreated} {
			attempt := <-attempts
			assert.Positive(t, attempt.Duration)
			assert.Equal(t, status == http.StatusCreated, attempt.Err == nil)
			attempt.Duration, attempt.Err = 0, nil
			assert.Equal(t, dedupe.Attempt{ID: ids[0], Queue: "webhooks", Destination: rc.URL, Number: i + 1, Status: status}, attempt)
		}
		a.waitForRowCount("dedupe_outbox", 2)
		assert.Equal(t, 1, a.countRows("dedupe_outbox WHERE queue = 'unserved' AND leases = 0"))
	})
}

func TestNotBeforeDelaysACall(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		notBefore := time.Now().Add(300 * time.Millisecond)
		rc := newReceiver(t, func(_ http.ResponseWriter, r *http.Request, _ int) {
			assert.False(t, r.URL.Path == "/delayed" && time.Now().Before(notBefore.Add(-time.Millisecond)))
		})
		a.startRelay(rc.Client(), time.Hour)
		a.mustEnqueue(dedupe.Call{URL: rc.URL + "/delayed", NotBefore: notBefore},
			dedupe.Call{URL: rc.URL, OrderingKey: "k"}, dedupe.Call{URL: rc.URL + "/delayed", OrderingKey: "k", NotBefore: notBefore})
		a.waitForRowCount("dedupe_outbox", 0)
		require.Empty(t, a.listDeadLetters())
	})
}

func TestGracePeriodLetsAnAttemptFinish(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		barrier := newBarrier(t)
		rc := newReceiver(t, func(http.ResponseWriter, *http.Request, int) { barrier.wait() })
		ids := a.mustEnqueue(dedupe.Call{URL: rc.URL}, dedupe.Call{URL: rc.URL})
		ctx, cancel := context.WithCancel(t.Context())
		waitForRelay := runAsync(func() error {
			return a.Relay(ctx, rc.Client(), time.Hour, dedupe.WithConcurrency(1), dedupe.WithSendTimeout(time.Hour), dedupe.WithGracePeriod(time.Minute))
		})
		<-barrier.reached
		cancel()

		// The lease is still renewed, so no other relay repeats the call.
		var leaseExpiry int64
		require.NoError(t, a.ReadDB().QueryRow(`SELECT MAX(due_at) FROM dedupe_outbox`).Scan(&leaseExpiry))
		a.waitForRowCount(fmt.Sprint("dedupe_outbox WHERE leases = 1 AND due_at > ", leaseExpiry), 1)
		barrier.release()
		require.NoError(t, waitForRelay())
		assert.Equal(t, 1, a.countRows("dedupe_outbox"))
		assert.Len(t, append(rc.listArrivalTimes(ids[0]), rc.listArrivalTimes(ids[1])...), 1)
	})
}

func TestDefaultGracePeriodBoundsShutdown(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		a := newApp(t, newSQLite(t))
		id := a.mustEnqueue(dedupe.Call{URL: "http://host0.invalid/stalled"})[0]
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		start := time.Now()
		require.NoError(t, a.Relay(ctx, &http.Client{Transport: new(simulatedNetwork)}, time.Hour))
		assert.Equal(t, 11*time.Second, time.Since(start))
		call := a.mustLookupCall(id)
		assert.Equal(t, dedupe.CallPending, call.Status)
		assert.True(t, call.MayHaveApplied)
	})
}

func TestRetryAfterBeyondTheRetentionDeadLettersAtOnce(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		rc := newReceiver(t, func(w http.ResponseWriter, r *http.Request, _ int) {
			w.Header().Set("Retry-After", r.URL.RawQuery)
			w.WriteHeader(http.StatusServiceUnavailable)
		})
		a.mustEnqueue(dedupe.Call{URL: rc.URL + "?172800"}, dedupe.Call{URL: rc.URL + "?99999999999999999999999"}, dedupe.Call{URL: rc.URL + "?72000"})
		a.startRelay(rc.Client(), 24*time.Hour)
		a.waitForRowCount("dedupe_outbox WHERE attempts = 1", 3)
		assert.Equal(t, 2, a.countRows("dedupe_outbox WHERE due_at IS NULL AND last_error LIKE '%Retry-After beyond the retention'"))
		assert.Equal(t, 1, a.countRows("dedupe_outbox WHERE due_at IS NOT NULL AND url LIKE '%?72000'"))
	})
}

func TestTraceparentReachesTheReceiver(t *testing.T) {
	t.Parallel()
	const traceparent = "00-11111111111111111111111111111111-2222222222222222-01"
	a, received := newApp(t, newSQLite(t)), make(chan []string, 1)
	rc := newReceiver(t, func(_ http.ResponseWriter, r *http.Request, _ int) { received <- r.Header["Traceparent"] })
	a.startRelay(rc.Client(), time.Hour)
	for name, testCase := range map[string]struct {
		incoming   string
		callHeader http.Header
		expected   []string
	}{
		"inherited":  {traceparent, nil, []string{traceparent}},
		"overridden": {traceparent, http.Header{"traceparent": {"own"}}, []string{"own"}},
		"malformed":  {"00-x", nil, nil},
	} {
		s := a.startServer(func(w http.ResponseWriter, r *http.Request) {
			_, err := dedupe.TxFrom(r.Context()).Enqueue(r.Context(), dedupe.Call{URL: rc.URL, Header: testCase.callHeader})
			assert.NoError(t, err)
			w.WriteHeader(http.StatusOK)
		})
		req := s.newRequest(http.MethodPost, "/", name, "")
		req.Header.Set("Traceparent", testCase.incoming)
		require.Equal(t, http.StatusOK, s.doRequest(req).status)
		assert.Equal(t, testCase.expected, <-received, name)
	}
}
