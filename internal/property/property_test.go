// Package property_test runs randomly drawn programs against simulated servers, through idem's
// public API only, and compares the results with the servers' own ledger.
//
// A seed fixes the scenario. It does not fix idem's jitter or the order of goroutines, so
// reproduce a failure with -run 'TestRandomScenarios/^SEED$' -count 20, and -seeds above SEED.
package property_test

import (
	"flag"
	"strconv"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"

	"github.com/idemhttp/idem"
)

var seedCount = flag.Uint64("seeds", 600, "number of scenarios to run")

func TestRandomScenarios(t *testing.T) {
	outcomeCounts, writeCount := map[idem.Outcome]int{}, 0
	for seed := range *seedCount {
		t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) {
			for _, c := range runScenario(t, generateScenario(seed)) {
				if c.operation.Kind != read {
					outcomeCounts[c.report.Outcome]++
					writeCount++
				}
			}
		})
	}

	// A client that sent nothing, or always reported Unknown, would satisfy every other check.
	t.Logf("outcomes of %d writes: %v", writeCount, outcomeCounts)
	if writeCount >= 500 {
		assert.Greater(t, outcomeCounts[idem.Applied], writeCount/4, "calls that reported Applied")
		assert.Greater(t, outcomeCounts[idem.NotApplied], writeCount/20, "calls that reported NotApplied")
	}
}

// runScenario runs s in a synctest bubble, which panics if a goroutine is leaked.
func runScenario(t *testing.T, s *scenario) (calls []*call) {
	log, hasReturned := new(eventLog), false
	defer func() {
		if t.Failed() || !hasReturned {
			t.Logf("scenario:\n%v\nlog:\n%v", s, log)
		}
	}()
	synctest.Test(t, func(t *testing.T) {
		sim := newSimulation(t, s, log)
		calls = runProgram(t, sim)
		checkResourcesReleased(t, sim, calls)
		sim.waitForWrites()
		checkLedger(t, sim, calls)
	})
	hasReturned = true
	return calls
}
