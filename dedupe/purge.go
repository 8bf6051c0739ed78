package dedupe

import (
	"context"
	"fmt"
	"time"
)

const (
	purgeInterval = time.Minute

	// purgeBatchSize is small because each batch blocks all requests on SQLite.
	purgeBatchSize = 250
)

// Purge deletes expired keys in small batches and returns their number. An open Store
// does this every minute, so only short-lived programs need to call it. An expired key
// is still replayed until it is purged.
func (s *Store) Purge(ctx context.Context) (purgedCount int64, err error) {
	for {
		start := time.Now()
		keyCount, err := s.deleteExpiredBatch(ctx)
		if err != nil {
			return purgedCount, fmt.Errorf("dedupe: purge: %w", err)
		}
		purgedCount += int64(keyCount)
		if keyCount < purgeBatchSize {
			return purgedCount, nil
		}
		// Limit the duty cycle to 50%, so that other writers are not starved.
		sleep(ctx, time.Since(start))
	}
}

// deleteExpiredBatch raises the watermark in the same transaction, so that
// Settle never finds a key missing that the watermark does not cover.
func (s *Store) deleteExpiredBatch(ctx context.Context) (keyCount int, err error) {
	err = s.runReadCommitted(ctx, func(ctx context.Context, tx *Tx) error {
		keyCount, err = s.db.Purges.DeleteExpired(ctx, tx.guard, purgeBatchSize)
		return err
	})
	return keyCount, err
}

func (s *Store) runPurgeLoop(ctx context.Context) {
	for sleep(ctx, purgeInterval) {
		if _, err := s.Purge(ctx); err != nil && ctx.Err() == nil {
			s.logger().ErrorContext(ctx, "dedupe: purge failed", "error", err)
		}
	}
}
