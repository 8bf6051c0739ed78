package dedupe_test

import (
	"context"
	"net/http"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
)

// runOnce writes an effect named after its claim, and reports whether it ran.
func (a *app) runOnce(ctx context.Context, consumer, id string) bool {
	ran, err := a.Once(ctx, consumer, id, newEffectWriter(consumer+"/"+id))
	assert.NoError(a.t, err)
	return ran
}

func TestOnce(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		ctx := t.Context()
		assert.True(t, a.runOnce(ctx, "alice", "1"))
		assert.False(t, a.runOnce(ctx, "alice", "1"))
		assert.True(t, a.runOnce(ctx, "alice", "2"))
		assert.True(t, a.runOnce(ctx, "bob", "1"))
		assert.False(t, a.startServer(a.handleCreate).post("1", "http").isReplayed(), "requests have their own keys")
		assert.Equal(t, []string{"alice/1", "alice/2", "bob/1", "http"}, a.listEffects())

		_, err := a.Once(ctx, "alice", "", newEffectWriter("x"))
		assert.ErrorContains(t, err, "needs a consumer and an id")
	})
}

func TestFailedOnceCanBeRunAgain(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		ran, err := a.Once(t.Context(), "c", "1", func(ctx context.Context, _ *dedupe.Tx) error {
			assert.NoError(t, writeEffect(ctx, "failed"))
			return errInjected
		})
		assert.False(t, ran)
		require.ErrorIs(t, err, errInjected)
		assert.Panics(t, func() {
			_, _ = a.Once(t.Context(), "c", "1", func(ctx context.Context, _ *dedupe.Tx) error { panic(writeEffect(ctx, "panicked")) })
		})
		assert.True(t, a.runOnce(t.Context(), "c", "1"))
		assert.Equal(t, []string{"c/1"}, a.listEffects())
	})
}

// Were a duplicate reported as done while the first is running, it would be
// acknowledged, and lost if the first failed.
func TestOnceWaitsForADuplicateInFlight(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, db dedupe.Database) {
		a, b, pause := newApp(t, db), newApp(t, db), newBarrier(t)
		first := runAsync(func() error {
			_, err := a.Once(t.Context(), "c", "1", func(context.Context, *dedupe.Tx) error { pause.wait(); return errInjected })
			return err
		})
		<-pause.reached
		second := runAsync(func() bool { return b.runOnce(t.Context(), "c", "1") })

		for _, process := range []*app{a, b} {
			ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
			_, err := process.Once(ctx, "c", "1", newEffectWriter("timed out"))
			cancel()
			require.Error(t, err)
		}
		pause.release()
		require.ErrorIs(t, first(), errInjected)
		assert.True(t, second())
		assert.Equal(t, []string{"c/1"}, a.listEffects())
	})
}

func TestConcurrentProcessesLoadEachBatchOnce(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, db dedupe.Database) {
		const batchCount = 30
		apps := []*app{newApp(t, db), newApp(t, db)}
		var ran atomic.Int64
		runConcurrently(4, func(i int) {
			for batch := range batchCount {
				if apps[i%2].runOnce(t.Context(), "load", strconv.Itoa(batch)) {
					ran.Add(1)
				}
			}
		})
		assert.EqualValues(t, batchCount, ran.Load())
		assert.Equal(t, batchCount, apps[0].countRows("effects"))
	})
}

func TestOnceJoinsAHandlersTransaction(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		s := a.startServer(func(w http.ResponseWriter, r *http.Request) {
			assert.Equal(t, a.runCount.Load() < 3, a.runOnce(r.Context(), "load", "1"))
			assert.False(t, a.runOnce(r.Context(), "load", "1"))
			if a.runCount.Load() == 1 {
				w.WriteHeader(http.StatusBadRequest)
			}
			w.WriteHeader(http.StatusOK)
		})
		s.post("rejected", "")
		assert.Empty(t, a.listEffects())
		s.post("first", "")
		s.post("another key", "")
		assert.Equal(t, []string{"load/1"}, a.listEffects())
	})
}

