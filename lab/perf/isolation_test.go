package perf

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
)

// These scenarios check that throttling does no harm: a healthy call is not delayed by the failures
// of others, and a failing one ends soon.

func isHealthy(c call) bool { return !c.isFaulty }

// newFaultyShare gives failure to a share of the calls, whose paths come from getPath, and counts the rest.
func newFaultyShare(rate, share float64, failure simulatedResponse, getPath func(*call) string) scenario {
	return scenario{
		rate: rate, duration: time.Minute, newServer: failFaultyCalls(failure, respondAlways(success)), isCounted: isHealthy,
		customize: func(random *rand.Rand, c *call) {
			c.isFaulty = random.Float64() < share
			c.path = getPath(c)
		},
	}
}

func getOrderPath(c *call) string { return c.path }
func getLoginPath(*call) string   { return "/login" }

func getWebhookPath(c *call) string {
	if c.isFaulty {
		return "/hooks/catch/1000/"
	}
	return fmt.Sprintf("/hooks/catch/%d/", 1001+c.id%20)
}

func getLogsPath(c *call) string {
	if c.isFaulty {
		return "/logs-2027.01.07/_search"
	}
	return "/logs-2027.01.08/_search"
}

func (s scenario) withDeadline(deadline time.Duration) scenario {
	s.deadline = deadline
	return s
}

// newIdleLongPolls sends GETs to one route, of which idleShare get no response before their deadline.
func newIdleLongPolls(rate, idleShare float64) scenario {
	s := newFaultyShare(rate, idleShare, hang, getOrderPath).withDeadline(5 * time.Second)
	s.method = http.MethodGet
	return s
}

// newBadBodyLoop has workerCount callers loop on a request that gets status, while one more makes a
// valid POST to the same URL every 15 s.
func newBadBodyLoop(workerCount, status int) scenario {
	const validCount = 40
	return scenario{
		callCount: validCount, deadline: 5 * time.Second, isCounted: isHealthy,
		backgroundWorkers: workerCount, newServer: failFaultyCalls(failure(status), respondAlways(slowSuccess(2*time.Second))),
		customize: func(_ *rand.Rand, c *call) { c.start, c.path = time.Duration(c.id+1)*15*time.Second, "/v1/orders" },
	}
}

// tableDrivenTest is an application's unit test, with one call for each status and then one that succeeds.
var tableDrivenTest = scenario{
	workerCount: 1, callCount: 50, deadline: noDeadline, options: []idem.Option{idem.WithBackoff(time.Millisecond, time.Millisecond)},
	customize: func(_ *rand.Rand, c *call) { c.path = "/v1/orders" },
	newServer: stateless(func(_ time.Duration, c *call) simulatedResponse {
		return simulatedResponse{status: []int{500, 502, 503, 504, 200}[c.id/10]}
	}),
}

// longPolls take 50 s, at a server that responds 409 if a second copy of one arrives.
var longPolls = scenario{
	callCount: 5, deadline: noDeadline, method: http.MethodGet,
	newServer: stateless(func(_ time.Duration, c *call) simulatedResponse {
		if c.attemptCount > 1 {
			return failure(http.StatusConflict)
		}
		return slowSuccess(50 * time.Second)
	}),
}

// newLoneFailure is one success, and then a call that always gets failure.
func newLoneFailure(failure simulatedResponse) scenario {
	s := newBatch(1, 2, failFaultyCalls(failure, respondAlways(success)))
	s.customize = func(_ *rand.Rand, c *call) { c.isFaulty = c.id == 1 }
	return s
}

func newManyHosts(hostCount int) scenario {
	return scenario{
		callCount: hostCount, newServer: newOutageFactory(0, 20*time.Second, unavailable),
		customize: func(_ *rand.Rand, c *call) { c.host = fmt.Sprintf("%d.api.test", c.id) },
	}
}

var (
	noDelay           = statistics{attempts: 1, max: success.latency}
	connectionRefused = simulatedResponse{latency: time.Millisecond}
	dialTimeout       = simulatedResponse{latency: 30 * time.Second}
)

var isolationRows = []row{
	{"one webhook tenant gets 429", newFaultyShare(50, 0.5, rateLimited, getWebhookPath), noDelay},
	{"one address gets 429 at /login", newFaultyShare(50, 0.9, rateLimited, getLoginPath), noDelay},
	{"25% of ids get 429", newFaultyShare(50, 0.25, rateLimited, getOrderPath), noDelay},
	{"30% of ids get 503", newFaultyShare(50, 0.3, unavailable, getOrderPath), noDelay},
	{"a bad body gets 500", newBadBodyLoop(4, http.StatusInternalServerError), statistics{max: 2 * time.Second}},
	{"a bad body gets 503", newBadBodyLoop(4, http.StatusServiceUnavailable), statistics{}},
	{"one index hangs", newFaultyShare(6, 5.0/6, hang, getLogsPath).withDeadline(5 * time.Second), noDelay},
	{"table-driven test", tableDrivenTest, statistics{lost: 0.8, max: 100 * time.Millisecond}},
	{"long polls", longPolls, statistics{attempts: 1}},
	{"idle long polls reach their deadline", newIdleLongPolls(10, 0.98), noDelay},
	{"random 429s", scenario{rate: 50, duration: 30 * time.Second, newServer: failRandomly(0.2, rateLimited)}, statistics{mean: 500 * time.Millisecond}},
	{"refused port", newBatch(1, 4, respondAlways(connectionRefused)), statistics{lost: 1, max: 20 * time.Second}},
	{"dropped packets", newBatch(1, 1, respondAlways(dialTimeout)), statistics{lost: 1, max: 2 * time.Minute}},
	{"lone 503", newLoneFailure(unavailable), statistics{lost: 0.5, max: 35 * time.Second}},
	{"lone refused connection", newLoneFailure(connectionRefused), statistics{lost: 0.5, max: 35 * time.Second}},
	{"1,000 hosts", newManyHosts(1000), statistics{}},
	{"6,000 hosts", newManyHosts(6000), statistics{}},
}

