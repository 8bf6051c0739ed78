package upstream

const (
	// callOverheadBytes approximates a waiting call's goroutine stack and its own structures.
	callOverheadBytes = 16 << 10
	// The waiting calls of one client may hold maxWaitingBytes. The last reservedBytes of that are
	// for routes that hold under smallRouteBytes, so that one route cannot exclude all others.
	maxWaitingBytes = 384 << 20
	reservedBytes   = 16 << 20
	smallRouteBytes = 1 << 20
)

// A memoryAccount is the memory that waiting calls hold. Table.mu guards it.
type memoryAccount struct{ totalBytes int64 }

// fits reports whether a call that holds size bytes may wait on a route whose calls hold routeBytes.
// Any size fits while the account is half empty, so that one huge body can still be retried.
func (m *memoryAccount) fits(size, routeBytes int64) bool {
	limit := int64(maxWaitingBytes - reservedBytes)
	if routeBytes+size <= smallRouteBytes {
		limit = maxWaitingBytes
	}
	return m.totalBytes+size <= limit || m.totalBytes <= maxWaitingBytes/2
}

// A reservation counts one waiting call, and protects its entries from eviction.
type reservation struct {
	table   *Table
	size    int64
	entries []*entry
}

// reserve returns nil if the call of req is throttled and the memory limit is reached.
func (t *Table) reserve(req *Request) *reservation {
	keys := []entryKey{routeKey(&req.Route), {origin: req.Route.origin}}
	if req.ThrottleKey != "" {
		keys = append(keys, limiterKey(&req.Route, req.ThrottleKey))
	}
	r := &reservation{table: t, size: req.HeldBytes + callOverheadBytes}
	t.mu.Lock()
	defer t.mu.Unlock()
	if !req.IsUnthrottled && !t.waitingMemory.fits(r.size, t.findOrAddLocked(keys[0]).waitingBytes) {
		return nil
	}
	t.waitingMemory.totalBytes += r.size
	for _, key := range keys {
		e := t.findOrAddLocked(key)
		e.waitingCount++
		e.waitingBytes += r.size
		r.entries = append(r.entries, e)
	}
	return r
}

func (r *reservation) release() {
	r.table.mu.Lock()
	defer r.table.mu.Unlock()
	r.table.waitingMemory.totalBytes -= r.size
	for _, e := range r.entries {
		e.waitingCount--
		e.waitingBytes -= r.size
	}
}
