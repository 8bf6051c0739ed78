package e2e_test

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

// A stubTransport is a base transport with a configurable status for each path or Authorization value.
type stubTransport struct {
	statuses     sync.Map // path or Authorization value to status code; 0 blocks for an hour
	requestCount atomic.Int64
	extraLatency time.Duration // added to the 20 ms latency of each response
}

func (s *stubTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	s.requestCount.Add(1)
	resp := &http.Response{StatusCode: http.StatusOK, Body: http.NoBody, Header: http.Header{}}
	for _, key := range []string{r.URL.Path, r.Header.Get("Authorization")} {
		if status, ok := s.statuses.Load(key); ok {
			resp.StatusCode = status.(int)
		}
	}
	latency := 20*time.Millisecond + s.extraLatency
	switch resp.StatusCode {
	case 0:
		latency = time.Hour
	case http.StatusTooManyRequests:
		resp.Header.Set("Retry-After", "2")
	}
	select {
	case <-time.After(latency):
		return resp, nil
	case <-r.Context().Done():
		return nil, r.Context().Err()
	}
}

// newClientWithOpenCircuit returns a client whose circuit breaker for apiURL has been opened by
// 30 responses with status 503.
func newClientWithOpenCircuit(t *testing.T, opts ...idem.Option) (*http.Client, *stubTransport) {
	server := new(stubTransport)
	server.statuses.Store("/charges", 503)
	client := idem.NewClient(unkeyed, append(opts, idem.WithBase(server))...)
	for range 30 {
		doPost(t.Context(), client, apiURL).requireStatus(t, 503, idem.Unknown)
	}
	server.requestCount.Store(0)
	return client, server
}

func TestOpenCircuit(t *testing.T) {
	runWithFakeClock(t, "queues unkeyed writes, which succeed after recovery", func(t *testing.T) {
		client, server := newClientWithOpenCircuit(t)
		time.AfterFunc(time.Second, server.statuses.Clear)
		assert.Equal(t, map[idem.Outcome]int{idem.Applied: 40}, postBurst(t, client, 40, time.Minute))
		assert.EqualValues(t, 40, server.requestCount.Load())
	})
	runWithFakeClock(t, "fails a queued call before its deadline without sending it", func(t *testing.T) {
		client, server := newClientWithOpenCircuit(t)
		results := make([]callResult, 50)
		var calls sync.WaitGroup
		for i := range results {
			calls.Go(func() { results[i] = doPost(newTimeoutContext(t, 200*time.Millisecond), client, apiURL) })
		}
		calls.Wait()
		unsent := slices.DeleteFunc(results, func(result callResult) bool { return result.Attempts > 0 })
		assert.Len(t, unsent, 50-int(server.requestCount.Load()))
		assert.Greater(t, len(unsent), 30)
		for _, result := range unsent {
			result.requireError(t, idem.NotApplied)
			require.ErrorIs(t, result.err, idem.ErrHostDown)
			require.ErrorContains(t, result.err, "status 503")
			assert.Less(t, result.elapsed, 200*time.Millisecond)
		}
	})
	runWithFakeClock(t, "does not delay other routes, tenants or exempt calls", func(t *testing.T) {
		client, _ := newClientWithOpenCircuit(t)
		for _, result := range []callResult{
			doPost(t.Context(), client, apiURL+"/other"),
			doPost(t.Context(), client, apiURL, "Authorization", "another tenant"),
			doPost(idem.NewContext(t.Context(), idem.WithMaxAttempts(1)), client, apiURL),
			doPost(idem.NewContext(t.Context(), idem.WithoutBudget()), client, apiURL),
		} {
			assert.Equal(t, 20*time.Millisecond, result.elapsed)
		}
	})
	runWithFakeClock(t, "runs hooks again after a long queue delay", func(t *testing.T) {
		var signedAt time.Time
		client, _ := newClientWithOpenCircuit(t, newHookFromAttempt(1, func(r *http.Request) {
			signedAt = time.Now()
			r.Header.Set("Authorization", "token")
		}))
		result := doPost(t.Context(), client, apiURL)
		assert.Greater(t, result.elapsed, time.Second)
		assert.Equal(t, 20*time.Millisecond, time.Since(signedAt))
	})
}

