package dedupe_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
)

// newAwaitingHandler returns a handler that writes an effect, and defers its response to the AnswerFunc "forward".
func newAwaitingHandler(t *testing.T, url string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		assert.NoError(t, writeEffect(r.Context(), "order"))
		_, err := dedupe.TxFrom(r.Context()).Await(r.Context(), dedupe.Call{URL: url, OnAnswer: "forward"})
		assert.NoError(t, err)
		w.WriteHeader(http.StatusAccepted)
	}
}

func forwardAnswer(ctx context.Context, tx *dedupe.Tx, _ dedupe.Call, answer dedupe.Answer) error {
	return tx.Respond(ctx, answer)
}

// newBlockingProvider responds with "paid" once its barrier is released.
func newBlockingProvider(t *testing.T) (*receiver, *barrier) {
	barrier := newBarrier(t)
	return newReceiver(t, func(w http.ResponseWriter, _ *http.Request, _ int) {
		barrier.wait()
		w.Header().Set("X-Charge", "1")
		w.WriteHeader(http.StatusCreated)
		_, _ = io.WriteString(w, "paid")
	}), barrier
}

func TestRequestWaitsForItsCallWithoutAConnection(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, db dedupe.Database) {
		a, worker := newApp(t, db), newApp(t, db)
		a.HandleAnswers("forward", forwardAnswer)
		worker.HandleAnswers("forward", forwardAnswer)
		a.DB().SetMaxOpenConns(1)
		worker.DB().SetMaxOpenConns(1)
		provider, barrier := newBlockingProvider(t)
		worker.startRelayFor(provider.server, time.Hour)
		s := a.startServer(newAwaitingHandler(t, provider.URL))
		waitForFirst := runAsync(func() testResponse { return s.post("k", "") })
		<-barrier.reached

		assert.Equal(t, http.StatusCreated, a.startServer(a.handleCreate).post("other", "other").status)
		assert.True(t, worker.runOnce(t.Context(), "c", "1"))
		retry := s.post("k", "")
		assertProblem(t, retry, http.StatusConflict, "outstanding")
		assert.NotEmpty(t, retry.header.Get("Retry-After"))
		assertProblem(t, s.post("k", "changed"), http.StatusUnprocessableEntity, "already used")
		assert.Equal(t, dedupe.Pending, a.queryState(a.Lookup, "alice", "k"))
		waitForSettle := runAsync(func() dedupe.State { return a.queryState(a.Settle, "alice", "k") })

		barrier.release()
		for r, expectedReplay := range map[*testResponse]bool{new(waitForFirst()): false, new(s.post("k", "")): true} {
			assert.Equal(t, http.StatusCreated, r.status)
			assert.Equal(t, "paid 1", r.body+" "+r.header.Get("X-Charge"))
			assert.Equal(t, expectedReplay, r.isReplayed())
		}
		assert.Equal(t, dedupe.Applied, waitForSettle())
		assert.Equal(t, []string{"c/1", "order", "other"}, a.listEffects())
	})
}

func TestPendingKeyOutlivesItsRequestAndItsRetention(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		a.HandleAnswers("forward", forwardAnswer)
		provider := newScriptedReceiver(t)
		s := a.startServer(newAwaitingHandler(t, provider.URL+"/402"), dedupe.WithRouteTimeout(time.Second), dedupe.WithRetention(time.Hour))
		for a.countRows("dedupe_outbox") == 0 { // retry if the handler exceeded its timeout
			require.Equal(t, http.StatusServiceUnavailable, s.post("k", "").status)
		}
		purgeAfter := func(elapsed time.Duration) int64 {
			a.ageKeys(elapsed)
			purgedCount, err := a.Purge(t.Context())
			require.NoError(t, err)
			return purgedCount
		}
		assert.Zero(t, purgeAfter(2*time.Hour))

		a.startRelayFor(provider.server, time.Hour)
		a.waitUntilNonePending()
		assert.Equal(t, http.StatusPaymentRequired, s.postUntilFinal("k", "").status)
		assert.Equal(t, dedupe.Refused, a.queryState(a.Lookup, "alice", "k"))
		assert.Zero(t, purgeAfter(59*time.Minute))
		assert.EqualValues(t, 1, purgeAfter(2*time.Minute))
	})
}

func TestAnswerFuncDefersTheResponseToAnotherCall(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		provider := newScriptedReceiver(t)
		omitsResponse := true
		a.HandleAnswers("last", forwardAnswer)
		a.HandleAnswers("forward", func(ctx context.Context, tx *dedupe.Tx, _ dedupe.Call, _ dedupe.Answer) error {
			if err := writeEffect(ctx, "charge"); err != nil || omitsResponse {
				omitsResponse = false
				return err
			}
			_, err := tx.Await(ctx, dedupe.Call{URL: provider.URL + "/204", OnAnswer: "last"})
			return err
		})
		a.startRelayFor(provider.server, time.Hour)
		s := a.startServer(newAwaitingHandler(t, provider.URL+"/201"), dedupe.WithOptionalKey())
		assert.Equal(t, http.StatusNoContent, s.post("", "").status)
		assert.Equal(t, []string{"charge", "order"}, a.listEffects())
		assert.Contains(t, a.log.String(), "neither Respond nor Await")
	})
}

