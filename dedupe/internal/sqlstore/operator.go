package sqlstore

import (
	"context"
	"time"

	"github.com/idemhttp/idem/dedupe/internal/backend"
	"github.com/idemhttp/idem/dedupe/internal/guard"
)

// Operator implements [backend.CallInspector] and [backend.CallEditor].
type Operator struct {
	*DB
	queries operatorQueries
}

// NewOperator returns an operator's view of the outbox in db.
func NewOperator(db *DB) *Operator { return &Operator{db, newOperatorQueries(&db.Dialect)} }

// ListCallIDs implements [backend.CallInspector].
func (o *Operator) ListCallIDs(ctx context.Context, filter backend.CallFilter) ([]string, error) {
	query, args := o.ApplyFilter(filter, o.queries.selectCallIDs)
	return o.QueryAll(ctx, o.Reader, ScanValue[string], query, args...)
}

// ListCalls implements [backend.CallInspector].
func (o *Operator) ListCalls(ctx context.Context, ids []string, filter backend.CallFilter) ([]*backend.CallState, error) {
	query, args := o.ApplyFilter(filter, o.queries.selectCallsByID, encodeIDs(ids))
	return o.QueryAll(ctx, o.Reader, ScanCallState, query, args...)
}

// ReadDeadLetterCause implements [backend.CallInspector].
func (o *Operator) ReadDeadLetterCause(ctx context.Context, id string) (lastError string, isNotApplied bool, err error) {
	err = o.QueryRow(ctx, o.Reader, o.queries.selectDeadLetterCause, id).Scan(&lastError, &isNotApplied)
	return lastError, isNotApplied, err
}

// ReadBacklog implements [backend.CallInspector].
func (o *Operator) ReadBacklog(ctx context.Context) (b backend.Backlog, err error) {
	var ageMillis int64
	err = o.QueryRow(ctx, o.Reader, o.queries.selectBacklog).Scan(&b.PendingCount, &ageMillis, &b.DeadLetterCount)
	b.Age = toDuration(max(ageMillis, 0))
	return b, err
}

// ListQueueBacklogs implements [backend.CallInspector].
func (o *Operator) ListQueueBacklogs(ctx context.Context, heartbeatTimeout time.Duration) ([]backend.QueueBacklog, error) {
	return o.QueryAll(ctx, o.Reader, scanQueueBacklog, o.queries.selectQueueBacklogs, heartbeatTimeout.Milliseconds())
}

// Lock implements [backend.CallEditor].
func (o *Operator) Lock(ctx context.Context, tx *guard.Tx, id string) (*backend.CallState, error) {
	return ScanCallState(o.QueryRow(ctx, tx.SQL, o.queries.lockCall, id))
}

// Delete implements [backend.CallEditor].
func (o *Operator) Delete(ctx context.Context, tx *guard.Tx, id string) error {
	return o.Exec(ctx, tx, o.queries.deleteCall, id)
}

// Expedite implements [backend.CallEditor].
func (o *Operator) Expedite(ctx context.Context, tx *guard.Tx, id string, inFlightHorizon time.Duration) error {
	return o.Exec(ctx, tx, o.queries.expediteCall, id, inFlightHorizon.Milliseconds())
}

// DeadLetter implements [backend.CallEditor].
func (o *Operator) DeadLetter(ctx context.Context, tx *guard.Tx, id, lastError string) error {
	return o.Exec(ctx, tx, o.queries.deadLetterCall, id, lastError)
}

// UndoDeadLetter implements [backend.CallEditor].
func (o *Operator) UndoDeadLetter(ctx context.Context, tx *guard.Tx, id string) error {
	return o.Exec(ctx, tx, o.queries.undoDeadLetter, id)
}

// Requeue implements [backend.CallEditor].
func (o *Operator) Requeue(ctx context.Context, tx *guard.Tx, id string, isConfirmedNotApplied bool) error {
	return o.Exec(ctx, tx, o.queries.requeueDeadLetter, id, isConfirmedNotApplied)
}

// Resolve implements [backend.CallEditor].
func (o *Operator) Resolve(ctx context.Context, tx *guard.Tx, id string, r backend.Response) error {
	return o.Exec(ctx, tx, o.queries.resolveDeadLetter, id, r.Status, r.Header, r.Body)
}
