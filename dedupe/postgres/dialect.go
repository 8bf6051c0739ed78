package postgres

import "github.com/idemhttp/idem/dedupe/internal/sqlstore"

const hasSyncStandby = `current_setting('synchronous_standby_names') <> ''`

// buildTimeoutCondition returns a condition that sets timeouts of param milliseconds,
// which release the key of a crashed or hung process. Without statement_timeout, a
// server process that waits for a lock would not detect that its client has
// disconnected. A shorter statement_timeout of the user's is kept. The reaper covers
// what both timeouts miss.
func buildTimeoutCondition(param string) string {
	return `set_config('idle_in_transaction_session_timeout', ` + param + `::bigint::text, true) IS NOT NULL
		AND set_config('statement_timeout', LEAST(` + param + `::bigint, NULLIF(
			(date_part('epoch', current_setting('statement_timeout')::interval) * 1000)::bigint, 0))::text, true) IS NOT NULL
		AND ` + publishDeadline(param)
}

// setPlanner returns a statement that sets, for the transaction, the planner options
// that allow reading more rows than a query returns. NULL restores the default. JIT is
// included, since a plan that needs a disabled node has a cost high enough to trigger
// compilation.
func setPlanner(value string) string {
	return `SELECT set_config(name, ` + value + `, true)
		FROM unnest(ARRAY['enable_seqscan', 'enable_bitmapscan', 'enable_sort', 'jit']) AS name`
}

func newDialect() sqlstore.Dialect {
	return sqlstore.Dialect{
		Migrations: Migrations(),
		HasSchema: `SELECT EXISTS (SELECT 1 FROM pg_tables
			WHERE tablename = 'dedupe_schema' AND schemaname = ANY (current_schemas(false)))`,
		// The numbers are "dedupe" in ASCII. Advisory locks with two keys never conflict with
		// the single-key locks of claims.
		LockSchema: `SELECT pg_advisory_xact_lock(1684366453, 28773)`,
		Now:        `(date_part('epoch', statement_timestamp()) * 1000)::bigint`,
		TryLock:    `pg_try_advisory_xact_lock($6) AND ` + buildTimeoutCondition("$7"),
		// Both first statements return whether the commit will wait for a synchronous standby.
		SetTimeouts: `SELECT ` + hasSyncStandby + ` WHERE ` + buildTimeoutCondition("$1"),
		Returning:   `RETURNING ` + hasSyncStandby,
		// A commit is visible even if its wait for the standby was canceled. Locking the row
		// writes a WAL record, so this commit waits for the standby, which receives the WAL in
		// order.
		ConfirmDurable: `SELECT 1 FROM dedupe_keys WHERE id = $1 AND ` + hasSyncStandby + ` FOR KEY SHARE`,
		SkipLocked:     `FOR UPDATE SKIP LOCKED`,
		InSubquery:     `= ANY (ARRAY(%s))`,
		UnnestJSON:     `json_array_elements_text`,
		PreferIndexes:  setPlanner(`'off'`),
		ResetPlanner:   setPlanner(`NULL`),
	}
}
