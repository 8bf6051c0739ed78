package backend

import (
	"context"
	"database/sql"
	"math"
	"time"

	"github.com/idemhttp/idem/dedupe/internal/guard"
)

// A CallInspector reads the outbox for an operator.
type CallInspector interface {
	// ListCallIDs returns the IDs of the calls that match filter, oldest first.
	ListCallIDs(ctx context.Context, filter CallFilter) ([]string, error)

	// ListCalls returns those of the calls with ids that match filter, oldest first.
	ListCalls(ctx context.Context, ids []string, filter CallFilter) ([]*CallState, error)

	// ReadDeadLetterCause returns [sql.ErrNoRows] unless id is a dead letter.
	ReadDeadLetterCause(ctx context.Context, id string) (lastError string, isNotApplied bool, err error)

	// ReadBacklog measures all queues together.
	ReadBacklog(ctx context.Context) (Backlog, error)

	// ListQueueBacklogs measures each queue that has calls, or a relay with
	// a heartbeat within heartbeatTimeout. It sorts them by name.
	ListQueueBacklogs(ctx context.Context, heartbeatTimeout time.Duration) ([]QueueBacklog, error)
}

// A CallEditor changes a call for an operator. Call Lock before the other methods.
type CallEditor interface {
	// Lock locks the call with id and returns it, or [sql.ErrNoRows].
	Lock(ctx context.Context, tx *guard.Tx, id string) (*CallState, error)

	Delete(ctx context.Context, tx *guard.Tx, id string) error

	// Expedite makes a pending call due now, unless it is due within inFlightHorizon and has no future NotBefore.
	Expedite(ctx context.Context, tx *guard.Tx, id string, inFlightHorizon time.Duration) error

	// DeadLetter makes a pending call a dead letter. An unexpired lease stays current.
	DeadLetter(ctx context.Context, tx *guard.Tx, id, lastError string) error

	// UndoDeadLetter makes a dead letter that is in flight pending again.
	UndoDeadLetter(ctx context.Context, tx *guard.Tx, id string) error

	// Requeue makes a dead letter due now. isConfirmedNotApplied resets its retention and stored response.
	Requeue(ctx context.Context, tx *guard.Tx, id string, isConfirmedNotApplied bool) error

	// Resolve stores response with a dead letter, and makes it due now.
	Resolve(ctx context.Context, tx *guard.Tx, id string, response Response) error
}

// A CallFilter selects the calls that match all of its non-zero fields.
type CallFilter struct {
	IsDeadLetter       *bool
	Queues             []string // any of these
	Topic, OrderingKey *string  // an empty one matches no call
	Caller             []byte

	// These two ignore the case of ASCII letters.
	URLPrefix, ErrorContains string

	CreatedSince, CreatedBefore time.Time
}

// A CallState is a call with the columns that an operator needs. Times are in Unix milliseconds.
type CallState struct {
	Call
	Route                     string
	CreatedAt                 int64
	DueAt                     sql.Null[int64]
	IsExpired, MayHaveApplied bool
	IsInFlight                bool // a relay holds an unexpired lease
}

// IsDeadLetter reports whether relays no longer send the call.
func (c *CallState) IsDeadLetter() bool { return !c.DueAt.Valid }

// IsBlocked reports whether the call waits for an earlier one with its ordering key.
func (c *CallState) IsBlocked() bool { return c.DueAt.V == math.MaxInt64 }

// A Backlog counts calls.
type Backlog struct {
	PendingCount, DeadLetterCount int64
	Age                           time.Duration // of the oldest pending call
}

// A QueueBacklog is the Backlog of one queue.
type QueueBacklog struct {
	Backlog
	Queue    string
	Lag      time.Duration // of the most overdue call
	HasRelay bool
}
