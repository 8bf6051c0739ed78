package dedupe

import (
	"context"

	"github.com/idemhttp/idem/dedupe/internal/backend"
	"github.com/idemhttp/idem/dedupe/internal/guard"
	"github.com/idemhttp/idem/dedupe/internal/relay"
)

// appendToSequence returns the position of a new call, from 1, or 0 if orderingKey is empty.
func (tx *Tx) appendToSequence(ctx context.Context, orderingKey string) (position int64, err error) {
	if orderingKey == "" {
		return 0, nil
	}
	return tx.store.db.Sequences.Append(ctx, tx.guard, orderingKey)
}

// An advanceFunc is Advance or TryAdvance of a [backend.SequenceStore].
type advanceFunc func(ctx context.Context, tx *guard.Tx, orderingKey string, position int64) (route string, err error)

// advanceSequence makes the call after c due, if c has an ordering key.
func (tx *Tx) advanceSequence(ctx context.Context, c *backend.Call, advance advanceFunc) error {
	if c.Position == 0 {
		return nil
	}
	route, err := advance(ctx, tx.guard, c.OrderingKey, c.Position)
	if route != "" {
		tx.notifyOnCommit(relay.Route(route))
	}
	return err
}
