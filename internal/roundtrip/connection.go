package roundtrip

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"net/url"

	"github.com/idemhttp/idem/internal/origin"
)

type protocol uint8

const (
	unknownProtocol protocol = iota // nothing was written
	http1
	http2
)

// A connection is what the trace showed about the connection that a request got.
type connection struct {
	conn     net.Conn
	protocol protocol
	// isNetHTTP says that conn is certainly net/http's, and not a placeholder such as quic-go's.
	isNetHTTP bool
	wasIdle   bool
}

func isSocket(conn net.Conn) bool {
	switch conn.(type) {
	case *tls.Conn, *net.TCPConn, *net.UnixConn:
		return true
	}
	return false
}

// isQUIC reports whether conn may be quic-go's placeholder, whose Close panics.
func isQUIC(conn net.Conn) bool {
	if conn == nil {
		return false
	}
	_, isUDP := conn.LocalAddr().(*net.UDPAddr)
	return isUDP || conn.LocalAddr() == nil
}

// closeNow closes conn if it is a socket or isClosable is set. It skips TLS's close_notify alert,
// which could block.
func closeNow(conn net.Conn, isClosable bool) {
	if tlsConn, ok := conn.(*tls.Conn); ok {
		tlsConn.NetConn().Close()
	} else if conn != nil && (isClosable || isSocket(conn)) {
		conn.Close()
	}
}

// dialAddress returns the host and port that net/http dials for u.
func dialAddress(u *url.URL) string { return net.JoinHostPort(u.Hostname(), origin.Of(u).Port()) }

// An unpooledTransport sends each request on a connection of its own, which is closed when the
// request's context ends.
type unpooledTransport struct{ transport *http.Transport }

func (u unpooledTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	conn, err := u.transport.NewClientConn(req.Context(), req.URL.Scheme, dialAddress(req.URL))
	if err != nil {
		if req.Body != nil {
			req.Body.Close()
		}
		return nil, err
	}
	context.AfterFunc(req.Context(), func() { conn.Close() })
	return conn.RoundTrip(req)
}

// CloseIdle closes the idle connections of rt, if it has any.
func CloseIdle(rt http.RoundTripper) { (&http.Client{Transport: rt}).CloseIdleConnections() }
