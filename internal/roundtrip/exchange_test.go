package roundtrip

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/classify"
)

// Most of this package is tested in e2e and lab/http2.

type stallFunc func()

func (f stallFunc) OnStall() { f() }

func sendRequest(t *testing.T, base http.RoundTripper, url string, timeout time.Duration, onStall StallHandler) Result {
	req, err := http.NewRequest(http.MethodPost, url, nil)
	require.NoError(t, err)
	var e Exchange
	e.Prepare(t.Context(), req, Options{Health: new(ConnectionHealth), Base: base})
	t.Cleanup(e.Finish)
	return e.Send(timeout, onStall)
}

func TestDefaultPool(t *testing.T) {
	base := cloneForAPITraffic(originalDefault, nil)
	assert.Positive(t, base.HTTP2.SendPingTimeout)
	assert.NotNil(t, base.Proxy)
	assert.True(t, base.ForceAttemptHTTP2)
	assert.Equal(t, 3, cloneForAPITraffic(&http.Transport{MaxIdleConnsPerHost: 3}, nil).MaxIdleConnsPerHost, "the program's own setting")
}

func TestDefaultPoolUsesTheProxyStatusInsteadOfItsPhrase(t *testing.T) {
	for statusLine, isPermanent := range map[string]bool{"503 Forbidden for now": false, "403 No": true, "407 ": true} {
		proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			conn, _, _ := http.NewResponseController(w).Hijack()
			defer conn.Close()
			fmt.Fprintf(conn, "HTTP/1.1 %s\r\nContent-Length: 0\r\n\r\n", statusLine)
		}))
		defer proxy.Close()
		address, _ := url.Parse(proxy.URL)
		r := sendRequest(t, cloneForAPITraffic(&http.Transport{Proxy: http.ProxyURL(address)}, nil), "https://api.test", 0, nil)
		assert.Equal(t, classify.Failure{SendState: classify.NotConnected, IsPermanent: isPermanent}, r.Failure, statusLine)
	}
}

type slowBase struct{ latency time.Duration }

func (b slowBase) RoundTrip(req *http.Request) (*http.Response, error) {
	select {
	case <-time.After(b.latency):
		return &http.Response{StatusCode: http.StatusOK}, nil
	case <-req.Context().Done():
		return nil, req.Context().Err()
	}
}

func TestTimeoutCancelsOnlyWithoutAStallHandler(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := sendRequest(t, slowBase{time.Hour}, "http://api.test", time.Second, nil)
		assert.Equal(t, Result{Err: TimeoutError(time.Second), Latency: time.Second, Failure: classify.Failure{HasTimedOut: true}}, r, "and without a trace it may have been sent")

		stalls := make(chan time.Time, 2)
		r = sendRequest(t, slowBase{time.Hour}, "http://api.test", time.Second, stallFunc(func() { stalls <- time.Now() }))
		require.NoError(t, r.Err)
		require.Len(t, stalls, 1)
		assert.Equal(t, time.Hour-time.Second, time.Since(<-stalls))
	})
}

func TestStallIsReportedUpToTheDeadline(t *testing.T) {
	for timeout, expected := range map[time.Duration]int{time.Minute - 1: 1, time.Minute + 1: 0} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			var e Exchange
			e.Prepare(ctx, httptest.NewRequest(http.MethodGet, "http://api.test", nil), Options{Health: new(ConnectionHealth), Base: slowBase{time.Hour}})
			stalls := make(chan struct{}, 2)
			r := e.Send(timeout, stallFunc(func() { stalls <- struct{}{} }))
			require.ErrorIs(t, r.Err, context.DeadlineExceeded)
			assert.Len(t, stalls, expected)
			assert.Equal(t, expected == 1, e.idleTimer.timer != nil, "a timer is made only if it can fire")
		})
	}
}
