package soak

import (
	"flag"
	"net/http"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/lab/internal/ledgerproc"
)

var operationCount = flag.Int("operations", 3000, "number of charges; at least 3000")

const (
	workerCount   = 32
	outagePeriod  = 1000 // operations
	maxRounds     = 10
	maxHeapGrowth = 256 // KiB
)

func TestSoak(t *testing.T) {
	ledger := ledgerproc.Build(t).Start(t, filepath.Join(t.TempDir(), "ledger.db"))
	p := startProxy(t, ledger.Addr)
	client := idem.NewClient(idem.KeysHonoredBy(p.addr))
	results := make([]result, *operationCount)

	initialGoroutines, start := runtime.NumGoroutine(), time.Now()
	var heapSizes []uint64
	var goroutineCounts []int
	roundSize := max(len(results)/maxRounds, outagePeriod)
	for startIndex := 0; startIndex < len(results); startIndex += roundSize {
		runRound(t, client, p, results, startIndex, min(startIndex+roundSize, len(results)))
		goroutineCount := waitForGoroutineCount(client, initialGoroutines)
		require.LessOrEqual(t, goroutineCount, initialGoroutines, "goroutine leak")
		heapSizes, goroutineCounts = append(heapSizes, measureLiveHeap()>>10), append(goroutineCounts, goroutineCount)
	}
	elapsed := time.Since(start)

	// Wait for requests that the proxy is still delaying, so that the audit includes their effects.
	time.Sleep(300 * time.Millisecond)
	charges := ledger.Charges(token)
	v, byPolicy, total := auditResults(results, charges)
	for p, counts := range byPolicy {
		t.Logf("%-14v %+v", policy(p), counts)
	}
	t.Logf("%-14v %+v", "all", total)
	t.Logf("%v, %d charges in the ledger, %+v", elapsed.Round(time.Second), len(charges), v)
	t.Logf("after each round: heap %v KiB, goroutines %v (%d before)", heapSizes, goroutineCounts, initialGoroutines)

	assert.Zero(t, v)
	assert.Equal(t, byPolicy[defaultPolicy].Operations, byPolicy[defaultPolicy].Applied, "the default policy applies every operation")
	assert.Equal(t, byPolicy[defaultPolicy].Operations, byPolicy[defaultPolicy].Receipts, "the default policy reads every response body")
	// The client records up to 20,000 indeterminate writes, in under 0.5 KiB each.
	journalSize := uint64(min(total.UnknownPresent+total.UnknownAbsent, 20_000)) / 2
	assert.Less(t, slices.Max(heapSizes), heapSizes[0]+maxHeapGrowth+journalSize, "heap growth")

	// Verify that the faults produced each kind of result, so that the audit is not vacuous.
	assert.Positive(t, total.NotApplied)
	assert.Positive(t, total.UnknownPresent)
	assert.Positive(t, total.UnknownAbsent)
	assert.Positive(t, total.Replayed)
	assert.Positive(t, total.Resumed)
}

// runRound fills results[startIndex:endIndex].
func runRound(t *testing.T, client *http.Client, p *proxy, results []result, startIndex, endIndex int) {
	var lastAmount atomic.Int64
	lastAmount.Store(int64(startIndex))
	var wg sync.WaitGroup
	for range workerCount {
		wg.Go(func() {
			for amount := int(lastAmount.Add(1)); amount <= endIndex && !t.Failed(); amount = int(lastAmount.Add(1)) {
				if amount%outagePeriod == outagePeriod/2 {
					p.triggerOutage(t)
				}
				var err error
				results[amount-1], err = createCharge(t.Context(), client, "http://"+p.addr+"/charges", amount)
				assert.NoError(t, err)
			}
		})
	}
	wg.Wait()
}

// waitForGoroutineCount closes idle connections, which own goroutines, and waits up to 10 s for the
// goroutine count to be at most expected. It returns the last count.
func waitForGoroutineCount(client *http.Client, expected int) int {
	for deadline := time.Now().Add(10 * time.Second); ; time.Sleep(10 * time.Millisecond) {
		client.CloseIdleConnections()
		if n := runtime.NumGoroutine(); n <= expected || time.Now().After(deadline) {
			return n
		}
	}
}

func measureLiveHeap() uint64 {
	runtime.GC()
	runtime.GC() // the second cycle clears the sync.Pool victim caches
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return stats.HeapAlloc
}
