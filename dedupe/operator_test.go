package dedupe_test

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
)

func (a *app) listCallIDs(filter dedupe.CallFilter) (ids []string) {
	for call, err := range a.Calls(a.t.Context(), filter) {
		require.NoError(a.t, err)
		ids = append(ids, call.ID)
	}
	return ids
}

func (a *app) mustLookupCall(id string) dedupe.OutboxCall {
	call, err := a.LookupCall(a.t.Context(), id)
	require.NoError(a.t, err)
	return call
}

func TestCallsAppliesEachFilter(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		ids := a.mustEnqueue(
			dedupe.Call{URL: "http://127.0.0.1/a_b", Queue: "webhooks"},
			dedupe.Call{URL: "http://127.0.0.1/a-b", OrderingKey: "k"},
			dedupe.Call{Topic: "orders", Queue: "events"},
		)
		ids = append(ids, a.startEnqueuingServer()("alice", "k", "{}", "charge")...)
		for index, id := range ids {
			a.exec(fmt.Sprintf(`UPDATE dedupe_outbox SET created_at = %d WHERE id = '%s'`, 1000*(index+1), id))
		}
		a.exec(`UPDATE dedupe_outbox SET due_at = NULL, last_error = 'status 404 Not Found' WHERE queue = 'webhooks'`)

		for _, testCase := range []struct {
			filter      dedupe.CallFilter
			expectedIDs []string
		}{
			{dedupe.CallFilter{}, ids},
			{dedupe.CallFilter{Status: dedupe.CallDead}, ids[:1]},
			{dedupe.CallFilter{Status: dedupe.CallPending}, ids[1:]},
			{dedupe.CallFilter{Queues: []string{" Events", ""}}, ids[1:]},
			{dedupe.CallFilter{Topic: "orders "}, ids[2:3]},
			{dedupe.CallFilter{Topic: " "}, nil},
			{dedupe.CallFilter{OrderingKey: "k"}, ids[1:2]},
			{dedupe.CallFilter{Scope: "alice"}, ids[3:]},
			{dedupe.CallFilter{URLPrefix: "HTTP://127.0.0.1/a_"}, ids[:1]},
			{dedupe.CallFilter{ErrorContains: "not found"}, ids[:1]},
			{dedupe.CallFilter{ErrorContains: "%"}, nil},
			{dedupe.CallFilter{EnqueuedSince: time.Unix(2, 0), EnqueuedBefore: time.Unix(4, 0)}, ids[1:3]},
			{dedupe.CallFilter{Status: dedupe.CallDead, Scope: "alice"}, nil},
		} {
			assert.Equal(t, testCase.expectedIDs, a.listCallIDs(testCase.filter), "%+v", testCase.filter)
		}
		_, _, err := a.RequeueAll(t.Context(), dedupe.CallFilter{Status: "failed"})
		require.ErrorContains(t, err, `Status is "failed"`)

		call := a.mustLookupCall(" " + strings.ToUpper(ids[0]))
		assert.Equal(t, dedupe.OutboxCall{
			Method: "POST", URL: "http://127.0.0.1/a_b", Header: http.Header{}, Queue: "webhooks",
			ID: ids[0], Status: dedupe.CallDead, Enqueued: time.Unix(1, 0), LastError: "status 404 Not Found",
		}, call)
		_, err = a.LookupCall(t.Context(), "missing")
		assert.ErrorIs(t, err, dedupe.ErrNotFound)
	})
}

func TestRequeueSkipsBackoffAndNotBefore(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		receiver := newScriptedReceiver(t)
		ids := a.mustEnqueue(
			dedupe.Call{URL: receiver.URL + "/500,200", OrderingKey: "k"},
			dedupe.Call{URL: receiver.URL + "/200", OrderingKey: "k"},
			dedupe.Call{URL: receiver.URL + "/200", NotBefore: time.Now().Add(time.Hour)},
		)
		a.startRelayFor(receiver.server, 100*time.Hour, dedupe.WithBackoff(10*time.Hour, 10*time.Hour))
		a.waitForRowCount("dedupe_outbox WHERE attempts = 1", 1)
		assert.Greater(t, time.Until(a.mustLookupCall(ids[0]).NextAttempt), 5*time.Second)
		assert.Zero(t, a.mustLookupCall(ids[1]).NextAttempt)
		require.ErrorContains(t, a.Requeue(t.Context(), ids[1]), "blocked by an earlier call")
		require.ErrorIs(t, a.Resolve(t.Context(), ids[0], dedupe.Answer{Status: http.StatusOK}), dedupe.ErrNotFound)

		require.NoError(t, a.Requeue(t.Context(), ids[0]))
		require.NoError(t, a.Requeue(t.Context(), ids[2]))
		a.waitForRowCount("dedupe_outbox", 0)
		assert.ElementsMatch(t, ids, receiver.listKeys())
	})
}

