package e2e_test

import (
	"bufio"
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
)

func TestRetryEvictsConnectionToFailingBackend(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		for _, status := range []int{503, 421} {
			for _, wrap := range []func(http.RoundTripper) http.RoundTripper{wrapWithClone, func(rt http.RoundTripper) http.RoundTripper { return rt }} {
				var failingBackend atomic.Value // remote address of the first connection, whose requests all fail
				server := startServer(t, proto, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					failingBackend.CompareAndSwap(nil, r.RemoteAddr)
					if failingBackend.Load() == r.RemoteAddr {
						w.WriteHeader(status)
					}
				}))
				result := doPost(t.Context(), server.newClient(keyed, idem.WithBase(wrap(server.base))), server.URL)
				result.requireStatus(t, 200, idem.Applied)
				assert.LessOrEqual(t, result.Attempts, 4)
			}
		}
	})
	runWithFakeClock(t, "evictions are rate limited", func(t *testing.T) {
		server := startInMemoryServer(t, injectAlways(serviceUnavailable))
		dial := server.base.DialContext
		server.base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			server.dialCount.Add(1)
			return dial(ctx, network, addr)
		}
		client := server.newClient(keyed, idem.WithMaxAttempts(1))
		for range 1000 {
			time.Sleep(10 * time.Millisecond)
			doPost(t.Context(), client, server.URL)
		}
		assert.InDelta(t, 20, server.dialCount.Load(), 2)
	})
}

// startRawServer starts a TCP server that writes text on each connection: immediately if
// writesFirst is set, and otherwise after it has read the request header.
func startRawServer(t *testing.T, writesFirst bool, text string) (url string) {
	t.Helper()
	listener := httptest.NewUnstartedServer(nil).Listener
	t.Cleanup(func() { listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				if !writesFirst {
					_, _ = http.ReadRequest(bufio.NewReader(conn))
				}
				_, _ = io.WriteString(conn, text)
				_ = conn.(*net.TCPConn).CloseWrite()
				_, _ = io.Copy(io.Discard, conn)
			}()
		}
	}()
	return "http://" + listener.Addr().String()
}

func TestProxyRejectsConnect(t *testing.T) {
	for statusLine, attempts := range map[string]int{
		"503 Service Temporarily Unavailable": 3, "502 Proxy Error": 3, "500 Unable to connect": 3, "504 Gateway Time-out": 3, "503": 3,
		"403 Forbidden": 1, "407 Proxy Authentication Required": 1, "407 authenticationrequired": 1, "405 Method Not Allowed": 1,
	} {
		proxy, _ := url.Parse(startRawServer(t, false, "HTTP/1.1 "+statusLine+"\r\nContent-Length: 0\r\n\r\n"))
		base := &http.Transport{Proxy: http.ProxyURL(proxy)}
		for _, base := range []http.RoundTripper{base, wrapWithClone(base)} {
			result := doPost(t.Context(), idem.NewClient(unkeyed, shortBackoff, idem.WithBase(base), idem.WithMaxAttempts(3)), "https://"+closedAddress)
			result.requireError(t, idem.NotApplied)
			assert.Equal(t, attempts, result.Attempts, statusLine)
		}
	}
}

func TestDNSNotFoundIsRetriedForPreviouslyResolvedHost(t *testing.T) {
	server := startServer(t, http1, echoHandler)
	var lookupsToFail atomic.Int64
	server.base.DisableKeepAlives = true
	server.base.DialContext = func(ctx context.Context, network, _ string) (net.Conn, error) {
		if lookupsToFail.Add(-1) >= 0 {
			return nil, &net.OpError{Op: "dial", Err: &net.DNSError{Err: "no such host", IsNotFound: true}}
		}
		return new(net.Dialer).DialContext(ctx, network, strings.TrimPrefix(server.URL, "http://"))
	}
	client := server.newClient(unkeyed)
	doPost(t.Context(), client, apiURL).requireStatus(t, 200, idem.Applied)
	lookupsToFail.Store(1)
	doPost(t.Context(), client, apiURL).requireStatus(t, 200, idem.Applied)
	lookupsToFail.Store(1)
	doPost(t.Context(), client, "http://never.test").requireError(t, idem.NotApplied)
}

