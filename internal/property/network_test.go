package property_test

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"os"
	"reflect"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/idemhttp/idem/idemtest"
)

// A network connects clients to a simulation. It applies dial outages and counts open connections.
type network struct {
	sim           *simulation
	transport     *http.Transport
	openConnCount atomic.Int64
}

func newNetwork(t *testing.T, sim *simulation) *network {
	n := &network{sim: sim, transport: idemtest.InMemory(t, sim)}
	n.transport.ForceAttemptHTTP2 = sim.Servers.Protocol == http2
	// Full handshakes would take half of the test's time.
	n.transport.TLSClientConfig.CurvePreferences = []tls.CurveID{tls.X25519}
	n.transport.TLSClientConfig.ClientSessionCache = tls.NewLRUClientSessionCache(1)
	dial, dialTLS := n.transport.DialContext, n.transport.DialTLSContext
	n.transport.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		if err := n.simulateOutage(ctx, address); err != nil {
			return nil, err
		}
		conn, err := dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		limitSendBuffer(conn, 4<<10)
		return n.countConn(conn), nil
	}
	n.transport.DialTLSContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		if err := n.simulateOutage(ctx, address); err != nil {
			return nil, err
		}
		conn, err := dialTLS(ctx, network, address)
		if err != nil {
			return nil, err
		}
		// The handshake has not started, so the raw connection can be wrapped in a new TLS client.
		return tls.Client(n.countConn(conn.(*tls.Conn).NetConn()), n.transport.TLSClientConfig), nil
	}
	return n
}

func (n *network) simulateOutage(ctx context.Context, address string) error {
	switch host, _, _ := net.SplitHostPort(address); {
	case n.sim.hasOutage(host, dialRefused):
		n.sim.log.printf("dial %s refused", host)
		return &net.OpError{Op: "dial", Net: "tcp", Err: syscall.ECONNREFUSED}
	case n.sim.hasOutage(host, dialTimeout):
		n.sim.log.printf("dial %s will time out", host)
		select {
		case <-time.After(30 * time.Second):
		case <-ctx.Done():
		case <-n.sim.t.Context().Done():
		}
		return &net.OpError{Op: "dial", Net: "tcp", Err: os.ErrDeadlineExceeded}
	}
	return nil
}

// limitSendBuffer makes writes to an in-memory conn block while size bytes are unread, so that
// an upload can stall. The type of conn is internal to the standard library.
func limitSendBuffer(conn net.Conn, size int) {
	peer := reflect.ValueOf(conn).MethodByName("Peer").Call(nil)[0]
	peer.Interface().(interface{ SetReadBufferSize(int) }).SetReadBufferSize(size)
}

func (n *network) countConn(conn net.Conn) net.Conn {
	n.openConnCount.Add(1)
	return &countedConn{Conn: conn, openCount: &n.openConnCount}
}

type countedConn struct {
	net.Conn
	openCount *atomic.Int64
	isClosed  atomic.Bool
}

func (c *countedConn) Close() error {
	if !c.isClosed.Swap(true) {
		c.openCount.Add(-1)
	}
	return c.Conn.Close()
}
