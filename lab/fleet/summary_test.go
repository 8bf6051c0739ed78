package fleet

import (
	"fmt"
	"slices"
	"time"
)

// A summary holds statistics for the calls scheduled at or after the start of the outage.
type summary struct {
	callCount, failedCount int
	attemptCount           int           // requests that the server received
	p99                    time.Duration // latency, including failed calls
	recoveryTime           time.Duration // from the end of the outage to the last rejection
	maxStartDelay          time.Duration // a large value means that the machine could not sustain the load
}

func summarize(results []result, log serverLog, outage interval) summary {
	f := summary{recoveryTime: max(log.lastRejection-outage.end, 0)}
	var latencies []time.Duration
	for _, r := range results {
		if r.Call.Offset < outage.start {
			continue
		}
		f.callCount++
		if !r.OK {
			f.failedCount++
		}
		f.attemptCount += len(log.keysByOrder[r.Call.Order])
		f.maxStartDelay = max(f.maxStartDelay, r.StartDelay)
		latencies = append(latencies, r.Latency)
	}
	slices.Sort(latencies)
	f.p99 = latencies[len(latencies)*99/100]
	return f
}

func (f summary) averagePerCall(n int) float64 { return float64(n) / float64(f.callCount) }

func (f summary) String() string {
	return fmt.Sprintf("%d of %d calls failed (%.2f%%), %.2f attempts per call, p99 %.2f s, "+
		"last rejection %.2f s after the outage; max start delay %d ms",
		f.failedCount, f.callCount, 100*f.averagePerCall(f.failedCount), f.averagePerCall(f.attemptCount), f.p99.Seconds(),
		f.recoveryTime.Seconds(), f.maxStartDelay.Milliseconds())
}