func TestThrottleKey(t *testing.T) {
	newLimitedClient := func(t *testing.T, opts ...idem.Option) *http.Client {
		server := new(stubTransport)
		server.statuses.Store("/charges", 429)
		client := idem.NewClient(keyed, append(opts, idem.WithBase(server))...)
		doPost(newTimeoutContext(t, time.Second), client, apiURL).requireStatus(t, 429, idem.NotApplied)
		server.statuses.Clear()
		return client
	}
	runWithFakeClock(t, "without a throttle key, a 429 delays no other call", func(t *testing.T) {
		assert.Equal(t, 20*time.Millisecond, doPost(t.Context(), newLimitedClient(t), apiURL).elapsed)
	})
	runWithFakeClock(t, "delays the calls with that key on any route, and no others", func(t *testing.T) {
		client := newLimitedClient(t, idem.WithThrottleKey("a"))
		assert.Equal(t, 20*time.Millisecond, doPost(idem.NewContext(t.Context(), idem.WithThrottleKey("b")), client, apiURL).elapsed)
		assert.Equal(t, 20*time.Millisecond, doPost(t.Context(), client, urlB).elapsed)
		result := doGet(t.Context(), client, apiURL+"/other")
		assert.Equal(t, 1, result.Attempts)
		assertBetween(t, result.elapsed, 2*time.Second, 3*time.Second)
	})
	runWithFakeClock(t, "sends a call whose deadline is shorter than the delay", func(t *testing.T) {
		client := newLimitedClient(t, idem.WithThrottleKey("a"))
		doPost(newTimeoutContext(t, time.Second), client, apiURL).requireStatus(t, 200, idem.Applied)
		assert.Equal(t, 20*time.Millisecond, doPost(idem.NewContext(t.Context(), idem.WithFailFast()), client, apiURL).elapsed)
	})
}

func TestRateLimitDelays(t *testing.T) {
	for _, status := range []int{429, 529} {
		runWithFakeClock(t, fmt.Sprint(status, " is limited by time, not by attempt count"), func(t *testing.T) {
			server := startInMemoryServer(t, injectAlways(newRetryAfterFault(status, "10")))
			result := doPost(t.Context(), server.newClientWithDefaults(unkeyed), server.URL)
			result.requireStatus(t, status, idem.NotApplied)
			assertBetween(t, result.elapsed, 4*time.Minute+45*time.Second, 5*time.Minute)
			assert.Greater(t, result.Attempts, 10)
			assert.Equal(t, 3, doPost(t.Context(), server.newClientWithDefaults(unkeyed, idem.WithMaxAttempts(3)), server.URL).Attempts)
			assert.Equal(t, 10, doPost(t.Context(), server.newClient(unkeyed), server.URL).Attempts, "with a custom backoff")
		})
	}
	runWithFakeClock(t, "a Retry-After of over 2 minutes requires WithMaxWait", func(t *testing.T) {
		server := startInMemoryServer(t, injectFaults(newRetryAfterFault(429, "120"), passThrough, newRetryAfterFault(429, "121"), newRetryAfterFault(429, "600")))
		assertBetween(t, doPost(t.Context(), server.newClientWithDefaults(keyed), server.URL).elapsed, 120*time.Second, 122*time.Second)
		assert.Zero(t, doPost(t.Context(), server.newClientWithDefaults(keyed), server.URL).elapsed)
		assertBetween(t, doPost(t.Context(), server.newClientWithDefaults(keyed, idem.WithMaxWait(time.Hour)), server.URL).elapsed, 600*time.Second, 602*time.Second)
	})
	for _, status := range []int{429, 503} {
		runWithFakeClock(t, fmt.Sprint("the Retry-After delay of a ", status, " is always followed by a retry"), func(t *testing.T) {
			faults := idemtest.Always(newRetryAfterFault(status, "50"))
			client := idem.NewClient(keyed, idem.WithBudget(1, time.Hour), idem.WithMaxAttempts(2), idem.WithBase(idemtest.Always(idemtest.Stall(time.Second)).Transport(faults.Transport(nil))))
			var wg sync.WaitGroup
			for range 100 {
				wg.Go(func() { assert.Equal(t, 2, doPost(t.Context(), client, apiURL).Attempts) })
			}
			wg.Wait()
		})
	}
}

