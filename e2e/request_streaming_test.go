package e2e_test

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

func TestPipeIsStreamedWithoutDelay(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		arrived := make(chan struct{})
		signalingHandler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.CopyN(w, r.Body, 5)
			close(arrived)
			_, _ = io.Copy(w, r.Body)
		})
		handler := http.Handler(signalingHandler)
		if proto == http2 { // only HTTP/2 reports a failure while a read from the pipe is blocked
			handler = idemtest.Script(idemtest.CutUpload(5)).Handler(signalingHandler)
		}
		server := startServer(t, proto, handler)
		reader, writer := io.Pipe()
		go func() {
			_, _ = io.WriteString(writer, "first")
			<-arrived
			_, _ = io.WriteString(writer, ", second")
			writer.Close()
		}()
		doRequest(server.newClient(keyed), newRequest(newTimeoutContext(t, 10*time.Second), "POST", server.URL, reader)).requireBody(t, []byte("first, second"))
	})
}

func TestFullDuplex(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		server := startServer(t, proto, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			control := http.NewResponseController(w)
			_ = control.EnableFullDuplex()
			_ = control.Flush()
			lines := bufio.NewScanner(r.Body)
			for lines.Scan() {
				fmt.Fprintln(w, lines.Text())
				_ = control.Flush()
			}
		}))
		reader, writer := io.Pipe()
		resp, err := server.newClient(keyed).Do(newRequest(newTimeoutContext(t, 10*time.Second), "POST", server.URL, reader))
		require.NoError(t, err)
		lines := bufio.NewScanner(resp.Body)
		for _, word := range []string{"one", "two", "three"} {
			fmt.Fprintln(writer, word)
			require.True(t, lines.Scan())
			assert.Equal(t, word, lines.Text())
		}
		require.NoError(t, resp.Body.Close())
		require.Eventually(t, func() bool { _, err := writer.Write([]byte("x")); return err != nil }, 5*time.Second, time.Millisecond)
	})
}

func TestTrailersAreSentOnEveryAttempt(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		server := startServer(t, proto, serveInSequence(injectAlways(serviceUnavailable), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			echoHandler(w, r)
			fmt.Fprint(w, " ", r.Trailer.Get("Sum"))
		})))
		reader, writer := io.Pipe()
		req := newRequest(t.Context(), "POST", server.URL, reader)
		req.Trailer = http.Header{"Sum": nil}
		go func() {
			_, _ = io.WriteString(writer, "payload")
			req.Trailer.Set("Sum", "42")
			writer.Close()
		}()
		doRequest(server.newClient(keyed), req).requireBody(t, []byte("payload 42"))
	})
}

func TestExpectContinueDoesNotReadRejectedBody(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		server := startServer(t, proto, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusForbidden) }))
		source := strings.NewReader("payload")
		req := newRequest(t.Context(), "POST", server.URL, &closeCountingBody{Reader: source}, "Expect", "100-continue")
		req.ContentLength = 7
		doRequest(server.newClient(keyed), req).requireStatus(t, 403, idem.NotApplied)
		assert.Equal(t, 7, source.Len())
	})
}

// readBodySlowly reads the request body in 64 KiB chunks, and sleeps for delay after each.
func readBodySlowly(delay time.Duration) http.Handler {
	return http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		var err error
		for err == nil {
			_, err = io.CopyN(io.Discard, r.Body, 64<<10)
			time.Sleep(delay)
		}
	})
}

func TestUploadProgressResetsAttemptTimeout(t *testing.T) {
	timeout := idem.WithAttemptTimeout(time.Second)
	runWithFakeClock(t, "a slow server", func(t *testing.T) {
		server := startInMemoryServer(t, readBodySlowly(400*time.Millisecond))
		result := doRequest(server.newClient(unkeyed, timeout), newRequest(t.Context(), "POST", server.URL, bytes.NewReader(make([]byte, 2<<20))))
		result.requireStatus(t, 200, idem.Applied)
		assert.Greater(t, result.elapsed, 10*time.Second)
	})
	runWithFakeClock(t, "a slow source", func(t *testing.T) {
		server := startInMemoryServer(t, echoHandler)
		reader, writer := io.Pipe()
		time.AfterFunc(time.Minute, func() { writer.Close() })
		doRequest(server.newClient(unkeyed, timeout), newRequest(t.Context(), "POST", server.URL, reader)).requireStatus(t, 200, idem.Applied)
	})
	runWithFakeClock(t, "a stalled upload times out", func(t *testing.T) {
		server := startInMemoryServer(t, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }))
		result := doRequest(server.newClient(unkeyed, timeout), newRequest(t.Context(), "POST", server.URL, bytes.NewReader(make([]byte, 2<<20))))
		result.requireError(t, idem.Unknown)
		assert.Equal(t, time.Second, result.elapsed)
	})
	t.Run("sendfile on a real socket with the real clock", func(t *testing.T) {
		const size = 48 << 20
		server := startServer(t, http1, readBodySlowly(2*time.Millisecond))
		req := newRequest(t.Context(), "POST", server.URL, createTempFile(t, make([]byte, size)))
		req.ContentLength = size
		result := doRequest(server.newClient(unkeyed, timeout), req)
		result.requireStatus(t, 200, idem.Applied)
		assert.Greater(t, result.elapsed, time.Second)
	})
}
