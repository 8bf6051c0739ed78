package dedupe

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/idemhttp/idem/dedupe/internal/backend"
	"github.com/idemhttp/idem/dedupe/internal/relay"
)

// inFlightHorizon is at least the length of a relay's lease. A call that is due
// sooner may be in flight, so [Store.Requeue] does not reschedule it.
const inFlightHorizon = 5 * time.Second

var (
	// ErrExpired means that sending a call again could apply it twice.
	ErrExpired = errors.New("the receiver may have purged the call's key: check whether the call was applied, and if not pass ReceiverAsked")

	// ErrMayHaveApplied means that a call could not be canceled, because an attempt is
	// in flight or may have been applied. The call is now a dead letter.
	ErrMayHaveApplied = errors.New("the call may have been applied: it is a dead letter and will not be retried")

	errCallInFlight = errors.New("an attempt is still in flight")
	errCallBlocked  = errors.New("the call is blocked by an earlier call with the same ordering key")
)

// A RequeueOption passes [Store.Requeue] a fact that an operator has verified.
type RequeueOption int

// ReceiverAsked asserts that the receiver has confirmed that it did not apply the call.
const ReceiverAsked RequeueOption = 1

// Requeue makes a call due now. It is sent under the same key and within the
// same retention, so it cannot be applied twice.
//
// For a dead letter that has expired, Requeue returns [ErrExpired]. With
// [ReceiverAsked], a dead letter's retention and stored response are reset.
// One whose attempt is still in flight only becomes pending again.
//
// A pending call skips its backoff or NotBefore, and opts are ignored. One that
// is in flight or whose backoff ends within 5 seconds is unchanged. One that is
// blocked by its OrderingKey is an error.
func (s *Store) Requeue(ctx context.Context, id string, opts ...RequeueOption) error {
	isConfirmedNotApplied := slices.Contains(opts, ReceiverAsked)
	return s.updateCall(ctx, "requeue", id, func(ctx context.Context, tx *Tx, row *backend.CallState) (err error) {
		switch {
		case row.IsBlocked():
			return errCallBlocked
		case !row.IsDeadLetter():
			err = s.db.Editor.Expedite(ctx, tx.guard, row.ID, inFlightHorizon)
		case row.IsInFlight:
			err = s.db.Editor.UndoDeadLetter(ctx, tx.guard, row.ID)
		case row.IsExpired && !isConfirmedNotApplied:
			return ErrExpired
		default:
			err = s.db.Editor.Requeue(ctx, tx.guard, row.ID, isConfirmedNotApplied)
		}
		tx.notifyOnCommit(relay.Route(row.Route))
		return err
	})
}

// RequeueAll calls [Store.Requeue] for each call that matches filter. It skips
// those that have expired, are blocked by their OrderingKey, or were deleted
// meanwhile. Each call is committed separately, and the counts are valid after an error.
func (s *Store) RequeueAll(ctx context.Context, filter CallFilter) (requeuedCount, skippedCount int, err error) {
	ids, err := s.selectCallIDs(ctx, filter)
	if err != nil {
		return 0, 0, fmt.Errorf("dedupe: RequeueAll: %w", err)
	}
	for _, id := range ids {
		err := s.Requeue(ctx, id)
		switch {
		case err == nil:
			requeuedCount++
		case errors.Is(err, ErrExpired), errors.Is(err, errCallBlocked), errors.Is(err, ErrNotFound):
			skippedCount++
		default:
			return requeuedCount, skippedCount, err
		}
	}
	return requeuedCount, skippedCount, nil
}

// Resolve stores the response that an operator has obtained from the receiver for
// a dead letter. A relay passes it to the call's [AnswerFunc], and sends nothing
// unless that returns [ErrAskAgain] within the retention. For a pending call
// Resolve returns [ErrNotFound]. It fails while an attempt is in flight.
func (s *Store) Resolve(ctx context.Context, id string, response Answer) error {
	return s.updateCall(ctx, "resolve", id, func(ctx context.Context, tx *Tx, row *backend.CallState) error {
		switch {
		case !row.IsDeadLetter():
			return notDeadLetterError{}
		case row.IsInFlight:
			return errCallInFlight
		case row.OnAnswer == "":
			return errors.New("the call has no OnAnswer function, so discard it")
		}
		stored, err := response.encode()
		if err != nil {
			return err
		}
		tx.notifyOnCommit(relay.Route(row.Route))
		return s.db.Editor.Resolve(ctx, tx.guard, row.ID, stored.toBackend())
	})
}