func TestTimeoutsAreFailures(t *testing.T) {
	for name, newContext := range map[string]func(*testing.T) context.Context{
		"a deadline": func(t *testing.T) context.Context { return newTimeoutContext(t, 100*time.Millisecond) },
		"an attempt timeout": func(t *testing.T) context.Context {
			return idem.NewContext(t.Context(), idem.WithAttemptTimeout(100*time.Millisecond))
		},
	} {
		runWithFakeClock(t, name, func(t *testing.T) {
			server := new(stubTransport)
			server.statuses.Store("/charges", 0)
			client := idem.NewClient(unkeyed, idem.WithFailFast(), idem.WithBase(server))
			for range 20 {
				require.ErrorIs(t, doPost(newContext(t), client, apiURL).err, context.DeadlineExceeded)
			}
			require.ErrorIs(t, doPost(newContext(t), client, apiURL).err, idem.ErrHostDown)
		})
	}
	for name, opt := range map[string]idem.Option{"by default": {}, "with WithFailFast": idem.WithFailFast()} {
		runWithFakeClock(t, "very short deadlines and cancellations do not open the circuit, "+name, func(t *testing.T) {
			client := idem.NewClient(keyed, opt, idem.WithBase(new(stubTransport)))
			for range 10 {
				for range 30 {
					doPost(newTimeoutContext(t, time.Millisecond), client, apiURL)
					ctx, cancel := context.WithCancel(t.Context())
					time.AfterFunc(time.Millisecond, cancel)
					doPost(ctx, client, apiURL)
				}
				result := doPost(newTimeoutContext(t, time.Second), client, apiURL)
				result.requireStatus(t, 200, idem.Applied)
				assert.Equal(t, 20*time.Millisecond, result.elapsed)
			}
		})
	}
}

// postBurst sends callCount concurrent POSTs to apiURL and returns the count of each outcome.
func postBurst(t *testing.T, client *http.Client, callCount int, timeout time.Duration) map[idem.Outcome]int {
	return postBurstTo(t, client, apiURL, callCount, timeout)
}

func postBurstTo(t *testing.T, client *http.Client, url string, callCount int, timeout time.Duration) map[idem.Outcome]int {
	outcomes := make([]idem.Outcome, callCount)
	var wg sync.WaitGroup
	for i := range callCount {
		wg.Go(func() { outcomes[i] = doPost(newTimeoutContext(t, timeout), client, url).Outcome })
	}
	wg.Wait()
	counts := map[idem.Outcome]int{}
	for _, outcome := range outcomes {
		counts[outcome]++
	}
	return counts
}

func TestExpiredFailuresDoNotThrottle(t *testing.T) {
	for name, status := range map[string]int{"errors": 503, "timeouts": 0, "rate limit": 429} {
		runWithFakeClock(t, name, func(t *testing.T) {
			server := &stubTransport{extraLatency: 2 * time.Second}
			server.statuses.Store("/charges", status)
			client := idem.NewClient(unkeyed, idem.WithBase(server))
			postBurst(t, client, 5, 3*time.Second)
			server.statuses.Clear()
			time.Sleep(20 * time.Second)
			assert.Equal(t, map[idem.Outcome]int{idem.Applied: 200}, postBurst(t, client, 200, 5*time.Second))
		})
	}
}

