package http2

import (
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/keys"
)

// These tests cover requests that a server rejects with a graceful GOAWAY or with REFUSED_STREAM.
// Only GOAWAY proves that the request was unprocessed, and for a request without a body net/http
// does not expose which frame it received.

func TestUnprocessedStreamIsRetried(t *testing.T) {
	for frame, reject := range map[string]func(*stream){
		"refused": (*stream).sendRefusedStream,
		"goaway":  func(st *stream) { st.conn.sendGoAway(0) },
	} {
		for name, c := range map[string]struct {
			contract keys.Contract
			body     string
		}{
			"body":           {contract: unkeyedContract, body: payload},
			"no body":        {contract: unkeyedContract},
			"keyed":          {contract: keyedContract, body: payload},
			"keyed, no body": {contract: keyedContract},
		} {
			t.Run(frame+"/"+name, func(t *testing.T) {
				s := startServer(t, func(st *stream) {
					if st.sequenceNumber == 1 {
						reject(st)
						return
					}
					assert.Equal(t, c.body, st.body)
					st.respondOK()
				})
				client := newClient(c.contract, s.base)
				client.Timeout = time.Minute
				r := sendPost(t.Context(), client, s.URL, c.body)
				if name == "no body" || name == "body" && frame == "refused" {
					r.requireUnknownOutcome(t)
					assert.EqualValues(t, 1, s.requestCount.Load())
					return
				}
				r.requireSuccess(t)
				assert.Equal(t, idem.Report{Key: r.Key, Attempts: 2, Outcome: idem.Applied}, summarizeReport(r.Report))
				assert.Equal(t, strings.HasPrefix(name, "keyed"), r.Key != "")
				assert.EqualValues(t, 2, s.requestCount.Load())
			})
		}
	}
}

func TestGracefulGoAwayUnderLoad(t *testing.T) {
	noBody := func() io.Reader { return nil }
	replayableBody := func() io.Reader { return strings.NewReader(payload) }
	oneShotBody := func() io.Reader { return io.MultiReader(replayableBody()) }
	// An attempt that is known to be unprocessed does not count toward WithMaxAttempts.
	singleAttempt := []idem.Option{idem.WithMaxAttempts(1)}

	for name, c := range map[string]struct {
		contract keys.Contract
		body     func() io.Reader
		wrap     transportWrapper
		opts     []idem.Option
		mayFail  bool
	}{
		"body":              {contract: unkeyedContract, body: replayableBody, wrap: noWrapper, opts: singleAttempt},
		"no body":           {contract: unkeyedContract, body: noBody, wrap: noWrapper, opts: singleAttempt, mayFail: true},
		"one-shot":          {contract: unkeyedContract, body: oneShotBody, wrap: noWrapper, opts: singleAttempt},
		"wrapped":           {contract: unkeyedContract, body: replayableBody, wrap: wrapWithCloning, mayFail: true}, // GetBody hides the cause
		"wrapped, one-shot": {contract: unkeyedContract, body: oneShotBody, wrap: wrapWithCloning},
		"keyed":             {contract: keyedContract, body: replayableBody, wrap: noWrapper},
		"keyed, no body":    {contract: keyedContract, body: noBody, wrap: noWrapper},
	} {
		t.Run(name, func(t *testing.T) {
			const workerCount, requestsPerWorker, lastStreamID = 16, 250, 2*1000 - 1
			var processed requestCounter
			s := startServer(t, func(st *stream) {
				if st.id <= lastStreamID {
					processed.countAndRespond(st)
				}
				if st.id == lastStreamID {
					st.conn.sendGoAway(lastStreamID)
				}
			})
			client := newClient(c.contract, c.wrap(s.base), c.opts...)
			results := make([]result, workerCount*requestsPerWorker)
			var wg sync.WaitGroup
			for worker := range workerCount {
				wg.Go(func() {
					for i := worker; i < len(results); i += workerCount {
						results[i] = sendRequest(t.Context(), client, http.MethodPost, s.URL+formatPath(i), c.body())
					}
				})
			}
			wg.Wait()

			for i, r := range results {
				if c.mayFail && r.err != nil {
					r.requireUnknownOutcome(t)
					require.LessOrEqual(t, processed.count(formatPath(i)), 1)
					continue
				}
				r.requireSuccess(t)
				require.Equal(t, 1, processed.count(formatPath(i)))
			}
		})
	}
}

// A client does not know MAX_CONCURRENT_STREAMS until it receives the server's SETTINGS.
func TestBurstExceedsStreamLimitOfNewConnection(t *testing.T) {
	const burstSize, maxStreams, latency = 20, 10, 50 * time.Millisecond

	for name, wrap := range map[string]transportWrapper{"unwrapped": noWrapper, "wrapped": wrapWithCloning, "unencrypted": noWrapper} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var processed requestCounter
			server := httptest.NewUnstartedServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				processed.increment(r.URL.Path)
				time.Sleep(latency)
			}))
			server.Config.HTTP2, server.Config.ErrorLog = &http.HTTP2Config{MaxConcurrentStreams: maxStreams}, log.New(io.Discard, "", 0)
			server.Listener, server.EnableHTTP2 = delayedListener{server.Listener, latency}, true
			var protocols *http.Protocols
			if name == "unencrypted" {
				protocols = new(http.Protocols)
				protocols.SetUnencryptedHTTP2(true)
				server.Config.Protocols = protocols
				server.Start()
			} else {
				server.StartTLS()
			}
			defer server.Close()

			base := server.Client().Transport.(*http.Transport)
			base.Protocols = protocols
			ctx, client := newTimeoutContext(t, 20*time.Second), idem.NewClient(unkeyedContract, idem.WithBase(wrap(base)))
			var wg sync.WaitGroup
			for i := range burstSize {
				wg.Go(func() { sendGet(ctx, client, server.URL+"/read") })
				wg.Go(func() {
					err := sendPost(ctx, client, server.URL+formatPath(i), payload).err
					assert.Equal(t, 1, processed.count(formatPath(i)))
					assert.NoError(t, err)
				})
			}
			wg.Wait()
		})
	}
}

// A delayedListener delays the first three writes of each connection by latency.
type delayedListener struct {
	net.Listener
	latency time.Duration
}

func (l delayedListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	return &delayedConn{Conn: conn, latency: l.latency}, err
}

type delayedConn struct {
	net.Conn
	latency    time.Duration
	writeCount int
}

func (c *delayedConn) Write(p []byte) (int, error) {
	c.writeCount++
	if c.writeCount <= 3 {
		time.Sleep(c.latency)
	}
	return c.Conn.Write(p)
}

func TestKeyedWriteIsRetriedAfterRefusedStreamOnReusedConnection(t *testing.T) {
	runRequestVariants(t, func(t *testing.T, body string, wrap transportWrapper) {
		s := startServer(t, func(st *stream) {
			if st.sequenceNumber == 2 {
				st.sendRefusedStream()
			} else {
				st.respondOK()
			}
		})
		client := newClient(keyedContract, wrap(s.base))
		sendGet(t.Context(), client, s.URL).requireSuccess(t)
		r := sendPost(t.Context(), client, s.URL, body)
		r.requireSuccess(t)
		assert.Equal(t, 2, r.Attempts)
		assert.EqualValues(t, 3, s.requestCount.Load())
	})
}

// formatPath returns a unique URL path for request i.
func formatPath(i int) string { return fmt.Sprint("/", i) }
