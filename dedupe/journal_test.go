package dedupe_test

import (
	"context"
	"net/http"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
)

// sendForStatus calls Send, and returns the status of the response.
func (a *app) sendForStatus(name string, call dedupe.Call) int {
	ctx, cancel := context.WithTimeout(a.t.Context(), waitTimeout)
	defer cancel()
	answer, err := a.Send(ctx, name, call)
	assert.NoError(a.t, err, name)
	return answer.Status
}

func TestSendRepeatsOnlyARejectionThatIsNotFinal(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		a.startRelay(&http.Client{}, time.Hour)
		for response, isFinal := range map[string]bool{
			"400": false, "401": false, "403": false, "404": false, "407": false, "415": false, "501": false,
			"200": true, "402": true, "422": true, "400r": true,
		} {
			receiver := newScriptedReceiver(t)
			call := dedupe.Call{Method: http.MethodPatch, URL: receiver.URL + "/" + response + ",201", Declines: []int{422}, OrderingKey: "k"}
			firstStatus, _ := strconv.Atoi(response[:3])
			expectedStatus, expectedRequestCount := http.StatusCreated, 2
			if isFinal {
				expectedStatus, expectedRequestCount = firstStatus, 1
			}
			assert.Equal(t, firstStatus, a.sendForStatus(response, call))
			for range 2 {
				assert.Equal(t, expectedStatus, a.sendForStatus(response, call), response)
			}
			require.Len(t, receiver.listKeys(), 1, "every attempt has the same key")
			assert.Len(t, receiver.listArrivalTimes(receiver.listKeys()[0]), expectedRequestCount, response)
		}
	})
}

func TestConcurrentSendsWithANewTokenApplyOnce(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, db dedupe.Database) {
		apps := []*app{newApp(t, db), newApp(t, db)}
		receiver := newReceiver(t, func(w http.ResponseWriter, r *http.Request, _ int) {
			if r.Header.Get("Authorization") != "valid" {
				w.WriteHeader(http.StatusUnauthorized)
			}
		})

		// The first Send is interrupted, and leaves a pending call with the expired token.
		ctx, cancel := context.WithCancel(t.Context())
		waitForSend := runAsync(func() error {
			_, err := apps[0].Send(ctx, "pay", dedupe.Call{URL: receiver.URL, Header: http.Header{"Authorization": {"expired"}}})
			return err
		})
		apps[0].waitForRowCount("dedupe_outbox", 1)
		cancel()
		require.ErrorIs(t, waitForSend(), context.Canceled)

		apps[0].startRelay(&http.Client{}, time.Hour)
		runConcurrently(6, func(i int) {
			assert.Equal(t, http.StatusOK, apps[i%2].sendForStatus("pay", dedupe.Call{URL: receiver.URL, Header: http.Header{"Authorization": {"valid"}}}))
		})
		require.Len(t, receiver.listKeys(), 1)
		assert.Len(t, receiver.listArrivalTimes(receiver.listKeys()[0]), 2)
	})
}

func TestSendRequeuesOnlyADeadLetterThatWasNotApplied(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		receiver := newScriptedReceiver(t)
		unprocessed, indeterminate := dedupe.Call{URL: receiver.URL + "/429,201"}, dedupe.Call{URL: receiver.URL + "/500,201"}
		ctx, cancel := context.WithCancel(t.Context())
		waitForRelay := runAsync(func() error {
			return a.Relay(ctx, receiver.Client(), 24*time.Hour, dedupe.WithBackoff(time.Hour, time.Hour))
		})
		waitForSends := runAsync(func() bool {
			runConcurrently(2, func(i int) {
				_, err := a.Send(ctx, strconv.Itoa(i), []dedupe.Call{unprocessed, indeterminate}[i])
				assert.ErrorIs(t, err, context.Canceled)
			})
			return true
		})
		a.waitForRowCount("dedupe_outbox WHERE attempts = 1", 2)
		cancel()
		require.NoError(t, waitForRelay())
		waitForSends()

		// The program is run again after the retention.
		a.ageCalls(48 * time.Hour)
		a.exec(`UPDATE dedupe_outbox SET due_at = 0`)
		a.startRelay(receiver.Client(), 24*time.Hour)
		assert.Equal(t, http.StatusCreated, a.sendForStatus("0", unprocessed))
		_, err := a.Send(t.Context(), "1", indeterminate)
		assert.ErrorIs(t, err, dedupe.ErrUndelivered)
	})
}
