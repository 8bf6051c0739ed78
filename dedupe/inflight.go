package dedupe

import (
	"context"
	"sync"
	"time"
)

// lookupTimeout limits how long a duplicate waits for the in-flight request to report
// whether the key is already committed.
const lookupTimeout = 100 * time.Millisecond

// inFlightKeys admits one goroutine for each key to the database, so that duplicates
// within a process use no connection.
type inFlightKeys struct {
	entries sync.Map // digest to *inFlightEntry
}

// An inFlightEntry represents the goroutine that holds a key.
type inFlightEntry struct {
	expired     <-chan struct{} // closed when the holder's context is done
	publishOnce sync.Once
	published   chan struct{}
	existing    *keyRecord
}

// acquire returns the entry for id, and whether the caller is its holder. An entry
// expires with ctx, so that a hung handler does not hold the key forever.
func (keys *inFlightKeys) acquire(ctx context.Context, id digest) (entry *inFlightEntry, isHolder bool) {
	newEntry := &inFlightEntry{expired: ctx.Done(), published: make(chan struct{})}
	for {
		current, loaded := keys.entries.LoadOrStore(id, newEntry)
		entry = current.(*inFlightEntry)
		if !loaded {
			return entry, true
		}
		select {
		case <-entry.expired:
			keys.entries.CompareAndDelete(id, entry)
		default:
			return entry, false
		}
	}
}

// release removes entry and publishes existing, the record that its holder found, or nil.
func (keys *inFlightKeys) release(id digest, entry *inFlightEntry, existing *keyRecord) {
	keys.entries.CompareAndDelete(id, entry)
	entry.publish(existing)
}

// publish passes the result of the key lookup to waiting duplicates: the committed
// record, or nil for a new key. Only the first call has an effect.
func (entry *inFlightEntry) publish(existing *keyRecord) {
	entry.publishOnce.Do(func() {
		entry.existing = existing
		close(entry.published)
	})
}

// waitForRecord returns the record that the holder published, or else errInFlight.
func (entry *inFlightEntry) waitForRecord(ctx context.Context) (*keyRecord, error) {
	select {
	case <-entry.published:
		if entry.existing != nil {
			return entry.existing, nil
		}
	case <-time.After(lookupTimeout):
	case <-ctx.Done():
	}
	return nil, errInFlight
}
