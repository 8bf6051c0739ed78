package perf

import (
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"testing"
	"time"

	"github.com/idemhttp/idem"
)

// These scenarios check that calls survive a failure, and that retries do not prolong it.

func (s scenario) withClients(count int) scenario {
	s.clientCount = count
	return s
}

func (s scenario) withoutKeys() scenario {
	s.isUnkeyed = true
	return s
}

func (s scenario) withThrottleKey() scenario {
	s.options = []idem.Option{idem.WithThrottleKey("account")}
	return s
}

func startedBetween(from, to time.Duration) func(call) bool {
	return func(c call) bool { return c.start >= from && c.start < to }
}

// newOutage counts the calls that start while the server is down.
func newOutage(rate float64, length time.Duration) scenario {
	end := outageStart + length
	return scenario{rate: rate, duration: end + 15*time.Second, newServer: newOutageFactory(outageStart, end, unavailable), isCounted: startedBetween(outageStart, end)}
}

// newFragile has a capacity of 1.5 times the load, and counts the calls from the outage on.
func newFragile(rate, burst float64, duration time.Duration) scenario {
	return scenario{rate: rate, duration: duration, newServer: newFragileServer(1.5*rate, burst), isCounted: startedBetween(outageStart, duration)}
}

func newFlaky(warmUp time.Duration) scenario {
	duration := warmUp + 30*time.Second
	return scenario{rate: 200, duration: duration, newServer: failRandomly(0.3, unavailable), isCounted: startedBetween(warmUp, duration)}
}

func newRateLimit(rate float64) scenario {
	return scenario{rate: rate, duration: 5 * time.Second, newServer: limitRate(100, 100)}
}

func newBatch(workerCount, callCount int, newServer serverFactory) scenario {
	return scenario{workerCount: workerCount, callCount: callCount, deadline: noDeadline, newServer: newServer}
}

// newBadRoute sends a share of the calls to a route that always fails, and counts the others,
// of whose attempts 5% fail.
func newBadRoute(share float64) scenario {
	return scenario{
		rate: 200, duration: 30 * time.Second, newServer: failFaultyCalls(unavailable, failRandomly(0.05, unavailable)), isCounted: isHealthy,
		customize: func(random *rand.Rand, c *call) {
			c.isFaulty = random.Float64() < share
			if c.isFaulty {
				c.path = fmt.Sprintf("/v1/orders/%d/refund", c.id)
			}
		},
	}
}

var (
	fragile = newFragile(200, 60, time.Minute)
	outage  = newOutage(200, 20*time.Second)
	dead    = scenario{rate: 200, duration: time.Minute, newServer: respondAlways(unavailable)}

	// quotaWindow admits 300 calls in each minute. The first minute began 5 s before the scenario.
	quotaWindow = scenario{callCount: 500, deadline: noDeadline, newServer: func(*rand.Rand) server {
		countByMinute := map[time.Duration]int{}
		return func(now time.Duration, _ *call) simulatedResponse {
			minute := (now + 5*time.Second) / time.Minute
			countByMinute[minute]++
			if countByMinute[minute] > 300 {
				return simulatedResponse{status: http.StatusTooManyRequests, latency: rateLimited.latency, retryAfter: "55"}
			}
			return slowSuccess(10 * time.Second)
		}
	}}

	failsTwice = scenario{callCount: 400, deadline: noDeadline, newServer: stateless(func(_ time.Duration, c *call) simulatedResponse {
		return successUnless(c.attemptCount <= 2, unavailable)
	})}

	shortDeadlines = scenario{
		rate: 100, duration: 20 * time.Second, deadline: 200 * time.Millisecond,
		newServer: newOutageFactory(outageStart, 8*time.Second, unavailable), isCounted: startedBetween(8*time.Second, time.Minute),
	}

	stall = scenario{
		rate: 200, duration: time.Minute, deadline: 2 * time.Second,
		newServer: newQueueingServer(250, 10*time.Second), isCounted: startedBetween(outageStart+10*time.Second, time.Minute),
	}

	overload      = scenario{rate: 400, duration: 30 * time.Second, deadline: 2 * time.Second, newServer: newQueueingServer(300, 0)}
	slowResponses = scenario{rate: 5, duration: 5 * time.Minute, deadline: noDeadline, newServer: respondAlways(slowSuccess(70 * time.Second))}
	freeze        = scenario{rate: 20, duration: 10 * time.Minute, deadline: noDeadline, method: http.MethodGet, newServer: newQueueingServer(30, 45*time.Second)}

	// noisyTenant limits the tenant of one call in four to 5 a second, and counts the others.
	noisyTenant = scenario{
		rate: 200, duration: 2 * time.Minute, deadline: noDeadline,
		customize: func(random *rand.Rand, c *call) { c.tenant = []string{"noisy", "a", "b", "c"}[random.IntN(4)] },
		newServer: func(random *rand.Rand) server {
			noisy, others := limitRate(5, 5)(random), failRandomly(0.05, unavailable)(random)
			return func(now time.Duration, c *call) simulatedResponse {
				if c.tenant == "noisy" {
					return noisy(now, c)
				}
				return others(now, c)
			}
		},
		isCounted: func(c call) bool { return c.tenant != "noisy" },
	}
)

const quickRetry = 400 * time.Millisecond

