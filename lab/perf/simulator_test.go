package perf

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idemhttp/idem"
)

const (
	defaultDeadline = 30 * time.Second
	noDeadline      = -1
)

// A scenario is a load of calls, each made by one of several clients, and a server that fails.
// Unless it says otherwise the calls are keyed POSTs to /v1/orders/<id>/pay.
type scenario struct {
	clientCount int
	// Calls arrive at random, at rate a second for duration. Or else each of workerCount workers
	// starts a call when its last has ended, until callCount are made.
	rate                   float64
	duration               time.Duration
	workerCount, callCount int
	// backgroundWorkers each repeat a faulty copy of the first call until the others have ended.
	backgroundWorkers int

	deadline  time.Duration
	method    string
	isUnkeyed bool
	options   []idem.Option // for each call

	newServer func(*rand.Rand) server
	customize func(*rand.Rand, *call) // may be nil
	isCounted func(call) bool         // nil for every call
}

type call struct {
	id                 int
	clientIndex        int
	host, path, tenant string
	deadline           time.Duration
	isFaulty           bool // for servers that fail some calls only

	start, latency time.Duration
	attemptCount   int
	succeeded      bool
}

// statistics summarize the counted calls of a scenario.
type statistics struct {
	lost, attempts float64 // for each call
	mean, p99, max time.Duration
	end            time.Duration // of the last call, counted or not
	load           []int         // requests in each second, counted or not
}

func (s statistics) String() string {
	round := func(d time.Duration) time.Duration { return d.Round(time.Millisecond) }
	return fmt.Sprintf("lost %6.2f%%  attempts %.2f  mean %-9v p99 %-9v max %-9v end %v",
		100*s.lost, s.attempts, round(s.mean), round(s.p99), round(s.max), s.end.Round(time.Second))
}

type callKey struct{}

// run plays the scenario on a fake clock. The seed fixes the load, the server and idem's jitter.
func (s scenario) run(t *testing.T, lib library, seed uint64) (stats statistics) {
	synctest.Test(t, func(*testing.T) {
		calls, start := s.planCalls(rand.New(rand.NewPCG(seed, 1))), time.Now()
		load := make([]int, s.duration/time.Second+1)
		base := newSimulatedBase(s.newServer(rand.New(rand.NewPCG(seed, 2))), load)
		clients := map[int]doFunc{}
		for _, c := range calls {
			if clients[c.clientIndex] == nil {
				clients[c.clientIndex] = lib.newSeededClient(base, rand.NewPCG(seed, 3+uint64(c.clientIndex)))
			}
		}

		stopBackground := s.startBackgroundWorkers(clients[calls[0].clientIndex], calls[0])
		defer stopBackground()
		var running sync.WaitGroup
		workers := make(chan struct{}, cmp.Or(s.workerCount, len(calls)))
		for i := range calls {
			c := &calls[i]
			time.Sleep(c.start - time.Since(start))
			workers <- struct{}{}
			c.start = time.Since(start)
			running.Go(func() {
				c.succeeded = s.send(clients[c.clientIndex], c)
				c.latency = time.Since(start) - c.start
				<-workers
			})
		}
		running.Wait()
		stats = summarize(slices.DeleteFunc(calls, func(c call) bool { return s.isCounted != nil && !s.isCounted(c) }))
		stats.end, stats.load = time.Since(start), load
	})
	return stats
}

func (s scenario) startBackgroundWorkers(client doFunc, template call) (stop func()) {
	var isStopped atomic.Bool
	var workers sync.WaitGroup
	template.isFaulty, template.deadline = true, noDeadline
	for range s.backgroundWorkers {
		workers.Go(func() {
			for !isStopped.Load() {
				s.send(client, new(template))
			}
		})
	}
	return func() {
		isStopped.Store(true)
		workers.Wait()
	}
}

// newSimulatedBase returns a transport to serve that counts the requests of each second in load.
func newSimulatedBase(serve server, load []int) http.RoundTripper {
	var mu sync.Mutex
	start := time.Now()
	return roundTripperFunc(func(req *http.Request) (*http.Response, error) {
		if req.Body != nil {
			req.Body.Close()
		}
		if err := req.Context().Err(); err != nil {
			return nil, err
		}
		c, now := req.Context().Value(callKey{}).(*call), time.Since(start)
		mu.Lock()
		c.attemptCount++
		load[min(int(now/time.Second), len(load)-1)]++
		response := serve(now, c)
		mu.Unlock()
		return response.await(req.Context())
	})
}

func (s scenario) planCalls(random *rand.Rand) []call {
	calls := make([]call, s.callCount)
	for now := time.Duration(0); s.rate > 0 && now < s.duration; now += seconds(random.ExpFloat64() / s.rate) {
		calls = append(calls, call{start: now})
	}
	for i := range calls {
		c := &calls[i]
		c.id, c.clientIndex, c.deadline = i, random.IntN(max(s.clientCount, 1)), cmp.Or(s.deadline, defaultDeadline)
		c.host, c.path = "api.test", fmt.Sprintf("/v1/orders/%d/pay", i)
		if s.isUnkeyed {
			c.host = "no-keys.test"
		}
		if s.customize != nil {
			s.customize(random, c)
		}
	}
	return calls
}

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }

func (s scenario) send(client doFunc, c *call) (succeeded bool) {
	ctx, cancel := context.WithCancel(idem.NewContext(context.WithValue(context.Background(), callKey{}, c), s.options...))
	defer cancel()
	if c.deadline != noDeadline {
		ctx, cancel = context.WithTimeout(ctx, c.deadline)
		defer cancel()
	}
	body := "{}"
	if s.method == http.MethodGet {
		body = ""
	}
	req, _ := http.NewRequestWithContext(ctx, cmp.Or(s.method, http.MethodPost), "http://"+c.host+c.path, strings.NewReader(body))
	req.Header.Set("Authorization", "Bearer "+c.tenant)
	resp, err := client(req)
	if err != nil {
		return false
	}
	resp.Body.Close()
	return resp.StatusCode == http.StatusOK
}

func summarize(calls []call) (stats statistics) {
	var latencies []time.Duration
	for _, c := range calls {
		if !c.succeeded {
			stats.lost++
		}
		stats.attempts += float64(c.attemptCount)
		stats.mean += c.latency
		latencies = append(latencies, c.latency)
	}
	slices.Sort(latencies)
	n := len(calls)
	return statistics{
		lost: stats.lost / float64(n), attempts: stats.attempts / float64(n),
		mean: stats.mean / time.Duration(n), p99: latencies[n*99/100], max: latencies[n-1],
	}
}
