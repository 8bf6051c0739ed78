package e2e_test

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/http"
	"slices"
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
)

func TestSlowKeyedWriteIsHedged(t *testing.T) {
	runWithFakeClock(t, "at growing intervals, and is not canceled", func(t *testing.T) {
		server := startInMemoryServer(t, respondAfter(5*time.Minute))
		result := doPost(t.Context(), server.newClientWithDefaults(keyed), server.URL)
		result.requireStatus(t, 201, idem.Applied)
		assert.Equal(t, 5*time.Minute, result.elapsed)
		assert.Equal(t, []time.Duration{30 * time.Second, time.Minute, 2 * time.Minute}, server.requestIntervals())
	})
	for name, body := range map[string]func(*testing.T) io.Reader{
		"none":     func(*testing.T) io.Reader { return nil },
		"memory":   func(*testing.T) io.Reader { return strings.NewReader("payload") },
		"file":     func(t *testing.T) io.Reader { return createTempFile(t, []byte("payload")) },
		"one-shot": func(*testing.T) io.Reader { return &closeCountingBody{Reader: strings.NewReader("payload")} },
	} {
		runWithFakeClock(t, "the hedged request wins over a stalled one, also with a deadline: "+name, func(t *testing.T) {
			api := idemtest.NewAPI(echoHandler)
			server := startInMemoryServer(t, idemtest.Script(stallForever).Handler(api))
			result := doRequest(server.newClientWithDefaults(keyed), newRequest(newTimeoutContext(t, time.Hour), "POST", server.URL, body(t)))
			result.requireStatus(t, 200, idem.Applied)
			assert.Equal(t, 30*time.Second, result.elapsed)
			assert.Equal(t, idem.Report{Key: server.requireSameKey(t, 2), Attempts: 2, Outcome: idem.Applied, Replayed: true}, summarizeReport(result.Report))
			assert.Equal(t, 1, api.Effects())
		})
	}
	runWithFakeClock(t, "a stalled upload is hedged", func(t *testing.T) {
		data := generateBytes(1, 1<<20)
		for _, body := range []io.Reader{bytes.NewReader(data), createTempFile(t, data), &closeCountingBody{Reader: bytes.NewReader(data)}} {
			server := startInMemoryServer(t, injectFaults(idemtest.StallUpload(1000, time.Hour)))
			req := newRequest(t.Context(), "POST", server.URL, body)
			req.ContentLength = int64(len(data))
			result := doRequest(server.newClientWithDefaults(keyed), req)
			result.requireBody(t, data)
			assert.Equal(t, 30*time.Second, result.elapsed)
		}
	})
	runWithFakeClock(t, "a hedged request that is rejected as a duplicate does not win", func(t *testing.T) {
		for method, status := range map[string]int{"PUT": 403, "POST": 422, "PATCH": 409} {
			server := startInMemoryServer(t, serveInSequence(respondAfter(100*time.Second), injectAlways(idemtest.Status(status))))
			doRequest(server.newClientWithDefaults(keyed), newRequest(t.Context(), method, server.URL, nil)).requireStatus(t, 201, idem.Applied)
		}
		server := startInMemoryServer(t, injectFaults(stallForever, idemtest.Status(404)))
		doGet(t.Context(), server.newClientWithDefaults(keyed, idem.WithHedging(time.Second)), server.URL).requireStatus(t, 404, idem.NotApplied)
		server = startInMemoryServer(t, injectFaults(stallForever, idemtest.Status(401), idemtest.Status(400)))
		doPost(t.Context(), server.newClientWithDefaults(keyed), server.URL).requireStatus(t, 400, idem.Unknown)
	})
	runWithFakeClock(t, "a rejection is indeterminate while a hedged request is in flight", func(t *testing.T) {
		delayedFailure := idemtest.Always(idemtest.Stall(40 * time.Second)).Handler(injectAlways(idemtest.Status(401)))
		server := startInMemoryServer(t, serveInSequence(delayedFailure, injectAlways(stallForever)))
		doPost(t.Context(), server.newClientWithDefaults(keyed), server.URL).requireStatus(t, 401, idem.Unknown)
	})
	runWithFakeClock(t, "a panic in a hook propagates to the caller", func(t *testing.T) {
		server := startInMemoryServer(t, injectAlways(stallForever))
		client := server.newClientWithDefaults(keyed, idem.WithBeforeAttempt(func(r *http.Request) error {
			if idem.AttemptNumber(r.Context()) > 1 {
				panic("in a hook")
			}
			return nil
		}))
		assert.PanicsWithValue(t, "in a hook", func() { doPost(t.Context(), client, server.URL) })
	})
}

