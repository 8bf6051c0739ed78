package postgres

import (
	"context"
	"database/sql"
	"sync"
	"time"
)

const (
	// deadlineLockClass is the first key of the shared advisory lock by which a
	// transaction publishes its deadline. The second is that deadline in Unix seconds.
	deadlineLockClass = `1684366454`

	// terminateExpired ends the sessions whose published deadline has passed. It
	// omits those that the current role may not signal, which would fail the statement.
	terminateExpired = `SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
		WHERE locktype = 'advisory' AND objsubid = 2 AND classid = ` + deadlineLockClass + ` AND mode = 'ShareLock'
			AND objid::bigint < date_part('epoch', statement_timestamp()) AND datname = current_database()
			AND (pg_has_role(usesysid, 'USAGE') OR pg_has_role('pg_signal_backend', 'USAGE'))`

	reapInterval = time.Second
)

// publishDeadline returns a condition that takes the deadline lock, for a
// deadline that is the milliseconds in param from now. The cast through bit(32)
// keeps times after 2038, which pg_locks reports as unsigned.
func publishDeadline(param string) string {
	return `pg_try_advisory_xact_lock_shared(` + deadlineLockClass + `,
		ceil(date_part('epoch', statement_timestamp()) + ` + param + `::bigint / 1000.0)::bigint::bit(32)::int) IS NOT NULL`
}

// A reaper terminates the transactions of any process that are past their deadline.
//
// A server process that is blocked on its client's socket in mid-statement, as
// during COPY or a large result, is not idle and defers statement_timeout. If
// that client is partitioned or frozen, only termination releases its locks.
type reaper struct {
	db *sql.DB

	mu      sync.Mutex
	lastRun time.Time
}

// reap runs terminateExpired, at most once in each reapInterval.
func (r *reaper) reap(ctx context.Context) error {
	r.mu.Lock()
	due := time.Since(r.lastRun) >= reapInterval
	if due {
		r.lastRun = time.Now()
	}
	r.mu.Unlock()
	if !due {
		return nil
	}
	_, err := r.db.ExecContext(ctx, terminateExpired)
	return err
}
