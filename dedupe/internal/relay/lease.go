package relay

import "time"

// A Lease is one relay's exclusive right to send a call. It expires unless it is renewed.
type Lease struct {
	Call        Call
	ID          string // of the call, and its Idempotency-Key
	Method, URL string
	BodySize    int

	AttemptCount int
	LastError    string
	Response     StoredResponse

	// MayHaveApplied is true if an earlier attempt may have been applied. Acquiring a lease
	// stores true, in case the relay crashes, and only the lease's result resets it.
	MayHaveApplied bool

	RetryWindow time.Duration // from the call's first attempt to RetryUntil
	RetryUntil  time.Time     // by the local clock

	route                 *routeState
	pool                  pool
	acquiredAt, renewedAt time.Time
	isStalled             bool // it has been held for stallThreshold
}

// limitRetryWindow shortens l.RetryWindow to at most limit.
func (l *Lease) limitRetryWindow(limit time.Duration) {
	if limit < l.RetryWindow {
		l.RetryWindow, l.RetryUntil = limit, l.RetryUntil.Add(limit-l.RetryWindow)
	}
}

// A Disposition is the change to a call's row at the end of its lease.
type Disposition int

const (
	// Unsent releases the call unchanged.
	Unsent Disposition = iota
	// Delivered deletes the call.
	Delivered
	// Handled changes nothing, because the response handler's transaction deletes the call.
	Handled
	// Rescheduled makes the call due after [Result.RetryDelay].
	Rescheduled
	// DeadLettered stops the retries.
	DeadLettered
)

// A Result is the outcome of a lease.
type Result struct {
	Lease       *Lease
	Disposition Disposition

	// These are stored with a call that is rescheduled or dead-lettered.
	AttemptCount   int
	MayHaveApplied bool
	LastError      string
	RetryDelay     time.Duration
	Response       StoredResponse

	// These describe the attempt, if one was made.
	status        int
	duration      time.Duration
	isRateLimited bool
}

func (r Result) buildAttempt(queue string, err error) Attempt {
	return Attempt{
		ID: r.Lease.ID, Queue: queue, Destination: r.Lease.route.destination.key.receiver,
		Number: r.AttemptCount, Status: r.status, Duration: r.duration, Err: err,
	}
}
