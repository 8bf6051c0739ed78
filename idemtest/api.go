package idemtest

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/idemhttp/idem/classify"
	"github.com/idemhttp/idem/keys"
)

// An API is an in-memory server that honors the Idempotency-Key header and counts applied writes
// (effects). It is safe for concurrent use.
//
// A duplicate request receives the stored response with Idempotent-Replayed: true, or 409 with
// Retry-After while the original is in progress. A different request with the same key receives 422.
// Only responses to applied writes are stored, so a rejected write can be retried. A write without a
// key is never deduplicated.
type API struct {
	handler     http.Handler
	effectCount atomic.Int64

	mu           sync.Mutex
	recordsByKey map[string]*writeRecord
}

// A writeRecord is the state stored for one idempotency key.
type writeRecord struct {
	fingerprint [sha256.Size]byte
	response    *httptest.ResponseRecorder // nil while the handler is running
}

// NewAPI returns an API that passes requests to h. If h is nil, the response is 201 with a sequential
// ID: {"id":1}, {"id":2} and so on.
func NewAPI(h http.Handler) *API {
	if h == nil {
		var id atomic.Int64
		h = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "application/json")
			w.WriteHeader(http.StatusCreated)
			fmt.Fprintf(w, `{"id":%d}`, id.Add(1))
		})
	}
	return &API{handler: h, recordsByKey: map[string]*writeRecord{}}
}

// Effects returns the number of writes for which the handler returned status 2xx, 301, 302 or 303.
func (a *API) Effects() int { return int(a.effectCount.Load()) }

// ServeHTTP implements http.Handler.
func (a *API) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if classify.IsSafe(r.Method) {
		a.handler.ServeHTTP(w, r)
		return
	}
	body, err := io.ReadAll(r.Body)
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	key := strings.Trim(r.Header.Get(keys.DefaultHeader), `"`)
	record := writeRecord{fingerprint: sha256.Sum256(append([]byte(r.Method+" "+r.URL.RequestURI()+"\n"), body...))}

	existing, exists := a.claimKey(key, &record)
	switch {
	case !exists:
		// As in a real API, the handler continues after the client disconnects.
		r = r.WithContext(context.WithoutCancel(r.Context()))
		r.Body = io.NopCloser(bytes.NewReader(body))
		writeRecordedResponse(w, a.runHandler(key, &record, r))
	case existing.fingerprint != record.fingerprint:
		http.Error(w, "the key was used for another request", http.StatusUnprocessableEntity)
	case existing.response == nil:
		w.Header().Set("Retry-After", "1")
		http.Error(w, "a request with this key is still running", http.StatusConflict)
	default:
		w.Header().Set("Idempotent-Replayed", "true")
		writeRecordedResponse(w, existing.response)
	}
}

// claimKey stores record under a non-empty key. If key is in use, it returns a copy of the
// existing record instead.
func (a *API) claimKey(key string, record *writeRecord) (existing writeRecord, exists bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if stored := a.recordsByKey[key]; stored != nil {
		return *stored, true
	}
	if key != "" {
		a.recordsByKey[key] = record
	}
	return writeRecord{}, false
}

// runHandler serves r, and stores the response in record if the write was applied. Otherwise
// it releases key.
func (a *API) runHandler(key string, record *writeRecord, r *http.Request) *httptest.ResponseRecorder {
	recorder := httptest.NewRecorder()
	applied := false
	defer func() { // also releases the key if the handler panics
		a.mu.Lock()
		defer a.mu.Unlock()
		if applied {
			record.response = recorder
			a.effectCount.Add(1)
		} else {
			delete(a.recordsByKey, key)
		}
	}()
	a.handler.ServeHTTP(recorder, r)
	applied = recorder.Code <= http.StatusSeeOther && recorder.Code != http.StatusMultipleChoices
	return recorder
}
