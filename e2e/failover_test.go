package e2e_test

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

var (
	replicas  = idem.WithReplicas(urlA, urlB, urlC)
	fallbacks = idem.WithFallbacks(urlA, urlB, urlC)
)

func TestOutageOfOneOrigin(t *testing.T) {
	t.Parallel()
	const defaultStart, outageDuration, testDuration = 5 * time.Second, 20 * time.Second, 42 * time.Second
	for _, tc := range []struct {
		name, method string
		group        idem.Option
		contract     keys.Contract
		fault        idemtest.Fault // passThrough for the cases that refuse connections
		outageStart  time.Duration
	}{
		{"connection refused, keyed writes", "POST", replicas, keyed, passThrough, defaultStart},
		{"connection refused, unkeyed writes", "POST", fallbacks, unkeyed, passThrough, defaultStart},
		{"status 503, keyed writes", "POST", replicas, keyed, newRetryAfterFault(503, "120"), defaultStart},
		{"unresponsive, keyed writes", "POST", replicas, keyed, stallForever, defaultStart},
		{"unresponsive from the start, reads", "GET", fallbacks, unkeyed, stallForever, 0},
	} {
		runWithFakeClock(t, tc.name, func(t *testing.T) {
			start, refusesDials := time.Now(), strings.HasPrefix(tc.name, "connection refused")
			api := idemtest.NewAPI(respondAfter(20 * time.Millisecond))
			server := startOrigins(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if now := time.Since(start); now >= tc.outageStart && now < tc.outageStart+outageDuration {
					idemtest.Always(tc.fault).Handler(api).ServeHTTP(w, r)
				} else {
					api.ServeHTTP(w, r)
				}
			}), api, api)
			client := server.newClientWithDefaults(tc.contract, tc.group)

			var calls sync.WaitGroup
			var failedCount, lastFailoverTime atomic.Int64
			var callCount, dialsBeforeOutage, dialsDuringOutage int64
			for now := time.Duration(0); now < testDuration; now = time.Since(start) {
				switch now {
				case tc.outageStart:
					synctest.Wait()
					dialsBeforeOutage = server.dialCounter("a.test").Load()
					server.refusedHosts.Store("a.test", refusesDials)
				case tc.outageStart + 10*time.Second:
					assert.True(t, idem.Snapshot(client.Transport)["a.test"].Down)
				case tc.outageStart + outageDuration:
					dialsDuringOutage = server.dialCounter("a.test").Load() - dialsBeforeOutage
					server.refusedHosts.Store("a.test", false)
				}
				callCount++
				calls.Go(func() {
					result := doRequest(client, newRequest(newTimeoutContext(t, 2*time.Second), tc.method, urlA, strings.NewReader("payload")))
					if result.Outcome != idem.Applied {
						failedCount.Add(1)
					} else if result.Origin != urlA {
						assert.Equal(t, urlB, result.Origin)
						lastFailoverTime.Store(int64(now))
					}
				})
				time.Sleep(5 * time.Millisecond)
			}
			calls.Wait()

			failbackDelay := time.Duration(lastFailoverTime.Load()) - (tc.outageStart + outageDuration)
			t.Logf("%.2f%% of calls dialed the failed origin; failback took %v", float64(dialsDuringOutage)/40, failbackDelay)
			assert.Zero(t, failedCount.Load())
			assert.LessOrEqual(t, dialsDuringOutage, int64(120), "3% of the calls")
			assert.Less(t, failbackDelay, 15*time.Second)
			assert.False(t, idem.Snapshot(client.Transport)["a.test"].Down)
			if tc.method == "POST" {
				assert.EqualValues(t, callCount, api.Effects())
			}
		})
	}
}

