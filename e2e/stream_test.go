package e2e_test

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

const sseEvent = "data: x\n\n"

// serveEvents sends eventCount server-sent events, one after each interval, and then calls onEnd.
func serveEvents(eventCount int, interval time.Duration, onEnd func(*http.Request)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		w.Header().Set("Content-Type", "text/event-stream")
		for range eventCount {
			w.(http.Flusher).Flush()
			time.Sleep(interval)
			_, _ = io.WriteString(w, sseEvent)
		}
		w.(http.Flusher).Flush()
		onEnd(r)
	})
}

func endStream(*http.Request) {}

func abortStream(*http.Request) { panic(http.ErrAbortHandler) }

func stallStream(r *http.Request) { <-r.Context().Done() }

func TestIdleTimeout(t *testing.T) {
	idleTimeout := idem.WithIdleTimeout(time.Minute)
	runWithFakeClock(t, "cancels a stalled stream but not a slow one", func(t *testing.T) {
		server := startInMemoryServer(t, serveEvents(5, 50*time.Second, stallStream))
		result := doPost(t.Context(), server.newClient(keyed, idleTimeout), server.URL)
		assert.Equal(t, strings.Repeat(sseEvent, 5), result.body)
		assert.True(t, os.IsTimeout(result.readErr), "%v", result.readErr)
		assert.Equal(t, 310*time.Second, result.elapsed)
		assert.Equal(t, idem.Applied, result.Outcome)
		assert.Equal(t, 1, server.requestCount())
	})
	runWithFakeClock(t, "excludes the time between Read calls", func(t *testing.T) {
		server := startInMemoryServer(t, serveEvents(2, 0, endStream))
		resp, err := server.newClient(keyed, idleTimeout).Get(server.URL)
		require.NoError(t, err)
		defer resp.Body.Close()
		time.Sleep(time.Hour)
		_, err = io.ReadAll(resp.Body)
		require.NoError(t, err)
	})
	runWithFakeClock(t, "resumes a resumable body and fails any other", func(t *testing.T) {
		server := startInMemoryServer(t, injectFaults(idemtest.StallBody(3), passThrough, idemtest.StallBody(3)))
		doPost(t.Context(), server.newClient(keyed, idleTimeout), server.URL).requireBody(t, []byte("payload"))
		assert.True(t, os.IsTimeout(doPost(t.Context(), server.newClient(unkeyed, idleTimeout), server.URL).readErr))
	})
}

func TestStreamFailsBeforeFirstByte(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		for name, tc := range map[string]struct {
			method   string
			option   idem.Option
			attempts int
		}{
			"read": {"GET", idem.Option{}, 3}, "read-only": {"POST", idem.WithReadOnly(), 3},
			"safe to repeat": {"POST", idem.WithSafeToRepeat(), 3}, "unkeyed write": {"POST", idem.Option{}, 1},
		} {
			server := startServer(t, proto, serveInSequence(serveEvents(0, 0, abortStream), serveEvents(0, 0, abortStream), serveEvents(2, 0, abortStream), serveEvents(3, 0, endStream)))
			result := doRequest(server.newClient(unkeyed, tc.option), newRequest(t.Context(), tc.method, server.URL, strings.NewReader("prompt")))
			require.Error(t, result.readErr, name)
			assert.Equal(t, strings.Repeat(sseEvent, tc.attempts-1), result.body, name)
			assert.Equal(t, tc.attempts, server.requestCount(), name)
		}
	})
	runWithFakeClock(t, "by stalling", func(t *testing.T) {
		server := startInMemoryServer(t, serveInSequence(serveEvents(0, 0, stallStream), serveEvents(2, 8*time.Second, endStream)))
		doPost(t.Context(), server.newClient(keyed, idem.WithIdleTimeout(10*time.Second)), server.URL).requireBody(t, []byte(sseEvent+sseEvent))
		server.requireSameKey(t, 2)
	})
}

func TestAttemptTimeoutDoesNotApplyToStreams(t *testing.T) {
	data := []byte("data: one\n\ndata: two\n\n")
	for _, contentType := range []string{"text/event-stream", "application/x-ndjson"} {
		runWithFakeClock(t, contentType, func(t *testing.T) {
			server := startInMemoryServer(t, serveWithPause(data, time.Hour, "Content-Type", contentType))
			client := server.newClient(keyed, idem.WithAttemptTimeout(time.Second))
			doGet(t.Context(), client, server.URL).requireBody(t, data)
			doPost(t.Context(), client, server.URL).requireBody(t, data)
			assert.Equal(t, 2, server.requestCount())
		})
	}
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		server := startServer(t, proto, serveWithPause(data, 700*time.Millisecond, "Content-Type", "text/event-stream"))
		doGet(t.Context(), server.newClient(keyed, idem.WithAttemptTimeout(500*time.Millisecond)), server.URL).requireBody(t, data)
		assert.Equal(t, 1, server.requestCount())
	})
}

func TestUpgrade(t *testing.T) {
	runWithFakeClock(t, "stays writable", func(t *testing.T) {
		server := startInMemoryServer(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			conn, rw, _ := http.NewResponseController(w).Hijack()
			defer conn.Close()
			fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")
			line, _ := rw.ReadString('\n')
			fmt.Fprint(conn, line)
		}))
		client := server.newClient(keyed, idem.WithAttemptTimeout(time.Second), idem.WithHedging(time.Nanosecond))
		resp, err := client.Do(newRequest(t.Context(), "GET", server.URL, nil, "Connection", "Upgrade", "Upgrade", "echo"))
		require.NoError(t, err)
		defer resp.Body.Close()
		time.Sleep(time.Minute)
		conn, ok := resp.Body.(io.ReadWriteCloser)
		require.True(t, ok)
		fmt.Fprintln(conn, "hello")
		line, err := bufio.NewReader(conn).ReadString('\n')
		require.NoError(t, err)
		assert.Equal(t, "hello\n", line)
	})
}

func TestInterruptedLiveStreamIsAnError(t *testing.T) {
	runWithFakeClock(t, "without waiting for the refetch to reach the offset", func(t *testing.T) {
		events := generateBytes(1, 4000)
		server := startInMemoryServer(t, serveInSequence(abortAfterBytes(1000, serveWithPause(events, 0)), serveWithPause(events[:20], time.Hour)))
		result := doGet(t.Context(), server.newClientWithDefaults(keyed), server.URL)
		result.requireTruncatedBody(t, events)
		assert.Less(t, result.elapsed, 6*time.Second)
	})
}
