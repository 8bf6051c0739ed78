package mysql

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"time"

	"github.com/idemhttp/idem/dedupe/internal/backend"
	"github.com/idemhttp/idem/dedupe/internal/guard"
	"github.com/idemhttp/idem/dedupe/internal/sqlstore"
)

// No statement of this package relies on the row count of an UPDATE, which is the number of changed rows,
// or of matched rows with clientFoundRows. That of INSERT IGNORE is the same with both. IGNORE also
// truncates a value that is too long, so every column holds the longest value that dedupe accepts.
const (
	// Only a request key has a caller.
	insertKey = `INSERT IGNORE INTO dedupe_keys (id, fingerprint, content, caller, expires_at, created_at)
		VALUES ($1, $2, $3, $4, ` + now + ` + $5, CASE WHEN $4 IS NOT NULL THEN ` + now + ` ELSE 0 END)`

	// The row exists, since the server rejects this statement if it has rolled back the claim.
	saveResponse = `UPDATE dedupe_keys SET status = $2, header = $3, body = $4 WHERE id = $1`
)

// keyStore overrides the methods of [sqlstore.Keys] whose SQL is not valid in MySQL.
type keyStore struct {
	*sqlstore.Keys
	databaseHash [32]byte
}

func (s *keyStore) Begin(ctx context.Context, isolation sql.IsolationLevel) (*guard.Tx, error) {
	tx, _, err := s.startXA(ctx, isolation, []byte(rand.Text()), guard.Statement{})
	return tx, err
}

// Claim relies on the primary key for mutual exclusion. The key is also the
// transaction's xid, which keeps a duplicate from blocking.
func (s *keyStore) Claim(ctx context.Context, isolation sql.IsolationLevel, key *backend.Key) (*guard.Tx, *backend.Record, error) {
	tx, rowCount, err := s.startXA(ctx, isolation, key.ID, s.Bind(insertKey, sqlstore.BuildInsertArgs(key)...))
	switch {
	case hasNumber(err, errDuplicateXID):
		existing, err := s.Find(ctx, key.ID) // the holder may be another replay
		return nil, existing, err
	case err != nil || rowCount > 0:
		return tx, nil, err
	}
	defer tx.Rollback()
	existing, err := s.Read(ctx, tx, key.ID)
	return nil, existing, err
}

func (s *keyStore) startXA(ctx context.Context, isolation sql.IsolationLevel, id []byte, first guard.Statement) (*guard.Tx, int64, error) {
	return s.Start(context.WithValue(ctx, xidKey{}, newXID(id, s.databaseHash)), isolation, first)
}

func (s *keyStore) Insert(ctx context.Context, tx *guard.Tx, key *backend.Key) (bool, error) {
	rowCount, err := s.ExecCount(ctx, tx, insertKey, sqlstore.BuildInsertArgs(key)...)
	return rowCount > 0, err
}

func (s *keyStore) BuildSaveStatement(key *backend.Key, r backend.Response) guard.Statement {
	return s.Bind(saveResponse, key.ID, r.Status, r.Header, r.Body)
}

// Read is a locking read, since the snapshot of a repeatable read transaction may predate the row.
func (s *keyStore) Read(ctx context.Context, tx *guard.Tx, id []byte) (*backend.Record, error) {
	return sqlstore.ScanRecord(s.QueryRow(ctx, tx.SQL, `SELECT `+sqlstore.RecordColumns+` FROM dedupe_keys WHERE id = $1 LOCK IN SHARE MODE`, id))
}

func (s *keyStore) Block(ctx context.Context, tx *guard.Tx, id []byte, maxAge time.Duration) (voided bool, err error) {
	voided, err = sqlstore.ScanValue[bool](s.QueryRow(ctx, tx.SQL, `SELECT voided IS TRUE FROM dedupe_keys WHERE id = $1 FOR UPDATE`, id))
	if err == nil && !voided {
		voided, err = sqlstore.ScanValue[bool](s.QueryRow(ctx, tx.SQL,
			`SELECT NOT EXISTS (SELECT 1 FROM dedupe_purges WHERE watermark >= `+now+` - $1)`, maxAge.Milliseconds()))
	}
	if err != nil {
		return false, err
	}
	return voided, s.Exec(ctx, tx, `UPDATE dedupe_keys SET voided = $2 WHERE id = $1`, id, voided)
}

func (s *keyStore) DeleteExpired(ctx context.Context, tx *guard.Tx, limit int) (keyCount int, err error) {
	var watermark int64
	ids, err := s.QueryAll(ctx, tx.SQL, func(row sqlstore.Scanner) (id []byte, err error) {
		var createdAt int64
		err = row.Scan(&id, &createdAt)
		watermark = max(watermark, createdAt)
		return id, err
	}, `SELECT id, COALESCE(created_at, 0) FROM dedupe_keys FORCE INDEX (dedupe_keys_expiry)
		WHERE expires_at < `+now+` ORDER BY expires_at LIMIT $1 FOR UPDATE SKIP LOCKED`, limit)
	if err == nil {
		err = deleteByIDs(ctx, s.DB, tx, `dedupe_keys`, ids)
	}
	if err != nil {
		return 0, err
	}
	return len(ids), s.RaiseWatermark(ctx, tx, watermark)
}

func (s *keyStore) RaiseWatermark(ctx context.Context, tx *guard.Tx, createdAt int64) error {
	if createdAt <= 0 {
		return nil
	}
	return s.Exec(ctx, tx, `INSERT INTO dedupe_purges (id, watermark) VALUES (1, $1)
		ON DUPLICATE KEY UPDATE watermark = GREATEST(watermark, $1)`, createdAt)
}

func (s *keyStore) Import(ctx context.Context, tx *guard.Tx, r *backend.KeyRow) error {
	return s.Exec(ctx, tx, `INSERT INTO dedupe_keys (id, fingerprint, content, caller, expires_at, voided, status, header, body, created_at)
		VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10) ON DUPLICATE KEY UPDATE id = id`,
		r.ID, r.Fingerprint, r.Content, r.Caller, r.ExpiresAt, r.Voided, r.Status, r.Header, r.Body, r.CreatedAt)
}

func (s *keyStore) LockAwaitedCall(ctx context.Context, tx *guard.Tx, id []byte) (callID string, err error) {
	callID, err = sqlstore.ScanValue[string](s.QueryRow(ctx, tx.SQL, `SELECT COALESCE(awaits, '') FROM dedupe_keys WHERE id = $1 FOR UPDATE`, id))
	if errors.Is(err, sql.ErrNoRows) {
		return "", nil
	}
	return callID, err
}

func (s *keyStore) ResetResponse(ctx context.Context, tx *guard.Tx, id []byte, expectedStatus int, newCallID string) (callID string, err error) {
	callID, err = sqlstore.ScanValue[string](s.QueryRow(ctx, tx.SQL,
		`SELECT COALESCE(call_id, $2) FROM dedupe_keys WHERE id = $1 AND COALESCE(status, 0) = $3 FOR UPDATE`, id, newCallID, expectedStatus))
	if err != nil {
		return "", err
	}
	return callID, s.Exec(ctx, tx, `UPDATE dedupe_keys SET status = NULL, header = NULL, body = NULL, call_id = $2 WHERE id = $1`, id, callID)
}
