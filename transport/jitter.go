package transport

import (
	"sync"
	"time"

	"github.com/idemhttp/idem/retry"
)

// jitterLifetime is how long a sharedJitter keeps its value.
const jitterLifetime = 5 * time.Second

// A sharedJitter gives the same Retry-After jitter to a client's calls that are rejected together.
// If they returned at different times, the workers that came first would use up the next window of
// a quota with new calls, and the others could lose every window. It is safe for concurrent use.
type sharedJitter struct {
	mu       sync.Mutex
	fraction float64
	drawnAt  time.Time
}

// scale returns a duration in [0, d).
func (j *sharedJitter) scale(d time.Duration, random retry.Random) time.Duration {
	if d <= 0 {
		return 0
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	if time.Since(j.drawnAt) > jitterLifetime {
		j.fraction, j.drawnAt = random.Scale(time.Second).Seconds(), time.Now()
	}
	return time.Duration(j.fraction * float64(d))
}