func TestHedgedRequestLimitPerHost(t *testing.T) {
	const callCount = 300
	measureMaxLatency := func(t *testing.T, server *testServer, interval time.Duration) (maxLatency time.Duration) {
		client, latencies := server.newClientWithDefaults(keyed), make([]time.Duration, callCount)
		var wg sync.WaitGroup
		for i := range callCount {
			time.Sleep(interval)
			wg.Go(func() {
				result := doPost(t.Context(), client, server.URL)
				assert.NoError(t, result.err)
				latencies[i] = result.elapsed
			})
		}
		wg.Wait()
		return slices.Max(latencies)
	}
	runWithFakeClock(t, "one at a time while the server is slow", func(t *testing.T) {
		server := startInMemoryServer(t, respondAfter(70*time.Second))
		assert.Equal(t, 70*time.Second, measureMaxLatency(t, server, time.Second))
		assert.LessOrEqual(t, server.requestCount(), callCount+7)
	})
	runWithFakeClock(t, "one for each call after a hedged request has won", func(t *testing.T) {
		server := startInMemoryServer(t, injectFaults(slices.Repeat([]idemtest.Fault{stallForever}, callCount)...))
		assert.Equal(t, 30*time.Second, measureMaxLatency(t, server, 0))
	})
}

func TestCallWaitsForInProgressWrite(t *testing.T) {
	runWithFakeClock(t, "on the first connection", func(t *testing.T) {
		api := idemtest.NewAPI(respondAfter(100 * time.Second))
		server := startInMemoryServer(t, api)
		result := doPost(t.Context(), server.newClientWithDefaults(keyed), server.URL)
		result.requireStatus(t, 201, idem.Applied)
		assert.Equal(t, 1, api.Effects())
		assert.Equal(t, 100*time.Second, result.elapsed)
	})
	runWithFakeClock(t, "by polling a 409 without Retry-After after a gateway timeout", func(t *testing.T) {
		start := time.Now()
		gateway := idemtest.Always(idemtest.Stall(time.Minute)).Handler(injectAlways(idemtest.Status(504)))
		server := startInMemoryServer(t, serveInSequence(gateway, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			if time.Since(start) < 5*time.Minute {
				w.WriteHeader(http.StatusConflict)
			}
		})))
		doPost(t.Context(), server.newClientWithDefaults(keyed), server.URL).requireStatus(t, 200, idem.Applied)
	})
	runWithFakeClock(t, "for ten minutes, or until the deadline", func(t *testing.T) {
		server := startInMemoryServer(t, injectAlways(newRetryAfterFault(409, "0")))
		result := doPost(t.Context(), server.newClientWithDefaults(keyed), server.URL)
		result.requireStatus(t, 409, idem.Unknown)
		assertBetween(t, result.elapsed, 598*time.Second, 10*time.Minute)
		assert.Less(t, result.Attempts, 700)

		result = doPost(newTimeoutContext(t, 15*time.Minute), server.newClientWithDefaults(keyed), server.URL)
		result.requireStatus(t, 409, idem.Unknown)
		assertBetween(t, result.elapsed, 898*time.Second, 15*time.Minute)

		assert.Equal(t, 1, doPost(t.Context(), server.newClientWithDefaults(keyed, idem.WithMaxAttempts(1)), server.URL).Attempts)
		assertBetween(t, doPost(newTimeoutContext(t, time.Hour), server.newClientWithDefaults(keyed, idem.WithMaxWait(5*time.Second)), server.URL).elapsed, 4*time.Second, 5*time.Second)
	})
	runWithFakeClock(t, "with a backoff if each poll uploads a large body", func(t *testing.T) {
		server := startInMemoryServer(t, injectAlways(newRetryAfterFault(409, "1")))
		result := doRequest(server.newClientWithDefaults(keyed), newRequest(t.Context(), "POST", server.URL, bytes.NewReader(make([]byte, 100<<10))))
		result.requireStatus(t, 409, idem.Unknown)
		assert.Equal(t, 10, result.Attempts)
		assertBetween(t, result.elapsed, 8*time.Minute, 10*time.Minute)
	})
}

