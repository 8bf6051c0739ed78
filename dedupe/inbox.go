package dedupe

import (
	"bytes"
	"context"
	"errors"
	"fmt"
)

// ErrPayloadMismatch means that [Store.Once] got an id that was committed with
// another payload. Calling it again gives the same error.
var ErrPayloadMismatch = errors.New("the id was already used with another payload")

// A OnceOption changes a setting of [Store.Once].
type OnceOption func(*claim)

// WithPayload stores a hash of payload with the claim. A repeat with another
// payload fails with [ErrPayloadMismatch], where it would otherwise be skipped.
// Payloads are compared byte for byte, and only if both calls have one.
func WithPayload(payload []byte) OnceOption {
	hash := hashParts([]byte("payload"), payload) // stored, so it must never change
	return func(c *claim) { c.fingerprints.Exact = hash[:] }
}

// Once commits fn's writes together with a claim, a unique row for consumer and id,
// unless that claim exists. It reports whether this call committed the writes. For a
// bulk load, pass the load's name, the batch's number and [WithPayload].
//
// A nil error means that the writes are committed, by this call or an earlier one, so
// the message can be acknowledged. After an error, call Once again: that is safe even if
// the commit failed. If another transaction holds the same id, Once waits for its
// result. fn may run more than once, but commits once.
//
// The store's timeout applies when ctx has no deadline.
//
// If ctx belongs to a handler or to another Once of this store, the call joins
// that transaction and commits with it, and an error fails all of it.
func (s *Store) Once(ctx context.Context, consumer, id string, fn func(context.Context, *Tx) error, opts ...OnceOption) (ran bool, err error) {
	m := message{consumer, id, opts}
	if tx := TxFrom(ctx); tx.isActiveIn(s) {
		err := tx.runSection(func() error {
			ran, err = s.runOnceInTx(ctx, tx, m, fn)
			return tx.recordFailure(err)
		})
		return ran && err == nil, err
	}

	c, err := s.newMessageClaim(m)
	if err != nil {
		return false, err
	}
	existing, err := s.runOnceOrWait(ctx, txRequest{claim: c, run: fn})
	if existing != nil {
		return false, m.checkPayload(c, existing)
	}
	return err == nil, err
}

// A message holds the arguments of [Store.Once] that make its claim.
type message struct {
	consumer, id string
	options      []OnceOption
}

// runOnceInTx claims m and runs fn inside the existing transaction tx. It reports whether fn ran.
func (s *Store) runOnceInTx(ctx context.Context, tx *Tx, m message, fn txFunc) (bool, error) {
	c, err := s.newMessageClaim(m)
	if err != nil {
		return false, err
	}
	for {
		if err := tx.checkUsable(); err != nil {
			return false, fmt.Errorf("dedupe: claim the key: %w", err)
		}
		inserted, err := s.db.Keys.Insert(ctx, tx.guard, c.toKey())
		switch {
		case err != nil:
			return false, fmt.Errorf("dedupe: claim the key: %w", err)
		case inserted:
			if err := tx.runWithCallIDs(ctx, c, fn); err != nil {
				return false, err
			}
			return true, tx.firstFailure()
		case c.fingerprints.Exact == nil:
			return false, nil
		}
		existing, err := convertRecord(s.db.Records.Read(ctx, tx.guard, c.id[:]))
		if err != nil {
			return false, err
		}
		if existing != nil { // otherwise it was purged between the two statements
			return false, m.checkPayload(c, existing)
		}
	}
}

func (s *Store) newMessageClaim(m message) (*claim, error) {
	// All messages without an id would count as one, and be dropped.
	if m.consumer == "" || m.id == "" {
		return nil, fmt.Errorf("dedupe: Once needs a consumer and an id, got %q and %q", m.consumer, m.id)
	}
	c := &claim{id: messageID(m.consumer, m.id), retention: s.inboxRetention}
	for _, option := range m.options {
		option(c)
	}
	return c, nil
}

func (m message) checkPayload(c *claim, existing *keyRecord) error {
	if c.fingerprints.Exact == nil || existing.fingerprints.Exact == nil || bytes.Equal(c.fingerprints.Exact, existing.fingerprints.Exact) {
		return nil
	}
	return fmt.Errorf("dedupe: Once: consumer %q, id %q: %w", m.consumer, m.id, ErrPayloadMismatch)
}
