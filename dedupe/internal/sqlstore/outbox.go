package sqlstore

import (
	"context"
	"database/sql"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"time"

	"github.com/idemhttp/idem/dedupe/internal/backend"
	"github.com/idemhttp/idem/dedupe/internal/guard"
)

// Outbox implements the interfaces through which handlers and relays access the outbox.
type Outbox struct {
	*DB
	queries outboxQueries
}

// NewOutbox returns the outbox in db.
func NewOutbox(db *DB) *Outbox { return &Outbox{db, newOutboxQueries(&db.Dialect)} }

// EnqueueSQL returns the statement of Enqueue, for preparing it.
func (o *Outbox) EnqueueSQL() string { return o.Bind(o.queries.enqueue).SQL }

// Enqueue implements [backend.CallWriter].
func (o *Outbox) Enqueue(ctx context.Context, tx *guard.Tx, c *backend.Call, route string, caller []byte) error {
	return o.Exec(ctx, tx, o.queries.enqueue, c.ID, c.Method, c.URL, c.Header, c.Body, c.Topic,
		c.OrderingKey, c.Position, c.OnAnswer, c.State, c.Declines, c.Waiter, route, c.Queue, c.NotBefore, caller)
}

// FenceLeases implements [backend.CallWriter].
func (o *Outbox) FenceLeases(ctx context.Context, tx *guard.Tx, id string) error {
	return o.Exec(ctx, tx, o.queries.fenceLeases, id)
}

// DeleteLeased implements [backend.CallWriter].
func (o *Outbox) DeleteLeased(ctx context.Context, tx *guard.Tx, lease backend.LeaseID) (caller []byte, err error) {
	return ScanValue[[]byte](o.QueryRow(ctx, tx.SQL, o.queries.deleteHandled, lease.CallID, lease.Number))
}

// Append implements [backend.SequenceStore].
func (o *Outbox) Append(ctx context.Context, tx *guard.Tx, orderingKey string) (position int64, err error) {
	return ScanValue[int64](o.QueryRow(ctx, tx.SQL, o.queries.appendToSequence, orderingKey))
}

// Advance implements [backend.SequenceStore].
func (o *Outbox) Advance(ctx context.Context, tx *guard.Tx, orderingKey string, position int64) (route string, err error) {
	return o.advance(ctx, tx, o.queries.deleteSequence, o.queries.promoteNextCall, orderingKey, position)
}

// TryAdvance implements [backend.SequenceStore].
func (o *Outbox) TryAdvance(ctx context.Context, tx *guard.Tx, orderingKey string, position int64) (route string, err error) {
	return o.advance(ctx, tx, o.queries.tryDeleteSequence, o.queries.tryPromoteNextCall, orderingKey, position)
}

func (o *Outbox) advance(ctx context.Context, tx *guard.Tx, deleteStatement, promoteStatement, orderingKey string, position int64) (route string, err error) {
	deletedCount, err := o.ExecCount(ctx, tx, deleteStatement, orderingKey, position)
	if deletedCount > 0 || err != nil {
		return "", err
	}
	route, err = ScanValue[string](o.QueryRow(ctx, tx.SQL, promoteStatement, orderingKey, position+1))
	if errors.Is(err, sql.ErrNoRows) {
		return "", backend.ErrRowLocked
	}
	return route, err
}

// RemovePosition implements [backend.SequenceStore]. Its first statement locks out concurrent enqueues.
func (o *Outbox) RemovePosition(ctx context.Context, tx *guard.Tx, orderingKey string, position int64) error {
	if err := o.Exec(ctx, tx, o.queries.decrementLastPosition, orderingKey); err != nil {
		return err
	}
	return o.Exec(ctx, tx, o.queries.decrementFollowingPositions, orderingKey, position)
}

// ListDueRoutes implements [backend.LeaseStore].
func (o *Outbox) ListDueRoutes(ctx context.Context, tx *guard.Tx) ([]string, error) {
	return o.QueryAll(ctx, tx.SQL, ScanValue[string], o.queries.selectDueRoutes)
}

// Acquire implements [backend.LeaseStore].
func (o *Outbox) Acquire(ctx context.Context, tx *guard.Tx, route string, limit int, duration, retryWindow time.Duration) ([]*backend.LeasedCall, error) {
	return o.QueryAll(ctx, tx.SQL, ScanLeasedCall, o.queries.acquireLeases, route, limit, duration.Milliseconds(), retryWindow.Milliseconds())
}