func TestFailoverEligibility(t *testing.T) {
	onlyA, paypalAtB := idem.KeysHonoredBy("a.test"), keys.Custom(keys.API{Hosts: []string{"b.test", "c.test"}, Header: "Paypal-Request-Id"})
	const refused, indeterminate = true, false
	for _, tc := range []struct {
		name      string
		group     idem.Option
		contract  keys.Contract
		method    string
		option    idem.Option
		refused   bool
		failsOver bool
	}{
		{"indeterminate keyed write", replicas, keyed, "POST", idem.Option{}, indeterminate, true},
		{"indeterminate named write", replicas, keyed, "POST", idem.WithOperation("pay"), indeterminate, true},
		{"indeterminate PUT", replicas, unkeyed, "PUT", idem.Option{}, indeterminate, true},
		{"two compatible contracts", replicas, keys.Join(onlyA, idem.KeysHonoredBy("b.test")), "POST", idem.Option{}, indeterminate, true},
		{"indeterminate unkeyed write", replicas, unkeyed, "POST", idem.Option{}, indeterminate, false},
		{"replica outside the contract", replicas, onlyA, "POST", idem.Option{}, indeterminate, false},
		{"replica with another header", replicas, keys.Join(onlyA, paypalAtB), "POST", idem.Option{}, indeterminate, false},
		{"caller-supplied key, replica outside the contract", replicas, onlyA, "POST", idem.WithKey("k"), refused, false},

		{"read", fallbacks, keyed, "GET", idem.WithOperation("pay"), indeterminate, true},
		{"read-only POST", fallbacks, keyed, "POST", idem.WithReadOnly(), indeterminate, true},
		{"unsent keyed write", fallbacks, keyed, "POST", idem.Option{}, refused, true},
		{"unsent unkeyed write", fallbacks, unkeyed, "POST", idem.Option{}, refused, true},
		{"indeterminate keyed write", fallbacks, keyed, "POST", idem.Option{}, indeterminate, false},
		{"indeterminate PUT", fallbacks, unkeyed, "PUT", idem.Option{}, indeterminate, false},
		{"named write", fallbacks, keyed, "POST", idem.WithOperation("pay"), refused, false},
		{"caller-supplied key", fallbacks, keyed, "POST", idem.WithKey("k"), refused, false},
		{"a key in the body", fallbacks, unkeyed, "POST", idem.WithSafeToRepeat(), refused, false},
	} {
		runWithFakeClock(t, tc.name, func(t *testing.T) {
			server := startOrigins(t, injectAlways(dropResponse))
			server.refusedHosts.Store("a.test", tc.refused)
			client := server.newClient(tc.contract, tc.group)
			for range 5 { // later calls run after the origin is marked as failing
				earlierHosts := server.hostSequence()
				result := doRequest(client, newRequest(idem.NewContext(newTimeoutContext(t, time.Second), tc.option), tc.method, urlA, strings.NewReader("payload")))
				hosts := strings.TrimPrefix(server.hostSequence(), earlierHosts)
				switch {
				case tc.failsOver:
					result.requireBody(t, []byte("payload"))
					assert.Equal(t, urlB, result.Origin)
				case tc.refused || strings.Contains(hosts, "a"):
					require.Error(t, result.err)
					assert.Empty(t, strings.Trim(hosts, "a"))
					assert.Equal(t, urlA, result.Origin)
				}
			}
			if sentKeys := server.headerValues(keyHeader); tc.failsOver && !tc.refused {
				assert.Equal(t, sentKeys[0], sentKeys[1])
			}
		})
	}
}

// Under random faults, a write is applied at most once across all origins, and the reported
// outcome matches the effect count.
func TestFailoverAppliesWriteAtMostOnce(t *testing.T) {
	t.Parallel()
	faults := []idemtest.Fault{dropResponse, serviceUnavailable, idemtest.LoseRequest(), idemtest.StatusAfterEffect(504), idemtest.Stall(3 * time.Second),
		idemtest.Status(429), idemtest.CutBody(3), newRedirectFault(307, "/again"), newRedirectFault(307, urlA), newRedirectFault(307, urlB)}
	const seedCount = 300
	var failoverCount int
	for seed := range uint64(seedCount) {
		synctest.Test(t, func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 13))
			var mu sync.Mutex
			effects := map[string]int{}
			recordEffect := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				id, _ := io.ReadAll(r.Body)
				mu.Lock()
				defer mu.Unlock()
				effects[string(id)]++
				_, _ = w.Write(id)
			})
			sharesKeyStore, group := random.IntN(2) == 0, fallbacks
			apis := []http.Handler{idemtest.NewAPI(recordEffect), idemtest.NewAPI(recordEffect), idemtest.NewAPI(recordEffect)}
			if sharesKeyStore {
				apis[1], apis[2], group = apis[0], apis[0], replicas
			}
			for i, api := range apis {
				apis[i] = idemtest.Random(seed+uint64(i)<<32, random.Float64(), faults...).Handler(api)
			}
			server := startOrigins(t, apis...)
			client := server.newClient([]keys.Contract{keyed, keyed, unkeyed}[random.IntN(3)], group)

			for callIndex := range 8 {
				server.refusedHosts.Store(string(rune('a'+random.IntN(3)))+".test", random.IntN(2) == 0)
				id := fmt.Sprint("charge ", callIndex)
				result := doRequest(client, newRequest(newTimeoutContext(t, time.Minute), "POST", urlA, strings.NewReader(id)))
				synctest.Sleep(5 * time.Second)
				mu.Lock()
				effectCount := effects[id]
				mu.Unlock()
				require.LessOrEqual(t, effectCount, 1, "seed %d, %s: %s", seed, id, server.hostSequence())
				if result.Outcome != idem.Unknown {
					require.Equal(t, result.Outcome == idem.Applied, effectCount == 1, "seed %d, %s", seed, id)
				}
				if result.Origin != urlA {
					failoverCount++
				}
			}
		})
	}
	assert.Greater(t, failoverCount, seedCount)
}

