package sqlstore

import (
	"context"
	"database/sql"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/idemhttp/idem/dedupe/internal/backend"
	"github.com/idemhttp/idem/dedupe/internal/guard"
)

// serverTimeoutMargin is how long after its deadline the server aborts a transaction.
const serverTimeoutMargin = time.Second

// Keys implements the interfaces for idempotency keys.
type Keys struct {
	*DB
	queries keyQueries
}

// NewKeys returns the keys in db.
func NewKeys(db *DB) *Keys { return &Keys{db, newKeyQueries(&db.Dialect)} }

// ComputeServerTimeout returns the timeout after which the server should abort a transaction that ends at ctx's deadline.
func ComputeServerTimeout(ctx context.Context) time.Duration {
	deadline, _ := ctx.Deadline()
	return min(max(time.Until(deadline), 0), math.MaxInt32*time.Millisecond-serverTimeoutMargin) + serverTimeoutMargin
}

// Begin implements [backend.KeyClaimer].
func (s *Keys) Begin(ctx context.Context, isolation sql.IsolationLevel) (*guard.Tx, error) {
	tx, _, err := s.Start(ctx, isolation, guard.Statement{SQL: s.SetTimeouts, Args: []any{ComputeServerTimeout(ctx).Milliseconds()}})
	return tx, err
}

// Claim implements [backend.KeyClaimer]. It relies on the primary key for mutual exclusion. The
// advisory lock only keeps a duplicate from blocking, so a lock collision causes at most a 409.
func (s *Keys) Claim(ctx context.Context, isolation sql.IsolationLevel, key *backend.Key) (*guard.Tx, *backend.Record, error) {
	first := guard.Statement{SQL: s.queries.tryInsert, Args: BuildInsertArgs(key)}
	if s.TryLock != "" {
		lockID := int64(binary.BigEndian.Uint64(key.ID))
		first.Args = append(first.Args, lockID, ComputeServerTimeout(ctx).Milliseconds())
	}
	tx, rowCount, err := s.Start(ctx, isolation, first)
	if rowCount > 0 || err != nil {
		return tx, nil, err
	}
	defer tx.Rollback()
	existing, err := s.readDurable(ctx, tx, key.ID)
	return nil, existing, err
}

// Start begins a transaction with the statement first, and returns the number of rows that it affected.
func (s *Keys) Start(ctx context.Context, isolation sql.IsolationLevel, first guard.Statement) (*guard.Tx, int64, error) {
	tx, rowCount, err := s.Writer.Start(ctx, guard.StartOptions{Isolation: isolation, First: first})
	if err != nil {
		return nil, 0, fmt.Errorf("dedupe: begin: %w", err)
	}
	return tx, rowCount, nil
}

// Insert implements [backend.KeyClaimer]. It takes no advisory lock: one transaction may
// insert thousands of keys, and PostgreSQL's lock table is small.
func (s *Keys) Insert(ctx context.Context, tx *guard.Tx, key *backend.Key) (bool, error) {
	rowCount, err := s.ExecCount(ctx, tx, s.queries.insert, BuildInsertArgs(key)...)
	return rowCount > 0, err
}

// BuildSaveStatement implements [backend.KeyClaimer].
func (s *Keys) BuildSaveStatement(key *backend.Key, r backend.Response) guard.Statement {
	return guard.Statement{SQL: s.queries.saveResponse, Args: append(BuildInsertArgs(key), int64(r.Status), r.Header, r.Body)}
}

// BuildInsertArgs returns the arguments $1 to $5 of the statements that insert a key.
func BuildInsertArgs(key *backend.Key) []any {
	args := []any{key.ID, key.Fingerprint, key.Content, key.Caller, nil}
	if key.Retention > 0 {
		args[4] = key.Retention.Milliseconds()
	}
	return args
}

// Read implements [backend.RecordReader].
func (s *Keys) Read(ctx context.Context, tx *guard.Tx, id []byte) (*backend.Record, error) {
	return ScanRecord(s.QueryRow(ctx, tx.SQL, s.queries.selectRecord, id))
}

// readDurable is Read, but returns a record only when a failover can no longer lose it. It may
// commit tx, which must have no writes. It uses a separate statement from the insert in Claim,
// so that its snapshot includes a commit that was concurrent with that insert.
func (s *Keys) readDurable(ctx context.Context, tx *guard.Tx, id []byte) (*backend.Record, error) {
	record, err := s.Read(ctx, tx, id)
	if record == nil || s.ConfirmDurable == "" {
		return record, err
	}
	if err := tx.Commit(ctx, guard.Statement{SQL: s.ConfirmDurable, Args: []any{id}}); err != nil {
		// Whether or not this commit succeeded, the durability of the record is unknown.
		return nil, fmt.Errorf("dedupe: confirm an earlier commit: %w", errors.Join(guard.ErrUnknown, err))
	}
	return record, nil
}

