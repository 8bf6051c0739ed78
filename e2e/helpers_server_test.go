package e2e_test

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

// A testServer records the requests that reach its handler.
type testServer struct {
	URL  string
	base *http.Transport

	dialsToRefuse atomic.Int64 // number of upcoming dials that fail with ECONNREFUSED
	dialCount     atomic.Int64

	mu           sync.Mutex
	requests     []*http.Request
	arrivalTimes []time.Time
}

func (s *testServer) recordRequests(handler http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s.mu.Lock()
		s.requests, s.arrivalTimes = append(s.requests, r.Clone(context.Background())), append(s.arrivalTimes, time.Now())
		s.mu.Unlock()
		handler.ServeHTTP(w, r)
	})
}

// startServer serves handler on a loopback socket.
func startServer(t *testing.T, proto protocol, handler http.Handler) *testServer {
	t.Helper()
	server := &testServer{}
	ts := httptest.NewUnstartedServer(server.recordRequests(handler))
	ts.Config.ErrorLog = log.New(io.Discard, "", 0)
	ts.EnableHTTP2 = proto == http2
	if proto == http2 {
		ts.StartTLS()
	} else {
		ts.Start()
	}
	t.Cleanup(func() {
		ts.CloseClientConnections()
		ts.Close()
	})
	server.URL, server.base = ts.URL, ts.Client().Transport.(*http.Transport)
	server.base.MaxIdleConnsPerHost, server.base.ExpectContinueTimeout = 100, 10*time.Second
	server.base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		server.dialCount.Add(1)
		if server.dialsToRefuse.Add(-1) >= 0 {
			addr = closedAddress
		}
		return new(net.Dialer).DialContext(ctx, network, addr)
	}
	return server
}

// startInMemoryServer serves handler over in-memory connections, for use with the fake clock.
func startInMemoryServer(t *testing.T, handler http.Handler) *testServer {
	server := &testServer{URL: apiURL}
	server.base = idemtest.InMemory(t, server.recordRequests(handler))
	dial := server.base.DialContext
	server.base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := dial(ctx, network, addr)
		if err == nil {
			limitSendBuffer(conn, 4<<10)
		}
		return conn, err
	}
	return server
}

// limitSendBuffer makes writes to an in-memory conn block while size bytes are unread, which
// the tests of slow and stalled uploads need. The type of conn is internal to the standard library.
func limitSendBuffer(conn net.Conn, size int) {
	peer := reflect.ValueOf(conn).MethodByName("Peer").Call(nil)[0]
	peer.Interface().(interface{ SetReadBufferSize(int) }).SetReadBufferSize(size)
}

// newClient returns a client that connects to s and uses shortBackoff.
func (s *testServer) newClient(contract keys.Contract, opts ...idem.Option) *http.Client {
	return s.newClientWithDefaults(contract, append([]idem.Option{shortBackoff}, opts...)...)
}

func (s *testServer) newClientWithDefaults(contract keys.Contract, opts ...idem.Option) *http.Client {
	return idem.NewClient(contract, append([]idem.Option{idem.WithBase(s.base)}, opts...)...)
}

func (s *testServer) requestCount() int { return len(s.headerValues("")) }

// headerValues returns the value of the header name in each recorded request.
func (s *testServer) headerValues(name string) []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	values := make([]string, len(s.requests))
	for i, r := range s.requests {
		values[i] = r.Header.Get(name)
	}
	return values
}

// requestIntervals returns the intervals between the arrivals of consecutive requests.
func (s *testServer) requestIntervals() (intervals []time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i := 1; i < len(s.arrivalTimes); i++ {
		intervals = append(intervals, s.arrivalTimes[i].Sub(s.arrivalTimes[i-1]))
	}
	return intervals
}

// requireSameKey requires expectedCount requests with the same idempotency key, and returns that key.
func (s *testServer) requireSameKey(t *testing.T, expectedCount int) string {
	t.Helper()
	sentKeys := s.headerValues(keyHeader)
	require.Len(t, sentKeys, expectedCount)
	require.NotEmpty(t, sentKeys[0])
	require.Equal(t, slices.Repeat(sentKeys[:1], expectedCount), sentKeys)
	return sentKeys[0]
}

const urlA, urlB, urlC = "http://a.test", "http://b.test", "http://c.test"

// A multiOriginServer is an in-memory server with a separate handler for each host.
type multiOriginServer struct {
	*testServer
	refusedHosts sync.Map // host to bool
	dialCounts   sync.Map // host to *atomic.Int64
}

// startOrigins serves a.test, b.test and c.test with handlers, in that order. A host without a
// handler gets echoHandler.
func startOrigins(t *testing.T, handlers ...http.Handler) *multiOriginServer {
	server := &multiOriginServer{}
	server.testServer = startInMemoryServer(t, http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if i := int(req.Host[0] - 'a'); i < len(handlers) {
			handlers[i].ServeHTTP(w, req)
		} else {
			echoHandler(w, req)
		}
	}))
	dial := server.base.DialContext
	server.base.DisableKeepAlives = true // every attempt dials, so dialCounts counts attempts
	server.base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		host, _, _ := net.SplitHostPort(addr)
		server.dialCounter(host).Add(1)
		if isRefused, _ := server.refusedHosts.Load(host); isRefused == true {
			return nil, &net.OpError{Op: "dial", Net: network, Err: syscall.ECONNREFUSED}
		}
		return dial(ctx, network, addr)
	}
	return server
}

func (s *multiOriginServer) dialCounter(host string) *atomic.Int64 {
	count, _ := s.dialCounts.LoadOrStore(host, new(atomic.Int64))
	return count.(*atomic.Int64)
}

// hostSequence returns the first letter of the Host of each recorded request, such as "aab".
func (s *testServer) hostSequence() (letters string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range s.requests {
		letters += r.Host[:1]
	}
	return letters
}