func TestRolledBackAwaitKeepsTheHandlersResponse(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		a.HandleAnswers("forward", forwardAnswer)
		s := a.startServer(func(w http.ResponseWriter, r *http.Request) {
			assert.Error(t, dedupe.TxFrom(r.Context()).Savepoint(r.Context(), func() error {
				newAwaitingHandler(t, "http://127.0.0.1/")(w, r)
				return errors.New("roll back")
			}))
		})
		assert.Equal(t, http.StatusAccepted, s.post("k", "").status)
		assert.True(t, s.post("k", "").isReplayed())
		assert.Zero(t, a.countRows("dedupe_outbox"))
	})
}

func TestErasedOrDiscardedKeyStopsWaiting(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		a.HandleAnswers("forward", forwardAnswer)
		provider, barrier := newBlockingProvider(t)
		a.startRelayFor(provider.server, time.Hour)
		s := a.startServer(newAwaitingHandler(t, provider.URL))
		waitForErased := runAsync(func() testResponse { return s.post("erased", "") })
		<-barrier.reached
		_, err := a.Erase(t.Context(), "alice")
		require.ErrorIs(t, err, dedupe.ErrCallsPending)
		barrier.release()
		a.waitUntilNonePending()

		s = a.startServer(newAwaitingHandler(t, newScriptedReceiver(t).URL+"/500r"))
		waitForDiscarded := runAsync(func() testResponse { return s.post("discarded", "") })
		a.waitForRowCount("dedupe_outbox WHERE due_at IS NULL", 1)
		require.NoError(t, a.Discard(t.Context(), a.listDeadLetters()[0].ID))

		assertProblem(t, waitForErased(), http.StatusInternalServerError, "not stored")
		assertProblem(t, waitForDiscarded(), http.StatusInternalServerError, "not stored")
		assert.Equal(t, 2, a.countRows("dedupe_keys WHERE status IS NULL AND expires_at IS NOT NULL"))
	})
}

func TestAwaitAndRespondRejectInvalidUse(t *testing.T) {
	t.Parallel()
	a := newApp(t, newSQLite(t))
	a.startServer(func(_ http.ResponseWriter, r *http.Request) {
		ctx := r.Context()
		tx := dedupe.TxFrom(ctx)
		assert.ErrorContains(t, tx.Savepoint(ctx, func() error {
			_, err := tx.Await(ctx, dedupe.Call{URL: "http://127.0.0.1/"})
			return err
		}), "OnAnswer is empty")
		_, err := a.Send(ctx, "n", dedupe.Call{URL: "http://127.0.0.1/"})
		assert.ErrorContains(t, err, "cannot be called inside")
		assert.ErrorContains(t, tx.Respond(ctx, dedupe.Answer{Status: http.StatusOK}), "through its ResponseWriter")
	}).post("k", "")
	_, err := a.Once(t.Context(), "c", "1", func(ctx context.Context, tx *dedupe.Tx) error {
		return tx.Respond(ctx, dedupe.Answer{Status: http.StatusBadGateway})
	})
	assert.ErrorContains(t, err, "neither a success nor a 4xx")
}

func TestSendFinishesAfterARestart(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, db dedupe.Database) {
		stoppedApp := newApp(t, db)
		provider, barrier := newBlockingProvider(t)
		call := dedupe.Call{URL: provider.URL, Body: []byte("42")}
		stopRelay := stoppedApp.startRelayFor(provider.server, time.Hour)
		ctx, cancel := context.WithCancel(t.Context())
		waitForSend := runAsync(func() error { _, err := stoppedApp.Send(ctx, "invoice", call); return err })
		<-barrier.reached
		cancel()
		require.ErrorIs(t, waitForSend(), context.Canceled)
		stopRelay()
		assert.Empty(t, stoppedApp.log.String(), "a shutdown is not logged as a failure")
		barrier.release()

		a := newApp(t, db)
		a.startRelayFor(provider.server, time.Hour)
		for range 2 {
			answer, err := a.Send(t.Context(), " invoice", call)
			require.NoError(t, err)
			assert.Equal(t, "paid", string(answer.Body))
		}
		assert.Len(t, provider.arrivals, 1, "one key")
		_, err := a.Send(t.Context(), "invoice", dedupe.Call{URL: provider.URL, Body: []byte("43")})
		require.ErrorContains(t, err, "used for another call")

		call.URL = newScriptedReceiver(t).URL + "/500r"
		_, err = a.Send(t.Context(), "unknown", call)
		require.ErrorIs(t, err, dedupe.ErrUndelivered)
		id := a.listDeadLetters()[0].ID
		assert.True(t, strings.HasSuffix(err.Error(), id+": status 500 Internal Server Error"), err)
		require.NoError(t, a.Discard(t.Context(), id))
		_, err = a.Send(t.Context(), "unknown", call)
		assert.ErrorContains(t, err, "may have been applied")
	})
}