func TestMalformedResponse(t *testing.T) {
	for name, text := range map[string]string{
		"SSH":              "SSH-2.0-OpenSSH_9.2p1 Debian-2\r\n",
		"Redis":            "-ERR\r\n",
		"no colon":         "HTTP/1.1 200 OK\r\nnot a header\r\n\r\n",
		"invalid length":   "HTTP/1.1 200 OK\r\nContent-Length: many\r\n\r\n",
		"two lengths":      "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n",
		"unknown encoding": "HTTP/1.1 200 OK\r\nTransfer-Encoding: odd\r\n\r\n",
		"header too large": "HTTP/1.1 200 OK\r\nHuge: " + strings.Repeat("x", 20<<10) + "\r\n\r\n",
	} {
		for range 20 { // repeated, because a server that writes first races with the request
			base := &http.Transport{MaxResponseHeaderBytes: 4 << 10}
			result := doGet(t.Context(), idem.NewClient(keyed, shortBackoff, idem.WithBase(base)), startRawServer(t, name == "SSH", text))
			require.Error(t, result.err, name)
			require.Equal(t, 2, result.Attempts, "%s: %v", name, result.err)
		}
	}
	for _, text := range []string{"HTT", "HTTP/1.1 2", "HTTP/1.1 200 OK\r\nContent-Ty"} {
		result := doGet(t.Context(), idem.NewClient(keyed, shortBackoff, idem.WithBase(&http.Transport{})), startRawServer(t, false, text))
		assert.Equal(t, 10, result.Attempts, "a truncated response is retried up to the attempt limit")
	}
}

// A placeholderConn imitates the net.Conn that quic-go passes to httptrace's GotConn. Every method panics.
type placeholderConn struct{ net.Conn }

func TestBaseWithHTTP3Fallback(t *testing.T) {
	withFallbackBase := func(server *testServer, wroteHeader bool) idem.Option {
		return idem.WithBase(roundTripperFunc(func(r *http.Request) (*http.Response, error) {
			trace := httptrace.ContextClientTrace(r.Context())
			trace.GetConn(r.URL.Host)
			trace.GotConn(httptrace.GotConnInfo{Conn: placeholderConn{}})
			if wroteHeader {
				trace.WroteHeaderField(":authority", []string{r.URL.Host})
			}
			resp, err := server.base.RoundTrip(r)
			if err != nil { // retry over HTTP/3
				trace.GetConn(r.URL.Host)
				trace.GotConn(httptrace.GotConnInfo{Conn: placeholderConn{}})
				trace.WroteHeaderField(":authority", []string{r.URL.Host})
			}
			return resp, err
		}))
	}
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		for _, wroteHeader := range []bool{false, true} {
			server := startServer(t, proto, injectFaults(dropResponse))
			doPost(t.Context(), server.newClient(keyed, withFallbackBase(server, wroteHeader)), server.URL).requireStatus(t, 200, idem.Applied)
		}
		server := startServer(t, proto, injectFaults(passThrough, dropResponse))
		doPost(t.Context(), server.newClient(unkeyed, withFallbackBase(server, false)), server.URL).requireStatus(t, 200, idem.Applied)
		doPost(t.Context(), server.newClient(unkeyed, withFallbackBase(server, false)), server.URL).requireError(t, idem.Unknown)
		doPost(t.Context(), server.newClient(unkeyed, withFallbackBase(server, true)), server.URL).requireError(t, idem.Unknown)
		assert.Equal(t, 2, server.requestCount(), "a write that was sent over HTTP/3 is not retried")
	})
}