// RenewAll implements [backend.LeaseStore].
func (o *Outbox) RenewAll(ctx context.Context, tx *guard.Tx, ids []string, number int64, duration time.Duration) error {
	return o.Exec(ctx, tx, o.queries.renewLeases, encodeIDs(ids), number, duration.Milliseconds())
}

// Renew implements [backend.LeaseStore].
func (o *Outbox) Renew(ctx context.Context, tx *guard.Tx, lease backend.LeaseID, duration time.Duration) (isCurrent bool, err error) {
	return o.updateLeased(ctx, tx, o.queries.renewLease, lease, duration.Milliseconds())
}

// Release implements [backend.LeaseStore].
func (o *Outbox) Release(ctx context.Context, tx *guard.Tx, lease backend.LeaseID) (isCurrent bool, err error) {
	return o.updateLeased(ctx, tx, o.queries.releaseLease, lease)
}

// RecordFailure implements [backend.LeaseStore].
func (o *Outbox) RecordFailure(ctx context.Context, tx *guard.Tx, lease backend.LeaseID, f backend.Failure) (isCurrent bool, err error) {
	return o.updateLeased(ctx, tx, o.queries.recordFailedAttempt, lease, f.IsDeadLetter, f.RetryDelay.Milliseconds(),
		f.AttemptCount, f.MayHaveApplied, f.LastError, f.Response.Status, f.Response.Header, f.Response.Body, f.RetryWindow.Milliseconds())
}

// updateLeased runs statement with the call ID and the number of lease before args.
func (o *Outbox) updateLeased(ctx context.Context, tx *guard.Tx, statement string, lease backend.LeaseID, args ...any) (isCurrent bool, err error) {
	rowCount, err := o.ExecCount(ctx, tx, statement, append([]any{lease.CallID, lease.Number}, args...)...)
	if rowCount > 0 || err != nil {
		return rowCount > 0, err
	}
	return false, o.CheckLeaseLost(ctx, tx, lease)
}

// CheckLeaseLost explains why a statement found no unlocked row for lease. It returns nil
// if the lease was lost, and [backend.ErrRowLocked] if it is current.
func (o *Outbox) CheckLeaseLost(ctx context.Context, tx *guard.Tx, lease backend.LeaseID) error {
	isCurrent, err := ScanValue[bool](o.QueryRow(ctx, tx.SQL, o.queries.selectIsLeaseCurrent, lease.CallID, lease.Number))
	if isCurrent {
		return backend.ErrRowLocked
	}
	return err
}

// DeleteDelivered implements [backend.LeaseStore].
func (o *Outbox) DeleteDelivered(ctx context.Context, tx *guard.Tx, ids []string) error {
	return o.Exec(ctx, tx, o.queries.deleteDelivered, encodeIDs(ids))
}

// ReadMinRetention implements [backend.RetentionStore].
func (o *Outbox) ReadMinRetention(ctx context.Context, tx *guard.Tx, own backend.Retention) (time.Duration, error) {
	milliseconds, err := ScanValue[int64](o.QueryRow(ctx, tx.SQL, o.queries.selectMinRetention, own.CallKind, own.Duration.Milliseconds(), own.Queue))
	return toDuration(milliseconds), err
}

// RenewRetention implements [backend.RetentionStore].
func (o *Outbox) RenewRetention(ctx context.Context, tx *guard.Tx, own backend.Retention) error {
	return o.Exec(ctx, tx, o.queries.renewRetention, own.CallKind, own.Duration.Milliseconds(), own.Queue)
}

// PreferIndexes implements [backend.Planner].
func (o *Outbox) PreferIndexes(ctx context.Context, tx *guard.Tx) error {
	return o.execUnlessEmpty(ctx, tx, o.Dialect.PreferIndexes)
}

// ResetPlanner implements [backend.Planner].
func (o *Outbox) ResetPlanner(ctx context.Context, tx *guard.Tx) error {
	return o.execUnlessEmpty(ctx, tx, o.Dialect.ResetPlanner)
}

func (o *Outbox) execUnlessEmpty(ctx context.Context, tx *guard.Tx, statement string) error {
	if statement == "" {
		return nil
	}
	return o.Exec(ctx, tx, statement)
}

// encodeIDs returns the argument of [Dialect.UnnestJSON]. An ID that is not UTF-8 matches no row.
func encodeIDs(ids []string) string {
	encoded, _ := json.Marshal(ids, jsontext.AllowInvalidUTF8(true))
	return string(encoded)
}
