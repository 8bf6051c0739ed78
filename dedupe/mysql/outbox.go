package mysql

import (
	"context"
	"time"

	"github.com/idemhttp/idem/dedupe/internal/backend"
	"github.com/idemhttp/idem/dedupe/internal/guard"
	"github.com/idemhttp/idem/dedupe/internal/sqlstore"
)

// An assignment in UPDATE sees the new values of the earlier ones, except in MariaDB's
// SIMULTANEOUS_ASSIGNMENT mode. Each statement gives the same result both ways.
const (
	// A call that was canceled in flight is a dead letter, and keeps its lease until the attempt ends.
	extendLease = `lease_expires_at = ` + now + ` + $1, due_at = CASE WHEN due_at IS NOT NULL THEN ` + now + ` + $1 END`

	firstAttempt = `CASE WHEN retry_until IS NULL THEN ` + now + ` ELSE COALESCE(first_attempt_at, created_at) END`

	acquireLease = extendLease + `, leases = leases + 1, doubts = doubts + 1, first_attempt_at = ` + firstAttempt + `,
		retry_until = LEAST(COALESCE(retry_until, ` + now + ` + $2), ` + firstAttempt + ` + $2)`

	releaseLease = `leases = leases + 1, lease_expires_at = 0, due_at = CASE WHEN due_at IS NOT NULL THEN ` + now + ` END,
		retry_until = CASE WHEN attempts > 0 OR doubts > 1 OR answer_status <> 0 THEN retry_until END, doubts = doubts - 1`

	recordFailure = `leases = leases + 1, lease_expires_at = 0, retry_until = first_attempt_at + $9,
		last_error = CASE WHEN due_at IS NULL THEN last_error ELSE $5 END,
		due_at = CASE WHEN $1 OR due_at IS NULL THEN NULL ELSE LEAST(` + now + ` + $2, COALESCE(first_attempt_at, created_at) + $9) END,
		attempts = $3, doubts = CASE WHEN $4 THEN 1 ELSE 0 END, answer_status = $6, answer_header = $7, answer_body = $8`
)

// outboxStore overrides the methods of [sqlstore.Outbox] whose SQL is not valid in MySQL.
// In place of UPDATE ... RETURNING, each locks its rows with a SELECT first.
type outboxStore struct{ *sqlstore.Outbox }

func (o outboxStore) DeleteLeased(ctx context.Context, tx *guard.Tx, lease backend.LeaseID) (caller []byte, err error) {
	caller, err = sqlstore.ScanValue[[]byte](o.QueryRow(ctx, tx.SQL,
		`SELECT caller FROM dedupe_outbox WHERE id = $1 AND leases = $2 FOR UPDATE`, lease.CallID, lease.Number))
	if err != nil {
		return nil, err
	}
	return caller, o.Exec(ctx, tx, `DELETE FROM dedupe_outbox WHERE id = $1`, lease.CallID)
}

// ListDueRoutes can use a loose index scan, whose cost does not depend on the number of calls in a route.
func (o outboxStore) ListDueRoutes(ctx context.Context, tx *guard.Tx) ([]string, error) {
	return o.QueryAll(ctx, tx.SQL, sqlstore.ScanValue[string], `SELECT lane FROM dedupe_outbox GROUP BY lane HAVING MIN(due_at) <= `+now)
}

func (o outboxStore) Acquire(ctx context.Context, tx *guard.Tx, route string, limit int, duration, retryWindow time.Duration) ([]*backend.LeasedCall, error) {
	ids, err := o.QueryAll(ctx, tx.SQL, sqlstore.ScanValue[string], `SELECT id FROM dedupe_outbox FORCE INDEX (dedupe_outbox_due)
		WHERE lane = $1 AND due_at <= `+now+` AND not_before <= `+now+` ORDER BY due_at LIMIT $2 FOR UPDATE SKIP LOCKED`, route, limit)
	if err == nil {
		err = o.updateCalls(ctx, tx, ids, acquireLease, duration.Milliseconds(), retryWindow.Milliseconds())
	}
	if err != nil {
		return nil, err
	}
	return o.selectCalls(ctx, tx, ids, sqlstore.ScanLeasedCall, o.Expand(sqlstore.LeasedCallColumns), ``)
}

func (o outboxStore) RenewAll(ctx context.Context, tx *guard.Tx, ids []string, number int64, duration time.Duration) error {
	lockedIDs, err := o.tryLockLeased(ctx, tx, ids, number)
	if err != nil {
		return err
	}
	return o.updateCalls(ctx, tx, lockedIDs, extendLease, duration.Milliseconds())
}

func (o outboxStore) Renew(ctx context.Context, tx *guard.Tx, lease backend.LeaseID, duration time.Duration) (isCurrent bool, err error) {
	return o.updateLeased(ctx, tx, lease, extendLease, duration.Milliseconds())
}

func (o outboxStore) Release(ctx context.Context, tx *guard.Tx, lease backend.LeaseID) (isCurrent bool, err error) {
	return o.updateLeased(ctx, tx, lease, releaseLease)
}

func (o outboxStore) RecordFailure(ctx context.Context, tx *guard.Tx, lease backend.LeaseID, f backend.Failure) (isCurrent bool, err error) {
	return o.updateLeased(ctx, tx, lease, recordFailure, f.IsDeadLetter, f.RetryDelay.Milliseconds(),
		f.AttemptCount, f.MayHaveApplied, f.LastError, f.Response.Status, f.Response.Header, f.Response.Body, f.RetryWindow.Milliseconds())
}

func (o outboxStore) updateLeased(ctx context.Context, tx *guard.Tx, lease backend.LeaseID, assignments string, args ...any) (isCurrent bool, err error) {
	lockedIDs, err := o.tryLockLeased(ctx, tx, []string{lease.CallID}, lease.Number)
	switch {
	case err != nil:
		return false, err
	case len(lockedIDs) == 0:
		return false, o.CheckLeaseLost(ctx, tx, lease)
	}
	err = o.updateCalls(ctx, tx, lockedIDs, assignments, args...)
	return err == nil, err
}

// tryLockLeased locks those of ids that have the lease number and are not locked, and returns them.
func (o outboxStore) tryLockLeased(ctx context.Context, tx *guard.Tx, ids []string, number int64) ([]string, error) {
	return o.selectCalls(ctx, tx, ids, sqlstore.ScanValue[string], `id`, ` AND leases = $1 FOR UPDATE SKIP LOCKED`, number)
}

func (o outboxStore) DeleteDelivered(ctx context.Context, tx *guard.Tx, ids []string) error {
	return deleteByIDs(ctx, o.DB, tx, `dedupe_outbox`, ids)
}

func (o outboxStore) RenewRetention(ctx context.Context, tx *guard.Tx, own backend.Retention) error {
	return o.Exec(ctx, tx, `INSERT INTO dedupe_retentions (queue, call_kind, retention, expires_at) VALUES ($1, $2, $3, `+now+` + $3)
		ON DUPLICATE KEY UPDATE expires_at = `+now+` + $3`, own.Queue, own.CallKind, own.Duration.Milliseconds())
}
