package http2

import (
	"context"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"golang.org/x/net/http2"

	"github.com/idemhttp/idem"
)

// net/http transparently retries a request after PROTOCOL_ERROR, although the server may have
// processed it. These tests verify that idem prevents that retry.

func TestNoTransparentRetry(t *testing.T) {
	runRequestVariants(t, func(t *testing.T, body string, wrap transportWrapper) {
		for _, withEarlyHints := range []bool{false, true} {
			s := startServer(t, func(st *stream) {
				if st.sequenceNumber == 1 {
					st.respondOK()
					return
				}
				if withEarlyHints {
					st.sendEarlyHints()
				}
				st.sendReset(http2.ErrCodeProtocol)
			})
			client := newClient(unkeyedContract, wrap(s.base))
			client.Timeout = time.Minute
			sendGet(t.Context(), client, s.URL).requireSuccess(t)
			sendPost(t.Context(), client, s.URL, body).requireUnknownOutcome(t)
			assert.EqualValues(t, 2, s.requestCount.Load())

			r := sendPost(t.Context(), newClient(keyedContract, wrap(s.base), idem.WithMaxAttempts(3)), s.URL, body)
			r.requireUnknownOutcome(t)
			assert.Equal(t, 3, r.Attempts)
			assert.EqualValues(t, 5, s.requestCount.Load())
		}
	})
}

// An HTTP request made by the dialer, as for DNS over HTTPS, invokes idem's httptrace hooks between
// net/http's sends.
func TestNoTransparentRetryWhenDialerSendsHTTPRequest(t *testing.T) {
	dnsServer := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer dnsServer.Close()
	runRequestVariants(t, func(t *testing.T, body string, wrap transportWrapper) {
		s := startServer(t, func(st *stream) { st.sendReset(http2.ErrCodeProtocol) })
		s.base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			sendGet(ctx, dnsServer.Client(), dnsServer.URL)
			return new(net.Dialer).DialContext(ctx, network, addr)
		}
		sendPost(newTimeoutContext(t, 5*time.Second), newClient(unkeyedContract, wrap(s.base)), s.URL, body).requireUnknownOutcome(t)
		assert.EqualValues(t, 1, s.requestCount.Load())
	})
}
