package roundtrip

import (
	"net"
	"net/http"
	"reflect"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// evictionThreshold is the number of consecutive failures after which a connection is evicted.
	evictionThreshold = 2
	// minEvictionInterval keeps a failing origin from getting a handshake for every failure.
	minEvictionInterval = 500 * time.Millisecond
	// deadIdleThreshold is the number of consecutive dead idle connections after which the rest are closed.
	deadIdleThreshold = 3
)

// ConnectionHealth records what connections have shown of one origin, to find a pooled connection
// that leads to a bad node. net/http cannot be told to drop one, but it hands out the one that was
// last used, and closes it after a request with Close. The zero value is ready, and it is safe for
// concurrent use.
type ConnectionHealth struct {
	wasReached  atomic.Bool
	speaksHTTP1 atomic.Bool
	hasFailures atomic.Bool // lets a healthy origin skip mu

	mu            sync.Mutex
	failingConn   net.Conn
	failureCount  int // consecutive, of failingConn
	lastEvictedAt time.Time
	deadIdleCount int // consecutive
}

// WasReached reports whether the origin has ever accepted a connection or sent a response.
func (h *ConnectionHealth) WasReached() bool { return h.wasReached.Load() }

func (h *ConnectionHealth) recordResponse(c connection, resp *http.Response) {
	isHTTP1 := resp.ProtoMajor == 1
	if !h.wasReached.Load() || h.speaksHTTP1.Load() != isHTTP1 { // loads do not contend, as stores would
		h.wasReached.Store(true)
		h.speaksHTTP1.Store(isHTTP1)
	}
	switch status := resp.StatusCode; {
	case status == http.StatusMisdirectedRequest:
		h.recordFailures(c, evictionThreshold)
	case status >= 500:
		h.recordFailures(c, 1)
	case h.hasFailures.Load():
		h.mu.Lock()
		defer h.mu.Unlock()
		h.deadIdleCount = 0
		if h.failingConn == nil || sameConn(h.failingConn, c.conn) || isHTTP1 {
			h.failingConn, h.failureCount = nil, 0
			h.hasFailures.Store(false)
		}
	}
}

// recordError reports whether the idle connections should be closed, since the pool may hold more
// dead ones than a call has attempts.
func (h *ConnectionHealth) recordError(c connection, err error) (shouldCloseIdle bool) {
	h.wasReached.Store(true)
	switch {
	case c.protocol == http2 && isTimeout(err):
		h.recordFailures(c, evictionThreshold) // the connection outlives the request, even if its peer is gone
	case c.protocol == http1 && c.wasIdle && !isTimeout(err):
		h.mu.Lock()
		defer h.mu.Unlock()
		h.hasFailures.Store(true)
		h.deadIdleCount++
		return h.deadIdleCount%deadIdleThreshold == 0
	}
	return false
}

func (h *ConnectionHealth) recordFailures(c connection, count int) {
	if c.conn == nil {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if !sameConn(h.failingConn, c.conn) {
		h.failingConn, h.failureCount = c.conn, 0
	}
	h.failureCount += count
	h.hasFailures.Store(true)
}

// evictConn reports whether the next request should be the last on its connection.
func (h *ConnectionHealth) evictConn() bool {
	if !h.hasFailures.Load() {
		return false
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.failureCount < evictionThreshold || time.Since(h.lastEvictedAt) < minEvictionInterval {
		return false
	}
	h.failingConn, h.failureCount, h.lastEvictedAt = nil, 0, time.Now()
	return true
}

// sameConn is == for connections, some of whose types cannot be compared.
func sameConn(a, b net.Conn) bool { return reflect.ValueOf(a).Comparable() && a == b }
