package sqlstore

// operatorQueries holds the SQL with which an operator inspects and changes the
// outbox. Times are in Unix milliseconds. A dead letter has a NULL due_at.
type operatorQueries struct {
	// Both end in a condition, to which a filter's conditions are appended.
	selectCallIDs, selectCallsByID string

	lockCall, deleteCall, selectDeadLetterCause  string
	requeueDeadLetter, resolveDeadLetter         string
	expediteCall, deadLetterCall, undoDeadLetter string
	selectBacklog, selectQueueBacklogs           string
}

func newOperatorQueries(d *Dialect) operatorQueries {
	expand := d.Expand
	minPendingCreatedAt := d.buildMinWhere(`created_at`, `due_at IS NOT NULL`)
	return operatorQueries{
		selectCallIDs: `SELECT id FROM dedupe_outbox WHERE TRUE`,
		selectCallsByID: expand(`SELECT ` + CallStateColumns + ` FROM dedupe_outbox WHERE id ` +
			d.buildIn(`SELECT value FROM {unnest}($1)`)),

		lockCall:              expand(`UPDATE dedupe_outbox SET due_at = due_at WHERE id = $1 RETURNING ` + CallStateColumns),
		deleteCall:            `DELETE FROM dedupe_outbox WHERE id = $1`,
		selectDeadLetterCause: `SELECT last_error, doubts = 0 FROM dedupe_outbox WHERE id = $1 AND due_at IS NULL`,

		// $2 is ReceiverAsked. A call with a stored response keeps retry_until, since its AnswerFunc may return ErrAskAgain.
		requeueDeadLetter: expand(`UPDATE dedupe_outbox SET due_at = {now}, leases = leases + 1, attempts = 0, doubts = CASE WHEN $2 THEN 0 ELSE doubts END,
			answer_status = CASE WHEN $2 THEN 0 ELSE answer_status END,
			retry_until = CASE WHEN $2 OR answer_status = 0 AND doubts = 0 AND retry_until <= {now} THEN NULL ELSE retry_until END
			WHERE id = $1`),
		resolveDeadLetter: expand(`UPDATE dedupe_outbox SET due_at = {now}, leases = leases + 1, attempts = 0,
			answer_status = $2, answer_header = $3, answer_body = $4 WHERE id = $1`),

		// The due_at of a call that is in flight is the end of its lease, at most $2 milliseconds away.
		expediteCall: expand(`UPDATE dedupe_outbox SET due_at = {now}, not_before = 0
			WHERE id = $1 AND (due_at > {now} + $2 OR not_before > {now})`),
		// An unexpired lease stays current, so that its relay records the result. Any other is fenced.
		deadLetterCall: expand(`UPDATE dedupe_outbox SET due_at = NULL, last_error = $2,
			leases = CASE WHEN lease_expires_at > {now} THEN leases ELSE leases + 1 END WHERE id = $1`),
		undoDeadLetter: `UPDATE dedupe_outbox SET due_at = lease_expires_at WHERE id = $1`,

		selectBacklog: expand(`SELECT COUNT(due_at), COALESCE({now} - ` + minPendingCreatedAt + `, 0),
			COUNT(*) - COUNT(due_at) FROM dedupe_outbox`),
		// expires_at - retention is when a relay last renewed its row. $1 is the maximum age of that heartbeat.
		selectQueueBacklogs: expand(`SELECT queue, MAX(pending_count), MAX(age), MAX(dead_letter_count), MAX(due_age), MAX(has_relay) = 1 FROM (
				SELECT queue, COUNT(due_at) AS pending_count,
					COALESCE({now} - ` + minPendingCreatedAt + `, 0) AS age,
					COUNT(*) - COUNT(due_at) AS dead_letter_count,
					COALESCE({now} - ` + d.buildMinWhere(`due_at`, `due_at <= {now}`) + `, 0) AS due_age, 0 AS has_relay
				FROM dedupe_outbox GROUP BY queue
				UNION ALL
				SELECT queue, 0, 0, 0, 0, 1 FROM dedupe_retentions WHERE expires_at - retention > {now} - $1
			) AS backlogs GROUP BY queue ORDER BY queue`),
	}
}
