package dedupe

import (
	"context"
	"math"
	"math/rand/v2"
	"time"
)

// backoff returns the delay after failure number failureCount: initial, doubled for
// each earlier failure up to limit, minus a jitter of up to half.
func backoff(failureCount int, initial, limit time.Duration) time.Duration {
	d := limit
	if doubled := math.Ldexp(float64(initial), failureCount-1); doubled < float64(limit) {
		d = time.Duration(doubled)
	}
	return d - rand.N(d/2+1)
}

// sleep waits for d and returns true, or returns false once ctx is canceled.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