func TestRetention(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, db dedupe.Database) {
		a, expiring := newApp(t, db), newApp(t, db, dedupe.WithInboxRetention(72*time.Hour))
		daily, hourly := a.startServer(a.handleCreate), a.startServer(a.handleCreate, dedupe.WithRetention(time.Hour))
		assert.Equal(t, "86400", daily.post("day", "x").header.Get("Idempotency-Retention"))
		assert.Equal(t, "3600", hourly.post("hour", "x").header.Get("Idempotency-Retention"))
		a.runOnce(t.Context(), "c", "forever")
		expiring.runOnce(t.Context(), "c", "three days")

		purgeAfter := func(d time.Duration) int {
			a.ageKeys(d)
			n, err := a.Purge(t.Context())
			require.NoError(t, err)
			return int(n)
		}
		assert.Equal(t, 0, purgeAfter(59*time.Minute))
		a.ageKeys(2 * time.Minute)
		assert.True(t, hourly.post("hour", "x").isReplayed(), "replayed until purged")
		assert.Equal(t, 1, purgeAfter(22*time.Hour))
		assert.True(t, daily.post("day", "x").isReplayed())
		assert.Equal(t, 1, purgeAfter(time.Hour))
		assert.Equal(t, 1, purgeAfter(100*365*24*time.Hour))

		assert.False(t, daily.post("day", "x").isReplayed())
		assert.True(t, a.runOnce(t.Context(), "c", "three days"))
		assert.False(t, a.runOnce(t.Context(), "c", "forever"))
	})
}

func TestOnceComparesPayloads(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		withPayload := func(payload string) []dedupe.OnceOption {
			return []dedupe.OnceOption{dedupe.WithPayload([]byte(payload))}
		}
		for name, c := range map[string]struct {
			first, repeat []dedupe.OnceOption
			expected      error
		}{
			"same":        {withPayload("a"), withPayload("a"), nil},
			"different":   {withPayload("a"), withPayload("b"), dedupe.ErrPayloadMismatch},
			"empty":       {withPayload(""), withPayload("b"), dedupe.ErrPayloadMismatch},
			"only first":  {withPayload("a"), nil, nil},
			"only repeat": {nil, withPayload("a"), nil},
		} {
			ran, err := a.Once(t.Context(), "c", name, newEffectWriter("first"), c.first...)
			require.NoError(t, err)
			assert.True(t, ran)
			ran, err = a.Once(t.Context(), "c", name, newEffectWriter("repeat"), c.repeat...)
			require.ErrorIs(t, err, c.expected, name)
			assert.False(t, ran)

			_, err = a.Once(t.Context(), "outer", name, func(ctx context.Context, _ *dedupe.Tx) error {
				_, _ = a.Once(ctx, "c", name, newEffectWriter("repeat"), c.repeat...) // an ignored mismatch still rolls back
				return nil
			})
			require.ErrorIs(t, err, c.expected, name)
		}
		assert.Equal(t, slices.Repeat([]string{"first"}, 5), a.listEffects())
	})
}

func TestBulkLoadExampleRejectsAnotherBatchSize(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		if isMySQL(a.Store) {
			t.Skip("the example has numbered parameters")
		}
		a.exec(`CREATE TABLE orders (item TEXT)`)
		items := make([]string, 100)
		for i := range items {
			items[i] = strconv.Itoa(i)
		}
		require.NoError(t, loadOrders(t.Context(), a.Store, items[:70], 10)) // as if it were killed after batch 7

		for _, batchSize := range []int{5, 20} {
			err := loadOrders(t.Context(), a.Store, items, batchSize)
			require.ErrorIs(t, err, dedupe.ErrPayloadMismatch)
			assert.Equal(t, 70, a.countRows("orders"))
		}
		require.NoError(t, loadOrders(t.Context(), a.Store, items, 10))
		assert.Equal(t, len(items), a.countRows("orders"))
		assert.Equal(t, len(items), a.countRows("(SELECT DISTINCT item FROM orders) AS items"))
	})
}
