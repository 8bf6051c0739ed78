package relay

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func runSimulation(t *testing.T, test func(*testing.T, *simulation)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) { test(t, newSimulation(t)) })
}

func TestTenThousandUnavailableHostsDoNotDelayAHealthyOne(t *testing.T) {
	runSimulation(t, func(t *testing.T, s *simulation) {
		s.enqueueCalls("http://host%d/unavailable", 10_000, 1)
		s.startRelay(0)
		// One attempt for each host takes 4 s of statements. The samples cover the first attempts and the retries.
		for sample := range 20 {
			time.Sleep(200 * time.Millisecond)
			assert.Less(t, s.measureDelivery(fmt.Sprint("http://new", sample, "/%d"), 1, 1), time.Second, "new host, sample %d", sample)
			assert.Less(t, s.measureDelivery("http://known/%d", 1, 1), time.Second, "known host, sample %d", sample)
		}
		assert.Greater(t, s.readCount(&s.attemptCount), 15_000)
	})
}

func TestStalledHostsDoNotDelayAHealthyOne(t *testing.T) {
	runSimulation(t, func(t *testing.T, s *simulation) {
		s.enqueueCalls("http://host%d/stalled", 2100, 2)
		s.startRelay(0)
		time.Sleep(3 * time.Second)
		assert.GreaterOrEqual(t, s.readCount(&s.inFlightCount), 2100)
		assert.Less(t, s.measureDelivery("http://healthy/%d", 1, 100), time.Second)
	})
}

func TestStalledURLsDoNotDelayAnotherOnTheirHost(t *testing.T) {
	for _, urlCount := range []int{1, 8, 16, 17, 100} {
		for _, callsPerURL := range []int{1, 50} {
			t.Run(fmt.Sprintf("%d URLs with %d calls", urlCount, callsPerURL), func(t *testing.T) {
				runSimulation(t, func(t *testing.T, s *simulation) {
					s.enqueueCalls("http://host/stalled/%d", urlCount, callsPerURL)
					s.startRelay(0)
					for sample := range 20 { // these cover several send timeouts
						time.Sleep(3 * time.Second)
						assert.Less(t, s.measureDelivery("http://host/known/%d", 1, 40), 4*time.Second, "known URL, sample %d", sample)
						assert.Less(t, s.measureDelivery(fmt.Sprint("http://host/new", sample, "/%d"), 1, 1), 4*time.Second, "new URL, sample %d", sample)
					}
				})
			})
		}
	}
}

func TestRateLimitedURLsDoNotDelayAnotherOnTheirHost(t *testing.T) {
	for _, urlCount := range []int{1, 4, 100} {
		t.Run(fmt.Sprint(urlCount, " URLs"), func(t *testing.T) {
			runSimulation(t, func(t *testing.T, s *simulation) {
				s.enqueueCalls("http://host/rate-limited/%d", urlCount, 50)
				s.startRelay(0)
				for sample := range 20 {
					time.Sleep(3 * time.Second)
					assert.Less(t, s.measureDelivery("http://host/healthy/%d", 1, 40), maxPause+time.Second, "known URL, sample %d", sample)
					assert.Less(t, s.measureDelivery(fmt.Sprint("http://host/new", sample, "/%d"), 1, 1), maxPause+time.Second, "new URL, sample %d", sample)
				}
			})
		})
	}
}

func TestHostThatRateLimitsEveryURLIsPaused(t *testing.T) {
	runSimulation(t, func(t *testing.T, s *simulation) {
		s.startRelay(0)
		s.enqueueCalls("http://host/orders/%d", 200, 40)
		time.Sleep(15 * time.Second) // every URL is now responsive
		s.setOutage("/rate-limited")
		time.Sleep(2 * time.Second)

		initialCount := s.readCount(&s.attemptCount)
		time.Sleep(10 * maxPause)
		assert.LessOrEqual(t, s.readCount(&s.attemptCount)-initialCount, 10*16)
		s.setOutage("")
		time.Sleep(2 * time.Minute)
		assert.Equal(t, 200*40, s.readCount(&s.deliveredCount))
	})
}

func TestURLThatRecoversIsProbedAgain(t *testing.T) {
	runSimulation(t, func(t *testing.T, s *simulation) {
		s.setOutage("/stalled")
		s.enqueueCalls("http://host/recovering/%d", 1, 1)
		s.startRelay(0)
		time.Sleep(29 * time.Second)
		s.enqueueCalls("http://host/stalled/%d", 1, 100) // it gets the whole limit when the first call times out
		s.setOutage("")
		time.Sleep(4 * time.Second)
		assert.Equal(t, 1, s.readCount(&s.deliveredCount))
	})
}

func TestProbeConcurrencyGrowsUntilAProbeStalls(t *testing.T) {
	runSimulation(t, func(t *testing.T, s *simulation) {
		s.enqueueCalls("http://host/stalled/%d", 1, 16)
		s.startRelay(0)
		time.Sleep(3 * time.Second)
		assert.Less(t, s.measureDelivery("http://host/orders/%d", 400, 1), 4*time.Second, "one at a time would take 20 s")
		assert.Equal(t, 16+8, s.readCount(&s.maxInFlightCount))

		s.enqueueCalls("http://host/stalled/other/%d", 100, 1)
		time.Sleep(10 * time.Second)
		assert.LessOrEqual(t, s.readCount(&s.inFlightCount), 16+8+5)
	})
}

func TestHostThatStallsForEveryURLGetsOneProbeAtATime(t *testing.T) {
	runSimulation(t, func(t *testing.T, s *simulation) {
		s.startRelay(0)
		s.enqueueCalls("http://host/orders/%d", 200, 40)
		time.Sleep(15 * time.Second) // every URL is now responsive
		s.setOutage("/stalled")

		const outageDuration = 21 * time.Second
		time.Sleep(outageDuration)
		assert.Greater(t, s.readCount(&s.inFlightCount), 16)
		assert.LessOrEqual(t, s.readCount(&s.inFlightCount), 16+int(outageDuration/stallThreshold))
		time.Sleep(5 * time.Minute)
		assert.Less(t, s.readCount(&s.maxInFlightCount), 2*16)
	})
}

func TestURLsThatTimedOutLeaveCapacityWithinAnExactLimit(t *testing.T) {
	for _, concurrency := range []int{2, 16} {
		t.Run(fmt.Sprint("limit ", concurrency), func(t *testing.T) {
			runSimulation(t, func(t *testing.T, s *simulation) {
				s.enqueueCalls("http://host/stalled/%d", 3, 100)
				s.startRelay(concurrency)
				time.Sleep(95 * time.Second) // one send timeout for each URL
				for sample := range 20 {
					time.Sleep(5 * time.Second)
					assert.Less(t, s.measureDelivery("http://host/healthy/%d", 1, 10), time.Second, "sample %d", sample)
				}
				assert.Equal(t, concurrency, s.readCount(&s.maxInFlightCount))
			})
		})
	}
}
