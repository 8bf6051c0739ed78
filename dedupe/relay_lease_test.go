package dedupe_test

import (
	"context"
	"errors"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
)

// A lock on the row or on the database can delay renewal until the lease has expired.
func TestRelayDoesNotResendItsOwnCallAfterTheLeaseExpires(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		barrier := newBarrier(t)
		receiver := newReceiver(t, func(w http.ResponseWriter, r *http.Request, _ int) {
			if r.Header.Get("Blocks") != "" {
				barrier.wait()
				w.WriteHeader(http.StatusBadRequest)
			}
		})
		id := a.mustEnqueue(dedupe.Call{URL: receiver.URL, Header: http.Header{"Blocks": {"true"}}})[0]
		a.startRelayFor(receiver.server, time.Hour)
		<-barrier.reached
		for range 3 {
			a.exec(`UPDATE dedupe_outbox SET due_at = 0, lease_expires_at = 0`)
			a.mustEnqueue(dedupe.Call{URL: receiver.URL}) // the relay must lease from the same route
			a.waitForRowCount("dedupe_outbox", 1)
		}

		barrier.release()
		a.waitUntilNonePending()
		assert.Len(t, receiver.listArrivalTimes(id), 1)
		assert.NoError(t, a.Cancel(t.Context(), id), "the only attempt was rejected")
	})
}

func TestRelayContinuesAfterAnotherReleasedItsCall(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		barrier := newBarrier(t)
		receiver := newReceiver(t, func(_ http.ResponseWriter, _ *http.Request, attemptNumber int) {
			if attemptNumber == 1 {
				barrier.wait()
			}
		})
		a.mustEnqueue(dedupe.Call{URL: receiver.URL})
		a.startRelayFor(receiver.server, time.Hour, dedupe.WithSendTimeout(time.Hour))
		<-barrier.reached
		a.exec(`UPDATE dedupe_outbox SET due_at = 0, leases = leases + 2`)
		a.waitForRowCount("dedupe_outbox", 0)
	})
}

// cancelCallInFlight has a request of alice enqueue a call with the answer function "f", and
// cancels it in flight. finishAttempt makes the receiver respond with status, and stops the relay.
func (a *app) cancelCallInFlight(status int) (id string, rc *receiver, finishAttempt func()) {
	barrier := newBarrier(a.t)
	rc = newReceiver(a.t, func(w http.ResponseWriter, _ *http.Request, _ int) {
		barrier.wait()
		w.WriteHeader(status)
	})
	id = a.startServer(func(w http.ResponseWriter, r *http.Request) {
		id, err := dedupe.TxFrom(r.Context()).Enqueue(r.Context(), dedupe.Call{URL: rc.URL, OnAnswer: "f", State: []byte("charge")})
		assert.NoError(a.t, err)
		_, _ = w.Write([]byte(id))
	}).post("k", "").body
	stopRelay := a.startRelayFor(rc.server, time.Hour, dedupe.WithGracePeriod(time.Minute))
	<-barrier.reached
	require.ErrorIs(a.t, a.Cancel(a.t.Context(), id), dedupe.ErrMayHaveApplied)
	return id, rc, func() {
		barrier.release()
		stopRelay()
	}
}

func TestAnswerFuncGetsTheResponseOfACallCanceledInFlight(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		a.HandleAnswers("f", recordAnswer)
		_, _, finishAttempt := a.cancelCallInFlight(http.StatusCreated)
		finishAttempt()
		assert.Equal(t, []string{"charge: 201 true"}, a.listEffects())
		assert.Zero(t, a.countRows("dedupe_outbox"))
	})
}

func TestCallCanceledInFlightKeepsTheResponseThatItsAnswerFuncFailedOn(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		var isRepaired atomic.Bool
		a.HandleAnswers("f", func(ctx context.Context, tx *dedupe.Tx, call dedupe.Call, response dedupe.Answer) error {
			if !isRepaired.Load() {
				return errors.New("handler failure")
			}
			return recordAnswer(ctx, tx, call, response)
		})
		id, receiver, finishAttempt := a.cancelCallInFlight(http.StatusCreated)
		finishAttempt()
		assert.Equal(t, dedupe.CallDead, a.mustLookupCall(id).Status)
		require.ErrorIs(t, a.Cancel(t.Context(), id), dedupe.ErrMayHaveApplied)

		isRepaired.Store(true)
		require.NoError(t, a.Requeue(t.Context(), id))
		a.startRelayFor(receiver.server, time.Hour)
		a.waitForRowCount("dedupe_outbox", 0)
		assert.Equal(t, []string{"charge: 201 true"}, a.listEffects())
		assert.Len(t, receiver.listArrivalTimes(id), 1)
	})
}

func TestEraseKeepsACanceledCallUntilItsAttemptEnds(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		a.HandleAnswers("f", recordAnswer)
		id, _, finishAttempt := a.cancelCallInFlight(http.StatusInternalServerError)
		_, err := a.Erase(t.Context(), "alice")
		require.ErrorIs(t, err, dedupe.ErrCallsPending)
		assert.Equal(t, []string{id}, a.listCallIDs(dedupe.CallFilter{Scope: "alice"}))

		finishAttempt()
		_, err = a.Erase(t.Context(), "alice")
		require.NoError(t, err)
		assert.Zero(t, a.countRows("dedupe_outbox"))
		assert.Empty(t, a.listEffects())
	})
}
