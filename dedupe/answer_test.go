package dedupe_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
)

// recordAnswer is an AnswerFunc that writes the call's state and the response as an effect.
func recordAnswer(ctx context.Context, _ *dedupe.Tx, call dedupe.Call, answer dedupe.Answer) error {
	return writeEffect(ctx, strings.TrimSpace(fmt.Sprintf("%s: %d %t %s", call.State, answer.Status, answer.Applied(), answer.Body)))
}

// newScriptedReceiver responds to each attempt according to the next comma-separated step in
// the request's path, and repeats the last step. A step is a status, with the suffix "r" for a
// replay, or "cut" to close the connection before the response, or "short" to truncate the body.
func newScriptedReceiver(t *testing.T) *receiver {
	return newReceiver(t, func(w http.ResponseWriter, r *http.Request, attemptNumber int) {
		steps := strings.Split(r.URL.Path[1:], ",")
		step, isReplayed := strings.CutSuffix(steps[min(attemptNumber, len(steps))-1], "r")
		switch step {
		case "cut":
			panic(http.ErrAbortHandler)
		case "short":
			w.Header().Set("Content-Length", "10")
			return
		}
		status, _ := strconv.Atoi(step)
		w.Header().Set("Location", "/200")
		w.Header().Set("Idempotent-Replayed", strconv.FormatBool(isReplayed))
		w.WriteHeader(status)
	})
}

func (a *app) waitForRowCount(from string, expectedCount int) {
	a.t.Helper()
	require.Eventually(a.t, func() bool { return a.countRows(from) == expectedCount }, waitTimeout, 5*time.Millisecond, from)
}

func TestAnswerFuncGetsOnlyAResponseWithAKnownOutcome(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		a.HandleAnswers("record", recordAnswer)
		receiver := newScriptedReceiver(t)
		for _, script := range []string{
			"201", "400", "429,400", "cut,402", "500,400r", "short,201", "cut,401,201", "500,429,404,201", "303,400,201", "307,201", "500r",
		} {
			a.mustEnqueue(dedupe.Call{URL: receiver.URL + "/" + script, OnAnswer: " record", State: []byte(script), Declines: []int{402}})
		}
		a.startRelayFor(receiver.server, time.Hour)
		a.waitUntilNonePending()
		assert.ElementsMatch(t, []string{
			"201: 201 true", "400: 400 false", "429,400: 400 false", "cut,402: 402 false", "500,400r: 400 false", "short,201: 201 true",
			"cut,401,201: 201 true", "500,429,404,201: 201 true", "303,400,201: 201 true", "307,201: 201 true",
		}, a.listEffects())
		require.Len(t, a.listDeadLetters(), 1)
		assert.Equal(t, "500r", string(a.listDeadLetters()[0].State))
	})
}

func TestTransparentRetryMakesTheOutcomeUnknown(t *testing.T) {
	t.Parallel()
	a, receiver := newApp(t, newSQLite(t)), newScriptedReceiver(t)
	a.HandleAnswers("record", recordAnswer)
	a.startRelayFor(receiver.server, time.Hour)
	a.mustEnqueue(dedupe.Call{URL: receiver.URL + "/204"}) // leaves a connection to reuse
	a.waitUntilNonePending()
	a.mustEnqueue(dedupe.Call{URL: receiver.URL + "/cut,401,201", OnAnswer: "record"})
	a.waitUntilNonePending()
	assert.Equal(t, []string{": 201 true"}, a.listEffects())
}

func TestRefusedConnectionIsNotApplied(t *testing.T) {
	t.Parallel()
	a, receiver, closedReceiver := newApp(t, newSQLite(t)), newScriptedReceiver(t), newScriptedReceiver(t)
	closedReceiver.Close()
	a.HandleAnswers("record", recordAnswer)
	a.mustEnqueue(dedupe.Call{URL: closedReceiver.URL, OnAnswer: "record"})
	stopRelay := a.startRelayFor(receiver.server, time.Hour)
	a.waitForRowCount(`dedupe_outbox WHERE attempts > 0`, 1)
	stopRelay()
	a.exec(`UPDATE dedupe_outbox SET url = '` + receiver.URL + `/400'`)
	a.startRelayFor(receiver.server, time.Hour)
	a.waitUntilNonePending()
	assert.Equal(t, []string{": 400 false"}, a.listEffects())
}

// The first relay receives a 400 while a second relay's attempt is in flight.
func TestRejectionIsIgnoredAfterTheLeaseIsLost(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, db dedupe.Database) {
		a, b := newApp(t, db), newApp(t, db)
		a.HandleAnswers("record", recordAnswer)
		b.HandleAnswers("record", recordAnswer)
		barriers := []*barrier{newBarrier(t), newBarrier(t)}
		receiver := newReceiver(t, func(w http.ResponseWriter, r *http.Request, attemptNumber int) {
			if r.URL.Path != "/later" && attemptNumber <= len(barriers) {
				barriers[attemptNumber-1].wait()
				w.WriteHeader(http.StatusBadRequest)
			}
		})
		a.mustEnqueue(dedupe.Call{URL: receiver.URL, OnAnswer: "record"})
		a.startRelayFor(receiver.server, time.Hour, dedupe.WithConcurrency(1))
		<-barriers[0].reached
		a.exec(`UPDATE dedupe_outbox SET due_at = 0, leases = leases + 1`)
		b.startRelayFor(receiver.server, time.Hour, dedupe.WithConcurrency(1))
		<-barriers[1].reached

		// The first relay has one sender, so this call shows when it has processed its 400.
		barriers[0].release()
		a.mustEnqueue(dedupe.Call{URL: receiver.URL + "/later", OnAnswer: "record", State: []byte("later")})
		a.waitForRowCount("effects", 1)
		barriers[1].release()
		a.waitUntilNonePending()
		assert.ElementsMatch(t, []string{": 200 true", "later: 200 true"}, a.listEffects())
	})
}

