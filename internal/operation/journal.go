package operation

import (
	"hash/maphash"
	"net/http"
	"slices"
	"sync"

	"github.com/idemhttp/idem/internal/origin"
)

const (
	// journalCapacity is the number of entries that each map of a Journal keeps at least.
	journalCapacity = 10_000
	// maxAccountsPerWrite limits the Authorization headers that are recorded for one key and target.
	maxAccountsPerWrite = 16
)

// A Journal is one client's record of its recent keyed writes, so that a rerun under a new context
// is as safe as a retry. The zero value is empty, and it is safe for concurrent use.
type Journal struct {
	mu sync.Mutex
	// indeterminate has the writes that may have been applied and have no final outcome yet. Each has
	// an entry for each Authorization header, from the oldest.
	indeterminate boundedMap[[]journalEntry]
	// tokenKeys has the pairs of an access token of idem.WithTokens and a key that may have been
	// applied under it. At a server that stores keys for each credential, only that token is safe.
	tokenKeys boundedMap[struct{}]
}

// A journalEntry describes the attempts of one indeterminate write.
type journalEntry struct {
	authorization uint64 // a hash of the header
	summary       sendSummary
}

// A writeID identifies a write by hashes. write covers the key and the target, since one key may be sent
// to many servers. Another Authorization header may be another account's write, or the same write with
// a new token. So the entry of any header restricts a rerun, but only that header's outcome removes it.
type writeID struct{ write, authorization uint64 }

func newWriteID(req *http.Request, key string) writeID {
	o := origin.Of(req.URL)
	return writeID{
		write:         maphash.Comparable(hashSeed, [...]string{unquote(key), req.Method, o.Scheme, o.Host, req.URL.Path, req.URL.RawQuery}),
		authorization: maphash.String(hashSeed, req.Header.Get("Authorization")),
	}
}

func (id writeID) matches(entry journalEntry) bool { return entry.authorization == id.authorization }

func (j *Journal) storeIndeterminate(id writeID, summary sendSummary) {
	j.mu.Lock()
	defer j.mu.Unlock()
	entries, _ := j.indeterminate.load(id.write)
	entries = slices.DeleteFunc(entries, id.matches)
	if len(entries) < maxAccountsPerWrite {
		entries = append(entries, journalEntry{authorization: id.authorization, summary: summary})
	}
	j.indeterminate.store(id.write, entries)
}

// findIndeterminate returns the entry with the Authorization header of id, or else the oldest, or nil.
func (j *Journal) findIndeterminate(id writeID) *journalEntry {
	j.mu.Lock()
	defer j.mu.Unlock()
	entries, _ := j.indeterminate.load(id.write)
	if len(entries) == 0 {
		return nil
	}
	return new(entries[max(slices.IndexFunc(entries, id.matches), 0)])
}

func (j *Journal) removeIndeterminate(id writeID) {
	j.mu.Lock()
	defer j.mu.Unlock()
	entries, _ := j.indeterminate.load(id.write)
	j.indeterminate.remove(id.write)
	entries = slices.DeleteFunc(entries, id.matches)
	if len(entries) > 0 {
		j.indeterminate.store(id.write, entries)
	}
}

func hashTokenKey(authorization, key string) uint64 {
	return maphash.Comparable(hashSeed, [...]string{authorization, unquote(key)})
}

func (j *Journal) storeTokenKey(hash uint64) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.tokenKeys.store(hash, struct{}{})
}

func (j *Journal) hasTokenKey(hash uint64) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	_, ok := j.tokenKeys.load(hash)
	return ok
}

// A boundedMap keeps its latest journalCapacity entries, and at most twice as many.
type boundedMap[V []journalEntry | struct{}] struct {
	current, previous map[uint64]V
}

func (m *boundedMap[V]) store(hash uint64, value V) {
	if m.current == nil || len(m.current) == journalCapacity {
		m.current, m.previous = map[uint64]V{}, m.current
	}
	m.current[hash] = value
}

func (m *boundedMap[V]) load(hash uint64) (value V, ok bool) {
	value, ok = m.current[hash]
	if !ok {
		value, ok = m.previous[hash]
	}
	return value, ok
}

func (m *boundedMap[V]) remove(hash uint64) {
	delete(m.current, hash)
	delete(m.previous, hash)
}
