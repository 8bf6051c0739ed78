package dedupe_test

import (
	"fmt"
	"net/http"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
)

// A simulatedNetwork is a transport that opens no connection. The URL's path selects the response.
type simulatedNetwork struct{ unhealthyCount, healthyCount atomic.Int64 }

func (n *simulatedNetwork) RoundTrip(r *http.Request) (*http.Response, error) {
	resp := &http.Response{StatusCode: http.StatusOK, Header: make(http.Header), Body: http.NoBody}
	if r.URL.Path == "/healthy" {
		n.healthyCount.Add(1)
		return resp, nil
	}
	n.unhealthyCount.Add(1)
	switch r.URL.Path {
	case "/stalled":
		<-r.Context().Done()
		return nil, r.Context().Err()
	case "/rate-limited":
		resp.StatusCode = http.StatusTooManyRequests
		resp.Header.Set("Retry-After", "60")
	}
	return resp, nil
}

// The simulations in internal/relay bound the delay, and cover thousands of hosts.
func TestUnhealthyURLsDoNotBlockAnotherOnTheirHost(t *testing.T) {
	t.Parallel()
	for path, urlCount := range map[string]int{"stalled": 48, "rate-limited": 1} {
		t.Run(path, func(t *testing.T) {
			forEachDialect(t, func(t *testing.T, a *app) {
				network := new(simulatedNetwork)
				var calls []dedupe.Call
				for index := range 48 {
					calls = append(calls, dedupe.Call{URL: fmt.Sprintf("http://host0.invalid/%s?%d", path, index%urlCount)})
				}
				a.mustEnqueue(calls...)
				a.startRelay(&http.Client{Transport: network}, time.Hour, dedupe.WithSendTimeout(time.Hour))
				require.Eventually(t, func() bool { return network.unhealthyCount.Load() >= 16 }, waitTimeout, time.Millisecond)

				a.mustEnqueue(slices.Repeat([]dedupe.Call{{URL: "http://host0.invalid/healthy"}}, 20)...)
				assert.Eventually(t, func() bool { return network.healthyCount.Load() == 20 }, waitTimeout, time.Millisecond)
			})
		})
	}
}

func TestExplicitConcurrencyLimitCountsStalledAttempts(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		a, network := newApp(t, newSQLite(t)), new(simulatedNetwork)
		a.mustEnqueue(slices.Repeat([]dedupe.Call{{URL: "http://host0.invalid/stalled"}}, 2)...)
		a.startRelay(&http.Client{Transport: network}, time.Hour, dedupe.WithConcurrency(2))
		time.Sleep(4 * time.Second)
		a.mustEnqueue(dedupe.Call{URL: "http://host0.invalid/healthy"})
		time.Sleep(4 * time.Second)
		assert.EqualValues(t, 2, network.unhealthyCount.Load())
		assert.Zero(t, network.healthyCount.Load())
	})
}
