package e2e_test

import (
	"net/http"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v7"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

func TestDefaultBackoff(t *testing.T) {
	runWithFakeClock(t, "always 503", func(t *testing.T) {
		server := startInMemoryServer(t, injectAlways(serviceUnavailable))
		result := doPost(t.Context(), server.newClientWithDefaults(keyed, idem.WithoutBudget()), server.URL)
		result.requireStatus(t, 503, idem.Unknown)
		assert.Equal(t, "Service Unavailable", result.body)
		require.Len(t, server.requestIntervals(), 9)
		for i, interval := range server.requestIntervals() {
			mean := min(40*time.Millisecond<<i, 10*time.Second)
			assertBetween(t, interval, mean/2, min(mean*3/2+1, 10*time.Second))
		}
	})
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		server := startServer(t, proto, injectAlways(serviceUnavailable))
		result := doPost(t.Context(), server.newClient(keyed), server.URL)
		result.requireBody(t, []byte("Service Unavailable"))
		assert.LessOrEqual(t, server.dialCount.Load(), int64(3), "connections")
	})
}

func TestRetryAfter(t *testing.T) {
	runWithFakeClock(t, "HTTP date", func(t *testing.T) {
		server := startInMemoryServer(t, injectFaults(newRetryAfterFault(503, time.Now().Add(2*time.Second).UTC().Format(http.TimeFormat))))
		result := doPost(t.Context(), server.newClientWithDefaults(keyed), server.URL)
		result.requireStatus(t, 200, idem.Applied)
		assertBetween(t, result.elapsed, 2*time.Second, 2500*time.Millisecond)
	})
	runWithFakeClock(t, "GitHub's 403", func(t *testing.T) {
		server := startInMemoryServer(t, injectFaults(idemtest.Status(403).WithHeader("x-ratelimit-remaining", "0").
			WithHeader("x-ratelimit-reset", strconv.FormatInt(time.Now().Unix()+20, 10))))
		result := doPost(t.Context(), server.newClientWithDefaults(unkeyed), server.URL)
		result.requireStatus(t, 200, idem.Applied)
		assertBetween(t, result.elapsed, 20*time.Second, 25*time.Second)
	})
	for _, retryAfter := range []string{"3600", "1799072000", "99999999999999999999999"} {
		runWithFakeClock(t, retryAfter, func(t *testing.T) {
			server := startInMemoryServer(t, injectFaults(newRetryAfterFault(429, retryAfter)))
			result := doPost(t.Context(), server.newClientWithDefaults(keyed), server.URL)
			result.requireStatus(t, 429, idem.NotApplied)
			assert.Zero(t, result.elapsed)
		})
	}
	runWithFakeClock(t, "exceeds the deadline", func(t *testing.T) {
		server := startInMemoryServer(t, injectFaults(newRetryAfterFault(503, "3")))
		result := doPost(newTimeoutContext(t, time.Second), server.newClientWithDefaults(keyed), server.URL)
		result.requireStatus(t, 503, idem.Unknown)
		assert.Zero(t, result.elapsed)
	})
	runWithFakeClock(t, "exceeds WithMaxWait", func(t *testing.T) {
		server := startInMemoryServer(t, injectAlways(newRetryAfterFault(429, "4")))
		result := doPost(t.Context(), server.newClientWithDefaults(keyed, idem.WithMaxWait(11*time.Second)), server.URL)
		result.requireStatus(t, 429, idem.NotApplied)
		assert.Equal(t, 3, result.Attempts)
	})
	runWithFakeClock(t, "exceeds the key retention", func(t *testing.T) {
		server := startInMemoryServer(t, injectAlways(newRetryAfterFault(503, "4")))
		result := doPost(t.Context(), server.newClientWithDefaults(keys.Custom(keys.API{Hosts: []string{"*"}, Retention: 7 * time.Second})), server.URL)
		result.requireStatus(t, 503, idem.Unknown)
		assert.Equal(t, 2, result.Attempts)
	})
}

func TestErrorResponseWithUnboundedBody(t *testing.T) {
	unboundedBody := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusServiceUnavailable)
		for range 1 << 16 {
			if _, err := w.Write(make([]byte, 16<<10)); err != nil {
				return
			}
		}
	})
	stalledBody := idemtest.Always(idemtest.StallBody(5)).Handler(injectAlways(serviceUnavailable))
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		server := startServer(t, proto, serveInSequence(unboundedBody, stalledBody, echoHandler))
		doPost(t.Context(), server.newClient(keyed), server.URL).requireStatus(t, 200, idem.Applied)
	})
	runWithFakeClock(t, "draining times out after 500 ms", func(t *testing.T) {
		server := startInMemoryServer(t, serveInSequence(stalledBody, echoHandler))
		assert.Equal(t, 500*time.Millisecond, doPost(t.Context(), server.newClientWithDefaults(keyed), server.URL).elapsed)
	})
	runWithFakeClock(t, "a truncated buffered body returns a read error", func(t *testing.T) {
		server := startInMemoryServer(t, serveInSequence(injectAlways(serviceUnavailable), unboundedBody))
		result := doPost(newTimeoutContext(t, 10*time.Second), server.newClientWithDefaults(keyed, idem.WithBudget(1, time.Hour)), server.URL)
		result.requireStatus(t, 503, idem.Unknown)
		assert.Len(t, result.body, 64<<10)
		require.Error(t, result.readErr)
	})
}

func TestBackoffDelayNeverExceedsMaximum(t *testing.T) {
	t.Parallel()
	runWithFakeClock(t, "200 concurrent calls share one policy", func(t *testing.T) {
		client := idem.NewClient(keyed, idem.WithBase(idemtest.Always(serviceUnavailable).Transport(nil)), idem.WithoutBudget(),
			idem.WithMaxAttempts(100), idem.WithBackoff(500*time.Millisecond, time.Millisecond),
			idem.WithObserver(func(a idem.Attempt) { assertBetween(t, a.Wait, 0, time.Millisecond) }))
		var wg sync.WaitGroup
		for range 200 {
			wg.Go(func() {
				result := doPost(t.Context(), client, apiURL)
				assert.Equal(t, 100, result.Attempts)
				assertBetween(t, result.elapsed, 1, 99*time.Millisecond)
			})
		}
		wg.Wait()
	})
}

// otherVersionBackOff simulates the BackOff interface of another major version of package backoff.
type otherVersionBackOff interface{ backoff.BackOff }

type twoRetryBackOff struct{ callCount int }

func (s *twoRetryBackOff) Reset() { s.callCount = 0 }

func (s *twoRetryBackOff) NextBackOff() time.Duration {
	s.callCount++
	if s.callCount > 2 {
		return backoff.Stop
	}
	return 15 * time.Second
}

func TestCustomBackoff(t *testing.T) {
	runWithFakeClock(t, "each call gets a new instance", func(t *testing.T) {
		server := startInMemoryServer(t, injectAlways(serviceUnavailable))
		client := server.newClient(keyed, idem.WithSchedule(func() otherVersionBackOff { return &twoRetryBackOff{} }))
		for range 2 {
			result := doPost(t.Context(), client, server.URL)
			assert.Equal(t, 3, result.Attempts)
			assert.Equal(t, 30*time.Second, result.elapsed)
		}
	})
}