func TestIsolationScenarios(t *testing.T) { checkRows(t, isolationRows) }

func TestIsolationScenariosOfRandomSize(t *testing.T) {
	for seed := range 3 * *seedCount {
		random := rand.New(rand.NewPCG(seed, 4))
		rate, share := drawLogUniform(random, 20, 200), 0.05+0.9*random.Float64()
		for _, r := range []row{
			{"ids get 429", newFaultyShare(rate, share, rateLimited, getOrderPath), noDelay},
			{"ids get 503", newFaultyShare(rate, share/3, unavailable, getOrderPath), noDelay},
			{"one index hangs", newFaultyShare(rate/10, share, hang, getLogsPath).withDeadline(5 * time.Second), noDelay},
			{"idle long polls reach their deadline", newIdleLongPolls(rate/10, share), noDelay},
			{"a bad body gets 500", newBadBodyLoop(int(rate/5), http.StatusInternalServerError), statistics{max: 2 * time.Second}},
		} {
			t.Run(fmt.Sprintf("%v/%.0f a second/share %.2f", r, rate, share), func(t *testing.T) {
				t.Parallel()
				r.checkSeeds(t, seed, 1)
			})
		}
	}
}

// A callClass is one kind of call in a random mix.
type callClass struct {
	weight       float64
	path, tenant string // %d in the path is the call's id
	deadline     time.Duration
	response     simulatedResponse
	isFaulty     bool
}

func drawOne[T string | time.Duration | simulatedResponse](random *rand.Rand, choices ...T) T {
	return choices[random.IntN(len(choices))]
}

// drawMix returns one healthy class and up to four that always fail. Failures that mean "unavailable"
// get at most half of the calls of a route with ids, or else a URL of their own: if nearly every URL
// of a route is unavailable, no client can tell that from an outage without sending every call.
func drawMix(random *rand.Rand) []callClass {
	latency := drawOne(random, 20*time.Millisecond, 200*time.Millisecond, 2*time.Second)
	healthy := callClass{
		weight: drawLogUniform(random, 0.02, 1), path: drawOne(random, "/v1/orders/%d/pay", "/v1/orders/7/pay"),
		response: slowSuccess(latency), deadline: drawOne(random, 2*latency, 10*latency, noDeadline),
	}
	classes := []callClass{healthy}
	for range 1 + random.IntN(4) {
		class := callClass{
			weight: drawLogUniform(random, 0.05, 1), path: healthy.path, isFaulty: true, tenant: drawOne(random, "", "", "other"),
			deadline: drawOne(random, 100*time.Millisecond, 2*time.Second, 30*time.Second),
			response: drawOne(random, rateLimited, failure(429), failure(529), failure(500), failure(400), unavailable, failure(504), hang, connectionRefused),
		}
		if status := class.response.status; class.tenant == "" && (status == 0 || status == 200 || status == 503 || status == 504) {
			class.path = drawOne(random, healthy.path, "/v1/orders/%d/refund", "/v1/orders/999999/pay")
			if class.path == healthy.path {
				class.weight = min(class.weight, healthy.weight/4)
			}
		}
		classes = append(classes, class)
	}
	return classes
}

func newMix(random *rand.Rand, classes []callClass) scenario {
	var totalWeight float64
	for _, class := range classes {
		totalWeight += class.weight
	}
	classByID := map[int]callClass{}
	return scenario{
		rate: drawLogUniform(random, 2, 60), duration: time.Minute, isUnkeyed: random.IntN(2) == 0, isCounted: isHealthy,
		newServer: stateless(func(_ time.Duration, c *call) simulatedResponse { return classByID[c.id].response }),
		customize: func(random *rand.Rand, c *call) {
			index := 0
			for point := random.Float64() * totalWeight; c.id > 0 && point > classes[index].weight; index++ {
				point -= classes[index].weight
			}
			class := classes[index]
			classByID[c.id] = class
			c.isFaulty, c.tenant, c.deadline = class.isFaulty, class.tenant, class.deadline
			c.path = strings.ReplaceAll(class.path, "%d", strconv.Itoa(c.id))
		},
	}
}

func TestHealthyCallsSucceedInRandomMixes(t *testing.T) {
	for seed := range 40 * *seedCount {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			random := rand.New(rand.NewPCG(seed, 5))
			classes := drawMix(random)
			mix := newMix(random, classes)
			require.Zero(t, mix.run(t, plainClient, seed).lost, "with net/http")
			stats := mix.run(t, libraries[0], seed)
			assert.Zero(t, stats.lost, "%v at %.0f calls a second of %+v", stats, mix.rate, classes)
		})
	}
}
