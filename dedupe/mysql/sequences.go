package mysql

import (
	"context"
	"database/sql"
	"errors"

	"github.com/idemhttp/idem/dedupe/internal/backend"
	"github.com/idemhttp/idem/dedupe/internal/guard"
	"github.com/idemhttp/idem/dedupe/internal/sqlstore"
)

func (o outboxStore) Append(ctx context.Context, tx *guard.Tx, orderingKey string) (position int64, err error) {
	err = o.Exec(ctx, tx, `INSERT INTO dedupe_queues (ordering_key, last_position) VALUES ($1, 1)
		ON DUPLICATE KEY UPDATE last_position = last_position + 1`, orderingKey)
	if err != nil {
		return 0, err
	}
	return sqlstore.ScanValue[int64](o.QueryRow(ctx, tx.SQL, selectLastPosition+`FOR UPDATE`, orderingKey))
}

const (
	selectLastPosition = `SELECT last_position FROM dedupe_queues WHERE ordering_key = $1 `
	selectCallAt       = `SELECT id FROM dedupe_outbox FORCE INDEX (dedupe_outbox_order) WHERE ordering_key = $1 AND position = $2 `
)

func (o outboxStore) Advance(ctx context.Context, tx *guard.Tx, orderingKey string, position int64) (route string, err error) {
	return o.advance(ctx, tx, `FOR UPDATE`, orderingKey, position)
}

func (o outboxStore) TryAdvance(ctx context.Context, tx *guard.Tx, orderingKey string, position int64) (route string, err error) {
	return o.advance(ctx, tx, `FOR UPDATE SKIP LOCKED`, orderingKey, position)
}

// advance first looks for the next call without a lock. At repeatable read, a locking read
// of that index also locks a gap, which blocks enqueues until the AnswerFunc returns.
func (o outboxStore) advance(ctx context.Context, tx *guard.Tx, lockClause, orderingKey string, position int64) (route string, err error) {
	route, err = o.promoteCall(ctx, tx, ``, lockClause, orderingKey, position+1)
	if !errors.Is(err, sql.ErrNoRows) {
		return route, err
	}
	lastPosition, err := sqlstore.ScanValue[int64](o.QueryRow(ctx, tx.SQL, selectLastPosition+lockClause, orderingKey))
	if err == nil && lastPosition == position {
		return "", o.Exec(ctx, tx, `DELETE FROM dedupe_queues WHERE ordering_key = $1`, orderingKey)
	}
	if err == nil { // the next call was committed after the snapshot
		route, err = o.promoteCall(ctx, tx, lockClause, lockClause, orderingKey, position+1)
	}
	if errors.Is(err, sql.ErrNoRows) {
		return "", backend.ErrRowLocked
	}
	return route, err
}

// promoteCall makes the call at position due, or returns [sql.ErrNoRows]. It finds
// the call with searchLockClause, and locks its row with rowLockClause.
func (o outboxStore) promoteCall(ctx context.Context, tx *guard.Tx, searchLockClause, rowLockClause, orderingKey string, position int64) (route string, err error) {
	id, err := sqlstore.ScanValue[string](o.QueryRow(ctx, tx.SQL, selectCallAt+searchLockClause, orderingKey, position))
	if err != nil {
		return "", err
	}
	route, err = sqlstore.ScanValue[string](o.QueryRow(ctx, tx.SQL, `SELECT lane FROM dedupe_outbox WHERE id = $1 AND position = $2 `+rowLockClause, id, position))
	if err != nil {
		return "", err
	}
	return route, o.Exec(ctx, tx, `UPDATE dedupe_outbox SET due_at = GREATEST(not_before, `+now+`) WHERE id = $1`, id)
}