func TestUnknownOutcomeIsDeadLettered(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		a.HandleAnswers("record", recordAnswer)
		receiver := newScriptedReceiver(t)
		id := a.mustEnqueue(dedupe.Call{URL: receiver.URL + "/500,401", OnAnswer: "record"})[0]
		a.startRelayFor(receiver.server, time.Second)
		a.waitUntilNonePending()
		assert.Empty(t, a.listEffects())
		require.ErrorIs(t, a.Requeue(t.Context(), id), dedupe.ErrExpired)

		require.ErrorContains(t, a.Resolve(t.Context(), id, dedupe.Answer{}), "0 is not the status")
		require.NoError(t, a.Resolve(t.Context(), id, dedupe.Answer{Status: http.StatusCreated, Body: []byte("found")}))
		a.waitUntilNonePending()
		assert.Equal(t, []string{": 201 true found"}, a.listEffects())
	})
}

func TestFailedAnswerFuncIsRetriedWithTheStoredResponse(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		var runCount atomic.Int64
		var isFixed atomic.Bool
		a.HandleAnswers("flaky", func(ctx context.Context, tx *dedupe.Tx, call dedupe.Call, answer dedupe.Answer) error {
			assert.Equal(t, "1", answer.Header.Get("X-Attempt"))
			err := recordAnswer(ctx, tx, call, answer)
			runNumber := runCount.Add(1)
			switch {
			case isFixed.Load():
				return err
			case runNumber == 1:
				panic("injected")
			case runNumber == 2:
				_, _ = tx.ExecContext(ctx, uniqueViolationSQL)
				return nil
			}
			return errors.New("broken")
		})
		receiver := newReceiver(t, func(w http.ResponseWriter, _ *http.Request, attemptNumber int) {
			w.Header().Set("X-Attempt", strconv.Itoa(attemptNumber))
			_, _ = io.WriteString(w, "paid")
		})
		id := a.mustEnqueue(dedupe.Call{URL: receiver.URL, OnAnswer: "flaky"})[0]
		stopRelay := a.startRelayFor(receiver.server, time.Hour)
		require.Eventually(t, func() bool { return runCount.Load() >= 3 }, waitTimeout, time.Millisecond)
		stopRelay()
		assert.Contains(t, a.log.String(), "panic: injected")

		a.exec(`UPDATE dedupe_outbox SET retry_until = 0`)
		a.startRelayFor(receiver.server, time.Hour)
		a.waitUntilNonePending()
		require.Len(t, a.listDeadLetters(), 1)
		assert.Equal(t, "the function flaky failed: broken", a.listDeadLetters()[0].LastError)

		isFixed.Store(true)
		require.NoError(t, a.Requeue(t.Context(), id))
		a.waitUntilNonePending()
		assert.Equal(t, []string{": 200 true paid"}, a.listEffects())
		assert.Len(t, receiver.listArrivalTimes(id), 1)
	})
}

func TestOversizedResponseIsDeadLettered(t *testing.T) {
	t.Parallel()
	a := newApp(t, newSQLite(t))
	a.HandleAnswers("record", recordAnswer)
	receiver := newReceiver(t, func(w http.ResponseWriter, _ *http.Request, _ int) { _, _ = w.Write(make([]byte, 1<<20+1)) })
	a.mustEnqueue(dedupe.Call{URL: receiver.URL, OnAnswer: "record"})
	a.startRelayFor(receiver.server, time.Hour)
	a.waitUntilNonePending()
	require.Len(t, a.listDeadLetters(), 1)
	assert.Contains(t, a.listDeadLetters()[0].LastError, "status 200 OK, but the response body exceeds the limit")
}

func TestRelaySkipsCallsWithoutARegisteredFunction(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, db dedupe.Database) {
		upgradedApp, outdatedApp, receiver := newApp(t, db), newApp(t, db), newReceiver(t, respondOK)
		upgradedApp.HandleAnswers("record", recordAnswer)
		id := upgradedApp.mustEnqueue(dedupe.Call{URL: receiver.URL, OnAnswer: "record"}, dedupe.Call{Topic: "t"}, dedupe.Call{URL: receiver.URL})[0]
		outdatedApp.startRelayFor(receiver.server, time.Hour)
		outdatedApp.waitForRowCount("dedupe_outbox WHERE leases = 0", 2)
		outdatedApp.waitForRowCount("dedupe_outbox", 2)
		assert.Empty(t, receiver.listArrivalTimes(id))
		assert.Contains(t, outdatedApp.log.String(), "the answer function record")
		assert.Contains(t, outdatedApp.log.String(), "a publisher")

		upgradedApp.startRelayFor(receiver.server, time.Hour)
		upgradedApp.waitForRowCount("effects", 1)
	})
}

func TestHandleAnswersPanicsOnInvalidArguments(t *testing.T) {
	t.Parallel()
	a := newApp(t, newSQLite(t))
	a.HandleAnswers("record", recordAnswer)
	assert.PanicsWithError(t, `dedupe: HandleAnswers: "record" is already registered`, func() { a.HandleAnswers("record ", recordAnswer) })
	assert.Panics(t, func() { a.HandleAnswers(" ", recordAnswer) })
	assert.Panics(t, func() { a.HandleAnswers("a\nb", recordAnswer) })
	assert.Panics(t, func() { a.HandleAnswers("other", nil) })
}
