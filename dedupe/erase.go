package dedupe

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/idemhttp/idem/dedupe/internal/backend"
)

// ErrCallsPending means that [Store.Erase] has erased everything except calls
// that are still pending. Call Erase again once they are delivered or canceled.
var ErrCallsPending = errors.New("the caller has pending calls in the outbox")

// Erase deletes a caller's stored responses, fingerprints and dead letters, and
// unlinks its keys from it. It returns the number of keys. It scans the whole table
// of keys and misses running requests, so revoke the caller's access first.
//
// A pending call, such as a refund, is part of a committed write, so Erase does not
// cancel it, and returns [ErrCallsPending]. [CallFilter.Scope] selects the caller's calls.
//
// A hash of each key stays until it expires, so that a late retry still cannot be
// applied twice. Keys of schema version 1, and calls of versions 1 and 2, do not
// record their caller and are not erased.
func (s *Store) Erase(ctx context.Context, scope string) (erasedCount int64, err error) {
	if err := s.validateScope(ctx, scope); err != nil {
		return 0, fmt.Errorf("dedupe: Erase: %w", err)
	}
	keyIDs, err := s.db.KeyAdmin.ListByCaller(ctx, callerID(scope))
	if err != nil {
		return 0, fmt.Errorf("dedupe: Erase: %w", err)
	}
	for batch := range slices.Chunk(keyIDs, purgeBatchSize) {
		if err := s.eraseKeys(ctx, batch); err != nil {
			return erasedCount, fmt.Errorf("dedupe: Erase: %w", err)
		}
		erasedCount += int64(len(batch))
	}
	if err := s.eraseCalls(ctx, scope); err != nil {
		return erasedCount, fmt.Errorf("dedupe: Erase: %w", err)
	}
	return erasedCount, nil
}

func (s *Store) eraseKeys(ctx context.Context, keyIDs [][]byte) error {
	return s.runReadCommitted(ctx, func(ctx context.Context, tx *Tx) error {
		for _, id := range keyIDs {
			if err := s.db.KeyAdmin.Erase(ctx, tx.guard, id); err != nil {
				return err
			}
		}
		return nil
	})
}

// eraseCalls deletes the dead letters of scope, and returns ErrCallsPending if any call remains.
func (s *Store) eraseCalls(ctx context.Context, scope string) error {
	for call, err := range s.Calls(ctx, CallFilter{Scope: scope, Status: CallDead}) {
		if err != nil {
			return err
		}
		err = s.updateCall(ctx, "delete", call.ID, func(ctx context.Context, tx *Tx, row *backend.CallState) error {
			if !row.IsDeadLetter() || row.IsInFlight { // requeued since it was listed, or canceled in flight
				return notDeadLetterError{}
			}
			return tx.deleteCall(ctx, row)
		})
		switch {
		case err == nil:
			s.logger().WarnContext(ctx, "dedupe: Erase deleted a dead letter", "id", call.ID, "queue", call.Queue, "may_have_applied", call.MayHaveApplied)
		case !errors.Is(err, ErrNotFound):
			return err
		}
	}
	remainingIDs, err := s.selectCallIDs(ctx, CallFilter{Scope: scope})
	if err == nil && len(remainingIDs) > 0 {
		return fmt.Errorf("%w: %d", ErrCallsPending, len(remainingIDs))
	}
	return err
}
