package http2

import (
	"net/http"
	"testing"
	"time"

	"github.com/idemhttp/idem"
)

func TestRetryAvoidsUnresponsiveConnection(t *testing.T) {
	for name, shared := range map[string]bool{"single stream": false, "shared with a stalled call": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			stalledStreams := make(chan *stream, 10)
			s := startServer(t, func(st *stream) {
				if st.conn.sequenceNumber > 1 || st.id == 1 {
					st.respondOK()
				} else {
					stalledStreams <- st
				}
			})
			client := newClient(keyedContract, s.base, idem.WithAttemptTimeout(500*time.Millisecond), idem.WithMaxAttempts(3))
			sendPost(t.Context(), client, s.URL, payload).requireSuccess(t)
			if shared {
				go sendGet(t.Context(), &http.Client{Transport: s.base}, s.URL)
				receiveStream(newTimeoutContext(t, time.Minute), t, stalledStreams)
			}
			sendPost(t.Context(), client, s.URL, payload).requireSuccess(t)
		})
	}
}
