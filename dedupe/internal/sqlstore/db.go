// Package sqlstore implements the interfaces of package backend in the SQL that
// PostgreSQL and SQLite have in common: numbered parameters, ON CONFLICT and RETURNING.
// Package mysql embeds its types, and overrides the methods that need more than [Dialect] offers.
// Times and durations in its statements are in milliseconds.
package sqlstore

import (
	"context"
	"database/sql"

	"github.com/idemhttp/idem/dedupe/internal/backend"
	"github.com/idemhttp/idem/dedupe/internal/guard"
)

// A DB runs statements in one dialect.
type DB struct {
	Dialect
	Writer *guard.DB
	Reader *sql.DB
}

// NewBackend returns a backend on db. The caller sets its Size, Reap and Close.
func NewBackend(db *DB) *backend.Backend {
	keys, outbox, operator := NewKeys(db), NewOutbox(db), NewOperator(db)
	return &backend.Backend{
		Writer: db.Writer, Reader: db.Reader,
		Schema: &Schema{DB: db, Prepared: []string{keys.queries.insert, keys.queries.saveResponse, outbox.EnqueueSQL()}},
		Keys:   keys, Records: keys, Deferred: keys, Purges: keys, KeyAdmin: keys,
		Calls: outbox, Sequences: outbox, Leases: outbox, Retentions: outbox, Planner: outbox,
		Inspector: operator, Editor: operator,
	}
}

// A Querier is a *sql.DB or a *sql.Tx.
type Querier interface {
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
	QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row
}

// A Scanner is a *sql.Row or a *sql.Rows.
type Scanner interface{ Scan(dest ...any) error }

// Exec runs a statement in tx.
func (db *DB) Exec(ctx context.Context, tx *guard.Tx, query string, args ...any) error {
	_, err := db.ExecCount(ctx, tx, query, args...)
	return err
}

// ExecCount runs a statement in tx, and returns the number of rows that it affected.
func (db *DB) ExecCount(ctx context.Context, tx *guard.Tx, query string, args ...any) (int64, error) {
	statement := db.Bind(query, args...)
	return guard.RowsAffected(tx.Exec(ctx, statement.SQL, statement.Args...))
}

// QueryRow runs a query for at most one row.
func (db *DB) QueryRow(ctx context.Context, q Querier, query string, args ...any) *sql.Row {
	statement := db.Bind(query, args...)
	return q.QueryRowContext(ctx, statement.SQL, statement.Args...)
}

// QueryAll reads all of a query's rows with scan, so that its connection is free
// again before any of them is acted on.
func (db *DB) QueryAll[T any](ctx context.Context, q Querier, scan func(Scanner) (T, error), query string, args ...any) (all []T, err error) {
	statement := db.Bind(query, args...)
	rows, err := q.QueryContext(ctx, statement.SQL, statement.Args...)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	for rows.Next() {
		row, err := scan(rows)
		if err != nil {
			return nil, err
		}
		all = append(all, row)
	}
	return all, rows.Err()
}

// ScanValue scans a row that has one column.
func ScanValue[T any](row Scanner) (value T, err error) {
	err = row.Scan(&value)
	return value, err
}
