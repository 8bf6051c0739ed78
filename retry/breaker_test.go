package retry_test

import (
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/retry"
)

func newBreaker(isAdaptive bool) *retry.CircuitBreaker {
	return retry.NewCircuitBreaker(retry.BreakerConfig{
		FailureThreshold: 3, IsAdaptive: isAdaptive, IdleTimeout: time.Minute, Random: constantRandom(0.5),
		MinProbeInterval: time.Second, MaxProbeInterval: 4 * time.Second,
	})
}

func recordFailures(b *retry.CircuitBreaker, count int, f retry.Failure) {
	for range count {
		b.RecordFailure(f)
	}
}

// startWaiters queues count operations, and returns the channel of their indexes once they are admitted.
func startWaiters(t *testing.T, b *retry.CircuitBreaker, count int, req retry.AcquireRequest) chan int {
	admitted := make(chan int, count)
	for index := range count {
		go func() {
			if b.Acquire(t.Context(), req) != retry.Rejected {
				admitted <- index
			}
		}()
		synctest.Wait()
	}
	return admitted
}

func TestBreakerOpensOnConsecutiveFailures(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBreaker(false)
		recordFailures(b, 2, retry.Failure{})
		b.RecordSuccess(0)
		recordFailures(b, 2, retry.Failure{})
		assert.Equal(t, retry.Admitted, b.Acquire(t.Context(), retry.AcquireRequest{}))
		b.RecordFailure(retry.Failure{})
		assert.Equal(t, retry.Rejected, b.Acquire(t.Context(), retry.AcquireRequest{}))

		b.RecordSuccess(time.Second)
		assert.True(t, b.IsOpen(), "a success that was sent before the failures proves nothing")
		time.Sleep(2 * time.Minute)
		assert.False(t, b.IsOpen(), "after the idle timeout")
		b.Trip(retry.Failure{})
		assert.True(t, b.IsOpen())
	})
}

func TestBreakerProbesAtGrowingIntervalsAndThenReleasesItsQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBreaker(false)
		recordFailures(b, 3, retry.Failure{})
		admitted := startWaiters(t, b, 20, retry.AcquireRequest{MaxWait: time.Hour})
		var probes []int
		for _, expected := range []float64{1, 1, 1, 1.5, 2.25, 3.375, 4, 4} {
			assert.InDelta(t, expected, measure(func() { probes = append(probes, <-admitted) }).Seconds(), 1e-6)
			b.RecordFailure(retry.Failure{})
		}
		assert.Equal(t, []int{19, 0, 18, 1, 17, 2, 16, 3}, probes)

		time.AfterFunc(time.Second, func() { b.RecordSuccess(0) })
		assert.Equal(t, retry.Released, b.Acquire(t.Context(), retry.AcquireRequest{MaxWait: time.Hour}))
		synctest.Wait()
		assert.Len(t, admitted, 12)
	})
}

func TestBreakerRequestParameters(t *testing.T) {
	for name, tc := range map[string]struct {
		failure   retry.Failure
		req       retry.AcquireRequest
		admission retry.Admission
		wait      time.Duration
	}{
		"MaxWait":          {req: retry.AcquireRequest{MaxWait: time.Millisecond}, admission: retry.Rejected, wait: time.Millisecond},
		"LastChance":       {req: retry.AcquireRequest{MaxWait: time.Hour, LastChance: time.Second / 2}, admission: retry.Probe, wait: time.Second / 2},
		"MaxProbeInterval": {req: retry.AcquireRequest{MaxWait: time.Hour, MaxProbeInterval: time.Millisecond}, admission: retry.Probe, wait: time.Millisecond},
		"MinProbeInterval": {req: retry.AcquireRequest{MaxWait: time.Hour, MinProbeInterval: time.Minute}, admission: retry.Probe, wait: time.Minute},
		"another resource": {req: retry.AcquireRequest{Resource: 1}, admission: retry.Admitted},
		"a similar timeout": {
			failure: retry.Failure{IsTimeout: true, Latency: time.Second}, req: retry.AcquireRequest{Timeout: 2 * time.Second}, admission: retry.Rejected,
		},
		"a longer timeout": {
			failure: retry.Failure{IsTimeout: true, Latency: time.Second}, req: retry.AcquireRequest{Timeout: 3 * time.Second}, admission: retry.Admitted,
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				b := newBreaker(false)
				recordFailures(b, 3, tc.failure)
				assert.Equal(t, tc.wait, measure(func() { assert.Equal(t, tc.admission, b.Acquire(t.Context(), tc.req)) }))
			})
		})
	}
}

