package dedupebench

// statements holds the SQL of the designs for one database.
type statements struct {
	insertEffect, claimKey, saveResponse string

	// populateKeys has the parameters expiry time, response body and key count.
	populateKeys string
}

// newStandardSQL is for PostgreSQL and SQLite. digestSQL is an expression for 32 pseudorandom bytes.
func newStandardSQL(digestSQL string) statements {
	return statements{
		insertEffect: insertEffectSQL,
		claimKey:     `INSERT INTO dedupe_keys (id, fingerprint, expires_at) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING`,
		saveResponse: `UPDATE dedupe_keys SET status = 201, header = $1, body = $2 WHERE id = $3`,
		populateKeys: `WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < $3)
			INSERT INTO dedupe_keys (id, fingerprint, expires_at, status, header, body)
			SELECT ` + digestSQL + `, ` + digestSQL + `, CAST($1 AS BIGINT) + n, 201, 'Content-Type=application%2Fjson', $2 FROM numbers`,
	}
}

var mysqlStatements = statements{
	insertEffect: `INSERT INTO effects (body) VALUES (?)`,
	claimKey:     `INSERT IGNORE INTO dedupe_keys (id, fingerprint, expires_at) VALUES (?, ?, ?)`,
	saveResponse: `UPDATE dedupe_keys SET status = 201, header = ?, body = ? WHERE id = ?`,
	// The default recursion limit is 1,000. Sorted inserts keep the load from being bound by random I/O.
	populateKeys: `INSERT INTO dedupe_keys (id, fingerprint, expires_at, status, header, body)
		WITH RECURSIVE numbers(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n < 999)
		SELECT id, id, ? + n, 201, 'Content-Type=application%2Fjson', ? FROM (
			SELECT UNHEX(SHA2(a.n * 1000 + b.n, 256)) AS id, a.n * 1000 + b.n AS n FROM numbers AS a, numbers AS b ORDER BY id LIMIT ?
		) AS digests`,
}