// Find implements [backend.RecordReader].
func (s *Keys) Find(ctx context.Context, id []byte) (*backend.Record, error) {
	if s.ConfirmDurable == "" {
		return ScanRecord(s.QueryRow(ctx, s.Reader, s.queries.selectRecord, id))
	}
	tx, err := s.Begin(ctx, sql.LevelReadCommitted)
	if err != nil {
		return nil, err
	}
	defer tx.Rollback()
	return s.readDurable(ctx, tx, id)
}

// ScanRecord scans [RecordColumns]. It returns nil if there is no row.
func ScanRecord(row *sql.Row) (*backend.Record, error) {
	var r backend.Record
	err := row.Scan(&r.Fingerprint, &r.Content, &r.Voided, &r.Blocked, &r.AwaitedCallID, &r.Status, &r.Header, &r.Body)
	switch {
	case errors.Is(err, sql.ErrNoRows):
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("dedupe: look up the key: %w", err)
	}
	return &r, nil
}

// Block implements [backend.PurgeStore].
func (s *Keys) Block(ctx context.Context, tx *guard.Tx, id []byte, maxAge time.Duration) (voided bool, err error) {
	err = s.QueryRow(ctx, tx.SQL, s.queries.block, id, maxAge.Milliseconds()).Scan(&voided)
	return voided, err
}

// DeleteExpired implements [backend.PurgeStore].
func (s *Keys) DeleteExpired(ctx context.Context, tx *guard.Tx, limit int) (keyCount int, err error) {
	creationTimes, err := s.QueryAll(ctx, tx.SQL, ScanValue[int64], s.queries.deleteExpired, limit)
	if len(creationTimes) == 0 || err != nil {
		return 0, err
	}
	return len(creationTimes), s.RaiseWatermark(ctx, tx, slices.Max(creationTimes))
}

// ReadWatermark implements [backend.PurgeStore].
func (s *Keys) ReadWatermark(ctx context.Context) (watermark int64, err error) {
	err = s.QueryRow(ctx, s.Reader, s.queries.selectWatermark).Scan(&watermark)
	return watermark, err
}

// RaiseWatermark implements [backend.PurgeStore].
func (s *Keys) RaiseWatermark(ctx context.Context, tx *guard.Tx, createdAt int64) (err error) {
	if createdAt > 0 {
		err = s.Exec(ctx, tx, s.queries.raiseWatermark, createdAt)
	}
	return err
}

// ReadExpiry implements [backend.RecordReader].
func (s *Keys) ReadExpiry(ctx context.Context, tx *guard.Tx, id []byte) (expiresAt int64, err error) {
	err = s.QueryRow(ctx, tx.SQL, s.queries.selectExpiry, id).Scan(&expiresAt)
	return expiresAt, err
}

// ListByCaller implements [backend.CallerKeyStore].
func (s *Keys) ListByCaller(ctx context.Context, caller []byte) (ids [][]byte, err error) {
	return s.QueryAll(ctx, s.Reader, ScanValue[[]byte], s.queries.selectByCaller, caller)
}

// Erase implements [backend.CallerKeyStore].
func (s *Keys) Erase(ctx context.Context, tx *guard.Tx, id []byte) error {
	return s.Exec(ctx, tx, s.queries.erase, id)
}

// Export implements [backend.CallerKeyStore].
func (s *Keys) Export(ctx context.Context, id []byte) (*backend.KeyRow, error) {
	var r backend.KeyRow
	err := s.QueryRow(ctx, s.Reader, s.queries.exportRow, id).Scan(&r.ID, &r.Fingerprint, &r.Content, &r.Caller,
		&r.ExpiresAt, &r.Voided, &r.Status, &r.Header, &r.Body, &r.CreatedAt, &r.AwaitedCallID)
	switch {
	case errors.Is(err, sql.ErrNoRows):
		return nil, nil
	case err != nil:
		return nil, err
	}
	return &r, nil
}

// Import implements [backend.CallerKeyStore].
func (s *Keys) Import(ctx context.Context, tx *guard.Tx, r *backend.KeyRow) error {
	return s.Exec(ctx, tx, s.queries.importRow, r.ID, r.Fingerprint, r.Content, r.Caller,
		r.ExpiresAt, r.Voided, r.Status, r.Header, r.Body, r.CreatedAt)
}