func TestQueuedCallsMeetDeadlineUnderHighLatency(t *testing.T) {
	for name, status := range map[string]int{"errors": 503, "timeouts": 0} {
		runWithFakeClock(t, name, func(t *testing.T) {
			server := &stubTransport{extraLatency: 3 * time.Second}
			server.statuses.Store("/charges", status)
			client := idem.NewClient(unkeyed, idem.WithBase(server))
			postBurst(t, client, 5, 10*time.Second)
			server.statuses.Clear()
			assert.Equal(t, map[idem.Outcome]int{idem.Applied: 200}, postBurst(t, client, 200, 10*time.Second))
		})
	}
}

func TestCustomPolicyUnderThrottling(t *testing.T) {
	runWithFakeClock(t, "a custom backoff limits the wait for a retry token or a probe", func(t *testing.T) {
		client, _ := newClientWithOpenCircuit(t)
		result := doRequest(client, newRequest(idem.NewContext(t.Context(), shortBackoff, idem.WithSafeToRepeat()), "POST", apiURL, nil))
		assert.Equal(t, 10, result.Attempts)
		assert.LessOrEqual(t, result.elapsed, 10*25*time.Millisecond)
	})
	runWithFakeClock(t, "a call with WithMaxWait(0) is sent", func(t *testing.T) {
		client, _ := newClientWithOpenCircuit(t)
		doPost(idem.NewContext(t.Context(), idem.WithMaxWait(0)), client, apiURL).requireStatus(t, 503, idem.Unknown)
	})
	runWithFakeClock(t, "the GET after a redirected write is sent", func(t *testing.T) {
		mux := http.NewServeMux()
		mux.Handle("/", injectAlways(newRedirectFault(303, "/result")))
		mux.Handle("/result", injectAlways(serviceUnavailable))
		server := startInMemoryServer(t, mux)
		client := server.newClientWithDefaults(unkeyed)
		for range 10 {
			doPost(newTimeoutContext(t, 50*time.Millisecond), client, apiURL).requireStatus(t, 503, idem.Unknown)
		}
	})
	runWithFakeClock(t, "fail-fast calls can use the initial retry tokens", func(t *testing.T) {
		faults := idemtest.Script(slices.Repeat([]idemtest.Fault{serviceUnavailable}, 10)...)
		client := idem.NewClient(keyed, idem.WithFailFast(), idem.WithBase(faults.Transport(new(stubTransport))))
		assert.Equal(t, map[idem.Outcome]int{idem.Applied: 10}, postBurst(t, client, 10, time.Minute))
	})
}

