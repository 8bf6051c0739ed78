package dedupe

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/idemhttp/idem/dedupe/internal/fingerprint"
)

// sendAnswerFuncName is the stored name of the AnswerFunc that saves a call's response for [Store.Send].
const sendAnswerFuncName = "dedupe.Send"

// ErrUndelivered means that a call is a dead letter, and may have been applied;
// see [Store.Undelivered].
var ErrUndelivered = errors.New("the call is a dead letter")

var errDiscarded = errors.New("the call was discarded, and may have been applied")

// Send applies call at most once for name, and returns its final response. The call is
// stored first, so a [Store.Relay], which must be running, completes it even after a
// restart. Send with the same name then returns the same response. Names have the
// same retention as the IDs of [Store.Once].
//
// A rejection, such as a 401, proves that nothing was applied, so the next Send
// sends the call again, under the same key and with that Send's Header. Only
// these rejections are final: a 402, a status in [Call.Declines], and a replay.
//
// Send waits until ctx ends, or returns [ErrUndelivered] if the call is dead-lettered.
// An error never means that the call was not applied: call Send again for its outcome.
// A name that was used for another method, URL, topic or body is an error.
func (s *Store) Send(ctx context.Context, name string, call Call) (Answer, error) {
	record, err := s.sendNamed(ctx, strings.TrimSpace(name), call.normalize())
	if err != nil {
		return Answer{}, fmt.Errorf("dedupe: Send %q: %w", name, err)
	}
	return record.decode()
}

func (s *Store) sendNamed(ctx context.Context, name string, call Call) (*keyRecord, error) {
	switch {
	case name == "":
		return nil, errors.New("the name is empty")
	case call.OnAnswer != "":
		return nil, errors.New("Call.OnAnswer must be empty: use Enqueue for a call with an answer function")
	case TxFrom(ctx).isActiveIn(s):
		return nil, errInsideTx
	}
	call.OnAnswer = sendAnswerFuncName
	nameClaim := &claim{id: sendID(name), retention: s.inboxRetention, fingerprints: fingerprint.Set{Exact: hashCall(call)}}
	record, err := s.runOnceOrWait(ctx, txRequest{claim: nameClaim, run: func(ctx context.Context, tx *Tx) error {
		return tx.enqueueNamed(ctx, nameClaim.id, call, 0)
	}})
	switch {
	case err != nil:
		return nil, err
	case record == nil:
		return s.waitForSendResult(ctx, nameClaim.id, false)
	case !bytes.Equal(record.fingerprints.Exact, nameClaim.fingerprints.Exact):
		return nil, errors.New("the name was used for another call")
	case record.awaitedCallID != "":
		record, err = s.waitForSendResult(ctx, nameClaim.id, true)
		if err != nil {
			return nil, err
		}
	case record.status == 0:
		return nil, errDiscarded
	}

	// The stored response is from an earlier Send, whose credentials may have been replaced since.
	if isFinalResponse(record.storedResponse, call.Declines) {
		return record, nil
	}
	err = s.runReadCommitted(ctx, func(ctx context.Context, tx *Tx) error {
		return tx.enqueueNamed(ctx, nameClaim.id, call, record.status)
	})
	if err != nil {
		return nil, err
	}
	return s.waitForSendResult(ctx, nameClaim.id, false)
}

// isFinalResponse reports whether response is the result of the operation itself. A 402
// is a decline even if declines omits it, since a later retry could charge the card unexpectedly.
func isFinalResponse(response storedResponse, declines []int) bool {
	decoded, err := response.decode()
	return err != nil || decoded.Applied() || response.status == http.StatusPaymentRequired || slices.Contains(declines, response.status) ||
		strings.EqualFold(decoded.Header.Get(replayedHeader), "true")
}

// enqueueNamed stores call for the name whose digest is key, and clears the stored response.
// storedStatus is that response's status, or 0 for a new name. If the status differs, a
// concurrent Send has enqueued the call, and enqueueNamed does nothing.
func (tx *Tx) enqueueNamed(ctx context.Context, key digest, call Call, storedStatus int) error {
	id, err := tx.nextCallID(ctx, call)
	if err != nil {
		return err
	}
	// A name that already has a call ID keeps it.
	id, err = tx.store.db.Deferred.ResetResponse(ctx, tx.guard, key[:], storedStatus, id)
	switch {
	case errors.Is(err, sql.ErrNoRows):
		return nil
	case err != nil:
		return err
	}
	tx.waiter = &waiter{id: key}
	if err := tx.enqueueAwaited(ctx, id, call); err != nil || storedStatus == 0 {
		return err
	}
	return tx.store.db.Calls.FenceLeases(ctx, tx.guard, id)
}

// waitForSendResult returns the record of key once its call has a final response. With
// mayRequeue it requeues, once, a dead letter of which no attempt was applied.
func (s *Store) waitForSendResult(ctx context.Context, key digest, mayRequeue bool) (*keyRecord, error) {
	record, err := s.waitForResponse(ctx, key, func(id string) error {
		lastError, isNotApplied, err := s.db.Inspector.ReadDeadLetterCause(ctx, id)
		switch {
		case errors.Is(err, sql.ErrNoRows):
			return nil
		case err != nil:
			return err
		case !mayRequeue || !isNotApplied:
			return fmt.Errorf("%w, with ID %s: %s", ErrUndelivered, id, lastError)
		}
		mayRequeue = false
		if err := s.Requeue(ctx, id); !errors.Is(err, ErrNotFound) {
			return err
		}
		return nil // another Send has requeued it
	})
	if err == nil && record.status == 0 {
		return nil, errDiscarded
	}
	return record, err
}

func respondWithAnswer(ctx context.Context, tx *Tx, _ Call, response Answer) error {
	return tx.storeResponse(ctx, response)
}
