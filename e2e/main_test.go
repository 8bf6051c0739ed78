package e2e_test

import (
	"context"
	"io"
	"net"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/idemhttp/idem"
)

const (
	keyHeader = "Idempotency-Key"
	apiURL    = "http://api.test/charges"
)

var (
	keyed        = idem.KeysHonoredBy("*")
	unkeyed      = idem.NoKeys()
	shortBackoff = idem.WithBackoff(time.Millisecond, 5*time.Millisecond)
)

type protocol string

const (
	http1 protocol = "HTTP1"
	http2 protocol = "HTTP2"
)

func forEachProtocol(t *testing.T, test func(*testing.T, protocol)) {
	t.Helper()
	for _, proto := range []protocol{http1, http2} {
		t.Run(string(proto), func(t *testing.T) { test(t, proto) })
	}
}

// runWithFakeClock runs test as a subtest in a synctest bubble.
func runWithFakeClock(t *testing.T, name string, test func(*testing.T)) {
	t.Helper()
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

// closedAddress is a loopback address that refuses connections. It is the local address of a
// client socket that stays open in reservedSockets, so no other process can listen on it.
var closedAddress, reservedSockets = func() (string, []io.Closer) {
	listener := httptest.NewUnstartedServer(nil).Listener
	conn, err := (&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}}).Dial("tcp", listener.Addr().String())
	if err != nil {
		panic(err)
	}
	return conn.LocalAddr().String(), []io.Closer{conn, listener}
}()

func TestMain(m *testing.M) {
	m.Run()
	for _, c := range reservedSockets {
		c.Close()
	}
}

func newTimeoutContext(t *testing.T, duration time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), duration)
	t.Cleanup(cancel)
	return ctx
}

func assertBetween(t *testing.T, actual, minimum, maximum time.Duration) {
	t.Helper()
	assert.GreaterOrEqual(t, actual, minimum)
	assert.LessOrEqual(t, actual, maximum)
}
