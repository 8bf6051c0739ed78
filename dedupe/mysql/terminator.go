package mysql

import (
	"context"
	"database/sql"
	"strconv"
)

// A terminator kills the sessions that the store has disconnected from in mid-transaction.
//
// It finds a session by a named lock that only this session holds. A stored connection ID
// could belong to an unrelated session after a restart or a failover.
type terminator struct {
	pool     *sql.DB
	lifetime context.Context
	stop     context.CancelFunc
}

func newTerminator(pool *sql.DB) *terminator {
	t := &terminator{pool: pool}
	t.lifetime, t.stop = context.WithCancel(context.Background())
	return t
}

// terminate kills, in the background, the session that holds lockName. If that fails, the session's timeouts end it.
func (t *terminator) terminate(lockName string) {
	go func() {
		ctx, cancel := context.WithTimeout(t.lifetime, connectTimeout)
		defer cancel()
		session, err := t.pool.Conn(ctx)
		if err != nil {
			return
		}
		defer session.Close()
		var holderID sql.Null[uint64]
		if session.QueryRowContext(ctx, `SELECT IS_USED_LOCK(?)`, lockName).Scan(&holderID) == nil && holderID.Valid {
			_, _ = session.ExecContext(ctx, `KILL CONNECTION `+strconv.FormatUint(holderID.V, 10)) // fails if it has just ended
		}
	}()
}
