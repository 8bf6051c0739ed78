package idemtest

import (
	"context"
	"crypto/tls"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
)

// InMemory serves h until the test ends, and returns a transport that routes
// every request to it, for any host, over http or https. Client and server use
// net/http on the in-memory network of [httptest.NewTestServer], so it works
// inside synctest.Test.
//
// The protocol is HTTP/1.1. For HTTP/2 on https URLs, set the transport's
// ForceAttemptHTTP2 before it is first used or cloned.
//
// A panic in h fails the test, unless its value is [http.ErrAbortHandler].
func InMemory(t testing.TB, h http.Handler) *http.Transport {
	if h == nil {
		h = http.DefaultServeMux // as in http.Server
	}
	ctx, cancel := context.WithCancel(context.Background())
	handler := &drainingHandler{next: h}
	server := httptest.NewTestServer(t, handler)
	server.TLS = &tls.Config{NextProtos: []string{"h2", "http/1.1"}}
	server.Config.ErrorLog = log.New(t.Output(), "", 0)
	server.Config.BaseContext = func(net.Listener) context.Context { return ctx }
	server.Config.ConnState = func(conn net.Conn, state http.ConnState) {
		if state == http.StateNew {
			context.AfterFunc(ctx, func() { _ = conn.Close() })
		}
	}

	// This runs before the server's own cleanup, which does not interrupt active
	// requests and does not wait for HTTP/2 handlers.
	t.Cleanup(func() {
		cancel()
		handler.drain()
	})
	return server.Client().Transport.(*http.Transport)
}

// A drainingHandler tracks the running calls of next, since no goroutine may outlive
// a synctest bubble.
type drainingHandler struct {
	next http.Handler

	mu       sync.Mutex
	draining bool
	running  sync.WaitGroup
}

func (h *drainingHandler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	h.mu.Lock()
	if h.draining {
		h.mu.Unlock()
		panic(http.ErrAbortHandler)
	}
	h.running.Add(1)
	h.mu.Unlock()

	defer h.running.Done()
	h.next.ServeHTTP(w, r)
}

// drain aborts new requests, and waits for the running ones to return.
func (h *drainingHandler) drain() {
	h.mu.Lock()
	h.draining = true
	h.mu.Unlock()
	h.running.Wait()
}