var loadRows = []row{
	{"fragile", fragile, statistics{lost: 0.003, attempts: 1.8}},
	{"fragile", fragile.withClients(20), statistics{lost: 0.003, attempts: 1.8}},
	{"fragile", fragile.withClients(200), statistics{lost: 0.003, attempts: 1.8}},
	{"fragile", fragile.withClients(1000), statistics{lost: 0.01, attempts: 2}},
	{"fragile", fragile.withClients(5000), statistics{lost: 0.01, attempts: 1.8}},
	{"fragile", fragile.withClients(100_000), statistics{lost: 0.01, attempts: 1.8}},
	{"small and fragile", newFragile(5, 6, 2*time.Minute), statistics{lost: 0.01, attempts: 2}},
	{"restart", newOutage(200, 5*time.Second), statistics{attempts: 2.2, mean: 3200 * time.Millisecond}},
	{"outage", outage, statistics{attempts: 1.1}},
	{"outage", outage.withClients(200), statistics{lost: 0.001, attempts: 2.7}},
	{"outage, no keys", outage.withoutKeys(), statistics{lost: 0.03, attempts: 1}},
	{"LLM batch, outage", newBatch(50, 2000, withModelLatency(newOutageFactory(60*time.Second, 90*time.Second, unavailable))).withoutKeys(), statistics{lost: 0.05}},
	{"dead", dead, statistics{lost: 1, attempts: 0.1}},
	{"dead", dead.withClients(200), statistics{lost: 1, attempts: 2.1}},
	{"flaky", newFlaky(0), statistics{lost: 0.001, p99: 600 * time.Millisecond}},
	{"flaky", newFlaky(20 * time.Second).withClients(200), statistics{lost: 0.001, p99: 700 * time.Millisecond}},
	{"rate limit", newRateLimit(400), statistics{attempts: 3}},
	{"rate limit", newRateLimit(400).withClients(20), statistics{attempts: 3}},
	{"rate limit, throttle key", newRateLimit(400).withThrottleKey(), statistics{attempts: 1.35}},
	{"LLM batch, rate limit", newBatch(50, 2000, withModelLatency(limitRate(2, 20))), statistics{attempts: 3, end: 1100 * time.Second}},
	{"LLM batch, quota", newBatch(50, 1000, withModelLatency(limitEachMinute(60))), statistics{}},
	{"workers, rate limit", newBatch(32, 3000, limitRate(40, 40)), statistics{attempts: 1.8, end: 86 * time.Second}},
	{"workers, quota", newBatch(8, 1000, limitEachMinute(100)), statistics{attempts: 1.3}},
	{"429 without a header", newBatch(1, 1, newOutageFactory(0, 59*time.Second, failure(http.StatusTooManyRequests))), statistics{}},
	{"short deadlines", shortDeadlines, statistics{lost: 0.02}},
	{"quota window", quotaWindow, statistics{attempts: 1.6}},
	{"fails twice", failsTwice, statistics{attempts: 3}},
	{"stall", stall, statistics{lost: 0.05, attempts: 1.1}},
	{"overload", overload, statistics{lost: 0.4}},
	{"slow responses", slowResponses, statistics{attempts: 1.1}},
	{"freeze", freeze.withClients(50), statistics{attempts: 1.1}},
	{"bad route", newBadRoute(0.1), statistics{p99: quickRetry}},
	{"noisy route", newBadRoute(0.98), statistics{p99: quickRetry}},
	{"noisy tenant", noisyTenant, statistics{p99: quickRetry}},
}

func TestLoadScenarios(t *testing.T) {
	if testing.Short() {
		t.Skip("too many calls for the race detector")
	}
	checkRows(t, loadRows)
}

func TestOutageLosesNoCallAtAnyLoad(t *testing.T) {
	rates := []float64{2, 5, 20, 100}
	if !testing.Short() {
		rates = append(rates, 800)
	}
	var rows []row
	for _, rate := range rates {
		for _, length := range []time.Duration{5 * time.Second, 28 * time.Second} {
			rows = append(rows, row{name: fmt.Sprintf("down %v at %v a second", length, rate), scenario: newOutage(rate, length)})
		}
		rows = append(rows, row{fmt.Sprintf("fragile at %v a second", rate), newFragile(rate, max(0.3*rate, 60), 30*time.Second), statistics{lost: 0.003}})
	}
	checkRows(t, rows)
}

func drawLogUniform(random *rand.Rand, low, high float64) float64 {
	return low * math.Pow(high/low, random.Float64())
}

// The limits here hold for any size, so some are looser than those of the named scenarios.
func TestLoadScenariosOfRandomSize(t *testing.T) {
	for seed := range 3 * *seedCount {
		random := rand.New(rand.NewPCG(seed, 3))
		rate, clientCount := drawLogUniform(random, 10, 400), int(drawLogUniform(random, 1, 10_000))
		length, workerCount := seconds(drawLogUniform(random, 1, 25)), int(drawLogUniform(random, 4, 64))
		for _, r := range []row{
			{"outage", newOutage(rate, length).withClients(clientCount), statistics{lost: 0.001, attempts: 6}},
			{"fragile", newFragile(rate, max(0.3*rate, 60), time.Minute).withClients(clientCount), statistics{lost: 0.01, attempts: 2}},
			{"rate limit", newRateLimit(110 + 0.7*rate).withClients(clientCount), statistics{lost: 0.001, attempts: 3.5}},
			{"workers, rate limit", newBatch(workerCount, 1000, limitRate(rate, rate)), statistics{attempts: 3}},
			{"workers, quota", newBatch(workerCount, 1000, limitEachMinute(2*workerCount+int(rate))), statistics{attempts: 2}},
		} {
			t.Run(fmt.Sprintf("%v/%.0f a second/down %v/%d workers", r, rate, length.Round(time.Second), workerCount), func(t *testing.T) {
				t.Parallel()
				r.checkSeeds(t, seed, 1)
			})
		}
	}
}
