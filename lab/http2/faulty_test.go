package http2

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
)

// These tests cover faulty servers and proxies.

// REFUSED_STREAM means that the request was not processed, but haproxy 2.6 also sends it, on any
// stream, when a backend crashes after applying the request.
func TestUnkeyedWriteIsNotRetriedAfterRefusedStreamOnReusedConnection(t *testing.T) {
	for name, otherStreamCount := range map[string]int{"single stream": 0, "with other streams open": 3} {
		t.Run(name, func(t *testing.T) {
			runRequestVariants(t, func(t *testing.T, body string, wrap transportWrapper) {
				pendingStreams := make(chan *stream, otherStreamCount)
				s := startServer(t, func(st *stream) {
					switch {
					case st.path == "/held":
						pendingStreams <- st
					case st.sequenceNumber == int64(otherStreamCount)+2:
						st.sendRefusedStream()
					default:
						st.respondOK()
					}
				})
				ctx, client := newTimeoutContext(t, time.Minute), newClient(unkeyedContract, wrap(s.base))
				sendGet(ctx, client, s.URL).requireSuccess(t)
				var openStreams []*stream
				results := make(chan result, otherStreamCount)
				for range otherStreamCount {
					go func() { results <- sendPost(ctx, client, s.URL+"/held", payload) }()
					openStreams = append(openStreams, receiveStream(ctx, t, pendingStreams))
				}

				r := sendPost(ctx, client, s.URL, body)
				r.requireUnknownOutcome(t)
				assert.Equal(t, 1, r.Attempts)

				// The other streams are unaffected.
				for _, st := range openStreams {
					st.respondOK()
					(<-results).requireSuccess(t)
				}
				assert.EqualValues(t, otherStreamCount+2, s.requestCount.Load())
			})
		})
	}
}

func TestConnectionThatOnlyAcknowledgesPingsIsEvicted(t *testing.T) {
	const timeout = time.Second
	for name, newContext := range map[string]func(*testing.T) context.Context{
		"attempt timeout": func(t *testing.T) context.Context {
			return idem.NewContext(t.Context(), idem.WithAttemptTimeout(timeout))
		},
		"deadline": func(t *testing.T) context.Context { return newTimeoutContext(t, timeout) },
	} {
		for state, responseCount := range map[string]int64{"unresponsive from the start": 0, "unresponsive after one response": 1} {
			t.Run(name+"/"+state, func(t *testing.T) {
				t.Parallel()
				// Only the first connection is routed to the unresponsive backend.
				s := startServer(t, func(st *stream) {
					if st.conn.sequenceNumber > 1 || st.sequenceNumber <= responseCount {
						st.respondOK()
					}
				})
				otherServer := startServer(t, (*stream).respondOK)
				s.base.HTTP2 = &http.HTTP2Config{SendPingTimeout: timeout / 4}
				client := newClient(unkeyedContract, s.base)
				sendGet(t.Context(), client, otherServer.URL).requireSuccess(t)
				for range responseCount {
					sendGet(t.Context(), client, s.URL).requireSuccess(t)
				}

				const callCount = 8
				failureCount := 0
				for range callCount {
					if r := sendPost(newContext(t), client, s.URL, payload); r.err == nil {
						r.requireSuccess(t)
					} else {
						r.requireUnknownOutcome(t)
						failureCount++
						require.LessOrEqual(t, failureCount, 2)
					}
				}
				assert.Equal(t, responseCount+callCount, s.requestCount.Load(), "each write is sent once")

				sendGet(t.Context(), client, otherServer.URL).requireSuccess(t)
				assert.EqualValues(t, 1, otherServer.connCount.Load(), "another host's idle connection stays open")
			})
		}
	}
}

func TestMalformedResponseHeaderIsRetriedAtMostOnce(t *testing.T) {
	const maxHeaderBytes = 4 << 10
	withStatusOK := func(fields ...string) []string { return append([]string{":status", "200"}, fields...) }
	padding := []string{"padding", strings.Repeat("x", maxHeaderBytes/4)}

	// net/http resets the stream for some of these, and closes the connection for others.
	for name, fields := range map[string][]string{
		"list over the limit":      withStatusOK(slices.Repeat(padding, 5)...),
		"list far over the limit":  withStatusOK(slices.Repeat(padding, 14)...),
		"one field over the limit": withStatusOK("padding", strings.Repeat("x", 2*maxHeaderBytes)),
		"upper-case name":          withStatusOK("Server", "test"),
		"newline in a value":       withStatusOK("server", "a\nb"),
		"unknown pseudo-header":    withStatusOK(":color", "red"),
		"no status":                {"server", "test"},
		"status is not a number":   {":status", "fine"},
	} {
		for _, method := range []string{http.MethodGet, http.MethodPost} {
			t.Run(name+"/"+method, func(t *testing.T) {
				s := startServer(t, func(st *stream) { st.respondWithHeaders(fields...) })
				s.base.MaxResponseHeaderBytes = maxHeaderBytes
				r := sendRequest(newTimeoutContext(t, time.Minute), newClient(keyedContract, s.base), method, s.URL, nil)
				require.Error(t, r.err)
				if method == http.MethodPost {
					r.requireUnknownOutcome(t)
				}
				assert.LessOrEqual(t, r.Attempts, 2, "%v", r.err)
				assert.Contains(t, []int64{1, 2}, s.requestCount.Load())
			})
		}
	}
}
