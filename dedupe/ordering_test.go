package dedupe_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
)

func TestOrderIsPreservedAcrossFailuresAndRelays(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, db dedupe.Database) {
		const keyCount, writerCount, callsPerWriter = 3, 6, 10
		var mu sync.Mutex
		random := rand.New(rand.NewPCG(1, 2))
		publishedByKey := make(map[string][]int)
		publish := func(_ context.Context, _ string, call dedupe.Call) error {
			mu.Lock()
			defer mu.Unlock()
			n, _ := strconv.Atoi(string(call.Body))
			publishedByKey[call.OrderingKey] = append(publishedByKey[call.OrderingKey], n)
			switch random.IntN(8) {
			case 0:
				return errors.New("the acknowledgment is lost")
			case 1:
				panic("injected panic")
			}
			return nil
		}
		apps := []*app{newApp(t, db), newApp(t, db)}
		for _, a := range apps {
			a.HandleAnswers("note", recordAnswer)
			a.startRelayFor(newScriptedReceiver(t).server, time.Hour, dedupe.WithPublisher(publish))
		}
		apps[0].exec(`CREATE TABLE counters (name VARCHAR(9) PRIMARY KEY, n INTEGER)`)
		apps[0].exec(`INSERT INTO counters VALUES ('0', 0), ('1', 0), ('2', 0)`)

		runConcurrently(writerCount, func(writerIndex int) {
			key := strconv.Itoa(writerIndex % keyCount)
			for i := range callsPerWriter {
				_, err := apps[writerIndex%2].Once(t.Context(), "writer", fmt.Sprint(writerIndex, i), func(ctx context.Context, tx *dedupe.Tx) error {
					var n int
					_, _ = tx.ExecContext(ctx, `UPDATE counters SET n = n + 1 WHERE name = `+apps[0].getPlaceholder(), key)
					_ = tx.QueryRowContext(ctx, `SELECT n FROM counters WHERE name = `+apps[0].getPlaceholder(), key).Scan(&n)
					_, err := tx.Enqueue(ctx, dedupe.Call{
						Topic: strconv.Itoa(i % 2), OrderingKey: key, Body: []byte(strconv.Itoa(n)), OnAnswer: []string{"", "", "note"}[i%3],
					})
					return err
				})
				assert.NoError(t, err)
			}
		})
		apps[0].waitForRowCount("dedupe_outbox", 0)

		mu.Lock()
		defer mu.Unlock()
		require.Len(t, publishedByKey, keyCount)
		for key, numbers := range publishedByKey {
			assert.True(t, slices.IsSorted(numbers), "%s: %v", key, numbers)
			assert.Len(t, slices.Compact(numbers), writerCount*callsPerWriter/keyCount)
		}
		assert.Zero(t, apps[0].countRows("dedupe_queues"))
	})
}

func TestDeadLetterBlocksOnlyItsOrderingKey(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		rc := newScriptedReceiver(t)
		ids := a.mustEnqueue(dedupe.Call{URL: rc.URL + "/400", OrderingKey: "a"},
			dedupe.Call{URL: rc.URL + "/200", OrderingKey: "a "}, dedupe.Call{URL: rc.URL + "/200", OrderingKey: "b"})
		a.exec(`UPDATE dedupe_outbox SET created_at = created_at - 3600000`)
		a.startRelayFor(rc.server, time.Hour)
		a.waitForRowCount("dedupe_outbox WHERE due_at IS NOT NULL", 1)
		assert.Empty(t, rc.listArrivalTimes(ids[1]))
		backlog, err := a.Backlog(t.Context())
		require.NoError(t, err)
		backlog.Age = backlog.Age.Truncate(time.Minute)
		assert.Equal(t, dedupe.Backlog{Calls: 1, Age: time.Hour, Undelivered: 1}, backlog)

		require.ErrorContains(t, a.Resolve(t.Context(), ids[0], dedupe.Answer{Status: http.StatusOK}), "discard it")
		require.NoError(t, a.Discard(t.Context(), ids[0]))
		a.waitUntilNonePending()
		assert.Len(t, rc.listArrivalTimes(ids[1]), 1)
		backlog, err = a.Backlog(t.Context())
		require.NoError(t, err)
		assert.Zero(t, backlog)
	})
}

func TestOpenTransactionOnAnOrderingKeyStallsNoRelay(t *testing.T) {
	forEachServer(t, func(t *testing.T, db dedupe.Database) {
		a, barrier, rc := newApp(t, db), newBarrier(t), newReceiver(t, respondOK)
		call := dedupe.Call{URL: rc.URL, OrderingKey: "k"}
		first := a.mustEnqueue(call)[0]
		waitForSecondID := runAsync(func() (id string) {
			_, err := a.Once(t.Context(), "c", "slow", func(ctx context.Context, tx *dedupe.Tx) (err error) {
				id, err = tx.Enqueue(ctx, call)
				barrier.wait()
				return err
			})
			assert.NoError(t, err)
			return id
		})
		<-barrier.reached
		a.startRelayFor(rc.server, time.Hour, dedupe.WithConcurrency(1))
		require.Eventually(t, func() bool { return len(rc.listArrivalTimes(first)) > 0 }, waitTimeout, time.Millisecond)
		a.mustEnqueue(dedupe.Call{URL: rc.URL})
		a.waitForRowCount("dedupe_outbox", 1)

		barrier.release()
		id := waitForSecondID()
		a.waitUntilNonePending()
		assert.Len(t, rc.listArrivalTimes(first), 1)
		assert.Len(t, rc.listArrivalTimes(id), 1)
	})
}
