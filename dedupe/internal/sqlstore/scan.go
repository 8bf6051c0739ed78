package sqlstore

import (
	"time"

	"github.com/idemhttp/idem/dedupe/internal/backend"
)

const (
	callColumns = `id, method, url, header, body, topic, ordering_key, position, on_answer, state, declines, waiter,
	attempts, last_error, answer_status, answer_header, answer_body, queue, not_before`

	// LeasedCallColumns lists the columns that [ScanLeasedCall] reads, once the lease is stored.
	LeasedCallColumns = callColumns + `, leases, doubts > 1, retry_until - {now}, retry_until - first_attempt_at`

	// The receiver's retention is irrelevant if a response is stored, or if no attempt can have been applied.
	isExpired      = `COALESCE(retry_until <= {now} AND answer_status = 0 AND doubts > 0, FALSE)`
	mayHaveApplied = `(doubts > 0 OR answer_status BETWEEN 200 AND 299)`

	// CallStateColumns lists the columns that [ScanCallState] reads.
	CallStateColumns = callColumns + `, lane, created_at, due_at, ` + isExpired + `, ` + mayHaveApplied + `, lease_expires_at > {now}`
)

// scanCall scans callColumns into c, and the remaining columns into rest.
func scanCall(row Scanner, c *backend.Call, rest ...any) error {
	return row.Scan(append([]any{&c.ID, &c.Method, &c.URL, &c.Header, &c.Body, &c.Topic,
		&c.OrderingKey, &c.Position, &c.OnAnswer, &c.State, &c.Declines, &c.Waiter,
		&c.AttemptCount, &c.LastError, &c.Response.Status, &c.Response.Header, &c.Response.Body, &c.Queue, &c.NotBefore}, rest...)...)
}

// ScanLeasedCall scans [LeasedCallColumns].
func ScanLeasedCall(row Scanner) (*backend.LeasedCall, error) {
	var c backend.LeasedCall
	var remainingMillis, windowMillis int64
	err := scanCall(row, &c.Call, &c.LeaseNumber, &c.MayHaveApplied, &remainingMillis, &windowMillis)
	c.Remaining, c.RetryWindow = toDuration(remainingMillis), toDuration(windowMillis)
	return &c, err
}

// ScanCallState scans [CallStateColumns].
func ScanCallState(row Scanner) (*backend.CallState, error) {
	var c backend.CallState
	err := scanCall(row, &c.Call, &c.Route, &c.CreatedAt, &c.DueAt, &c.IsExpired, &c.MayHaveApplied, &c.IsInFlight)
	return &c, err
}

func scanQueueBacklog(row Scanner) (b backend.QueueBacklog, err error) {
	var ageMillis, lagMillis int64
	err = row.Scan(&b.Queue, &b.PendingCount, &ageMillis, &b.DeadLetterCount, &lagMillis, &b.HasRelay)
	b.Age, b.Lag = toDuration(max(ageMillis, 0)), toDuration(lagMillis)
	return b, err
}

func toDuration(milliseconds int64) time.Duration {
	return time.Duration(milliseconds) * time.Millisecond
}
