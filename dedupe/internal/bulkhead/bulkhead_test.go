package bulkhead

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestLimitAppliesToEachTenant(t *testing.T) {
	for poolSize, expected := range map[int]int{0: 48, 1: 1, 16: 12} {
		b := New(func() int { return poolSize })
		for range expected {
			require.True(t, b.NewPermit("a").TryAcquire(t.Context()))
		}
		assert.False(t, b.NewPermit("a").TryAcquire(t.Context()))
		assert.True(t, b.NewPermit("b").TryAcquire(t.Context()))
	}
}

func TestExpiredPermitIsReleasedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := New(func() int { return 1 })
		expired, waiting, rejected := b.NewPermit("a"), b.NewPermit("a"), b.NewPermit("a")
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		require.NoError(t, expired.Acquire(ctx))
		require.NoError(t, waiting.Acquire(t.Context()))
		expired.Release()

		ctx, cancel = context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		require.ErrorIs(t, rejected.Acquire(ctx), context.DeadlineExceeded)
		waiting.Release()
		assert.True(t, rejected.TryAcquire(t.Context()))
		rejected.Release()
		assert.Empty(t, b.tenants)
	})
}
