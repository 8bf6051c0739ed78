package dedupe

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"sync"

	"github.com/idemhttp/idem/dedupe/internal/adapter"
	"github.com/idemhttp/idem/dedupe/internal/guard"
	"github.com/idemhttp/idem/dedupe/internal/relay"
)

var (
	errNoTx = errors.New("dedupe: no transaction: the request has a safe method or did not pass through the middleware")

	errSectionRunning = errors.New("dedupe: a Savepoint or Once was still running when its transaction ended")
)

// A Tx is the transaction that commits together with an idempotency key. It has no
// Commit or Rollback: the handler's status code, or the error that a function returns,
// determines whether it commits.
//
// Once a statement fails, every later one is rejected and nothing commits, on every
// database, so an ignored error cannot cause a partial write. [sql.ErrNoRows] is not a
// failure. To recover from a failure, use [Tx.Savepoint].
//
// Use a Tx from one goroutine at a time, and not after its handler returns.
type Tx struct {
	store          *Store
	guard          *guard.Tx       // nil if there is no transaction
	finalStatement guard.Statement // the store's statement that is sent with COMMIT, if any

	mu           sync.Mutex
	failure      error              // the first error
	sealed       bool               // the handler or function has returned
	sectionCount int                // number of Savepoint and Once calls in progress
	openRows     map[*Rows]struct{} // result sets that are not yet closed

	dueRoutes       relay.RouteSet // those that get a due call if it commits
	waiter          *waiter        // nil if no response depends on it
	rejectionPolicy rejectionPolicy

	callIDsMu sync.Mutex // serializes nextCallID
	callIDs   callIDSequence
	caller    []byte // digest of the request's scope, stored with its calls; nil without a request
}

type txKey struct{}

// TxFrom returns the transaction of the request or [Store.Once] call that ctx belongs
// to. It never returns nil: without a transaction, as in a GET, every statement fails
// with an error that names the cause.
func TxFrom(ctx context.Context) *Tx {
	if tx, ok := adapter.LookupValue[*Tx](ctx, txKey{}); ok {
		return tx
	}
	return &Tx{}
}

// ExecContext runs a statement that returns no rows, as [sql.Tx.ExecContext] does.
func (tx *Tx) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	if err := tx.checkUsable(); err != nil {
		return nil, err
	}
	return tx.exec(ctx, query, args...)
}

// Savepoint runs fn inside a savepoint. If fn returns an error or one of its statements
// fails, Savepoint rolls back fn's writes and returns that error. The transaction
// remains usable, unless the database has aborted it.
func (tx *Tx) Savepoint(ctx context.Context, fn func() error) error {
	return tx.runSection(func() error {
		savepoint := guard.NewSavepoint(tx.getSectionCount())
		if _, err := tx.ExecContext(ctx, savepoint.Create); err != nil {
			return err
		}
		cause := fn()
		cause = cmp.Or(cause, tx.firstFailure())
		if cause != nil && !tx.rollBackToSavepoint(ctx, savepoint) {
			return tx.recordFailure(cause)
		}
		_, err := tx.ExecContext(ctx, savepoint.Release)
		return cmp.Or(cause, err)
	})
}

func (tx *Tx) rollBackToSavepoint(ctx context.Context, savepoint guard.Savepoint) bool {
	if tx.guard.Violation() != nil {
		return false // only a new transaction can succeed
	}
	if _, err := tx.exec(ctx, savepoint.Rollback); err != nil {
		return false
	}
	tx.mu.Lock()
	defer tx.mu.Unlock()
	if !tx.sealed {
		tx.failure = nil
	}
	return !tx.sealed
}

// Active reports whether tx is a transaction whose handler or function is still
// running. It is false for a GET, and outside the middleware and [Store.Once].
func (tx *Tx) Active() bool { return tx.guard != nil && tx.isActiveIn(tx.store) }

// Unguarded returns the transaction as a *sql.Tx, for sqlc, an ORM or a job queue. Its
// writes commit with the key. It never returns nil: without a transaction, every
// statement fails.
//
// Once a statement fails there, later ones are rejected and nothing commits,
// unless [Tx.Savepoint] or ROLLBACK TO SAVEPOINT undoes it. The exception is an
// error that database/sql returns without calling the driver, as for a context
// that is already canceled.
//
// Calling its Commit or Rollback rolls back all writes and fails the request, as does
// SQL that begins or ends a transaction.
func (tx *Tx) Unguarded() *sql.Tx {
	if tx.guard == nil {
		return guard.NewFailingTx(errNoTx)
	}
	return tx.guard.SQL
}

// exec runs a statement even if the transaction has failed.
func (tx *Tx) exec(ctx context.Context, query string, args ...any) (sql.Result, error) {
	result, err := tx.guard.Exec(ctx, query, args...)
	return result, tx.recordFailure(err)
}

// runSection runs fn, whose writes must be atomic. If fn panics, or is still running on
// another goroutine when tx is sealed, tx cannot commit.
func (tx *Tx) runSection(fn func() error) error {
	addSectionCount := func(n int) {
		tx.mu.Lock()
		defer tx.mu.Unlock()
		tx.sectionCount += n
	}
	addSectionCount(+1)
	err := fn()
	addSectionCount(-1)
	return err
}

func (tx *Tx) getSectionCount() int {
	tx.mu.Lock()
	defer tx.mu.Unlock()
	return tx.sectionCount
}

// recordFailure marks the transaction as failed if err is not nil. It returns err.
func (tx *Tx) recordFailure(err error) error {
	if err != nil {
		tx.mu.Lock()
		defer tx.mu.Unlock()
		tx.failure = cmp.Or(tx.failure, err)
	}
	return err
}

// firstFailure returns the first statement error, including errors through Unguarded or pgx, or nil.
func (tx *Tx) firstFailure() error {
	tx.mu.Lock()
	defer tx.mu.Unlock()
	if tx.failure == nil && tx.guard != nil {
		return tx.guard.Failure()
	}
	return tx.failure
}

// checkUsable returns an error if tx is missing, sealed or failed.
func (tx *Tx) checkUsable() error {
	tx.mu.Lock()
	defer tx.mu.Unlock()
	switch {
	case tx.guard == nil:
		return errNoTx
	case tx.sealed:
		return sql.ErrTxDone
	case tx.failure != nil:
		return fmt.Errorf("dedupe: the transaction has already failed: %w", tx.failure)
	}
	return nil
}

// isActiveIn reports whether tx belongs to s and is not sealed.
func (tx *Tx) isActiveIn(s *Store) bool {
	tx.mu.Lock()
	defer tx.mu.Unlock()
	return tx.store == s && !tx.sealed
}

// seal rejects further statements from the handler or function and closes its open rows.
// It returns an error if the transaction must not commit.
func (tx *Tx) seal() error {
	tx.mu.Lock()
	tx.sealed = true
	if tx.sectionCount > 0 {
		tx.failure = cmp.Or(tx.failure, errSectionRunning)
	}
	unclosedRows := maps.Clone(tx.openRows)
	tx.mu.Unlock()

	tx.guard.Seal()
	for rows := range unclosedRows {
		rows.Close() // records its own error
	}
	if err := cmp.Or(tx.guard.Violation(), tx.firstFailure()); err != nil {
		return fmt.Errorf("%w: %w", errIgnoredFailure, err)
	}
	return nil
}