func TestRequeueAllSkipsExpiredDeadLetters(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		ids := a.mustEnqueue(append(slices.Repeat([]dedupe.Call{{Topic: "t"}}, 3), dedupe.Call{Topic: "other"})...)
		a.exec(`UPDATE dedupe_outbox SET due_at = NULL`)
		a.exec(`UPDATE dedupe_outbox SET doubts = 1, retry_until = 0 WHERE id = '` + ids[0] + `'`)
		requeuedCount, skippedCount, err := a.RequeueAll(t.Context(), dedupe.CallFilter{Topic: "t"})
		require.NoError(t, err)
		assert.Equal(t, []int{2, 1}, []int{requeuedCount, skippedCount})
		assert.ElementsMatch(t, ids[1:3], a.listCallIDs(dedupe.CallFilter{Status: dedupe.CallPending}))
	})
}

func TestCallInFlightIsNeitherRescheduledNorReportedCanceled(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		barrier := newBarrier(t)
		receiver := newReceiver(t, func(w http.ResponseWriter, _ *http.Request, _ int) {
			barrier.wait()
			w.WriteHeader(http.StatusInternalServerError)
		})
		id := a.mustEnqueue(dedupe.Call{URL: receiver.URL})[0]
		stopRelay := a.startRelayFor(receiver.server, time.Hour)
		<-barrier.reached
		require.NoError(t, a.Requeue(t.Context(), id, dedupe.ReceiverAsked))
		assert.True(t, a.mustLookupCall(id).NextAttempt.After(time.Now()), "the lease is intact")

		require.ErrorIs(t, a.Discard(t.Context(), id), dedupe.ErrMayHaveApplied)
		barrier.release()
		stopRelay() // records the result of the attempt
		call := a.mustLookupCall(id)
		assert.Equal(t, dedupe.CallDead, call.Status)
		assert.True(t, call.MayHaveApplied)
		assert.Len(t, receiver.listArrivalTimes(id), 1)

		require.ErrorIs(t, a.Cancel(t.Context(), id), dedupe.ErrMayHaveApplied)
		require.NoError(t, a.Discard(t.Context(), id))
		assert.Zero(t, a.countRows("dedupe_outbox"))
	})
}

func TestCancelSucceedsOnlyIfNoAttemptWasApplied(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		receiver := newScriptedReceiver(t)
		ids := a.mustEnqueue(dedupe.Call{URL: receiver.URL + "/429"}, dedupe.Call{URL: receiver.URL + "/400"}, dedupe.Call{URL: receiver.URL + "/500"})
		a.startRelayFor(receiver.server, 100*time.Hour, dedupe.WithBackoff(10*time.Hour, 10*time.Hour))
		a.waitForRowCount("dedupe_outbox WHERE attempts = 1", 3)
		require.NoError(t, a.Cancel(t.Context(), ids[0]))
		require.NoError(t, a.Cancel(t.Context(), ids[1]))
		require.ErrorIs(t, a.Cancel(t.Context(), ids[2]), dedupe.ErrMayHaveApplied)
		assert.Equal(t, ids[2:], a.listCallIDs(dedupe.CallFilter{}))
	})
}

