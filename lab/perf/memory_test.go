package perf

import (
	"bytes"
	"errors"
	"net/http"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
)

func measureLiveBytes() uint64 {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return stats.HeapAlloc + stats.StackInuse
}

func TestMemoryDuringAnOutage(t *testing.T) {
	if testing.Short() {
		t.Skip("too many goroutines for the race detector")
	}
	for name, c := range map[string]struct{ callCount, bodySize, headerSize, querySize int }{
		"large bodies":  {callCount: 10_000, bodySize: 100_000},
		"large headers": {callCount: 8000, headerSize: 64 << 10},
		"large URLs":    {callCount: 8000, querySize: 64 << 10},
		"no bodies":     {callCount: 40_000},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				before := measureLiveBytes()
				client := libraries[0].newClient(roundTripperFunc(func(req *http.Request) (*http.Response, error) {
					if req.URL.Host == "other.test" && idem.AttemptNumber(req.Context()) > 1 {
						return success.await(req.Context())
					}
					return unavailable.await(req.Context())
				}))
				var rejectedCount atomic.Int64
				var wg sync.WaitGroup
				for range c.callCount {
					time.Sleep(10 * time.Second / time.Duration(c.callCount))
					wg.Go(func() {
						req, _ := http.NewRequest(http.MethodPost, "http://api.test?"+strings.Repeat("q", c.querySize), bytes.NewReader(make([]byte, c.bodySize)))
						req.Header.Set("Baggage", strings.Repeat("h", c.headerSize))
						start := time.Now()
						resp, err := client(req)
						if errors.Is(err, idem.ErrQueueFull) {
							assert.Equal(t, idem.NotApplied, idem.Inspect(resp, err).Outcome)
							assert.Zero(t, time.Since(start))
							rejectedCount.Add(1)
						}
					})
				}
				heldBytes := measureLiveBytes() - before
				t.Logf("%d calls rejected, %d MiB held", rejectedCount.Load(), heldBytes>>20)
				assert.Less(t, heldBytes, uint64(400<<20))
				assert.Greater(t, rejectedCount.Load(), int64(2000))

				req, _ := http.NewRequest(http.MethodGet, "http://other.test", nil)
				resp, err := client(req)
				require.NoError(t, err)
				assert.Equal(t, http.StatusOK, resp.StatusCode, "another host's call can still wait for its retry")
				wg.Wait()
			})
		})
	}
}