func TestEveryResponseInHedgeGroupIsClassified(t *testing.T) {
	runWithFakeClock(t, "the longest Retry-After applies, and retry rules get every response", func(t *testing.T) {
		delayedFailure := idemtest.Always(idemtest.Stall(200 * time.Millisecond)).Handler(injectAlways(serviceUnavailable))
		server := startInMemoryServer(t, serveInSequence(delayedFailure, injectAlways(newRetryAfterFault(429, "30")), echoHandler))
		var statuses []int
		result := doGet(t.Context(), server.newClientWithDefaults(keyed, idem.WithHedging(50*time.Millisecond), idem.WithRetryRule(func(a idem.Attempt) (idem.Decision, error) {
			statuses = append(statuses, a.Response.StatusCode)
			return idem.NoOpinion, nil
		})), server.URL)
		result.requireStatus(t, 200, idem.Applied)
		assert.Equal(t, []int{429, 503, 200}, statuses)
		assertBetween(t, server.requestIntervals()[1], 30*time.Second, 32*time.Second)
	})
	runWithFakeClock(t, "Retry-After delays the next hedged request", func(t *testing.T) {
		delayedFailure := idemtest.Always(idemtest.Stall(50 * time.Second)).Handler(injectAlways(newRetryAfterFault(429, "60")))
		server := startInMemoryServer(t, serveInSequence(injectAlways(stallForever), delayedFailure, echoHandler))
		doPost(t.Context(), server.newClientWithDefaults(keyed), server.URL).requireStatus(t, 200, idem.Applied)
		assert.Equal(t, 110*time.Second, server.requestIntervals()[1])
	})
	runWithFakeClock(t, "an explicit attempt timeout applies to each request", func(t *testing.T) {
		server := startInMemoryServer(t, injectAlways(stallForever))
		result := doGet(t.Context(), server.newClientWithDefaults(keyed, idem.WithHedging(time.Second), idem.WithAttemptTimeout(5*time.Second), idem.WithMaxAttempts(2)), server.URL)
		require.ErrorIs(t, result.err, context.DeadlineExceeded)
		assert.Equal(t, 6*time.Second, result.elapsed)
	})
}

func TestHedging(t *testing.T) {
	hedge := idem.WithHedging(50 * time.Millisecond)
	runWithFakeClock(t, "reduces p99 latency tenfold with at most 5% more requests", func(t *testing.T) {
		const callCount = 3000
		measureLatency := func(opts ...idem.Option) (p99 time.Duration, requestCount int) {
			faults := idemtest.Random(1, 0.02, idemtest.Stall(2*time.Second))
			client := startInMemoryServer(t, faults.Handler(respondAfter(20*time.Millisecond))).newClientWithDefaults(unkeyed, opts...)
			latencies := make([]time.Duration, callCount)
			var wg sync.WaitGroup
			for i := range latencies {
				time.Sleep(5 * time.Millisecond)
				wg.Go(func() {
					result := doGet(t.Context(), client, apiURL)
					assert.Equal(t, 201, result.status)
					latencies[i] = result.elapsed
				})
			}
			wg.Wait()
			slices.Sort(latencies)
			return latencies[callCount*99/100], faults.Requests()
		}
		baselineP99, _ := measureLatency()
		hedgedP99, requestCount := measureLatency(hedge)
		t.Logf("p99 %v, hedged %v, for %d requests in %d calls", baselineP99, hedgedP99, requestCount, callCount)
		assert.GreaterOrEqual(t, baselineP99, 10*hedgedP99)
		assert.LessOrEqual(t, requestCount, callCount*105/100)
	})
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		canceled := make(chan struct{})
		server := startServer(t, proto, serveInSequence(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			<-r.Context().Done()
			close(canceled)
		}), serveBytes(200, []byte("response"))))
		result := doGet(newTimeoutContext(t, 10*time.Second), server.newClient(unkeyed, idem.WithHedging(300*time.Millisecond)), server.URL)
		result.requireBody(t, []byte("response"))
		assert.Equal(t, 2, result.Attempts)
		<-canceled
	})
	runWithFakeClock(t, "a failure does not win", func(t *testing.T) {
		server := startInMemoryServer(t, injectFaults(idemtest.Stall(time.Second), serviceUnavailable))
		doGet(t.Context(), server.newClient(unkeyed, hedge), server.URL).requireStatus(t, 200, idem.Applied)
		assert.Equal(t, 2, server.requestCount())
	})
	runWithFakeClock(t, "excludes writes and one-shot bodies, and respects the attempt limit and retry budget", func(t *testing.T) {
		server := startInMemoryServer(t, respondAfter(time.Second))
		assert.Equal(t, 1, doPost(t.Context(), server.newClient(keyed, hedge), server.URL).Attempts)
		assert.Equal(t, 1, doGet(t.Context(), server.newClient(keyed, hedge, idem.WithMaxAttempts(1)), server.URL).Attempts)
		assert.Equal(t, 1, doRequest(server.newClient(keyed, hedge), newRequest(t.Context(), "QUERY", server.URL, &closeCountingBody{Reader: strings.NewReader("query")})).Attempts)
		client := server.newClient(keyed, hedge, idem.WithBudget(1, time.Hour))
		assert.Equal(t, 2, doGet(t.Context(), client, server.URL).Attempts)
		assert.Equal(t, 1, doGet(t.Context(), client, server.URL).Attempts)
		synctest.Wait()
		assert.Equal(t, 6, server.requestCount())
	})
}

