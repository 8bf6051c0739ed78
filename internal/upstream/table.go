// Package upstream holds all that a client knows about origins and routes: their circuit breakers,
// retry budgets, rate limiters, latency and connection health. Each attempt gets a [Permit] from
// [Table.Acquire], and gives its result to [Permit.Record].
package upstream

import (
	"cmp"
	"hash/maphash"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/idemhttp/idem/internal/origin"
	"github.com/idemhttp/idem/retry"
)

// maxEntries limits the entries that no call waits for. Beyond it, the least recently used quarter is evicted.
const maxEntries = 16384

// Config holds the parameters of a Table.
type Config struct {
	// FixedBudget, if set, gives each origin one such retry budget, in place of one for each route.
	FixedBudget *retry.BudgetConfig
	Random      retry.Random
}

// A Table is the state of one client. It is safe for concurrent use.
type Table struct {
	config Config
	// clock counts insertions. It orders entries by recency without a system call.
	clock atomic.Int64

	mu            sync.RWMutex
	entries       map[entryKey]*entry
	nextEviction  int // the size at which to evict, if above maxEntries
	waitingMemory memoryAccount
}

// An entryKey identifies an origin, or one of its routes, throttle keys or path patterns.
type entryKey struct {
	origin origin.Origin
	kind   entryKind
	hash   uint64
}

type entryKind uint8

const (
	originEntry entryKind = iota
	routeEntry
	throttleKeyEntry
	patternEntry
)

// An entry has one of origin, route, limiter and latency, according to its kind.
type entry struct {
	origin  *originState
	route   *routeState
	limiter *retry.RateLimiter
	latency *latencyTracker

	lastUsed atomic.Int64
	// Table.mu guards these totals of the calls that wait for the entry.
	waitingCount int
	waitingBytes int64
}

// NewTable returns an empty table.
func NewTable(config Config) *Table {
	return &Table{config: config, entries: map[entryKey]*entry{}}
}

func routeKey(r *Route) entryKey {
	r.Resolve()
	return entryKey{origin: r.origin, kind: routeEntry, hash: r.hash}
}

func patternKey(r *Route) entryKey {
	r.Resolve()
	return entryKey{origin: r.origin, kind: patternEntry, hash: r.pattern}
}

func limiterKey(r *Route, throttleKey string) entryKey {
	return entryKey{origin: r.origin, kind: throttleKeyEntry, hash: maphash.String(hashSeed, throttleKey)}
}

// find returns the entry of key, or nil.
func (t *Table) find(key entryKey) *entry {
	t.mu.RLock()
	e := t.entries[key]
	t.mu.RUnlock()
	if now := t.clock.Load(); e != nil && e.lastUsed.Load() != now {
		e.lastUsed.Store(now)
	}
	return e
}

func (t *Table) findOrAdd(key entryKey) *entry {
	if e := t.find(key); e != nil {
		return e
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.findOrAddLocked(key)
}

func (t *Table) findOrAddLocked(key entryKey) *entry {
	if e := t.entries[key]; e != nil {
		return e
	}
	if len(t.entries) >= max(maxEntries, t.nextEviction) {
		t.evict()
	}
	e := new(entry)
	switch key.kind {
	case originEntry:
		e.origin = new(originState)
	case routeEntry:
		e.route = newRouteState(t.config.Random)
	case throttleKeyEntry:
		e.limiter = retry.NewRateLimiter(t.config.Random)
	case patternEntry:
		e.latency = new(latencyTracker)
	}
	e.lastUsed.Store(t.clock.Add(1))
	key.origin.Host = strings.Clone(key.origin.Host) // it may be a substring of a long URL
	key.origin.Scheme = strings.Clone(key.origin.Scheme)
	t.entries[key] = e
	return e
}

// evict removes the least recently used entries that no call waits for.
func (t *Table) evict() {
	type candidate struct {
		key      entryKey
		lastUsed int64
	}
	var idleEntries []candidate
	for key, e := range t.entries {
		if e.waitingCount == 0 {
			idleEntries = append(idleEntries, candidate{key, e.lastUsed.Load()})
		}
	}
	slices.SortFunc(idleEntries, func(a, b candidate) int { return cmp.Compare(a.lastUsed, b.lastUsed) })
	for _, c := range idleEntries[:max(len(idleEntries)-maxEntries*3/4, 0)] {
		delete(t.entries, c.key)
	}
	t.nextEviction = len(t.entries) + maxEntries/4
}
