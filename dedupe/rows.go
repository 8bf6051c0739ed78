package dedupe

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
)

// QueryContext runs a query, as [sql.Tx.QueryContext] does.
func (tx *Tx) QueryContext(ctx context.Context, query string, args ...any) (*Rows, error) {
	if err := tx.checkUsable(); err != nil {
		return nil, err
	}
	result, err := tx.guard.SQL.QueryContext(ctx, query, args...)
	if err != nil {
		return nil, tx.recordFailure(err)
	}
	rows := &Rows{tx: tx, sql: result}

	tx.mu.Lock()
	defer tx.mu.Unlock()
	if tx.openRows == nil {
		tx.openRows = make(map[*Rows]struct{})
	}
	tx.openRows[rows] = struct{}{}
	return rows, nil
}

// QueryRowContext runs a query for at most one row, as [sql.Tx.QueryRowContext] does.
func (tx *Tx) QueryRowContext(ctx context.Context, query string, args ...any) *Row {
	rows, err := tx.QueryContext(ctx, query, args...)
	return &Row{rows: rows, err: err}
}

// Rows is [sql.Rows] whose errors fail the [Tx].
type Rows struct {
	tx  *Tx
	sql *sql.Rows
}

// Next moves to the next row and reports whether there is one.
func (r *Rows) Next() bool {
	if r.sql.Next() {
		return true
	}
	r.Close() // records any iteration error in the Tx
	return false
}

// Scan copies the current row into dest.
func (r *Rows) Scan(dest ...any) error { return r.tx.recordFailure(r.sql.Scan(dest...)) }

// Columns returns the names of the columns.
func (r *Rows) Columns() ([]string, error) { return r.sql.Columns() }

// Err returns the error, if any, that ended the iteration.
func (r *Rows) Err() error { return r.tx.recordFailure(r.sql.Err()) }

// Close releases the rows. It may be called more than once.
func (r *Rows) Close() error {
	err := cmp.Or(r.tx.recordFailure(r.sql.Close()), r.Err())
	r.tx.mu.Lock()
	defer r.tx.mu.Unlock()
	delete(r.tx.openRows, r)
	return err
}

// Row is [sql.Row] whose errors, other than [sql.ErrNoRows], fail the [Tx].
type Row struct {
	rows *Rows
	err  error
}

// Scan copies the first row into dest, or returns [sql.ErrNoRows].
func (r *Row) Scan(dest ...any) error {
	if r.err != nil {
		return r.err
	}
	defer r.rows.Close()
	for _, d := range dest {
		if _, ok := d.(*sql.RawBytes); ok {
			return r.rows.tx.recordFailure(errors.New("dedupe: sql.RawBytes would not outlive Row.Scan"))
		}
	}
	if !r.rows.Next() {
		return cmp.Or(r.rows.Err(), sql.ErrNoRows)
	}
	return cmp.Or(r.rows.Scan(dest...), r.rows.Close())
}