func TestBreakerStopsEveryResourceUntilTheFailuresRepeat(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBreaker(false)
		failFiveResources := func() {
			for resource := range uint64(5) {
				b.RecordFailure(retry.Failure{Resource: resource})
			}
		}
		failFiveResources()
		require.Equal(t, retry.Rejected, b.Acquire(t.Context(), retry.AcquireRequest{Resource: 9}))
		time.AfterFunc(time.Millisecond, failFiveResources)
		assert.Equal(t, retry.Released, b.Acquire(t.Context(), retry.AcquireRequest{Resource: 9, MaxWait: time.Hour}))
		failFiveResources()
		assert.Equal(t, retry.Admitted, b.Acquire(t.Context(), retry.AcquireRequest{Resource: 9}))
		assert.Equal(t, retry.Rejected, b.Acquire(t.Context(), retry.AcquireRequest{Resource: 4}))
	})
}

func TestBreakerStopsOnlyAResourceThatDominatesTheFailures(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBreaker(false)
		for resource, count := range []int{20, 2, 1, 1} {
			recordFailures(b, count, retry.Failure{Resource: uint64(resource)})
		}
		assert.Equal(t, retry.Rejected, b.Acquire(t.Context(), retry.AcquireRequest{Resource: 0}))
		assert.Equal(t, retry.Admitted, b.Acquire(t.Context(), retry.AcquireRequest{Resource: 1}))
	})
}

func TestAdaptiveBreakerToleratesItsUsualFailureRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, random := newBreaker(true), rand.New(rand.NewPCG(1, 1))
		for range 20_000 {
			time.Sleep(100 * time.Millisecond)
			if random.Float64() < 0.3 {
				b.RecordFailure(retry.Failure{})
			} else {
				b.RecordSuccess(0)
			}
			require.False(t, b.IsOpen())
		}
		recordFailures(b, 40, retry.Failure{})
		assert.True(t, b.IsOpen())
	})
}

func TestAdaptiveBreakerLimitsConcurrencyAfterTimeouts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBreaker(true)
		recordFailures(b, 20, retry.Failure{IsTimeout: true, Latency: 3 * time.Second})
		admitted := startWaiters(t, b, 4, retry.AcquireRequest{MaxWait: time.Hour, Timeout: time.Second})
		for _, step := range []struct {
			latency       time.Duration
			admittedCount int
		}{{time.Millisecond, 2}, {time.Second, 3}, {2500 * time.Millisecond, 3}} {
			b.RecordSuccess(step.latency)
			synctest.Wait()
			assert.Len(t, admitted, step.admittedCount)
		}
		assert.ElementsMatch(t, []int{3, 2, 1}, []int{<-admitted, <-admitted, <-admitted}, "the newest first")

		for range 5 {
			b.RecordSuccess(time.Millisecond)
		}
		for range 50 {
			require.Equal(t, retry.Admitted, b.Acquire(t.Context(), retry.AcquireRequest{Timeout: time.Second}))
		}
	})
}

func TestBreakerWithoutIdleTimeoutStaysOpen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := retry.NewCircuitBreaker(retry.BreakerConfig{FailureThreshold: 1})
		b.RecordFailure(retry.Failure{})
		time.Sleep(time.Hour)
		assert.True(t, b.IsOpen())
	})
}
