package roundtrip

import (
	"context"
	"crypto/tls"
	"net"
	"sync"
	"time"
)

// HTTP/2's REFUSED_STREAM is meant to prove that a request was not processed, but haproxy also sends
// it when a backend dies after applying the write. It therefore proves nothing here, and a write that
// is not repeatable must avoid its legitimate cause: joining a new connection before the server's
// SETTINGS frame has announced the stream limit. net/http does not report that frame, so such a write
// waits for the response to the connection's first request, or for settingsTimeout.

// settingsTimeout is long enough for even a CPU-starved process to read the SETTINGS frame.
const settingsTimeout = time.Second

// newConnections maps each new socket that may speak HTTP/2 to its *newConnection.
var newConnections sync.Map

// A newConnection tracks the first request on a connection. A nil one does nothing.
type newConnection struct {
	// written ends when that request is written, and ready when the server's settings must have arrived.
	written, ready         context.Context
	markWritten, markReady context.CancelFunc
}

func registerNewConnection(conn net.Conn) *newConnection {
	if tlsConn, ok := conn.(*tls.Conn); !isSocket(conn) || ok && tlsConn.ConnectionState().NegotiatedProtocol != "h2" {
		return nil
	}
	c := new(newConnection)
	c.ready, c.markReady = context.WithTimeout(context.Background(), settingsTimeout)
	c.written, c.markWritten = context.WithCancel(c.ready)
	newConnections.Store(conn, c)
	context.AfterFunc(c.ready, func() { newConnections.Delete(conn) })
	return c
}

func (c *newConnection) recordWrite(p protocol) {
	switch {
	case c == nil:
	case p == http1:
		c.markReady()
	default:
		c.markWritten()
	}
}

func (c *newConnection) recordResponse() {
	if c != nil {
		c.markReady()
	}
}

// awaitNewConnection waits until a request may use conn. A repeatable request waits only until the
// first one is written, so that the first cannot be the one that is refused.
func awaitNewConnection(ctx context.Context, conn net.Conn, isRepeatable bool) {
	if !isSocket(conn) {
		return
	}
	entry, ok := newConnections.Load(conn)
	if !ok {
		return
	}
	event := entry.(*newConnection).ready
	if isRepeatable {
		event = entry.(*newConnection).written
	}
	select {
	case <-event.Done():
	case <-ctx.Done():
	}
}