func TestCancelPreservesTheOrderOfTheRemainingCalls(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		var calls []dedupe.Call
		for index := range 40 {
			calls = append(calls, dedupe.Call{Topic: "t", OrderingKey: "k", Body: []byte(strconv.Itoa(index))})
		}
		ids := a.mustEnqueue(calls...)
		isCanceled := map[string]bool{}
		for _, index := range []int{0, 39, 2, 3} { // the first, the last, and two adjacent calls
			require.NoError(t, a.Discard(t.Context(), ids[index]))
			isCanceled[ids[index]] = true
		}
		ids = append(ids, a.mustEnqueue(calls[0])...)

		var mu sync.Mutex
		var publishedIDs []string
		a.startRelayFor(newScriptedReceiver(t).server, time.Hour, dedupe.WithPublisher(func(_ context.Context, id string, _ dedupe.Call) error {
			mu.Lock()
			defer mu.Unlock()
			publishedIDs = append(publishedIDs, id)
			return nil
		}))
		for index := 5; index < 39; index += 2 { // these race with the relay
			isCanceled[ids[index]] = a.Cancel(t.Context(), ids[index]) == nil
			_ = a.Requeue(t.Context(), ids[index]) // finds the call only if Cancel made it a dead letter
		}
		a.waitForRowCount("dedupe_outbox", 0)

		mu.Lock()
		defer mu.Unlock()
		assert.Equal(t, slices.DeleteFunc(ids, func(id string) bool { return isCanceled[id] }), slices.Compact(publishedIDs))
		assert.Zero(t, a.countRows("dedupe_queues"))
	})
}

func TestEraseDeletesDeadLettersAndReportsPendingCalls(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		receiver := newScriptedReceiver(t)
		a.HandleAnswers("refund", func(ctx context.Context, tx *dedupe.Tx, _ dedupe.Call, _ dedupe.Answer) error {
			_, err := tx.Enqueue(ctx, dedupe.Call{URL: receiver.URL + "/400"})
			return err
		})
		s := a.startServer(func(w http.ResponseWriter, r *http.Request) {
			for _, call := range []dedupe.Call{{URL: receiver.URL + "/200", OnAnswer: "refund"}, {URL: receiver.URL + "/200", Queue: "unserved"}} {
				_, err := dedupe.TxFrom(r.Context()).Enqueue(r.Context(), call)
				assert.NoError(t, err)
			}
			w.WriteHeader(http.StatusCreated)
		}, dedupe.WithOptionalKey())
		s.post("k", "")
		keylessRequest := s.newRequest(http.MethodPost, "/", "", "")
		keylessRequest.Header.Set("Caller", "bob")
		s.doRequest(keylessRequest)
		a.startRelayFor(receiver.server, time.Hour)
		a.waitForRowCount("dedupe_outbox WHERE due_at IS NULL", 2)

		erasedCount, err := a.Erase(t.Context(), "alice")
		require.ErrorIs(t, err, dedupe.ErrCallsPending)
		assert.EqualValues(t, 1, erasedCount)
		assert.Contains(t, a.log.String(), "Erase deleted a dead letter")
		pendingIDs := a.listCallIDs(dedupe.CallFilter{Scope: "alice"})
		require.Len(t, pendingIDs, 1)

		require.NoError(t, a.Cancel(t.Context(), pendingIDs[0]))
		_, err = a.Erase(t.Context(), "alice")
		require.NoError(t, err)
		assert.Len(t, a.listCallIDs(dedupe.CallFilter{Scope: "bob"}), 2)
		assert.Equal(t, 2, a.countRows("dedupe_outbox"))
	})
}

func TestQueueBacklogsShowAQueueWithoutARelay(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		receiver := newScriptedReceiver(t)
		a.mustEnqueue(dedupe.Call{URL: receiver.URL + "/400"}, dedupe.Call{Topic: "t", Queue: "typo"},
			dedupe.Call{Topic: "t", Queue: "delayed", NotBefore: time.Now().Add(5 * time.Hour)})
		a.exec(`UPDATE dedupe_outbox SET created_at = created_at - 7200000, due_at = due_at - 3600000`)
		stopRelay := a.startRelayFor(receiver.server, time.Hour)
		a.waitForRowCount("dedupe_outbox WHERE due_at IS NULL", 1)
		stopRelay()

		backlogs, err := a.QueueBacklogs(t.Context())
		require.NoError(t, err)
		for index := range backlogs {
			backlog := &backlogs[index]
			backlog.Age, backlog.Lag = backlog.Age.Truncate(time.Minute), backlog.Lag.Truncate(time.Minute)
		}
		assert.Equal(t, []dedupe.QueueBacklog{
			{Queue: "", Undelivered: 1, HasRelay: true},
			{Queue: "delayed", Calls: 1, Age: 2 * time.Hour},
			{Queue: "typo", Calls: 1, Age: 2 * time.Hour, Lag: time.Hour},
		}, backlogs)

		a.exec(`UPDATE dedupe_retentions SET expires_at = expires_at - 31000`)
		backlogs, err = a.QueueBacklogs(t.Context())
		require.NoError(t, err)
		assert.False(t, backlogs[0].HasRelay, "the heartbeat has timed out")
	})
}