// A notDeadLetterError matches [ErrNotFound], for a call that exists and is pending.
type notDeadLetterError struct{}

func (notDeadLetterError) Error() string        { return "the call is pending, and not a dead letter" }
func (notDeadLetterError) Is(target error) bool { return target == ErrNotFound }

// Cancel deletes a pending call or a dead letter of which no attempt can have been
// applied, so a nil error proves that the call has had and will have no effect.
// Any other call becomes or stays a dead letter, and Cancel returns [ErrMayHaveApplied].
// An attempt that is in flight is not interrupted. If it succeeds, or gets a final
// response for the call's [AnswerFunc], the call completes as usual.
//
// Deleting a call has the consequences that [Store.Discard] describes.
func (s *Store) Cancel(ctx context.Context, id string) error {
	return s.cancelCall(ctx, "cancel", id, false)
}

// Discard deletes a dead letter, even one that may have been applied. For a
// pending call, or one whose attempt is still in flight, it behaves like [Store.Cancel].
//
// Deleting a call unblocks the next with its ordering key. Its [AnswerFunc] never
// runs, and a request that awaits it gets a permanent 500; prefer [Store.Resolve]
// for such a call.
func (s *Store) Discard(ctx context.Context, id string) error {
	return s.cancelCall(ctx, "discard", id, true)
}

func (s *Store) cancelCall(ctx context.Context, operation, id string, deletesAnyDeadLetter bool) error {
	var isDeleted bool
	err := s.updateCall(ctx, operation, id, func(ctx context.Context, tx *Tx, row *backend.CallState) (err error) {
		isDeleted = !row.MayHaveApplied || row.IsDeadLetter() && deletesAnyDeadLetter
		switch {
		case row.IsDeadLetter() && row.IsInFlight:
			// Deleting the call would unblock the next with its ordering key.
			return fmt.Errorf("%w: %w", errCallInFlight, ErrMayHaveApplied)
		case isDeleted:
			err = tx.deleteCall(ctx, row)
		case !row.IsDeadLetter():
			err = s.db.Editor.DeadLetter(ctx, tx.guard, row.ID, "canceled after an attempt that may have been applied")
		}
		return err
	})
	if err == nil && !isDeleted {
		return fmt.Errorf("dedupe: %s %q: %w", operation, id, ErrMayHaveApplied)
	}
	return err
}

// deleteCall deletes a locked row, and releases the request and the calls that wait for it.
func (tx *Tx) deleteCall(ctx context.Context, row *backend.CallState) error {
	db := tx.store.db
	if err := db.Editor.Delete(ctx, tx.guard, row.ID); err != nil {
		return err
	}
	if err := db.Deferred.ClearAwaitedCall(ctx, tx.guard, row.Waiter, row.ID); err != nil {
		return err
	}
	if !row.IsBlocked() {
		return tx.advanceSequence(ctx, &row.Call, db.Sequences.Advance)
	}
	return db.Sequences.RemovePosition(ctx, tx.guard, row.OrderingKey, row.Position)
}

// updateCall runs update in a transaction that has locked the call with id.
// operation names the action in errors.
func (s *Store) updateCall(ctx context.Context, operation, id string, update func(context.Context, *Tx, *backend.CallState) error) error {
	id = normalizeCallID(id)
	err := s.runReadCommitted(ctx, func(ctx context.Context, tx *Tx) error {
		row, err := s.db.Editor.Lock(ctx, tx.guard, id)
		switch {
		case errors.Is(err, sql.ErrNoRows):
			return ErrNotFound
		case err != nil:
			return err
		}
		return update(ctx, tx, row)
	})
	if err != nil {
		return fmt.Errorf("dedupe: %s %q: %w", operation, id, err)
	}
	return nil
}
