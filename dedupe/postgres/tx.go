package postgres

import (
	"context"
	"errors"
	"strconv"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/idemhttp/idem/dedupe/internal/guard"
)

var (
	errNoTx         = errors.New("postgres: no pgx transaction: the request has a safe method or did not pass through the middleware, or the store does not use pgx directly")
	errLargeObjects = errors.New("postgres: LargeObjects would bypass the transaction's guard; use lo_from_bytea and the other SQL functions")
)

// TxFrom returns the transaction of the request or [dedupe.Store.Once] call that
// ctx belongs to, for code that is written for pgx, such as sqlc's output.
// It never returns nil: without a transaction, every statement returns an error.
//
// Commit and Rollback return an error, and then nothing commits; Begin creates a
// savepoint, which supports both. Nothing commits after an error other than
// pgx.ErrNoRows either, unless a savepoint undoes it. Conn returns nil and LargeObjects
// fail, since the raw connection could commit the writes without their key.
func TxFrom(ctx context.Context) pgx.Tx {
	if g := guard.FromContext(ctx); g != nil {
		if p, ok := g.Pipeline().(*pipeline); ok {
			return &tx{guard: g, pipeline: p}
		}
	}
	return &tx{}
}

// A tx passes each call through the guard, which rejects it once a timeout has rolled
// back the transaction and the connection may serve another request.
type tx struct {
	guard    *guard.Tx // nil if there is no transaction
	pipeline *pipeline

	savepoint string // "" for the transaction itself
	closed    bool   // the savepoint is released or rolled back
}

func (t *tx) use(op func() error, queries ...string) error {
	switch {
	case t.guard == nil:
		return errNoTx
	case t.closed:
		return pgx.ErrTxClosed
	}
	return t.run(op, queries...)
}

// run is use without the savepoint check, for results, which may outlive their savepoint.
func (t *tx) run(op func() error, queries ...string) error {
	return t.guard.Use(op, queries...)
}

// callGuarded is use for an op that returns a value.
func callGuarded[T any](t *tx, query string, op func(pgx.Tx) (T, error)) (result T, err error) {
	err = t.use(func() (err error) {
		result, err = op(t.pipeline.tx)
		return err
	}, query)
	return result, err
}

var savepointCounter atomic.Int64

func (t *tx) Begin(ctx context.Context) (pgx.Tx, error) {
	name := "dedupe_" + strconv.FormatInt(savepointCounter.Add(1), 10)
	if _, err := t.Exec(ctx, "SAVEPOINT "+name); err != nil {
		return nil, err
	}
	return &tx{guard: t.guard, pipeline: t.pipeline, savepoint: name}, nil
}

func (t *tx) Commit(context.Context) error { return t.end("RELEASE SAVEPOINT ") }

func (t *tx) Rollback(context.Context) error { return t.end("ROLLBACK TO SAVEPOINT ") }

// end uses the transaction's context, since cancellation of the caller's may be the
// reason for the rollback.
func (t *tx) end(command string) error {
	if t.savepoint == "" {
		return t.use(func() error { return t.guard.RejectEnd() })
	}
	_, err := t.Exec(t.pipeline.ctx, command+t.savepoint)
	t.closed = true
	return err
}

func (t *tx) Exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error) {
	return callGuarded(t, sql, func(tx pgx.Tx) (pgconn.CommandTag, error) { return tx.Exec(ctx, sql, args...) })
}

// Prepare does not execute sql, so it does not pass it to use, where a ROLLBACK TO would clear a failure.
func (t *tx) Prepare(ctx context.Context, name, sql string) (prepared *pgconn.StatementDescription, err error) {
	err = t.use(func() (err error) {
		err = t.guard.CheckQueries(sql)
		if err == nil {
			prepared, err = t.pipeline.tx.Prepare(ctx, name, sql)
		}
		return err
	})
	return prepared, err
}

func (t *tx) CopyFrom(ctx context.Context, table pgx.Identifier, columns []string, source pgx.CopyFromSource) (int64, error) {
	return callGuarded(t, "COPY", func(tx pgx.Tx) (int64, error) { return tx.CopyFrom(ctx, table, columns, source) })
}

func (t *tx) Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error) {
	return t.guardRows(callGuarded(t, sql, func(tx pgx.Tx) (pgx.Rows, error) { return tx.Query(ctx, sql, args...) }))
}

func (t *tx) QueryRow(ctx context.Context, sql string, args ...any) pgx.Row {
	return t.guardRow(callGuarded(t, sql, func(tx pgx.Tx) (pgx.Row, error) { return tx.QueryRow(ctx, sql, args...), nil }))
}

func (t *tx) SendBatch(ctx context.Context, b *pgx.Batch) pgx.BatchResults {
	queries := make([]string, b.Len())
	for i, queued := range b.QueuedQueries {
		queries[i] = queued.SQL
	}
	results := &batchResults{tx: t}
	err := t.use(func() error {
		results.BatchResults = t.pipeline.tx.SendBatch(ctx, b)
		return nil
	}, queries...)
	if err != nil {
		return pgx.FailedBatchResults(b, err)
	}
	return results
}

func (t *tx) LargeObjects() pgx.LargeObjects {
	_ = t.use(func() error { return errLargeObjects }) // records the error, so that it is logged
	var b pgx.Batch
	b.BeginTx(pgx.TxOptions{})
	return pgx.FailedBatchResults(&b, errLargeObjects).Tx().LargeObjects()
}

func (t *tx) Conn() *pgx.Conn { return nil }
