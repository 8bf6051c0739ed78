package otelidem_test

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

var twoSecondDelay = idem.WithDelay(func(idem.Attempt) time.Duration { return 2 * time.Second })

func TestRetriedWriteMetrics(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, newAPIWithFaults(idemtest.Status(http.StatusServiceUnavailable), idemtest.Stall(time.Second)), twoSecondDelay)

		f.sendRequest(t.Context(), http.MethodPost, chargesURL)

		addCommonLabels := func(l labels) labels {
			l["http.request.method"], l["server.address"], l["server.port"] = "POST", "api.example.com", "443"
			return l
		}
		for name, expected := range map[string][]dataPoint{
			"http.client.request.duration": {
				{addCommonLabels(labels{"http.response.status_code": "503", "network.protocol.version": "1.1", "error.type": "503"}), 1, 0},
				{addCommonLabels(labels{"http.response.status_code": "201", "network.protocol.version": "1.1"}), 1, 1},
			},
			"idem.client.attempts": {
				{addCommonLabels(labels{"idem.reason": "server_error", "idem.resend": "false"}), 1, 0},
				{addCommonLabels(labels{"idem.reason": "success", "idem.resend": "true"}), 1, 0},
			},
			"idem.client.call.duration": {{addCommonLabels(labels{"idem.reason": "success", "idem.outcome": "applied"}), 1, 3}},
			"idem.client.call.wait":     {{addCommonLabels(labels{}), 1, 2}},
		} {
			assert.ElementsMatch(t, expected, f.collectDataPoints(name), name)
		}
	})
}

func TestOnlyWritesHaveAnOutcome(t *testing.T) {
	f := newFixture(t, idemtest.Always(idemtest.Status(http.StatusBadGateway)).Handler(newAPIWithFaults()), idem.WithMaxAttempts(1))

	f.sendRequest(t.Context(), http.MethodGet, chargesURL)
	f.sendRequest(idem.NewContext(t.Context(), idem.WithReadOnly()), http.MethodPost, chargesURL)
	f.sendRequest(t.Context(), http.MethodPost, chargesURL)
	f.sendRequest(idem.NewContext(t.Context(), idem.WithMaxAttempts(-1)), http.MethodPost, chargesURL)

	assert.Equal(t, map[string]int{"": 2, "unknown": 1, "not_applied": 1}, f.countByLabel("idem.client.call.duration", "idem.outcome"))
}

func TestRedirectCountsTimeAndOutcomeOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, newAPIWithFaults(
			idemtest.Status(http.StatusServiceUnavailable),
			idemtest.StatusAfterEffect(http.StatusSeeOther).WithHeader("Location", "/charges/1"),
		), twoSecondDelay)

		report := f.sendRequest(t.Context(), http.MethodPost, chargesURL)

		assert.Equal(t, map[string]int{"": 1, report.Outcome.String(): 1}, f.countByLabel("idem.client.call.duration", "idem.outcome"))
		assert.InDelta(t, 2, f.sumSeconds("idem.client.call.duration"), 0)
		assert.InDelta(t, 2, f.sumSeconds("idem.client.call.wait"), 0)
	})
}

func TestFailoverMetricsReportSelectedOrigin(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		mux := http.NewServeMux()
		mux.Handle("api.example.com/", idemtest.Always(idemtest.Status(http.StatusServiceUnavailable)).Handler(newAPIWithFaults()))
		mux.Handle("eu.example.com/", newAPIWithFaults())
		f := newFixture(t, mux, idem.WithReplicas("https://api.example.com", "https://eu.example.com"))

		f.sendRequest(t.Context(), http.MethodPost, chargesURL)

		assert.Equal(t, map[string]int{"api.example.com": 1, "eu.example.com": 1}, f.countByLabel("idem.client.attempts", "server.address"))
		assert.Equal(t, map[string]int{"eu.example.com": 1}, f.countByLabel("idem.client.call.duration", "server.address"))
	})
}

func TestCallsCanceledWhileQueuedAreCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const callCount = 200
		f := newFixture(t, idemtest.Always(idemtest.Status(http.StatusServiceUnavailable)).Handler(newAPIWithFaults()))
		ctx, cancel := context.WithCancel(t.Context())
		var wg sync.WaitGroup
		for range callCount {
			wg.Go(func() { f.sendRequest(ctx, http.MethodPost, chargesURL) })
		}

		synctest.Sleep(5 * time.Second)
		queuedCount := f.countByLabel("idem.client.queued_calls", "server.address")["api.example.com"]
		assert.Greater(t, queuedCount, callCount/2)
		assert.LessOrEqual(t, queuedCount, callCount)
		cancel()
		wg.Wait()

		assert.Equal(t, map[string]int{"api.example.com": 0}, f.countByLabel("idem.client.queued_calls", "server.address"))
		assert.Equal(t, map[string]int{"call_ended": callCount}, f.countByLabel("idem.client.call.duration", "idem.reason"))
	})
}

func TestServerCardinalityIsLimited(t *testing.T) {
	f := newFixture(t, newAPIWithFaults())

	for i := range 150 {
		f.sendRequest(t.Context(), http.MethodGet, fmt.Sprintf("http://shop%d.example.com:%d", i, 8000+i))
	}
	f.sendRequest(t.Context(), http.MethodGet, "http://SHOP0.example.com:8000")

	for _, name := range []string{"http.client.request.duration", "idem.client.attempts", "idem.client.call.duration", "idem.client.call.wait"} {
		assert.Len(t, f.collectDataPoints(name), 101, name)
		assert.Subset(t, f.countByLabel(name, "server.address"), map[string]int{"shop0.example.com": 2, "_OTHER": 50}, name)
	}
	assert.Equal(t, "shop149.example.com", toLabels(f.spans.Ended()[149].Attributes())["server.address"], "spans have no limit")
}
