package upstream

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/classify"
)

func recordResult(table *Table, url string, signal classify.Health) {
	permit, _ := table.TryAcquire(new(newRoute("POST", url)), "")
	permit.Record(Result{Health: signal, Err: assert.AnError})
}

func startBackoff(ctx context.Context, table *Table, url string, heldBytes int64) (err error) {
	go func() {
		_, acquireErr := table.Acquire(ctx, &Request{Route: newRoute("POST", url), Kind: FreeRetry, Delay: time.Hour, HeldBytes: heldBytes})
		if ctx.Err() == nil {
			err = acquireErr
		}
	}()
	synctest.Wait()
	return err
}

func TestEvictionKeepsWaitingAndRecentlyUsedEntries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := NewTable(Config{})
		recordResult(table, "https://idle.test", classify.HealthUnreachable)
		recordResult(table, "https://waiting.test", classify.HealthUnreachable)
		require.NoError(t, startBackoff(t.Context(), table, "https://waiting.test", 0))
		recordResult(table, "https://busy.test", classify.HealthUnreachable)
		for i := range 2 * maxEntries {
			recordResult(table, fmt.Sprintf("https://%d.test", i), classify.HealthOK)
			table.TryAcquire(new(newRoute("POST", "https://busy.test")), "")
		}
		assert.LessOrEqual(t, len(table.entries), maxEntries+2)
		states := table.Snapshot()
		assert.Len(t, states, 2)
		assert.True(t, states["waiting.test"].Down)
		assert.True(t, states["busy.test"].Down)
	})
}

func TestOneRouteCannotTakeAllTheMemory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := NewTable(Config{})
		ctx, cancel := context.WithCancel(t.Context())
		require.NoError(t, startBackoff(ctx, table, "https://api.test/upload", maxWaitingBytes-reservedBytes))
		require.ErrorIs(t, startBackoff(ctx, table, "https://api.test/upload", 0), classify.ReasonQueueFull)
		require.NoError(t, startBackoff(ctx, table, "https://api.test/charges", 1000))
		assert.Equal(t, 2, table.Snapshot()["api.test"].Waiting)
		cancel()
		synctest.Wait()
		assert.Zero(t, table.waitingMemory.totalBytes)
	})
}

func TestOnlyUnavailabilityOpensARoute(t *testing.T) {
	for signal, expected := range map[classify.Health]error{classify.HealthUnavailable: classify.ReasonHostDown, classify.HealthServerError: nil, classify.HealthRateLimited: nil, classify.HealthUnreachable: nil} {
		synctest.Test(t, func(t *testing.T) {
			table := NewTable(Config{})
			for range 100 {
				recordResult(table, "https://api.test", signal)
			}
			_, err := table.Acquire(t.Context(), &Request{Route: newRoute("POST", "https://api.test")})
			assert.ErrorIs(t, err, expected)
		})
	}
}

func TestOriginRecoversUnderSteadyTraffic(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table, route := NewTable(Config{}), newRoute("POST", "https://api.test")
		recordResult(table, "https://api.test", classify.HealthUnavailable)
		for range 121 {
			require.Contains(t, table.Snapshot(), "api.test")
			permit, err := table.Acquire(t.Context(), &Request{Route: route, IsFailFast: true})
			require.NoError(t, err)
			permit.Record(Result{Health: classify.HealthOK})
			time.Sleep(time.Second)
		}
		assert.Empty(t, table.Snapshot())
	})
}
