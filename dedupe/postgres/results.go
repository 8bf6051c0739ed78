package postgres

import (
	"cmp"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// Rows and batch results read from the connection after the call that returned
// them, so they pass through the guard too.

func (t *tx) guardRows(result pgx.Rows, err error) (pgx.Rows, error) {
	if err != nil {
		return pgx.FailedBatchResults(new(pgx.Batch), err).Query() // pgx callers use the rows even after an error
	}
	return &rows{Rows: result, tx: t}, nil
}

type rows struct {
	pgx.Rows
	tx  *tx
	err error
}

func (r *rows) use(op func() error) error {
	err := r.tx.run(op)
	r.err = cmp.Or(r.err, err)
	return err
}

func (r *rows) Next() (more bool) {
	_ = r.use(func() error {
		more = r.Rows.Next()
		return r.Rows.Err()
	})
	return more
}

func (r *rows) Scan(dest ...any) error {
	return r.use(func() error { return r.Rows.Scan(dest...) })
}

func (r *rows) Values() (values []any, err error) {
	err = r.use(func() (err error) {
		values, err = r.Rows.Values()
		return err
	})
	return values, err
}

func (r *rows) Close() {
	_ = r.use(func() error {
		r.Rows.Close()
		return r.Rows.Err()
	})
}

func (r *rows) Conn() *pgx.Conn { return nil }

func (r *rows) Err() error { return r.err }

func (t *tx) guardRow(result pgx.Row, err error) pgx.Row { return row{result, t, err} }

type row struct {
	pgx.Row
	tx  *tx
	err error
}

func (r row) Scan(dest ...any) error {
	if r.err != nil {
		return r.err
	}
	return r.tx.run(func() error { return r.Row.Scan(dest...) })
}

type batchResults struct {
	pgx.BatchResults
	tx *tx
}

func (b *batchResults) Exec() (pgconn.CommandTag, error) {
	return callGuarded(b.tx, "", func(pgx.Tx) (pgconn.CommandTag, error) { return b.BatchResults.Exec() })
}

func (b *batchResults) Query() (pgx.Rows, error) {
	return b.tx.guardRows(callGuarded(b.tx, "", func(pgx.Tx) (pgx.Rows, error) { return b.BatchResults.Query() }))
}

func (b *batchResults) QueryRow() pgx.Row {
	return b.tx.guardRow(callGuarded(b.tx, "", func(pgx.Tx) (pgx.Row, error) { return b.BatchResults.QueryRow(), nil }))
}

func (b *batchResults) Close() error { return b.tx.run(b.BatchResults.Close) }
