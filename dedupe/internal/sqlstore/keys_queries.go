package sqlstore

// RecordColumns lists the columns that [ScanRecord] reads.
const RecordColumns = `fingerprint, content, voided IS TRUE, voided IS FALSE, COALESCE(awaits, ''),
			COALESCE(status, 0), COALESCE(header, ''), body`

type keyQueries struct {
	insert, tryInsert, saveResponse, selectRecord string
	block, deleteExpired                          string
	selectWatermark, raiseWatermark               string
	selectExpiry, selectByCaller, erase           string
	setAwaitedCall, lockAwaitedCall               string
	clearAwaitedCall, setResponse, resetResponse  string
	exportRow, importRow                          string
}

func newKeyQueries(d *Dialect) keyQueries {
	expand := d.Expand
	const (
		// Only a request key has a caller. PostgreSQL needs the cast to infer the parameter's type.
		createdAt = `CASE WHEN CAST($4 AS BYTEA) IS NOT NULL THEN {now} ELSE 0 END`

		insertKey      = `INSERT INTO dedupe_keys (id, fingerprint, content, caller, expires_at, created_at`
		keyValues      = `$1, $2, $3, $4, {now} + $5, ` + createdAt
		ignoreConflict = ` ON CONFLICT (id) DO NOTHING`
		endWait        = `awaits = NULL, expires_at = COALESCE(expires_at, {now} + retention)`
		copiedColumns  = `id, fingerprint, content, caller, expires_at, voided, status, header, body`
	)
	insert := expand(insertKey + `) VALUES (` + keyValues + `)` + ignoreConflict)
	tryInsert := insert
	if d.TryLock != "" {
		tryInsert = expand(insertKey + `) SELECT ` + keyValues + ` WHERE ` + d.TryLock + ignoreConflict + ` ` + d.Returning)
	}
	return keyQueries{
		insert:    insert,
		tryInsert: tryInsert,
		// It is sent with COMMIT, too late to check its row count, so it is an upsert.
		saveResponse: expand(insertKey + `, status, header, body) VALUES (` + keyValues + `, $6, $7, $8)
			ON CONFLICT (id) DO UPDATE SET status = excluded.status, header = excluded.header, body = excluded.body`),
		selectRecord: `SELECT ` + RecordColumns + ` FROM dedupe_keys WHERE id = $1`,
		// voided is FALSE for a key that is blocked without proof that it was unused. $2 is the key's maximum age.
		block: expand(`UPDATE dedupe_keys SET voided = voided IS TRUE OR NOT EXISTS (SELECT 1 FROM dedupe_purges WHERE watermark >= {now} - $2)
			WHERE id = $1 RETURNING voided`),
		deleteExpired: expand(`WITH expired AS MATERIALIZED (
				SELECT id FROM dedupe_keys WHERE expires_at < {now} ORDER BY expires_at LIMIT $1 {skip locked})
			DELETE FROM dedupe_keys WHERE id IN (SELECT id FROM expired) RETURNING COALESCE(created_at, 0)`),
		selectWatermark: `SELECT COALESCE(MAX(watermark), 0) FROM dedupe_purges`,
		raiseWatermark: `INSERT INTO dedupe_purges (id, watermark) VALUES (1, $1)
			ON CONFLICT (id) DO UPDATE SET watermark = excluded.watermark WHERE excluded.watermark > dedupe_purges.watermark`,

		selectExpiry:   `SELECT COALESCE(expires_at, 0) FROM dedupe_keys WHERE id = $1`,
		selectByCaller: `SELECT id FROM dedupe_keys WHERE caller = $1`,
		erase: `UPDATE dedupe_keys SET caller = NULL, fingerprint = NULL, content = NULL, status = NULL, header = NULL, body = NULL,
			awaits = NULL WHERE id = $1`,

		setAwaitedCall: expand(`UPDATE dedupe_keys SET awaits = $2, retention = COALESCE(retention, expires_at - {now}), expires_at = NULL
			WHERE id = $1 AND status IS NULL`),
		lockAwaitedCall:  `UPDATE dedupe_keys SET awaits = awaits WHERE id = $1 RETURNING COALESCE(awaits, '')`,
		clearAwaitedCall: expand(`UPDATE dedupe_keys SET ` + endWait + ` WHERE id = $1 AND COALESCE(awaits, $2) = $2`),
		setResponse:      expand(`UPDATE dedupe_keys SET status = $2, header = $3, body = $4, ` + endWait + ` WHERE id = $1`),
		resetResponse: `UPDATE dedupe_keys SET status = NULL, header = NULL, body = NULL, call_id = COALESCE(call_id, $2)
			WHERE id = $1 AND COALESCE(status, 0) = $3 RETURNING call_id`,

		exportRow: `SELECT ` + copiedColumns + `, COALESCE(created_at, 0), COALESCE(awaits, '') FROM dedupe_keys WHERE id = $1`,
		importRow: `INSERT INTO dedupe_keys (` + copiedColumns + `, created_at) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)` + ignoreConflict,
	}
}
