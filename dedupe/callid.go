package dedupe

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"time"
	"uuid"
)

// A call's ID is its Idempotency-Key. It is derived from the operation that
// enqueues it, so that an operation which runs again after a failover lost its
// commit repeats the keys that the receiver may already have seen.

// A callIDSequence generates the IDs of the calls of one operation. The zero
// value is for an operation without a key, and generates random IDs.
type callIDSequence struct {
	claim *claim // of a request, Once or Send

	// seed identifies the operation. It is computed from claim on first use, or
	// is the ID of the call whose AnswerFunc is running.
	seed []byte

	countByTarget map[digest]uint64

	outer *callIDSequence // of the operation that a [Store.Once] has joined, or nil
}

// nextCallID returns the ID for a normalized call. Calls are numbered for each
// target, so a rerun may enqueue for different targets in another order. The
// body is not an input: a new timestamp or order ID in it must not change the key.
func (tx *Tx) nextCallID(ctx context.Context, call Call) (string, error) {
	tx.callIDsMu.Lock()
	defer tx.callIDsMu.Unlock()
	sequence := &tx.callIDs
	if err := tx.loadCallIDSeed(ctx, sequence); err != nil {
		return "", err
	}
	if sequence.seed == nil {
		return uuid.New().String(), nil
	}
	if sequence.countByTarget == nil {
		sequence.countByTarget = make(map[digest]uint64)
	}
	target := hashParts([]byte(call.Method), []byte(call.URL), []byte(call.Topic), []byte(call.Queue), []byte(call.OrderingKey))
	sequence.countByTarget[target]++

	mac := hmac.New(sha256.New, tx.store.callIDSecret)
	mac.Write(binary.BigEndian.AppendUint64(target[:], sequence.countByTarget[target]))
	mac.Write(sequence.seed)
	id := uuid.UUID(mac.Sum(nil))
	id[6], id[8] = id[6]&0x0f|0x40, id[8]&0x3f|0x80 // formatted as version 4, which some receivers require
	return id.String(), nil
}

// loadCallIDSeed sets sequence.seed from its claim, unless it is set or there is no claim.
func (tx *Tx) loadCallIDSeed(ctx context.Context, sequence *callIDSequence) (err error) {
	if sequence.seed != nil || sequence.claim == nil {
		return nil
	}
	var expiresAt int64
	if sequence.claim.retention > 0 {
		expiresAt, err = tx.store.db.Records.ReadExpiry(ctx, tx.guard, sequence.claim.id[:])
		if err != nil {
			return err
		}
	}
	sequence.seed = computeCallIDSeed(sequence.claim, expiresAt)
	return nil
}

// computeCallIDSeed hashes c's key, its fingerprint, and the time window that
// contains expiresAt, in Unix milliseconds.
//
// A key that is reused after it was purged is a new operation, and the receiver
// must not deduplicate its calls. It leaves no trace in the database, exactly as
// a lost commit does, so only time distinguishes them: a window is as long as
// the retention, and a reuse therefore always falls in a later one.
func computeCallIDSeed(c *claim, expiresAt int64) []byte {
	var window []byte
	if length := uint64(c.retention / time.Millisecond); length > 0 {
		// The offset keeps the windows of all keys from ending at the same instant.
		offset := binary.BigEndian.Uint64(c.id[:]) % length
		window = fmt.Appendf(nil, "%d/%d", (uint64(expiresAt)+offset)/length, length)
	}
	fingerprint := c.fingerprints.Content
	if fingerprint == nil {
		fingerprint = c.fingerprints.Exact
	}
	seed := hashParts(c.id[:], fingerprint, window)
	return seed[:]
}

// runWithCallIDs runs fn with the IDs of its calls derived from c, for a
// [Store.Once] that has joined tx. The same message may arrive in another request.
func (tx *Tx) runWithCallIDs(ctx context.Context, c *claim, fn txFunc) error {
	outer := tx.callIDs
	defer func() { tx.callIDs = outer }()
	tx.callIDs = callIDSequence{claim: c, outer: &outer}
	return fn(ctx, tx)
}
