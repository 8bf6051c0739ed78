package dedupe

import (
	"context"
	"database/sql"
	"errors"
	"time"

	"github.com/idemhttp/idem/dedupe/internal/guard"
)

// maxTxAttempts limits the attempts of a transaction that keeps getting serialization failures.
const maxTxAttempts = 8

var errIgnoredFailure = errors.New("dedupe: rolled back after an ignored error")

// A txFunc is the body of a transaction. Its context carries the Tx.
type txFunc func(context.Context, *Tx) error

// A txRequest holds the parameters of runTransaction.
type txRequest struct {
	run       txFunc
	claim     *claim // nil if run is not deduplicated
	isolation sql.IsolationLevel
	scope     string // the tenant for the bulkhead; "" bypasses the bulkhead

	// disableRerun means that run must not be called again once it has started.
	disableRerun bool
}

// runTransaction calls req.run, and commits if it returns nil and none of its statements
// failed. If req.claim is already committed, it returns the existing record instead, and
// if another transaction holds it, errInFlight. ctx must have a deadline.
//
// It retries after a serialization failure or a deadlock.
func (s *Store) runTransaction(ctx context.Context, req txRequest) (existing *keyRecord, err error) {
	if s.db.Reap != nil {
		// An expired transaction may hold a lock on the key, or on rows that req.run needs.
		if err := s.db.Reap(ctx); err != nil && ctx.Err() == nil {
			s.logger().WarnContext(ctx, "dedupe: terminating expired transactions failed", "error", err)
		}
	}
	// If transactions held every connection, a handler's statement on the pool would deadlock
	// before the guard could reject it.
	permit := s.txLimit.NewPermit("")
	defer permit.Release()
	if err := permit.Acquire(ctx); err != nil {
		return nil, err
	}
	for attempt := 1; ; attempt++ {
		started := false
		existing, err = s.attemptTransaction(ctx, req, func(ctx context.Context, tx *Tx) error {
			started = true
			return req.run(ctx, tx)
		})
		if !guard.IsSerializationFailure(err) || attempt == maxTxAttempts || started && req.disableRerun {
			return existing, err
		}
		if !sleep(ctx, backoff(attempt, 2*time.Millisecond, 100*time.Millisecond)) {
			return nil, errors.Join(err, ctx.Err())
		}
	}
}

func (s *Store) attemptTransaction(ctx context.Context, req txRequest, fn txFunc) (existing *keyRecord, err error) {
	guardedTx, existing, err := s.beginTransaction(ctx, req)
	if guardedTx == nil {
		return existing, err
	}
	defer guardedTx.Rollback()

	tx := &Tx{store: s, guard: guardedTx, callIDs: callIDSequence{claim: req.claim}}
	if req.scope != "" {
		tx.caller = callerID(req.scope)
	}
	defer tx.seal() //nolint:errcheck // for a panic; the other paths check it below
	err = fn(context.WithValue(guard.NewContext(ctx, guardedTx), txKey{}, tx), tx)
	if failure := tx.seal(); failure != nil && (err == nil || guard.IsSerializationFailure(failure)) {
		return nil, failure
	}
	if err != nil {
		return nil, err
	}
	if err := guardedTx.Commit(ctx, tx.finalStatement); err != nil {
		return nil, err
	}
	s.notifier.Notify(tx.dueRoutes)
	return nil, nil
}

// beginTransaction returns a transaction that holds req.claim, or the claim's existing record, or an error.
func (s *Store) beginTransaction(ctx context.Context, req txRequest) (*guard.Tx, *keyRecord, error) {
	if req.claim == nil {
		tx, err := s.db.Keys.Begin(ctx, req.isolation)
		return tx, nil, err
	}
	tx, record, err := s.db.Keys.Claim(ctx, req.isolation, req.claim.toKey())
	if tx == nil && record == nil && err == nil {
		return nil, nil, errInFlight
	}
	existing, err := convertRecord(record, err)
	return tx, existing, err
}

// withDefaultTimeout applies the store's timeout, unless ctx has a deadline.
func (s *Store) withDefaultTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	if _, ok := ctx.Deadline(); ok {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, s.timeout)
}