func TestIdleRelayRenewsItsHeartbeat(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		a := newApp(t, newSQLite(t))
		ctx, cancel := context.WithCancel(t.Context())
		waitForRelay := runAsync(func() error { return a.Relay(ctx, &http.Client{}, 24*time.Hour) })
		time.Sleep(2 * time.Second)
		a.exec(`UPDATE dedupe_retentions SET expires_at = expires_at - 60000`)
		time.Sleep(15 * time.Second)
		backlogs, err := a.QueueBacklogs(t.Context())
		cancel()
		require.NoError(t, waitForRelay())
		require.NoError(t, err)
		assert.Equal(t, []dedupe.QueueBacklog{{HasRelay: true}}, backlogs)
	})
}

func TestOrderedCallCanceledInFlightBlocksItsKeyUntilDelivered(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		barrier := newBarrier(t)
		receiver := newReceiver(t, func(_ http.ResponseWriter, r *http.Request, _ int) {
			if r.URL.Path == "/first" {
				barrier.wait()
			}
		})
		ids := a.mustEnqueue(dedupe.Call{URL: receiver.URL + "/first", OrderingKey: "k"}, dedupe.Call{URL: receiver.URL, OrderingKey: "k"})
		a.startRelayFor(receiver.server, time.Hour)
		<-barrier.reached
		require.ErrorIs(t, a.Cancel(t.Context(), ids[0]), dedupe.ErrMayHaveApplied)
		require.ErrorIs(t, a.Discard(t.Context(), ids[0]), dedupe.ErrMayHaveApplied)
		require.ErrorContains(t, a.Resolve(t.Context(), ids[0], dedupe.Answer{Status: http.StatusOK}), "in flight")
		require.NoError(t, a.Requeue(t.Context(), ids[0], dedupe.ReceiverAsked))
		assert.True(t, a.mustLookupCall(ids[0]).NextAttempt.After(time.Now()), "the lease is intact")
		require.ErrorIs(t, a.Cancel(t.Context(), ids[0]), dedupe.ErrMayHaveApplied)
		assert.Zero(t, a.mustLookupCall(ids[1]).NextAttempt, "the second call is blocked")

		barrier.release()
		a.waitForRowCount("dedupe_outbox", 0)
		for _, id := range ids {
			assert.Len(t, receiver.listArrivalTimes(id), 1)
		}
	})
}

// Requeue locks the row of the call in flight, and Cancel may hold a lock on its successor's.
func TestLockedCallDefersTheResultWithoutBlockingTheRelay(t *testing.T) {
	t.Parallel()
	for name, lockedIndex := range map[string]int{"call in flight": 0, "successor": 1} {
		t.Run(name, func(t *testing.T) {
			forEachServer(t, func(t *testing.T, db dedupe.Database) {
				a, barrier := newApp(t, db), newBarrier(t)
				receiver := newReceiver(t, func(_ http.ResponseWriter, r *http.Request, _ int) {
					if r.URL.Path == "/first" {
						barrier.wait()
					}
				})
				ids := a.mustEnqueue(dedupe.Call{URL: receiver.URL + "/first", OrderingKey: "k"}, dedupe.Call{URL: receiver.URL, OrderingKey: "k"})
				a.startRelayFor(receiver.server, time.Hour)
				<-barrier.reached
				lockingTx, err := a.DB().BeginTx(t.Context(), nil)
				require.NoError(t, err)
				_, err = lockingTx.ExecContext(t.Context(), `UPDATE dedupe_outbox SET due_at = due_at WHERE id = `+a.getPlaceholder(), ids[lockedIndex])
				require.NoError(t, err)

				barrier.release()
				for range 3 { // the relay gets the first call's result meanwhile
					a.mustEnqueue(dedupe.Call{URL: receiver.URL + "/unrelated"})
					a.waitForRowCount("dedupe_outbox", 2)
				}
				assert.Empty(t, receiver.listArrivalTimes(ids[1]))
				require.NoError(t, lockingTx.Commit())
				a.waitForRowCount("dedupe_outbox", 0)
				for _, id := range ids {
					assert.Len(t, receiver.listArrivalTimes(id), 1)
				}
			})
		})
	}
}
