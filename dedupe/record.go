package dedupe

import (
	"context"

	"github.com/idemhttp/idem/dedupe/internal/backend"
	"github.com/idemhttp/idem/dedupe/internal/fingerprint"
)

// A keyRecord is the state of a committed key.
type keyRecord struct {
	storedResponse
	fingerprints  fingerprint.Set
	voided        bool   // settled, and proven unused
	blocked       bool   // settled, but not proven unused
	awaitedCallID string // the outbox call that will supply the response, if any
}

// A storedResponse is a response in the encoding in which it is stored for replay.
type storedResponse struct {
	status int // zero if no response is stored
	header string
	body   []byte
}

func (r storedResponse) toBackend() backend.Response {
	return backend.Response{Status: r.status, Header: r.header, Body: r.body}
}

// convertRecord converts the results of a [backend.RecordReader] read. r is nil for a missing key.
func convertRecord(r *backend.Record, err error) (*keyRecord, error) {
	if r == nil {
		return nil, err
	}
	return &keyRecord{
		storedResponse: storedResponse{r.Status, r.Header, r.Body},
		fingerprints:   fingerprint.Set{Exact: r.Fingerprint, Content: r.Content},
		voided:         r.Voided,
		blocked:        r.Blocked,
		awaitedCallID:  r.AwaitedCallID,
	}, err
}

// findRecord returns the record of id, or nil. It does not claim the key or wait for a handler.
func (s *Store) findRecord(ctx context.Context, id digest) (*keyRecord, error) {
	return convertRecord(s.db.Records.Find(ctx, id[:]))
}

// findRecordWithTimeout is findRecord with the store's timeout if ctx has no deadline.
func (s *Store) findRecordWithTimeout(ctx context.Context, id digest) (*keyRecord, error) {
	ctx, cancel := s.withDefaultTimeout(ctx)
	defer cancel()
	return s.findRecord(ctx, id)
}
