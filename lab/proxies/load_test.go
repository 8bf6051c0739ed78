//go:build linux

package proxies

import (
	"flag"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/idemhttp/idem"
)

var roundCount = flag.Int("rounds", 4, "number of rounds of writes in each load test; at least 4")

const (
	workerCount    = 16
	writesPerRound = 150
)

// A scenario injects each fault into every nth write, where n is its value in faultPeriods. Each n
// is odd, so that the fault cycles through all writeKinds.
type scenario struct {
	name         string
	faultPeriods map[faultMode]int
	reload       bool // reload the proxy between rounds
}

var scenarios = []scenario{
	{name: "reload", reload: true, faultPeriods: map[faultMode]int{faultDecline: 17}},
	{name: "disconnect", faultPeriods: map[faultMode]int{faultDecline: 17, faultCloseAfterCommit: 19, faultCloseBeforeCommit: 43}},
	{name: "kill", faultPeriods: map[faultMode]int{faultDecline: 17, faultCrash: 127}},
	{name: "timeout", faultPeriods: map[faultMode]int{faultDecline: 17, faultStall: 41}},
	{name: "all", reload: true, faultPeriods: map[faultMode]int{faultDecline: 17, faultCloseAfterCommit: 19, faultCloseBeforeCommit: 43, faultStall: 41, faultCrash: 127}},
}

func (s scenario) newWrite(n int) *write {
	w := &write{writeKind: writeKinds[n%len(writeKinds)], operation: strconv.Itoa(n), fault: noFault}
	for _, f := range []faultMode{faultDecline, faultCloseBeforeCommit, faultCloseAfterCommit, faultStall, faultCrash} { // the last match wins
		if period := s.faultPeriods[f]; period > 0 && n%period == 0 {
			w.fault = f
		}
	}
	return w
}

// run sends writes from workerCount goroutines until the last round ends, and returns them.
func (s scenario) run(t *testing.T, p *proxy, client *http.Client) []*write {
	var startedCount atomic.Int64
	var stopped atomic.Bool
	var workers sync.WaitGroup
	stop := func() { stopped.Store(true); workers.Wait() }
	defer stop() // also runs if a failed reload aborts the test
	writesByWorker := make([][]*write, workerCount)
	for i := range writesByWorker {
		workers.Go(func() {
			for !stopped.Load() {
				w := s.newWrite(int(startedCount.Add(1)))
				w.send(t.Context(), client, p)
				writesByWorker[i] = append(writesByWorker[i], w)
			}
		})
	}
	for round := range *roundCount {
		if s.reload && round > 0 {
			p.reload(t)
		}
		for end := startedCount.Load() + writesPerRound; startedCount.Load() < end; {
			time.Sleep(time.Millisecond)
		}
	}
	stop()
	return slices.Concat(writesByWorker...)
}

func TestLoad(t *testing.T) {
	for _, prog := range []program{nginx, haproxy} {
		for _, protocol := range []string{http1, http2} {
			for _, s := range scenarios {
				t.Run(prog.name+"/"+strings.ReplaceAll(protocol, "/", "")+"/"+s.name, func(t *testing.T) {
					t.Parallel()
					p := startProxy(t, prog)

					writes := s.run(t, p, p.newClient(t, protocol))

					assert.True(t, p.waitUntilReady(t, readyTimeout), "the proxy and its backend are still running")
					s.assertFaults(t, p, protocol, writes, auditWrites(t, p, writes))
				})
			}
		}
	}
}

// assertFaults verifies that the scenario's faults occurred, so that the audit is not vacuous.
func (s scenario) assertFaults(t *testing.T, p *proxy, protocol string, writes []*write, effectCounts map[string]int) {
	t.Helper()
	observedFaults, applied := map[faultMode]int{}, map[writeKind]bool{}
	protocols, generations := map[string]bool{}, map[string]bool{}
	var gatewayTimeoutCount int
	for _, w := range writes {
		wasAffected := w.report.Attempts > 1 || w.report.Outcome != idem.Applied
		commits := w.fault != faultDecline && w.fault != faultCloseBeforeCommit
		if wasAffected && (!commits || effectCounts[w.operation] > 0) {
			observedFaults[w.fault]++
		}
		if w.report.Outcome == idem.Applied {
			applied[w.writeKind] = true
			generations[w.resp.Header.Get("Generation")] = true
		}
		if w.resp != nil {
			protocols[w.resp.Proto] = true
			incrementIf(&gatewayTimeoutCount, w.resp.StatusCode == http.StatusGatewayTimeout)
		}
	}

	assert.Equal(t, map[string]bool{protocol: true}, protocols)
	assert.Len(t, applied, len(writeKinds), "write kinds that were applied")
	for f := range s.faultPeriods {
		assert.Positive(t, observedFaults[f], "writes affected by fault %q", f)
	}
	if s.faultPeriods[faultCrash] > 0 {
		assert.Positive(t, p.killCount.Load(), "kills")
	}
	if s.faultPeriods[faultStall] > 0 && s.faultPeriods[faultCrash] == 0 { // a crash may end every stall before the proxy's timeout
		assert.Positive(t, gatewayTimeoutCount, "504 responses")
	}
	if s.reload {
		assert.Greater(t, len(generations), 1, "configuration generations that served a response")
	}
}
