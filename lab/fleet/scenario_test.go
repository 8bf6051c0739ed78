package fleet

import (
	"math/rand/v2"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A loadScenario is a request load distributed over client processes, and a server outage.
type loadScenario struct {
	processCount int
	rate         float64 // total calls per second
	duration     time.Duration
	outage       interval
}

type interval struct{ start, end time.Duration }

func (p interval) contains(elapsed time.Duration) bool { return p.start <= elapsed && elapsed < p.end }

// A call is one payment request. Order is unique among calls.
type call struct {
	Order  int
	Offset time.Duration // from the start of the scenario
}

// generateArrivals returns the calls of each process, with Poisson arrivals. The first call has
// Offset 0.
func (s loadScenario) generateArrivals(seed uint64) [][]call {
	r := rand.New(rand.NewPCG(seed, 0))
	calls := make([][]call, s.processCount)
	for c := (call{Order: 1}); c.Offset < s.duration; c.Order++ {
		p := r.IntN(s.processCount)
		calls[p] = append(calls[p], c)
		c.Offset += time.Duration(r.ExpFloat64() / s.rate * float64(time.Second))
	}
	return calls
}

// run executes the scenario against a new server, asserts that no invariant was violated, and logs
// and returns the summary.
func (s loadScenario) run(t *testing.T, library string, seed uint64) summary {
	api := newServer(s.outage)
	httpServer := httptest.NewServer(api.newHandler())
	t.Cleanup(httpServer.Close)

	// Start the load only after every process is ready.
	arrivals := s.generateArrivals(seed)
	processes := make([]*process, len(arrivals))
	for i := range processes {
		processes[i] = startProcess(t, library)
	}
	start := time.Now()
	for i, p := range processes {
		p.sendSchedule(t, schedule{URL: httpServer.URL, Start: start, Calls: arrivals[i]})
	}
	var results []result
	for i, p := range processes {
		processResults := p.waitForResults(t)
		require.Len(t, processResults, len(arrivals[i]))
		results = append(results, processResults...)
	}
	httpServer.Close() // waits for the handlers, so api.log is final

	assert.Zero(t, countViolations(results, api.log))
	f := summarize(results, api.log, s.outage)
	t.Logf("%s, %d processes: %v", library, s.processCount, f)
	return f
}
