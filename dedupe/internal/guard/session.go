package guard

import (
	"cmp"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
)

// A session is the state that a [Tx] shares with its connection.
type session struct {
	options  StartOptions
	pipeline Pipeline // nil if the driver sends one statement at a time
	rowCount int64    // rows affected by options.First

	stringSyntax func() StringSyntax // returns the connection's current setting
	classifier   FailureClassifier   // may be nil

	sealed     atomic.Bool
	commitSent bool

	connMutex sync.Mutex // held while the connection is in use
	ended     bool

	mu             sync.Mutex
	endedByOwner   bool
	finalStatement Statement
	violation      error
	failure        error
	latestError    error
}

// Seal records that user code has returned. Any later Use fails.
func (s *session) Seal() { s.sealed.Store(true) }

// Violation returns an error that no savepoint can undo, or nil: user code tried to end
// the transaction, or a serialization failure or deadlock occurred.
func (s *session) Violation() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.violation
}

// Failure returns the first statement error that no ROLLBACK TO SAVEPOINT has
// undone. While there is one, other statements and the commit are rejected.
// PostgreSQL does that for its own errors; this extends it to SQLite and to drivers.
func (s *session) Failure() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.failure
}

// LatestError returns the error of the last statement that failed.
func (s *session) LatestError() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.latestError
}

func (s *session) recordViolation(err error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.violation = cmp.Or(s.violation, err)
	return err
}

// observe records err, a statement's result, and returns it.
func (s *session) observe(err error) error {
	if err == nil || errors.Is(err, sql.ErrNoRows) || errors.Is(err, driver.ErrSkip) {
		return err
	}
	if IsSerializationFailure(err) {
		return s.recordViolation(err)
	}
	if s.classifier != nil && s.classifier.IsSerializationFailure(err) {
		_ = s.recordViolation(fmt.Errorf("%w: %w", errSerializationFailure, err))
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failure, s.latestError = cmp.Or(s.failure, err), err
	return err
}

// run calls op with exclusive use of the connection, unless one of queries is rejected.
func (s *session) run(op func() error, queries ...string) error {
	// Blocking would deadlock if the caller is a callback of the op that holds the lock.
	if !s.connMutex.TryLock() {
		return s.observe(errBusy)
	}
	defer s.connMutex.Unlock()
	if s.ended {
		return sql.ErrTxDone
	}
	if len(queries) > 0 {
		if err := cmp.Or(s.CheckQueries(queries...), s.checkFailure(queries[0])); err != nil {
			return err
		}
	}
	return s.observe(op())
}

// CheckQueries returns a violation if any of queries would end the transaction
// or run outside it. The caller must hold the connection.
func (s *session) CheckQueries(queries ...string) error {
	for _, query := range queries {
		if endsTx(query, s.stringSyntax()) {
			return s.recordViolation(errEndsTx)
		}
	}
	if s.pipeline != nil && !s.pipeline.InTransaction() {
		return s.recordViolation(errEndedEarly) // each statement would commit by itself
	}
	return nil
}

// checkFailure rejects query after a failure, unless it rolls back to a savepoint,
// which clears the failure. Every savepoint is older than the failure, because
// SAVEPOINT is rejected too. If the rollback fails, that is a new failure.
func (s *session) checkFailure(query string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.failure != nil && !startsWithRollbackTo(query) {
		return fmt.Errorf("dedupe: the transaction has already failed: %w", s.failure)
	}
	s.failure = nil
	return nil
}

func (s *session) setOwnerEnd(last Statement) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.endedByOwner, s.finalStatement = true, last
}

// getOwnerEnd reports whether the owner is ending the transaction, and with which final statement.
func (s *session) getOwnerEnd() (last Statement, byOwner bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.finalStatement, s.endedByOwner
}

// revokeConn waits until user code has released the connection, and rejects further use.
func (s *session) revokeConn() {
	s.connMutex.Lock()
	defer s.connMutex.Unlock()
	s.ended = true
}
