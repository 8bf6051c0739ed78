package backend

import (
	"context"
	"errors"
	"time"

	"github.com/idemhttp/idem/dedupe/internal/guard"
)

// ErrRowLocked means that a statement skipped a row that another transaction has locked. The relay retries it later.
var ErrRowLocked = errors.New("dedupe: the row is locked by another transaction")

// A CallWriter inserts and deletes calls in the transactions that user code shares.
type CallWriter interface {
	// Enqueue inserts call in route. It is due at call.NotBefore, unless call.Position is above 1.
	// caller is the digest of the request's scope, or nil.
	Enqueue(ctx context.Context, tx *guard.Tx, call *Call, route string, caller []byte) error

	// FenceLeases keeps a call that reuses id from reusing the lease numbers of its predecessor.
	FenceLeases(ctx context.Context, tx *guard.Tx, id string) error

	// DeleteLeased deletes a call and returns its caller. It returns [sql.ErrNoRows]
	// unless lease is current. It waits for a locked row.
	DeleteLeased(ctx context.Context, tx *guard.Tx, lease LeaseID) (caller []byte, err error)
}

// A SequenceStore orders calls. The calls with one ordering key form a FIFO sequence, with
// consecutive positions. Only its first call is ever due, so relays never read the others. Each
// non-empty sequence has a row, whose lock serializes the transactions that append to it.
type SequenceStore interface {
	// Append returns the position of a new call, from 1.
	Append(ctx context.Context, tx *guard.Tx, orderingKey string) (position int64, err error)

	// Advance makes the call after position due, and returns its route. If there is none, it
	// deletes the sequence and returns "". It returns [ErrRowLocked] if it must be retried.
	Advance(ctx context.Context, tx *guard.Tx, orderingKey string, position int64) (route string, err error)

	// TryAdvance is Advance, but returns [ErrRowLocked] instead of waiting for a lock.
	TryAdvance(ctx context.Context, tx *guard.Tx, orderingKey string, position int64) (route string, err error)

	// RemovePosition decrements the positions after that of a blocked call that was deleted.
	RemovePosition(ctx context.Context, tx *guard.Tx, orderingKey string, position int64) error
}

// A LeaseStore has the statements of a relay. They run at read committed.
//
// A method that returns isCurrent changes nothing and returns false if the lease was lost.
// It returns [ErrRowLocked] if the lease is current and another transaction has locked the call.
type LeaseStore interface {
	// ListDueRoutes returns the routes, of all queues, that have a due call.
	ListDueRoutes(ctx context.Context, tx *guard.Tx) ([]string, error)

	// Acquire leases up to limit due calls of route for duration, and limits their retry windows to retryWindow.
	Acquire(ctx context.Context, tx *guard.Tx, route string, limit int, duration, retryWindow time.Duration) ([]*LeasedCall, error)

	// RenewAll extends the leases of those of ids that have the lease number and are not locked.
	RenewAll(ctx context.Context, tx *guard.Tx, ids []string, number int64, duration time.Duration) error

	// Renew extends lease, and locks its call.
	Renew(ctx context.Context, tx *guard.Tx, lease LeaseID, duration time.Duration) (isCurrent bool, err error)

	// Release ends a lease under which nothing was sent.
	Release(ctx context.Context, tx *guard.Tx, lease LeaseID) (isCurrent bool, err error)

	// RecordFailure ends a lease, and reschedules or dead-letters its call.
	RecordFailure(ctx context.Context, tx *guard.Tx, lease LeaseID, failure Failure) (isCurrent bool, err error)

	// DeleteDelivered deletes the calls with ids, whoever holds their leases.
	DeleteDelivered(ctx context.Context, tx *guard.Tx, ids []string) error
}

// A RetentionStore shares the retentions of the relays of all processes.
type RetentionStore interface {
	// ReadMinRetention returns the shortest unexpired retention for the queue and
	// call kind of own, which is at most own.Duration.
	ReadMinRetention(ctx context.Context, tx *guard.Tx, own Retention) (time.Duration, error)

	// RenewRetention stores own, which expires after own.Duration.
	RenewRetention(ctx context.Context, tx *guard.Tx, own Retention) error
}

// A Planner sets the query planner's options for a transaction. The outbox is usually
// empty, so plans and statistics are for an empty table when a backlog arrives.
type Planner interface {
	// PreferIndexes disables sequential scans until ResetPlanner or the end of tx.
	PreferIndexes(ctx context.Context, tx *guard.Tx) error
	ResetPlanner(ctx context.Context, tx *guard.Tx) error
}

// A Call is a row of the outbox.
type Call struct {
	ID                                     string
	Method, URL, Topic, Queue, OrderingKey string
	OnAnswer                               string
	Header, Declines                       string // encoded
	Body, State                            []byte
	NotBefore                              int64  // Unix milliseconds, or 0
	Position                               int64  // among the calls with its ordering key, or 0
	Waiter                                 []byte // the id of the key that awaits it, or nil

	// Enqueue ignores these.
	AttemptCount int
	LastError    string
	Response     Response // a final response that its AnswerFunc has yet to accept
}

// A LeaseID identifies one lease of a call. Number is a fencing token: statements compare
// it with the row's, so a relay that has lost the lease changes nothing.
type LeaseID struct {
	CallID string
	Number int64
}

// A LeasedCall is a call that [LeaseStore.Acquire] has leased.
type LeasedCall struct {
	Call
	LeaseNumber    int64
	MayHaveApplied bool          // by an earlier attempt
	RetryWindow    time.Duration // from the first attempt
	Remaining      time.Duration // of RetryWindow
}

// LeaseID returns the identity of c's lease.
func (c *LeasedCall) LeaseID() LeaseID { return LeaseID{c.ID, c.LeaseNumber} }

// A Failure is what is stored of an attempt that did not complete its call.
type Failure struct {
	IsDeadLetter            bool
	RetryDelay, RetryWindow time.Duration
	AttemptCount            int
	MayHaveApplied          bool
	LastError               string
	Response                Response
}

// A Retention is how long the receivers of one relay store a key.
type Retention struct {
	Queue, CallKind string
	Duration        time.Duration
}