func TestHedgedRequestAvoidsUnresponsiveHTTP2Connection(t *testing.T) {
	for name, wrap := range map[string]func(http.RoundTripper) http.RoundTripper{
		"unwrapped": func(rt http.RoundTripper) http.RoundTripper { return rt }, "wrapped": wrapWithClone,
	} {
		runWithFakeClock(t, name, func(t *testing.T) {
			type connIDKey struct{}
			var connCount atomic.Int64
			unencrypted := new(http.Protocols)
			unencrypted.SetUnencryptedHTTP2(true)
			server := &http.Server{
				Protocols: unencrypted,
				ConnContext: func(ctx context.Context, _ net.Conn) context.Context {
					return context.WithValue(ctx, connIDKey{}, connCount.Add(1))
				},
				Handler: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
					if r.Context().Value(connIDKey{}) == int64(1) {
						<-r.Context().Done()
					}
				}),
			}
			listener := newPipeListener()
			go func() { _ = server.Serve(listener) }()
			defer server.Close()
			base := &http.Transport{Protocols: unencrypted, DialContext: listener.dial}
			defer base.CloseIdleConnections()

			client, start := idem.NewClient(keyed, idem.WithBase(wrap(base))), time.Now()
			for range 8 {
				doPost(newTimeoutContext(t, time.Hour), client, apiURL).requireStatus(t, 200, idem.Applied)
			}
			assert.LessOrEqual(t, time.Since(start), 90*time.Second)
		})
	}
}

type pipeListener struct {
	net.Listener
	conns chan net.Conn
	close func()
}

func newPipeListener() *pipeListener {
	conns := make(chan net.Conn)
	return &pipeListener{conns: conns, close: sync.OnceFunc(func() { close(conns) })}
}

func (l *pipeListener) dial(context.Context, string, string) (net.Conn, error) {
	client, server := net.Pipe()
	l.conns <- server
	return client, nil
}

func (l *pipeListener) Accept() (net.Conn, error) {
	if conn, ok := <-l.conns; ok {
		return conn, nil
	}
	return nil, net.ErrClosed
}

func (l *pipeListener) Close() error {
	l.close()
	return nil
}

func TestHookOfHedgedRequestDoesNotDelayResponse(t *testing.T) {
	runWithFakeClock(t, "a rate limiter", func(t *testing.T) {
		server := startInMemoryServer(t, respondAfter(200*time.Millisecond))
		limiter := idem.WithBeforeAttempt(func(r *http.Request) error {
			if idem.AttemptNumber(r.Context()) > 1 {
				<-r.Context().Done()
			}
			return r.Context().Err()
		})
		assert.Equal(t, 200*time.Millisecond, doGet(t.Context(), server.newClient(keyed, limiter, idem.WithHedging(time.Millisecond)), server.URL).elapsed)
	})
}
