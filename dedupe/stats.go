package dedupe

import "sync/atomic"

// Stats holds the monotonic counters of a store's middleware, for this process
// since [Open].
type Stats struct {
	Runs       int64 // handler invocations
	Replays    int64 // requests that got a stored response
	Conflicts  int64 // requests that got 409, because a request with their key was in flight
	Mismatches int64 // requests that got 422 or 410, because their key was used for another request or is void
	Failures   int64 // requests that ended in a panic, or in a 5xx from the handler or the middleware
}

type counters struct {
	runs, replays, conflicts, mismatches, failures atomic.Int64
}

// Stats returns a snapshot of the counters.
func (s *Store) Stats() Stats {
	c := &s.counters
	return Stats{
		Runs:       c.runs.Load(),
		Replays:    c.replays.Load(),
		Conflicts:  c.conflicts.Load(),
		Mismatches: c.mismatches.Load(),
		Failures:   c.failures.Load(),
	}
}
