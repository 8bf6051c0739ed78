package perf

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
)

// apiURL is never resolved, since the transports in this package dial a responder.
const apiURL = "http://api.test/v1/charges"

// A workload is one kind of call.
type workload struct {
	name, method string
	body         []byte
	hasOptions   bool // passes options to idem through the context
}

var workloads = []workload{
	{name: "GET", method: "GET"},
	{name: "POST", method: "POST", body: make([]byte, 100)},
	{name: "POST64K", method: "POST", body: make([]byte, 64<<10)},
	{name: "POST1M", method: "POST", body: make([]byte, 1<<20)},
}

func (w workload) run(client doFunc, url string) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	if w.hasOptions {
		ctx = idem.NewContext(ctx, idem.WithMaxAttempts(3), idem.WithAttemptTimeout(attemptTimeout))
	}
	var body io.Reader
	if w.body != nil {
		body = bytes.NewReader(w.body)
	}
	req, _ := http.NewRequestWithContext(ctx, w.method, url, body)
	req.Header.Set("Authorization", "Bearer token")
	resp, err := client(req)
	if err != nil {
		return err
	}
	return drainResponse(resp)
}

func drainResponse(resp *http.Response) error {
	defer resp.Body.Close()
	_, err := io.Copy(io.Discard, resp.Body)
	return err
}

// measureRounds returns the duration of each candidate in each round. A round runs every candidate
// batchCount times in random order, so that noise affects them equally.
func measureRounds(b *testing.B, batchCount int, candidates []func()) [][]float64 {
	times := make([][]float64, len(candidates))
	for b.Loop() {
		round := make([]time.Duration, len(candidates))
		for range batchCount {
			for _, i := range rand.Perm(len(candidates)) {
				start := time.Now()
				candidates[i]()
				round[i] += time.Since(start)
			}
		}
		for i, elapsed := range round {
			times[i] = append(times[i], float64(elapsed))
		}
	}
	b.ReportMetric(0, "ns/op")
	return times
}

// computeMedian returns the median of f over n rounds.
func computeMedian(n int, f func(round int) float64) float64 {
	values := make([]float64, n)
	for i := range values {
		values[i] = f(i)
	}
	slices.Sort(values)
	return values[n/2]
}

// newConcurrentRun returns a function that makes callCount calls on each of goroutineCount goroutines.
func newConcurrentRun(b *testing.B, goroutineCount, callCount int, call func() error) func() {
	return func() {
		var wg sync.WaitGroup
		for range goroutineCount {
			wg.Go(func() {
				for range callCount {
					if err := call(); err != nil {
						b.Error(err)
					}
				}
			})
		}
		wg.Wait()
	}
}

// BenchmarkAdded reports the time and the allocations that each library adds to a
// plain http.Client on the same http.Transport. "control" is a second plain client,
// so its distance from zero shows the error of the measurement.
func BenchmarkAdded(b *testing.B) {
	for _, w := range workloads {
		b.Run("pipe/"+w.name, func(b *testing.B) { reportAdded(b, w, newPipeTransport(b, respondOK)) })
	}
	for _, w := range workloads {
		b.Run("loopback/"+w.name, func(b *testing.B) { reportAdded(b, w, newLoopbackTransport(b, respondOK)) })
	}
}

func reportAdded(b *testing.B, w workload, base *http.Transport) {
	// A batch takes about a millisecond. A round has enough batches to include garbage collections,
	// whose cost a median of single batches would omit.
	const batchCount = 10
	goroutineCount, callCount := 4*runtime.GOMAXPROCS(0), 1+16/(1+len(w.body)>>15)

	plain := func(base http.RoundTripper) doFunc { return (&http.Client{Transport: base}).Do }
	libs := slices.Concat([]library{{"plain", plain}, {"control", plain}, {"idem+options", libraries[0].newClient}}, libraries)
	candidates, allocs := make([]func(), len(libs)), make([]float64, len(libs))
	for i, lib := range libs {
		w, client := w, lib.newClient(base)
		w.hasOptions = lib.name == "idem+options"
		call := func() error { return w.run(client, apiURL) }
		candidates[i] = newConcurrentRun(b, goroutineCount, callCount, call)
		candidates[i]() // fills the pool of connections
		allocs[i] = testing.AllocsPerRun(100, func() { require.NoError(b, call()) })
	}

	times := measureRounds(b, batchCount, candidates)
	n, calls := len(times[0]), float64(batchCount*goroutineCount*callCount)
	b.ReportMetric(computeMedian(n, func(r int) float64 { return times[0][r] })/calls, "plain-total-ns")
	added := map[string]float64{}
	for i := 1; i < len(libs); i++ {
		name := libs[i].name
		added[name] = computeMedian(n, func(r int) float64 { return times[i][r] - times[0][r] }) / calls
		b.ReportMetric(added[name], name+"-ns")
		b.ReportMetric(allocs[i]-allocs[0], name+"-allocs")
	}
	for _, peer := range []string{"failsafe-go", "go-retryablehttp"} {
		b.ReportMetric(added["idem"]/added[peer], "idem/"+peer)
	}
}

// BenchmarkTLS makes small POSTs over TLS and HTTP/1.1, one at a time and in bursts
// of 64, with each library on its default transport.
func BenchmarkTLS(b *testing.B) {
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(w, r.Body)
	}))
	defer server.Close()
	defaultTransport := http.DefaultTransport.(*http.Transport)
	defaultTransport.TLSClientConfig = server.Client().Transport.(*http.Transport).TLSClientConfig

	for _, burst := range []int{1, 64} {
		b.Run(fmt.Sprint("burst", burst), func(b *testing.B) {
			var candidates []func()
			for _, lib := range libraries {
				client := lib.newClient(nil)
				candidates = append(candidates, newConcurrentRun(b, burst, 64/burst, func() error { return workloads[1].run(client, server.URL) }))
			}
			times := measureRounds(b, 1, candidates)
			computeRate := func(lib int) float64 {
				return computeMedian(len(times[0]), func(r int) float64 { return 64e9 / times[lib][r] })
			}
			fastestPeer := 0.0
			for i, lib := range libraries {
				if b.ReportMetric(computeRate(i), lib.name+"-calls/s"); i > 0 {
					fastestPeer = max(fastestPeer, computeRate(i))
				}
			}
			b.ReportMetric(computeRate(0)/fastestPeer, "idem/fastest-peer")
		})
	}
}
