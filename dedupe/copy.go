package dedupe

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/idemhttp/idem/dedupe/internal/backend"
)

// CopyKeys copies the keys and stored responses of the caller scope to
// destination, for moving that caller to another shard. It returns the number of
// keys. Stop the caller's requests first. After an error, call it again.
//
// It fails while one of the keys awaits a call, since the [AnswerFunc] will run
// on this store. It reads the whole table of keys, and copies no inbox claims
// and no outbox calls.
func (s *Store) CopyKeys(ctx context.Context, destination *Store, scope string) (keyCount int64, err error) {
	keyCount, err = s.copyKeys(ctx, destination, scope)
	if err != nil {
		return 0, fmt.Errorf("dedupe: CopyKeys: %w", err)
	}
	return keyCount, nil
}

func (s *Store) copyKeys(ctx context.Context, destination *Store, scope string) (keyCount int64, err error) {
	if destination == nil || destination == s {
		return 0, errors.New("destination must be another store")
	}
	if err := errors.Join(s.validateScope(ctx, scope), destination.validateScope(ctx, scope)); err != nil {
		return 0, err
	}
	ids, err := s.db.KeyAdmin.ListByCaller(ctx, callerID(scope))
	if err != nil {
		return 0, err
	}
	for batch := range slices.Chunk(ids, copyBatchSize) {
		keys, err := s.readKeyRows(ctx, batch)
		if err != nil {
			return 0, err
		}
		err = destination.runReadCommitted(ctx, func(ctx context.Context, tx *Tx) error {
			for _, key := range keys {
				if err := destination.db.KeyAdmin.Import(ctx, tx.guard, key); err != nil {
					return err
				}
			}
			return nil
		})
		if err != nil {
			return 0, err
		}
		keyCount += int64(len(keys))
	}

	// Settle on destination must allow for the keys that this store has purged.
	// The watermark is read last, to cover those purged during the copy.
	watermark, err := s.db.Purges.ReadWatermark(ctx)
	if err != nil {
		return 0, err
	}
	return keyCount, destination.runReadCommitted(ctx, func(ctx context.Context, tx *Tx) error {
		return destination.db.Purges.RaiseWatermark(ctx, tx.guard, watermark)
	})
}

// copyBatchSize bounds memory, since each key may have a large response.
const copyBatchSize = 50

// readKeyRows omits the ids that have been purged since they were listed.
func (s *Store) readKeyRows(ctx context.Context, ids [][]byte) (rows []*backend.KeyRow, err error) {
	for _, id := range ids {
		row, err := s.db.KeyAdmin.Export(ctx, id)
		switch {
		case err != nil:
			return nil, err
		case row == nil:
			continue
		case row.AwaitedCallID != "":
			return nil, fmt.Errorf("a key of the caller awaits call %s: try again when that call has finished", row.AwaitedCallID)
		}
		rows = append(rows, row)
	}
	return rows, nil
}
