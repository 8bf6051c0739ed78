package fleet

import (
	"flag"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

var (
	runFullScenario = flag.Bool("full", false, "run the full load scenario, which takes two to three minutes")
	seed            = flag.Uint64("seed", 1, "seed for the arrival times")
)

// The call count is too small to empty the server's token bucket, even if a slow machine sends all
// calls at once.
func TestSmallScenario(t *testing.T) {
	s := loadScenario{processCount: 4, rate: 30, duration: time.Second, outage: interval{0, 200 * time.Millisecond}}
	actual := s.run(t, idemLibrary, *seed)
	assert.Zero(t, actual.failedCount, "failed calls")
}

func TestFullScenario(t *testing.T) {
	if !*runFullScenario {
		t.Skip("needs -full")
	}
	s := loadScenario{processCount: 50, rate: 200, duration: time.Minute, outage: interval{5 * time.Second, 10 * time.Second}}
	t.Run(idemLibrary, func(t *testing.T) {
		actual := s.run(t, idemLibrary, *seed)
		assert.LessOrEqual(t, actual.averagePerCall(actual.failedCount), 0.001, "fraction of calls that failed")
		assert.LessOrEqual(t, actual.averagePerCall(actual.attemptCount), 1.5, "attempts per call")
	})
	t.Run(retryableLibrary, func(t *testing.T) { s.run(t, retryableLibrary, *seed) })
}
