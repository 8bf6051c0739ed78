package retry_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/idemhttp/idem/retry"
)

func TestRateLimiterPausesAndRampsUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := retry.NewRateLimiter(constantRandom(0.5))
		assert.Equal(t, 100, countImmediate(limiter.Acquire))

		limiter.RecordRejection(4 * time.Second)
		limiter.RecordSuccess() // of an operation that was in flight
		assert.Zero(t, countImmediate(limiter.Acquire))
		acquire := func() { assert.True(t, limiter.Acquire(t.Context(), 0, time.Hour)) }
		assert.InDelta(t, 4.5, measure(acquire).Seconds(), 1e-6, "the delay and its jitter")
		assert.InDelta(t, 0.07, measure(acquire).Seconds(), 1e-6)
		assert.InDelta(t, 0.1, measure(acquire).Seconds(), 1e-6)

		for range 4 {
			limiter.RecordSuccess()
		}
		assert.Equal(t, 5, countImmediate(limiter.Acquire))
		assert.True(t, limiter.IsActive())
		time.Sleep(time.Second)
		assert.Equal(t, 100, countImmediate(limiter.Acquire), "once the demand is met")
	})
}

func TestRateLimiterKeepsTheLongestPause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := retry.NewRateLimiter(constantRandom(0.999))
		limiter.RecordRejection(time.Minute)
		limiter.RecordRejection(time.Second)
		assert.False(t, limiter.Acquire(t.Context(), 0, 59*time.Second))
		assert.True(t, limiter.Acquire(t.Context(), 0, 3100*time.Millisecond), "the jitter adds at most 2 s")
	})
}
