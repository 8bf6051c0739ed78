package retry_test

import (
	"cmp"
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v7"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/retry"
)

func constantRandom(value float64) retry.Random { return func() float64 { return value } }

func collectDelays(b *retry.Backoff, count int) (delays []time.Duration) {
	for range count {
		if delay, ok := b.Next(); ok {
			delays = append(delays, delay)
		}
	}
	return delays
}

func TestBackoffDoublesWithinItsJitter(t *testing.T) {
	const ms = time.Millisecond
	for random, expected := range map[float64][]time.Duration{
		0:    {50 * ms, 100 * ms, 200 * ms, 250 * ms},
		0.5:  {100 * ms, 200 * ms, 400 * ms, 500 * ms},
		0.75: {125 * ms, 250 * ms, 500 * ms, 500 * ms},
	} {
		policy := retry.Policy{InitialDelay: 100 * ms, MaxDelay: 500 * ms, Random: constantRandom(random)}
		assert.Equal(t, expected, collectDelays(policy.NewBackoff(), 4))
	}
}

func TestBackoffFollowsASchedule(t *testing.T) {
	constant := retry.Policy{NewSchedule: func() backoff.BackOff { return backoff.NewConstantBackOff(time.Hour) }}
	assert.Equal(t, []time.Duration{time.Hour, time.Hour}, collectDelays(constant.NewBackoff(), 2))
	stopping := retry.Policy{NewSchedule: func() backoff.BackOff { return &backoff.StopBackOff{} }}
	assert.Empty(t, collectDelays(stopping.NewBackoff(), 2))
}

func TestThrottledDelayTriples(t *testing.T) {
	policy := retry.DefaultPolicy()
	policy.Random = constantRandom(0.5)
	b := policy.NewBackoff()
	for _, expected := range []float64{2.5, 7.5, 22.5, 30, 30} {
		assert.InDelta(t, expected, b.ThrottledDelay().Seconds(), 1e-6)
		b.RecordThrottled()
	}
}

func TestDelaysStayWithinAnyPolicy(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	drawDuration := func() time.Duration { return math.MaxInt64 >> random.IntN(64) }
	for range 2000 {
		policy := retry.Policy{InitialDelay: drawDuration(), MaxDelay: drawDuration(), MaxThrottledDelay: drawDuration(), Random: random.Float64}
		b := policy.NewBackoff()
		for range 100 {
			delay, ok := b.Next()
			throttled := b.ThrottledDelay()
			b.RecordThrottled()
			require.True(t, ok && delay >= 0 && delay <= cmp.Or(policy.MaxDelay, policy.InitialDelay), delay)
			require.True(t, throttled >= 0 && throttled <= policy.MaxThrottledDelay, throttled)
		}
	}
}

func TestPolicyWithoutMaxDelayStillWaits(t *testing.T) {
	delay, _ := retry.Policy{InitialDelay: time.Second}.NewBackoff().Next()
	assert.GreaterOrEqual(t, delay, time.Second/2)
}
