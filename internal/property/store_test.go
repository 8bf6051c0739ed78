package property_test

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strconv"
	"sync"
	"time"
)

// A store is the database of one host or of its replicas: idempotency keys, one document for
// Update, and the ledger of effects.
type store struct {
	name           string
	servers        *serverConfig
	log            *eventLog
	content        []byte // the body of every 200 response except the document; it differs between stores
	inFlightWrites sync.WaitGroup

	mu       sync.Mutex
	keys     map[storeKey]*keyRecord
	document string
	version  int // the document's ETag; it can collide with the ETag of another store
	ledger   []effect
}

type storeKey struct{ key, credential string }

type keyRecord struct {
	fingerprint [sha256.Size]byte
	createdAt   time.Time
	isRunning   bool
}

// An effect is one execution of a write.
type effect struct {
	request
	appliedAt                time.Time
	oldDocument, newDocument string // for an Update
}

func newStore(name string, servers *serverConfig, log *eventLog) *store {
	return &store{
		name: name, servers: servers, log: log, content: generateBytes(name, servers.ResponseSize),
		keys: map[storeKey]*keyRecord{}, document: "document of " + name,
	}
}

func generateBytes(seed string, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8(sha256.Sum256([]byte(seed))).Read(data)
	return data
}

func appendEntry(document, entry string) string { return document + "," + entry }

func (s *store) appendToDocument(entry string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.document = appendEntry(s.document, entry)
	s.version++
}

func (s *store) documentETag() string { return fmt.Sprintf(`"%d"`, s.version) }

func (s *store) serveRead(w http.ResponseWriter, r *http.Request, op *operation) {
	content, etag := s.content, s.servers.ETag
	if op.Kind == update {
		s.mu.Lock()
		content, etag = []byte(s.document), s.documentETag()
		s.mu.Unlock()
	}
	if etag != "" {
		w.Header().Set("ETag", etag)
	}
	http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(content))
}

func (s *store) serveWrite(w http.ResponseWriter, r request, body []byte, workDuration time.Duration) {
	s.inFlightWrites.Add(1)
	key := storeKey{key: r.key}
	if s.servers.PerCredential {
		key.credential = r.header.Get("Authorization")
	}
	if r.key == "" || !s.servers.honorsKeys(r.host) {
		key = storeKey{}
	}

	status, isClaimed := s.claimKey(key, sha256.Sum256(append([]byte(r.method), body...)))
	if isClaimed {
		time.Sleep(workDuration) // the work continues if the client disconnects
		status = s.commitWrite(key, r, body)
	} else {
		s.log.printf("%s   %d from the key store", r.header.Get(callHeader), status)
	}
	s.inFlightWrites.Done()

	switch status {
	case http.StatusOK:
		w.Header().Set("Idempotent-Replayed", strconv.FormatBool(!isClaimed))
		w.Header().Set("Content-Length", strconv.Itoa(len(s.content)))
		_, _ = w.Write(s.content)
	case http.StatusConflict:
		w.Header().Set("Retry-After", "1")
		fallthrough
	default:
		w.WriteHeader(status)
	}
}

// claimKey reports whether the write is to be executed. If not, status is its response.
func (s *store) claimKey(key storeKey, fingerprint [sha256.Size]byte) (status int, isClaimed bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch earlier := s.keys[key]; {
	case key == storeKey{}:
		return 0, true
	case earlier == nil || time.Since(earlier.createdAt) >= retention:
		s.keys[key] = &keyRecord{fingerprint: fingerprint, createdAt: time.Now(), isRunning: true}
		return 0, true
	case earlier.fingerprint != fingerprint:
		return http.StatusUnprocessableEntity, false
	case earlier.isRunning:
		return http.StatusConflict, false
	}
	return http.StatusOK, false
}

// commitWrite adds the write to the ledger, unless its precondition fails, and returns its status.
func (s *store) commitWrite(key storeKey, r request, body []byte) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	e := effect{request: r, appliedAt: time.Now()}
	if r.operation.Kind == update {
		if etag := r.header.Get("If-Match"); etag != "" && etag != s.documentETag() {
			delete(s.keys, key)
			s.log.printf("%s   precondition failed", r.header.Get(callHeader))
			return http.StatusPreconditionFailed
		}
		e.oldDocument, e.newDocument = s.document, string(body)
		s.document = e.newDocument
		s.version++
	}
	if record := s.keys[key]; record != nil {
		record.isRunning = false
	}
	s.ledger = append(s.ledger, e)
	s.log.printf("%s   APPLIED in the store of %s", r.header.Get(callHeader), s.name)
	return http.StatusOK
}

func (s *store) listEffects() []effect {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ledger
}
