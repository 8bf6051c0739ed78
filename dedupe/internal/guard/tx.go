// Package guard runs transactions that only their owner can end.
//
// The store passes its transaction to user code: handlers, ORMs and generated code. The
// guard wraps the driver's connection, below database/sql, so it intercepts every
// statement and every Commit, whichever code issued it.
package guard

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"

	"github.com/idemhttp/idem/dedupe/internal/adapter"
)

var (
	// ErrRejected marks a failed commit that is known to have rolled back.
	ErrRejected = errors.New("dedupe: the transaction was rolled back at its commit")

	// ErrUnknown marks a commit whose outcome is indeterminate.
	ErrUnknown = errors.New("dedupe: the commit may or may not have happened")

	errEndedEarly = errors.New("dedupe: only the store may end the transaction: remove the call of Commit or Rollback, or use a savepoint")
	errEndsTx     = errors.New("dedupe: a statement may not begin or end a transaction; return an error or use a savepoint")
	errBusy       = errors.New("dedupe: the transaction is in use by another call, or is being rolled back")
)

// A Statement is SQL with its arguments, which must be driver values.
type Statement struct {
	SQL  string
	Args []any
}

// A Tx is the owner's handle on a transaction.
type Tx struct {
	// SQL may be passed to user code. Its Commit and Rollback both roll back, and make [Tx.Commit] fail.
	SQL *sql.Tx

	db *DB
	*session
}

// Commit runs last, if it has any SQL, and commits. Its error wraps
// [ErrRejected] or [ErrUnknown].
func (tx *Tx) Commit(ctx context.Context, last Statement) error {
	err := tx.Violation()
	if err == nil && tx.pipeline == nil && last.SQL != "" {
		_, err = tx.Exec(ctx, last.SQL, last.Args...)
		err = cmp.Or(tx.Violation(), err)
	}
	if err == nil {
		tx.setOwnerEnd(last)
		err = tx.SQL.Commit()
	}
	switch {
	case err == nil, errors.Is(err, ErrRejected):
		return err
	case !tx.commitSent, isRejectedByServer(err):
		return fmt.Errorf("%w: %w", ErrRejected, err)
	}
	return fmt.Errorf("%w: %w", ErrUnknown, err)
}

// Rollback ends the transaction unless it has committed. It has no error:
// whatever goes wrong, the transaction does not commit.
func (tx *Tx) Rollback() {
	tx.Seal()
	tx.setOwnerEnd(Statement{})
	_ = tx.SQL.Rollback()
}

// Exec runs a statement, in its prepared form if [DB.PrepareAhead] made one.
func (tx *Tx) Exec(ctx context.Context, query string, args ...any) (sql.Result, error) {
	stmt := tx.db.prepared[query]
	if stmt == nil {
		return tx.SQL.ExecContext(ctx, query, args...)
	}
	// Prepared statements are short and the transaction already holds its lock, so they need
	// no cancellation, for which SQLite's driver would start a goroutine.
	ctx = context.WithoutCancel(ctx)
	return tx.SQL.StmtContext(ctx, stmt).ExecContext(ctx, args...)
}

// Pipeline returns the driver's own transaction, or nil if it has none. Every
// use of its connection must go through [Tx.Use].
func (tx *Tx) Pipeline() Pipeline { return tx.pipeline }

// Use runs op, which accesses the connection directly, unless the transaction has ended
// or failed, or one of queries, which op sends, would end it.
func (tx *Tx) Use(op func() error, queries ...string) error {
	if tx.sealed.Load() {
		return sql.ErrTxDone
	}
	return tx.run(op, queries...)
}

// RejectEnd records and returns the error for a Commit or Rollback by user code.
func (tx *Tx) RejectEnd() error { return tx.recordViolation(errEndedEarly) }

type txKey struct{}

// NewContext returns a context that carries tx to user code.
func NewContext(ctx context.Context, tx *Tx) context.Context {
	return context.WithValue(ctx, txKey{}, tx)
}

// FromContext returns the transaction in ctx, or nil.
func FromContext(ctx context.Context) *Tx {
	tx, _ := adapter.LookupValue[*Tx](ctx, txKey{})
	return tx
}
