package sqlstore

import "fmt"

type outboxQueries struct {
	enqueue, selectDueRoutes, acquireLeases, renewLease, renewLeases     string
	releaseLease, recordFailedAttempt, deleteDelivered, deleteHandled    string
	appendToSequence, deleteSequence, tryDeleteSequence, promoteNextCall string

	tryPromoteNextCall, selectIsLeaseCurrent, fenceLeases string

	decrementLastPosition, decrementFollowingPositions string

	selectMinRetention, renewRetention string
}

func newOutboxQueries(d *Dialect) outboxQueries {
	expand := d.Expand
	const (
		maxDueAt = `9223372036854775807`

		// A locked row is in its AnswerFunc's transaction, or an operator or another relay is updating it.
		whereLeased = ` WHERE id = (SELECT id FROM dedupe_outbox WHERE id = $1 AND leases = $2 {skip locked})`

		// A call that was canceled in flight is a dead letter, and keeps its lease until the attempt ends.
		extendLease = `UPDATE dedupe_outbox SET lease_expires_at = {now} + $3, due_at = CASE WHEN due_at IS NOT NULL THEN {now} + $3 END`

		// A call that schema version 2 attempted has no first_attempt_at, and created_at is a lower bound.
		firstAttempt = `CASE WHEN retry_until IS NULL THEN {now} ELSE COALESCE(first_attempt_at, created_at) END`

		selectRoutes = `SELECT o.lane FROM dedupe_outbox o WHERE o.due_at IS NOT NULL`
	)
	return outboxQueries{
		enqueue: expand(`INSERT INTO dedupe_outbox (id, method, url, header, body, topic, ordering_key, position,
				on_answer, state, declines, waiter, lane, queue, not_before, caller, created_at, due_at)
			VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, {now},
				CASE WHEN CAST($8 AS {bigint}) > 1 THEN ` + maxDueAt + ` WHEN CAST($15 AS {bigint}) > {now} THEN $15 ELSE {now} END)`),
		// This is a loose index scan, so its cost does not depend on the number of calls in a route.
		selectDueRoutes: expand(`WITH RECURSIVE lanes (name) AS (
				SELECT (` + selectRoutes + ` ORDER BY o.lane LIMIT 1)
				UNION ALL
				SELECT (` + selectRoutes + ` AND o.lane > name ORDER BY o.lane LIMIT 1) FROM lanes WHERE name IS NOT NULL)
			SELECT name FROM lanes
			WHERE (SELECT due_at FROM dedupe_outbox WHERE lane = name AND due_at IS NOT NULL ORDER BY due_at LIMIT 1) <= {now}`),
		// Due rows are found by time, never by a cursor: a row can commit after
		// one with a later due_at.
		acquireLeases: expand(`UPDATE dedupe_outbox
			SET due_at = {now} + $3, lease_expires_at = {now} + $3, leases = leases + 1, doubts = doubts + 1, first_attempt_at = ` + firstAttempt + `,
				retry_until = ` + buildMin(`retry_until`, firstAttempt+` + $4`) + `
			WHERE id ` + d.buildIn(`SELECT id FROM dedupe_outbox WHERE lane = $1 AND due_at <= {now} AND not_before <= {now} ORDER BY due_at LIMIT $2 {skip locked}`) + `
			RETURNING ` + LeasedCallColumns),
		renewLeases: expand(extendLease + ` WHERE id ` + d.buildIn(
			`SELECT id FROM dedupe_outbox WHERE id `+d.buildIn(`SELECT value FROM {unnest}($1)`)+` AND leases = $2 {skip locked}`)),
		renewLease:           expand(extendLease + whereLeased),
		selectIsLeaseCurrent: `SELECT EXISTS (SELECT 1 FROM dedupe_outbox WHERE id = $1 AND leases = $2)`,
		releaseLease: expand(`UPDATE dedupe_outbox SET leases = leases + 1, lease_expires_at = 0,
			due_at = CASE WHEN due_at IS NOT NULL THEN {now} END, doubts = doubts - 1,
			retry_until = CASE WHEN attempts > 0 OR doubts > 1 OR answer_status <> 0 THEN retry_until END` + whereLeased),
		recordFailedAttempt: expand(`UPDATE dedupe_outbox SET leases = leases + 1, lease_expires_at = 0,
			retry_until = first_attempt_at + $11,
			due_at = CASE WHEN $3 OR due_at IS NULL THEN NULL ELSE ` + buildMin(`{now} + $4`, `first_attempt_at + $11`) + ` END,
			attempts = $5, doubts = CASE WHEN $6 THEN 1 ELSE 0 END, last_error = CASE WHEN due_at IS NULL THEN last_error ELSE $7 END,
			answer_status = $8, answer_header = $9, answer_body = $10` + whereLeased),
		deleteDelivered: expand(`DELETE FROM dedupe_outbox WHERE id ` + d.buildIn(`SELECT value FROM {unnest}($1)`)),
		deleteHandled:   `DELETE FROM dedupe_outbox WHERE id = $1 AND leases = $2 RETURNING caller`,

		appendToSequence: `INSERT INTO dedupe_queues (ordering_key, last_position) VALUES ($1, 1)
			ON CONFLICT (ordering_key) DO UPDATE SET last_position = dedupe_queues.last_position + 1 RETURNING last_position`,
		deleteSequence: `DELETE FROM dedupe_queues WHERE ordering_key = $1 AND last_position = $2`,
		tryDeleteSequence: expand(`DELETE FROM dedupe_queues WHERE ordering_key = (
			SELECT ordering_key FROM dedupe_queues WHERE ordering_key = $1 AND last_position = $2 {skip locked})`),
		promoteNextCall: expand(`UPDATE dedupe_outbox SET due_at = CASE WHEN not_before > {now} THEN not_before ELSE {now} END
			WHERE ordering_key = $1 AND position = $2 AND position > 1 RETURNING lane`),
		tryPromoteNextCall: expand(`UPDATE dedupe_outbox SET due_at = CASE WHEN not_before > {now} THEN not_before ELSE {now} END
			WHERE id = (SELECT id FROM dedupe_outbox WHERE ordering_key = $1 AND position = $2 AND position > 1 {skip locked}) RETURNING lane`),

		decrementLastPosition:       `UPDATE dedupe_queues SET last_position = last_position - 1 WHERE ordering_key = $1`,
		decrementFollowingPositions: `UPDATE dedupe_outbox SET position = position - 1 WHERE ordering_key = $1 AND position > $2 AND position > 1`,

		fenceLeases: expand(`UPDATE dedupe_outbox SET leases = {now} WHERE id = $1`),

		selectMinRetention: expand(`SELECT COALESCE(MIN(retention), $2) FROM dedupe_retentions
			WHERE queue = $3 AND call_kind = $1 AND retention < $2 AND expires_at > {now}`),
		renewRetention: expand(`INSERT INTO dedupe_retentions (call_kind, retention, expires_at, queue) VALUES ($1, $2, {now} + $2, $3)
			ON CONFLICT (queue, call_kind, retention) DO UPDATE SET expires_at = excluded.expires_at`),
	}
}

// buildMin returns portable SQL for the lesser of two expressions. It gives b if a is NULL.
func buildMin(a, b string) string {
	return fmt.Sprintf(`CASE WHEN %[1]s < %[2]s THEN %[1]s ELSE %[2]s END`, a, b)
}
