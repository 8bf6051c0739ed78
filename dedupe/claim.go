package dedupe

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/idemhttp/idem/dedupe/internal/backend"
	"github.com/idemhttp/idem/dedupe/internal/fingerprint"
)

var errInFlight = errors.New("dedupe: another transaction holds the same key")

// A claim is a key that a transaction inserts, so that its operation commits at most once.
type claim struct {
	id        digest
	retention time.Duration // zero means that the key never expires

	caller       []byte // hash of the scope; nil for an inbox message
	fingerprints fingerprint.Set
}

// toKey returns the columns to insert for c.
func (c *claim) toKey() *backend.Key {
	key := &backend.Key{ID: c.id[:], Content: c.fingerprints.Content, Caller: c.caller, Retention: c.retention}
	if !c.fingerprints.IsCustom { // a custom fingerprint can differ for identical bodies
		key.Fingerprint = c.fingerprints.Exact
	}
	return key
}

// runOnce is runTransaction, with duplicates in this process coalesced and the bulkhead
// of req.scope applied.
func (s *Store) runOnce(ctx context.Context, req txRequest) (existing *keyRecord, err error) {
	if req.claim != nil {
		entry, isHolder := s.inFlight.acquire(ctx, req.claim.id)
		if !isHolder {
			return entry.waitForRecord(ctx)
		}
		defer func() { s.inFlight.release(req.claim.id, entry, existing) }()
		run := req.run
		req.run = func(ctx context.Context, tx *Tx) error {
			entry.publish(nil)
			return run(ctx, tx)
		}
	}
	if req.scope == "" {
		return s.runTransaction(ctx, req)
	}

	permit := s.bulkhead.NewPermit(req.scope)
	defer permit.Release()
	acquired := permit.TryAcquire(ctx)
	if req.claim != nil && (!acquired || s.isWriterBusy()) {
		// A replay needs only a read, so it does not queue behind running handlers.
		if existing, err := s.findRecord(ctx, req.claim.id); existing != nil || err != nil {
			return existing, err
		}
	}
	if !acquired {
		if err := permit.Acquire(ctx); err != nil {
			return nil, fmt.Errorf("dedupe: the caller has reached its limit of concurrent transactions: %w", err)
		}
	}
	return s.runTransaction(ctx, req)
}

// isWriterBusy reports whether the database has a separate read pool and its write
// connection is in use.
func (s *Store) isWriterBusy() bool {
	return s.db.Reader != s.db.Writer.DB && s.db.Writer.Stats().InUse > 0
}

// runOnceOrWait is runOnce, but polls for the result of an in-flight duplicate until the timeout.
func (s *Store) runOnceOrWait(ctx context.Context, req txRequest) (existing *keyRecord, err error) {
	ctx, cancel := s.withDefaultTimeout(ctx)
	defer cancel()
	for attempt := 1; ; attempt++ {
		existing, err = s.runOnce(ctx, req)
		if !errors.Is(err, errInFlight) {
			return existing, err
		}
		if !sleep(ctx, backoff(attempt, 5*time.Millisecond, 250*time.Millisecond)) {
			return nil, fmt.Errorf("%w: %w", errInFlight, ctx.Err())
		}
	}
}
