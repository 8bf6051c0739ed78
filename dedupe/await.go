package dedupe

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/idemhttp/idem/dedupe/internal/backend"
)

// A waiter identifies the key whose response a transaction can defer to a call.
type waiter struct {
	id digest

	// isRequestTx is true in the handler's transaction, and false in that of an AnswerFunc or Send.
	isRequestTx bool

	// syntheticClaim is inserted to hold the response of a request that has no key. It is otherwise nil.
	syntheticClaim *claim

	hasCalledAwait bool // stays true if a savepoint rolls the Await back
}

// Await is [Tx.Enqueue] for a call whose [AnswerFunc] supplies the request's response,
// with [Tx.Respond]. Until then, retries of the request get 409.
//
// A handler must still write a status, such as 202, to commit. The middleware discards
// that response and waits for the function's, with no transaction open. An AnswerFunc
// can itself call Await, to defer the response to a further call. Only a transaction's
// last Await supplies the response. If no request is waiting, Await only enqueues.
func (tx *Tx) Await(ctx context.Context, call Call) (id string, err error) {
	if err := tx.checkUsable(); err != nil {
		return "", err
	}
	call = call.normalize()
	id, err = tx.nextCallID(ctx, call)
	if err == nil {
		err = tx.enqueueAwaited(ctx, id, call)
	}
	if err != nil {
		return "", tx.recordFailure(fmt.Errorf("dedupe: Await: %w", err))
	}
	return id, nil
}

func (tx *Tx) enqueueAwaited(ctx context.Context, id string, call Call) error {
	w := tx.waiter
	switch {
	case call.OnAnswer == "":
		return errors.New("Call.OnAnswer is empty: it must name the function that responds")
	case w == nil:
		return tx.enqueue(ctx, id, call, nil)
	case w.syntheticClaim != nil:
		if _, err := tx.store.db.Keys.Insert(ctx, tx.guard, w.syntheticClaim.toKey()); err != nil {
			return err
		}
	}
	if err := tx.enqueue(ctx, id, call, w.id[:]); err != nil {
		return err
	}
	// SetAwaitedCall clears the key's expires_at, which is an input of its seed.
	for sequence := tx.callIDs.outer; sequence != nil; sequence = sequence.outer {
		if err := tx.loadCallIDSeed(ctx, sequence); err != nil {
			return err
		}
	}
	tx.mu.Lock()
	w.hasCalledAwait = true
	tx.mu.Unlock()
	return tx.store.db.Deferred.SetAwaitedCall(ctx, tx.guard, w.id[:], id)
}

// Respond is called by an [AnswerFunc]. It stores the response for the request that
// awaits the call, if any, and for that request's retries. The status must be a
// success or a 4xx. To have the function retried, return an error instead.
func (tx *Tx) Respond(ctx context.Context, response Answer) error {
	err := tx.checkUsable()
	switch {
	case err != nil:
		return err
	case tx.waiter != nil && tx.waiter.isRequestTx:
		err = errors.New("a handler must respond through its ResponseWriter")
	case !isSuccess(response.Status) && response.Status/100 != 4:
		err = fmt.Errorf("status %d is neither a success nor a 4xx", response.Status)
	default:
		err = tx.storeResponse(ctx, response)
	}
	if err != nil {
		return tx.recordFailure(fmt.Errorf("dedupe: Respond: %w", err))
	}
	return nil
}

func (tx *Tx) storeResponse(ctx context.Context, response Answer) error {
	stored, err := response.encode()
	if err == nil && tx.waiter != nil {
		err = tx.store.db.Deferred.SetResponse(ctx, tx.guard, tx.waiter.id[:], stored.toBackend())
	}
	return err
}

// runForWaiter runs fn. If a request awaits call, fn must call Respond or Await.
func (tx *Tx) runForWaiter(ctx context.Context, call *backend.Call, fn func() error) error {
	if call.Waiter == nil {
		return fn()
	}
	awaitedID, err := tx.lockAwaitedCallID(ctx, digest(call.Waiter))
	if err != nil {
		return err
	}
	if awaitedID != call.ID {
		// The key awaits another call, or was erased and may now expire.
		if err := tx.store.db.Deferred.ClearAwaitedCall(ctx, tx.guard, call.Waiter, call.ID); err != nil {
			return err
		}
		return fn()
	}
	tx.waiter = &waiter{id: digest(call.Waiter)}
	if err := fn(); err != nil || tx.seal() != nil {
		return err // runTransaction reports a failure that seal detected
	}
	awaitedID, err = tx.lockAwaitedCallID(ctx, tx.waiter.id)
	if awaitedID == call.ID {
		return errNoResponse
	}
	return err
}

// isAwaitingCall reports whether the handler, which has returned, deferred its response to a call.
func (tx *Tx) isAwaitingCall(ctx context.Context) (bool, error) {
	tx.mu.Lock()
	hasCalledAwait := tx.waiter.hasCalledAwait
	tx.mu.Unlock()
	if !hasCalledAwait {
		return false, nil
	}
	callID, err := tx.lockAwaitedCallID(ctx, tx.waiter.id)
	return callID != "", err
}

// lockAwaitedCallID locks the row of key, and returns the ID of the call that it awaits, or "".
func (tx *Tx) lockAwaitedCallID(ctx context.Context, key digest) (callID string, err error) {
	return tx.store.db.Deferred.LockAwaitedCall(ctx, tx.guard, key[:])
}

// waitForResponse returns the record of key once it no longer awaits a call. It holds no
// connection between polls. If checkCall is not nil, an error from it ends the wait.
func (s *Store) waitForResponse(ctx context.Context, key digest, checkCall func(callID string) error) (*keyRecord, error) {
	defer s.watchers.wake(key) // deletes the channel
	for pollCount := 1; ; pollCount++ {
		// A relay in another process may store the response, so also poll.
		select {
		case <-s.watchers.watch(key):
		case <-time.After(backoff(pollCount, 20*time.Millisecond, 500*time.Millisecond)):
		case <-ctx.Done():
			return nil, fmt.Errorf("the call has no final response yet: %w", ctx.Err())
		}
		record, err := s.findRecordWithTimeout(ctx, key)
		if record != nil && record.awaitedCallID != "" && checkCall != nil {
			err = checkCall(record.awaitedCallID)
		}
		switch {
		case err != nil:
			return nil, errors.Join(err, ctx.Err()) // a driver's error may omit the context's
		case record == nil:
			return nil, errors.New("dedupe: the key was deleted while it awaited a call")
		case record.awaitedCallID == "":
			return record, nil
		}
	}
}
