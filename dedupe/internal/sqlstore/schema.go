package sqlstore

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
)

// Schema implements [backend.Schema] for a database with transactional DDL.
type Schema struct {
	*DB
	Prepared []string // the statements for PrepareStatements
}

// Migrate implements [backend.Schema].
//
// Running processes lock dedupe_keys and dedupe_outbox in either order, so a
// transaction that altered both would deadlock with them. Each migration since
// version 3 therefore alters one table, and is committed before the next begins.
func (s *Schema) Migrate(ctx context.Context) error {
	for {
		version, err := s.applyNextMigration(ctx)
		if err != nil || version == len(s.Migrations) {
			return err
		}
	}
}

// applyNextMigration commits the first migration that the database lacks, or all
// of them if it has no schema yet. It returns the resulting version.
func (s *Schema) applyNextMigration(ctx context.Context) (version int, err error) {
	// Whatever the server's default, we must see what was committed while we
	// waited for the lock.
	tx, err := s.Writer.BeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted})
	if err != nil {
		return 0, err
	}
	defer tx.Rollback() //nolint:errcheck // a failed rollback commits nothing

	if s.LockSchema != "" {
		if _, err := tx.ExecContext(ctx, s.LockSchema); err != nil {
			return 0, fmt.Errorf("lock the schema: %w", err)
		}
	}
	version, err = s.ReadKnownVersion(ctx, tx)
	if err != nil {
		return 0, err
	}
	isNew, targetVersion := version == 0, len(s.Migrations)
	if !isNew {
		targetVersion = min(version+1, targetVersion)
	}
	for ; version < targetVersion; version++ {
		if _, err := tx.ExecContext(ctx, s.Migrations[version]); err != nil {
			return 0, fmt.Errorf("migrate to schema version %d: %w", version+1, err)
		}
	}
	if isNew {
		// The migration has to assume that an earlier version has purged keys.
		if _, err := tx.ExecContext(ctx, `DELETE FROM dedupe_purges`); err != nil {
			return 0, fmt.Errorf("reset the purge watermark: %w", err)
		}
	}
	return version, tx.Commit()
}

// ReadKnownVersion returns the schema's version, which is 0 without a schema. It
// returns an error for a version that is later than the last migration.
func (s *Schema) ReadKnownVersion(ctx context.Context, q Querier) (int, error) {
	version, err := s.readVersion(ctx, q)
	switch {
	case err != nil:
		return 0, fmt.Errorf("read the schema version: %w", err)
	case version > len(s.Migrations):
		return 0, fmt.Errorf("the schema has version %d, and this program knows only up to %d", version, len(s.Migrations))
	}
	return version, nil
}

func (s *Schema) readVersion(ctx context.Context, q Querier) (version int, err error) {
	var exists bool
	if err := q.QueryRowContext(ctx, s.HasSchema).Scan(&exists); err != nil || !exists {
		return 0, err
	}
	err = q.QueryRowContext(ctx, `SELECT COALESCE(MAX(version), 0) FROM dedupe_schema`).Scan(&version)
	return version, err
}

// CheckVersion implements [backend.Schema].
func (s *Schema) CheckVersion(ctx context.Context) error {
	tx, err := s.Reader.BeginTx(ctx, &sql.TxOptions{ReadOnly: true})
	if err != nil {
		return err
	}
	defer tx.Rollback() //nolint:errcheck // the transaction is read-only
	version, err := s.readVersion(ctx, tx)
	switch {
	case err != nil:
		return fmt.Errorf("read the schema version: %w", err)
	case version == 0:
		return errors.New("the database has no dedupe tables")
	case version != len(s.Migrations):
		return fmt.Errorf("the schema has version %d, and this program requires version %d", version, len(s.Migrations))
	}
	return nil
}

// ReadCallIDSecret implements [backend.Schema].
func (s *Schema) ReadCallIDSecret(ctx context.Context) ([]byte, error) {
	secret, err := ScanValue[[]byte](s.QueryRow(ctx, s.Reader, `SELECT secret FROM dedupe_secrets WHERE name = 'call_id'`))
	if err != nil {
		return nil, fmt.Errorf("read the row 'call_id' of dedupe_secrets: %w", err)
	}
	return secret, nil
}

// PrepareStatements implements [backend.Schema].
func (s *Schema) PrepareStatements(ctx context.Context) error {
	if !s.Prepare {
		return nil
	}
	return s.Writer.PrepareAhead(ctx, s.Prepared...)
}
