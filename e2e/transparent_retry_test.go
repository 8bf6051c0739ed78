package e2e_test

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

// This file tests the transparent retries that net/http makes on a reused connection. The cases
// that need a scripted HTTP/2 server are in lab/http2.

// forEachBodyAndWrapper runs test with and without a request body, on a wrapped and an unwrapped base transport.
func forEachBodyAndWrapper(t *testing.T, test func(t *testing.T, body string, wrap func(http.RoundTripper) http.RoundTripper)) {
	t.Helper()
	bare := func(base http.RoundTripper) http.RoundTripper { return base }
	t.Run("body", func(t *testing.T) { test(t, "payload", bare) })
	t.Run("no body", func(t *testing.T) { test(t, "", bare) })
	t.Run("body, wrapped", func(t *testing.T) { test(t, "payload", wrapWithClone) })
	t.Run("no body, wrapped", func(t *testing.T) { test(t, "", wrapWithClone) })
}

// startServerWithIdleConns serves handler and leaves connCount idle connections in the pool of the base transport.
func startServerWithIdleConns(t *testing.T, connCount int, handler http.Handler) *testServer {
	t.Helper()
	var arrived, done sync.WaitGroup
	arrived.Add(connCount)
	server := startServer(t, http1, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/warm" {
			handler.ServeHTTP(w, r)
			return
		}
		arrived.Done()
		arrived.Wait()
	}))
	for range connCount {
		done.Go(func() { doGet(t.Context(), &http.Client{Transport: server.base}, server.URL+"/warm") })
	}
	done.Wait()
	server.requests = nil
	return server
}

func TestNoTransparentRetryOnHTTP1(t *testing.T) {
	forEachBodyAndWrapper(t, func(t *testing.T, body string, wrap func(http.RoundTripper) http.RoundTripper) {
		for range 10 {
			server := startServerWithIdleConns(t, 5, injectFaults(passThrough, dropResponse, dropResponse, dropResponse, dropResponse))
			client := server.newClient(unkeyed, idem.WithBase(wrap(server.base)))
			doPost(t.Context(), client, server.URL).requireStatus(t, 200, idem.Applied)
			doRequest(client, newRequest(t.Context(), "POST", server.URL, strings.NewReader(body))).requireError(t, idem.Unknown)
			require.Equal(t, 2, server.requestCount())

			// net/http omits a key header without a value, but still treats the request as replayable.
			req := newRequest(t.Context(), "POST", server.URL, strings.NewReader(body))
			req.Header[keyHeader] = nil
			doRequest(client, req).requireError(t, idem.Unknown)
			require.Equal(t, 3, server.requestCount())

			server = startServerWithIdleConns(t, 5, injectAlways(dropResponse))
			result := doRequest(server.newClient(keyed, idem.WithBase(wrap(server.base)), idem.WithMaxAttempts(1)), newRequest(t.Context(), "POST", server.URL, strings.NewReader(body)))
			result.requireError(t, idem.Unknown)
			require.Equal(t, 1, result.Attempts)
			require.Never(t, func() bool { return server.requestCount() != 1 }, 5*time.Millisecond, time.Millisecond)
		}
	})
}

// A slowCloseConn delays Close, so that a Write racing with Close always succeeds.
type slowCloseConn struct{ net.Conn }

func (c slowCloseConn) Close() error {
	time.Sleep(20 * time.Millisecond)
	return c.Conn.Close()
}

func TestAbortedTransparentRetryWritesNothing(t *testing.T) {
	for range 10 {
		server := startServer(t, http1, injectFaults(passThrough, passThrough, dropResponse))
		dial := server.base.DialContext
		server.base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			conn, err := dial(ctx, network, addr)
			return slowCloseConn{conn}, err
		}
		client := server.newClient(keyed, idem.WithMaxAttempts(1))
		doPost(t.Context(), client, server.URL)
		// While the first request is in flight, a second connection becomes idle.
		ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) {
			if server.dialCount.Load() == 1 {
				doGet(t.Context(), &http.Client{Transport: server.base}, server.URL+"/warm")
			}
		}})
		doRequest(client, newRequest(ctx, "POST", server.URL, nil)).requireError(t, idem.Unknown)
		require.Equal(t, 3, server.requestCount())
	}
}

// A writeFailingConn fails the next Write with zero bytes written when failNext is set, as after a connection reset.
type writeFailingConn struct {
	net.Conn
	failNext *atomic.Bool
}

func (c writeFailingConn) Write(p []byte) (int, error) {
	if c.failNext.Swap(false) {
		return 0, &net.OpError{Op: "write", Err: syscall.EPIPE}
	}
	return c.Conn.Write(p)
}

func TestUnwrittenRequestIsRetriedTransparently(t *testing.T) {
	for _, body := range []string{"payload", ""} {
		server := startServer(t, http1, echoHandler)
		var failNext atomic.Bool
		dial := server.base.DialContext
		server.base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			conn, err := dial(ctx, network, addr)
			return writeFailingConn{conn, &failNext}, err
		}
		client := server.newClient(unkeyed, idem.WithMaxAttempts(1))
		doPost(t.Context(), client, server.URL).requireStatus(t, 200, idem.Applied)
		failNext.Store(true)
		result := doRequest(client, newRequest(t.Context(), "POST", server.URL, strings.NewReader(body)))
		result.requireStatus(t, 200, idem.Applied)
		assert.Equal(t, body, result.body)
		assert.Equal(t, 2, server.requestCount())
	}
}

func TestConnectionClosedWhileIdle(t *testing.T) {
	runWithFakeClock(t, "is retried transparently", func(t *testing.T) {
		var conn net.Conn
		server := startInMemoryServer(t, echoHandler)
		dial := server.base.DialContext
		var isClosedByPeer atomic.Bool
		server.base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			c, err := dial(ctx, network, addr)
			return eofConn{c, &isClosedByPeer}, err
		}
		// The server closes the connection after net/http selects it and before the request is written.
		ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) {
			if conn == nil {
				conn = info.Conn
				isClosedByPeer.Store(true)
				_ = conn.SetReadDeadline(time.Now())
				time.Sleep(time.Second)
			}
		}})
		doPost(ctx, server.newClient(unkeyed), server.URL).requireStatus(t, 200, idem.Applied)
		assert.Equal(t, 1, server.requestCount())
	})
}

type eofConn struct {
	net.Conn
	isClosedByPeer *atomic.Bool
}

func (c eofConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if c.isClosedByPeer.Swap(false) {
		return 0, io.EOF
	}
	return n, err
}

func TestPoolOfStaleConnections(t *testing.T) {
	var server *testServer
	server = startServerWithIdleConns(t, 30, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		if server.dialCount.Load() == 30 {
			panic(http.ErrAbortHandler)
		}
	}))
	doGet(t.Context(), server.newClient(unkeyed), server.URL).requireStatus(t, 200, idem.Applied)
}

func TestWrapperMayMakeNestedRequests(t *testing.T) {
	t.Parallel()
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		server := startServer(t, proto, injectFaults(idemtest.Status(401)))
		authenticatingBase := roundTripperFunc(func(r *http.Request) (*http.Response, error) {
			if token := doGet(r.Context(), &http.Client{Transport: server.base}, server.URL+"/token"); token.err != nil {
				return nil, token.err
			}
			return server.base.RoundTrip(r)
		})
		doPost(t.Context(), server.newClient(unkeyed, idem.WithBase(authenticatingBase)), server.URL).requireStatus(t, 200, idem.Applied)
	})
}
