package perf

import (
	"cmp"
	"flag"
	"fmt"
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
)

var seedCount = flag.Uint64("seeds", 1, "runs of each scenario")

// A row is a scenario with the worst statistics that idem's defaults may show in it. A limit of
// zero is none, except for lost.
type row struct {
	name     string
	scenario scenario
	limit    statistics
}

func (r row) String() string { return fmt.Sprintf("%s/%d", r.name, max(r.scenario.clientCount, 1)) }

func (s statistics) isWithin(limit statistics) bool {
	return s.lost <= limit.lost && s.attempts <= cmp.Or(limit.attempts, math.MaxInt) &&
		s.mean <= cmp.Or(limit.mean, math.MaxInt64) && s.p99 <= cmp.Or(limit.p99, math.MaxInt64) &&
		s.max <= cmp.Or(limit.max, math.MaxInt64) && s.end <= cmp.Or(limit.end, math.MaxInt64)
}

// checkSeeds runs r on count seeds from first, and logs the worst of each statistic.
func (r row) checkSeeds(t *testing.T, first, count uint64) {
	t.Helper()
	var worst statistics
	for seed := first; seed < first+count; seed++ {
		s := r.scenario.run(t, libraries[0], seed)
		assert.True(t, s.isWithin(r.limit), "%v, seed %d: %v", r, seed, s)
		worst = statistics{
			lost: max(worst.lost, s.lost), attempts: max(worst.attempts, s.attempts),
			mean: max(worst.mean, s.mean), p99: max(worst.p99, s.p99), max: max(worst.max, s.max), end: max(worst.end, s.end),
		}
	}
	t.Logf("%-30v worst: %v", r, worst)
}

func checkRows(t *testing.T, rows []row) {
	for _, r := range rows {
		t.Run(r.String(), func(t *testing.T) {
			t.Parallel()
			r.checkSeeds(t, 0, *seedCount)
		})
	}
}