func TestFailover(t *testing.T) {
	runWithFakeClock(t, "tries the origins in order, starting from any of them", func(t *testing.T) {
		server := startOrigins(t, injectAlways(serviceUnavailable), injectAlways(serviceUnavailable), injectFaults(serviceUnavailable))
		doGet(t.Context(), server.newClient(unkeyed, replicas), urlC).requireStatus(t, 200, idem.Applied)
		assert.Equal(t, "cabc", server.hostSequence()[:3]+server.hostSequence()[len(server.hostSequence())-1:])
	})
	runWithFakeClock(t, "never downgrades from https to http", func(t *testing.T) {
		server := startOrigins(t, injectAlways(serviceUnavailable))
		client := server.newClient(unkeyed, idem.WithReplicas("https://a.test", urlB, "https://c.test"))
		result := doGet(t.Context(), client, "https://a.test", "Authorization", "Bearer secret")
		assert.Equal(t, "https://c.test", result.Origin)
		assert.Equal(t, "ac", server.hostSequence())
		assert.Equal(t, []string{"Bearer secret", "Bearer secret"}, server.headerValues("Authorization"))
	})
	runWithFakeClock(t, "a 429 fails over without marking the origin as failed", func(t *testing.T) {
		server := startOrigins(t, injectAlways(newRetryAfterFault(429, "20")))
		client := server.newClient(unkeyed, replicas)
		for range 5 {
			assert.Less(t, doPost(t.Context(), client, urlA).elapsed, time.Second)
		}
		assert.Equal(t, "ababababab", server.hostSequence())
	})
	runWithFakeClock(t, "an origin is skipped during its Retry-After delay", func(t *testing.T) {
		server := startOrigins(t, injectAlways(newRetryAfterFault(503, "120")), injectFaults(serviceUnavailable, serviceUnavailable))
		doGet(t.Context(), server.newClient(unkeyed, idem.WithReplicas(urlA, urlB)), urlA).requireStatus(t, 200, idem.Applied)
		assert.Equal(t, "abbb", server.hostSequence())
	})
	runWithFakeClock(t, "a single-attempt call goes to a healthy origin", func(t *testing.T) {
		server := startOrigins(t, injectAlways(serviceUnavailable))
		client := server.newClient(unkeyed, replicas, idem.WithMaxAttempts(1))
		for range 5 {
			doPost(t.Context(), client, urlA)
		}
		assert.Equal(t, "aaabb", server.hostSequence())
	})
	runWithFakeClock(t, "only the failing route fails over", func(t *testing.T) {
		mux := http.NewServeMux()
		mux.Handle("/good", echoHandler)
		mux.Handle("/bad", injectAlways(serviceUnavailable))
		server := startOrigins(t, mux)
		client := server.newClient(unkeyed, replicas)
		for range 50 {
			assert.Equal(t, urlA, doGet(t.Context(), client, urlA+"/good").Origin)
			result := doGet(t.Context(), client, urlA+"/bad")
			result.requireStatus(t, 200, idem.Applied)
			assert.Less(t, result.elapsed, time.Second)
		}
	})
	runWithFakeClock(t, "queued calls go to the first origin that recovers", func(t *testing.T) {
		server := startOrigins(t)
		server.refusedHosts.Store("a.test", true)
		server.refusedHosts.Store("b.test", true)
		time.AfterFunc(5*time.Second, func() { server.refusedHosts.Store("b.test", false) })
		client := server.newClientWithDefaults(unkeyed, idem.WithFallbacks(urlA, urlB))
		var calls sync.WaitGroup
		for range 200 {
			calls.Go(func() {
				assert.Equal(t, idem.Applied, doPost(newTimeoutContext(t, 25*time.Second), client, urlA).Outcome)
			})
			time.Sleep(10 * time.Millisecond)
		}
		calls.Wait()
	})
	runWithFakeClock(t, "one slow call does not mark an origin as unresponsive", func(t *testing.T) {
		server := startOrigins(t, respondAfter(8*time.Second), respondAfter(8*time.Second), respondAfter(8*time.Second))
		client := server.newClient(unkeyed, replicas)
		for range 5 {
			assert.Equal(t, 8*time.Second, doGet(t.Context(), client, urlA).elapsed)
		}
		assert.Equal(t, "aaaaa", server.hostSequence())
	})
	runWithFakeClock(t, "a burst of calls to slow origins succeeds", func(t *testing.T) {
		server := startOrigins(t, respondAfter(8*time.Second), respondAfter(8*time.Second), respondAfter(8*time.Second))
		client := server.newClient(keyed, replicas)
		assert.Equal(t, map[idem.Outcome]int{idem.Applied: 20}, postBurstTo(t, client, urlA, 20, 10*time.Second))
		previousCount := server.requestCount()
		assert.Equal(t, map[idem.Outcome]int{idem.Applied: 20}, postBurstTo(t, client, urlA, 20, 10*time.Second))
		assert.Equal(t, previousCount+20, server.requestCount(), "no extra requests once the latency is measured")
	})
	runWithFakeClock(t, "a keyed write is hedged at another replica", func(t *testing.T) {
		server := startOrigins(t, injectAlways(stallForever))
		result := doPost(t.Context(), server.newClient(keyed, replicas), urlA)
		result.requireStatus(t, 200, idem.Applied)
		assert.Equal(t, urlB, result.Origin)
		assert.Equal(t, 30*time.Second, result.elapsed)
	})
	runWithFakeClock(t, "a hedge prefers another origin", func(t *testing.T) {
		server := startOrigins(t, respondAfter(200*time.Millisecond))
		result := doGet(t.Context(), server.newClient(unkeyed, fallbacks, idem.WithHedging(50*time.Millisecond)), urlA)
		assert.Equal(t, urlB, result.Origin)
		assert.Equal(t, 50*time.Millisecond, result.elapsed)
	})
	runWithFakeClock(t, "a relative redirect resolves against the responding origin", func(t *testing.T) {
		server := startOrigins(t, echoHandler, injectFaults(newRedirectFault(303, "/orders/1")))
		server.refusedHosts.Store("a.test", true)
		client := server.newClient(keyed, fallbacks)
		client.CheckRedirect = func(*http.Request, []*http.Request) error { server.refusedHosts.Clear(); return nil }
		assert.Equal(t, urlB, doPost(t.Context(), client, urlA).Origin)
		assert.Equal(t, "bb", server.hostSequence())
	})
	t.Run("an invalid certificate fails over, and is permanent if every origin has one", func(t *testing.T) {
		invalidCertServer, validCertServer := startServer(t, http2, echoHandler), startServer(t, http2, echoHandler)
		invalidCertURL := strings.Replace(invalidCertServer.URL, "127.0.0.1", "localhost", 1)
		result := doPost(t.Context(), validCertServer.newClient(unkeyed, idem.WithFallbacks(invalidCertURL, validCertServer.URL)), invalidCertURL)
		result.requireStatus(t, 200, idem.Applied)
		result = doPost(t.Context(), validCertServer.newClient(unkeyed, idem.WithFallbacks(invalidCertURL, strings.Replace(validCertServer.URL, "127.0.0.1", "localhost", 1))), invalidCertURL)
		result.requireError(t, idem.NotApplied)
		assert.Equal(t, 2, result.Attempts)
		assert.Equal(t, idem.ReasonPermanent, result.Reason)
	})
}