func TestRetryBudget(t *testing.T) {
	runWithFakeClock(t, "a failed host does not starve other hosts", func(t *testing.T) {
		var downHostCount, flakyHostCount atomic.Int64
		client := idem.NewClient(keyed, withStubBase(func(r *http.Request) int {
			if r.URL.Host != "flaky.test" {
				downHostCount.Add(1)
			} else if flakyHostCount.Add(1) > 1 {
				return 200
			}
			return 503
		}))
		var wg sync.WaitGroup
		for i := range 1000 {
			wg.Go(func() {
				result := doPost(newTimeoutContext(t, 10*time.Second), client, []string{"http://dead.test", "http://DEAD.test:80"}[i%2])
				assert.Less(t, result.elapsed, 10*time.Second)
				if result.Attempts == 0 {
					assert.ErrorIs(t, result.err, idem.ErrHostDown)
					return
				}
				assert.Equal(t, 503, result.status, "the last response, before the deadline")
			})
		}
		time.Sleep(time.Second)
		result := doPost(t.Context(), client, "http://flaky.test")
		result.requireStatus(t, 200, idem.Applied)
		assert.Less(t, result.elapsed, 100*time.Millisecond)

		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Second, cancel)
		result = doPost(ctx, client, "http://dead.test")
		require.ErrorIs(t, result.err, context.Canceled)
		assert.Equal(t, time.Second, result.elapsed)

		wg.Wait()
		assert.Less(t, downHostCount.Load(), int64(1100))
	})
	runWithFakeClock(t, "earlier successes pay for retries", func(t *testing.T) {
		requestCount := 0
		client := idem.NewClient(keyed, withStubBase(func(*http.Request) int {
			requestCount++
			if requestCount > 100 && requestCount <= 104 {
				return 503
			}
			return 200
		}))
		for range 100 {
			doPost(t.Context(), client, apiURL)
		}
		result := doPost(t.Context(), client, apiURL)
		assert.Equal(t, 5, result.Attempts)
		assert.Less(t, result.elapsed, 3*time.Second)
	})
	runWithFakeClock(t, "a 429 counts as an attempt without the default budget", func(t *testing.T) {
		for _, option := range []idem.Option{idem.WithBudget(5, time.Second), idem.WithoutBudget(), idem.WithFailFast()} {
			client := startOrigins(t, injectAlways(newRetryAfterFault(429, "1"))).newClientWithDefaults(keyed, option)
			assert.Equal(t, 10, doPost(t.Context(), client, urlA).Attempts)
		}
	})
	runWithFakeClock(t, "failover to a healthy origin needs no token", func(t *testing.T) {
		client := startOrigins(t, injectAlways(serviceUnavailable), respondAfter(2*time.Second)).newClientWithDefaults(keyed, idem.WithReplicas(urlA, urlB))
		release := make(chan struct{}) // closed once every call has chosen the first origin
		time.AfterFunc(time.Millisecond, func() { close(release) })
		ctx := idem.NewContext(newTimeoutContext(t, 3*time.Second), newRequestHook(func(*http.Request) { <-release }))
		var calls sync.WaitGroup
		for range 20 {
			calls.Go(func() { assert.Equal(t, 201, doPost(ctx, client, urlA).status) })
		}
		calls.Wait()
	})
	runWithFakeClock(t, "queue time counts toward the maximum wait", func(t *testing.T) {
		client := idem.NewClient(keyed, idem.WithBudget(1, time.Hour), withStubBase(func(*http.Request) int { return 503 }))
		result := doPost(t.Context(), client, apiURL)
		assert.Equal(t, 2, result.Attempts)
		assert.Equal(t, time.Minute, result.elapsed)
		assert.Equal(t, 10, doPost(idem.NewContext(t.Context(), idem.WithoutBudget()), client, apiURL).Attempts)
	})
}

func TestFailFast(t *testing.T) {
	runWithFakeClock(t, "sheds load until a probe succeeds", func(t *testing.T) {
		var requestCount, status atomic.Int64
		status.Store(503)
		client := idem.NewClient(keyed, idem.WithFailFast(), idem.WithMaxAttempts(1), withStubBase(func(*http.Request) int {
			requestCount.Add(1)
			return int(status.Load())
		}))
		for range 20 {
			doPost(t.Context(), client, apiURL).requireStatus(t, 503, idem.Unknown)
		}
		result := doPost(t.Context(), client, apiURL)
		result.requireError(t, idem.NotApplied)
		require.ErrorIs(t, result.err, idem.ErrHostDown)
		assert.Zero(t, result.Attempts)
		doPost(t.Context(), client, "http://other.test").requireStatus(t, 503, idem.Unknown)

		for range 1000 {
			time.Sleep(10 * time.Millisecond)
			doPost(t.Context(), client, apiURL)
		}
		assert.EqualValues(t, 21+40, requestCount.Load())

		status.Store(200)
		time.Sleep(250 * time.Millisecond)
		for range 5 {
			doPost(t.Context(), client, apiURL).requireStatus(t, 200, idem.Applied)
		}
	})
	runWithFakeClock(t, "does not queue", func(t *testing.T) {
		client := idem.NewClient(keyed, idem.WithFailFast(), idem.WithBudget(1, time.Hour), withStubBase(func(*http.Request) int { return 503 }))
		assert.Less(t, doPost(t.Context(), client, apiURL).elapsed, time.Second)
	})
}
