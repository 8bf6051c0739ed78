package sqlstore

import (
	"context"
	"database/sql"
	"errors"

	"github.com/idemhttp/idem/dedupe/internal/backend"
	"github.com/idemhttp/idem/dedupe/internal/guard"
)

// SetAwaitedCall implements [backend.DeferredResponseStore].
func (s *Keys) SetAwaitedCall(ctx context.Context, tx *guard.Tx, id []byte, callID string) error {
	return s.Exec(ctx, tx, s.queries.setAwaitedCall, id, callID)
}

// LockAwaitedCall implements [backend.DeferredResponseStore].
func (s *Keys) LockAwaitedCall(ctx context.Context, tx *guard.Tx, id []byte) (callID string, err error) {
	err = s.QueryRow(ctx, tx.SQL, s.queries.lockAwaitedCall, id).Scan(&callID)
	if errors.Is(err, sql.ErrNoRows) {
		return "", nil
	}
	return callID, err
}

// ClearAwaitedCall implements [backend.DeferredResponseStore].
func (s *Keys) ClearAwaitedCall(ctx context.Context, tx *guard.Tx, id []byte, callID string) error {
	return s.Exec(ctx, tx, s.queries.clearAwaitedCall, id, callID)
}

// SetResponse implements [backend.DeferredResponseStore].
func (s *Keys) SetResponse(ctx context.Context, tx *guard.Tx, id []byte, r backend.Response) error {
	return s.Exec(ctx, tx, s.queries.setResponse, id, r.Status, r.Header, r.Body)
}

// ResetResponse implements [backend.DeferredResponseStore].
func (s *Keys) ResetResponse(ctx context.Context, tx *guard.Tx, id []byte, expectedStatus int, newCallID string) (callID string, err error) {
	err = s.QueryRow(ctx, tx.SQL, s.queries.resetResponse, id, newCallID, expectedStatus).Scan(&callID)
	return callID, err
}
