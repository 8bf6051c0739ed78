package e2e_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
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

// A reportRecorder collects the Reports passed to a WithDone callback.
type reportRecorder struct {
	mu      sync.Mutex
	reports []idem.Report
}

func (r *reportRecorder) newOption() idem.Option {
	return idem.WithDone(func(report idem.Report) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.reports = append(r.reports, report)
	})
}

func (r *reportRecorder) requireSingleReport(t *testing.T) idem.Report {
	t.Helper()
	synctest.Wait()
	require.Len(t, r.reports, 1)
	return r.reports[0]
}

func TestDoneCallbackRunsOnEveryPath(t *testing.T) {
	failingHook := idem.WithBeforeAttempt(func(*http.Request) error { return assert.AnError })
	for _, tc := range []struct {
		name    string
		handler http.Handler
		option  idem.Option
		reason  idem.Reason
		status  int
	}{
		{"success", echoHandler, idem.Option{}, idem.ReasonSuccess, 200},
		{"resumed", injectFaults(idemtest.CutBody(3)), idem.Option{}, idem.ReasonSuccess, 200},
		{"no body", injectAlways(idemtest.Status(204)), idem.Option{}, idem.ReasonSuccess, 204},
		{"rejected", injectAlways(idemtest.Status(400)), idem.Option{}, idem.ReasonRefused, 400},
		{"attempts exhausted", injectAlways(serviceUnavailable), idem.WithMaxAttempts(2), idem.ReasonNoAttempts, 503},
		{"long Retry-After", injectAlways(newRetryAfterFault(429, "3600")), idem.Option{}, idem.ReasonNoTime, 429},
		{"queued", injectAlways(serviceUnavailable), idem.WithMaxWait(time.Second), idem.ReasonNoTime, 503},
		{"deadline", injectAlways(stallForever), idem.Option{}, idem.ReasonCallEnded, 0},
		{"deadline in the body", injectAlways(idemtest.StallBody(3)), idem.Option{}, idem.ReasonCallEnded, 200},
		{"truncated body", injectAlways(idemtest.CutBody(3)), idem.WithMaxAttempts(2), idem.ReasonBodyBroke, 200},
		{"invalid option", echoHandler, idem.WithMaxAttempts(0), idem.ReasonInvalid, 0},
		{"hook", echoHandler, failingHook, idem.ReasonHookFailed, 0},
	} {
		runWithFakeClock(t, tc.name, func(t *testing.T) {
			var recorder reportRecorder
			server := startInMemoryServer(t, tc.handler)
			result := doPost(idem.NewContext(newTimeoutContext(t, 10*time.Second), tc.option), server.newClientWithDefaults(keyed, recorder.newOption()), server.URL)
			assert.Equal(t, result.Report, recorder.requireSingleReport(t))
			assert.Equal(t, tc.reason, result.Reason)
			assert.Equal(t, tc.status, result.Status)
			assert.Equal(t, "http://api.test", result.Origin)
			assert.Equal(t, result.elapsed, result.Took)
		})
	}
	runWithFakeClock(t, "no URL, and a panic", func(t *testing.T) {
		var recorder reportRecorder
		_, err := idem.NewTransport(keyed, recorder.newOption()).RoundTrip(&http.Request{})
		require.Error(t, err)
		assert.Equal(t, idem.ReasonInvalid, recorder.requireSingleReport(t).Reason)

		recorder.reports = nil
		client := idem.NewClient(keyed, recorder.newOption(), idem.WithBase(roundTripperFunc(func(*http.Request) (*http.Response, error) { panic("base") })))
		require.Panics(t, func() { doPost(t.Context(), client, apiURL) })
		assert.Equal(t, idem.Unknown, recorder.requireSingleReport(t).Outcome)
	})
	runWithFakeClock(t, "a body that is never closed", func(t *testing.T) {
		var recorder reportRecorder
		server := startInMemoryServer(t, echoHandler)
		ctx, cancel := context.WithCancel(idem.NewContext(t.Context(), recorder.newOption()))
		_, err := server.newClient(keyed).Do(newRequest(ctx, "POST", server.URL, strings.NewReader("payload")))
		require.NoError(t, err)
		cancel()
		assert.Equal(t, idem.Applied, recorder.requireSingleReport(t).Outcome)
	})
	runWithFakeClock(t, "once for each redirect hop, with the measured delay", func(t *testing.T) {
		var recorder reportRecorder
		server := startInMemoryServer(t, injectFaults(serviceUnavailable, newRedirectFault(307, "/b"), serviceUnavailable, idemtest.Stall(time.Second)))
		doPost(t.Context(), server.newClient(keyed, recorder.newOption(), idem.WithDelay(func(idem.Attempt) time.Duration { return 2 * time.Second })), server.URL)
		require.Len(t, recorder.reports, 2)
		assert.Equal(t, idem.ReasonRedirect, recorder.reports[0].Reason)
		assert.Equal(t, 4*time.Second, recorder.reports[1].Waited)
		assert.Equal(t, 5*time.Second, recorder.reports[1].Took)
	})
}

func TestCallsThatTimeOutInQueueAreReported(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var recorder reportRecorder
		var logOutput bytes.Buffer
		var queuedCount atomic.Int64
		trace := idem.WithTrace(idem.Trace{Queue: func(*http.Request) func() {
			queuedCount.Add(1)
			return func() { queuedCount.Add(-1) }
		}})
		server := startInMemoryServer(t, injectAlways(serviceUnavailable))
		client := server.newClientWithDefaults(keyed, recorder.newOption(), trace, idem.WithLogger(slog.New(slog.NewTextHandler(&logOutput, nil))))
		assert.Empty(t, idem.Snapshot(client.Transport))
		var calls sync.WaitGroup
		for range 500 {
			calls.Go(func() { doPost(newTimeoutContext(t, 10*time.Second), client, server.URL) })
			time.Sleep(10 * time.Millisecond)
		}
		synctest.Wait()
		state := idem.Snapshot(client.Transport)["api.test"]
		assert.True(t, state.Down)
		assert.Equal(t, 500, state.Waiting)
		assert.InDelta(t, 490, queuedCount.Load(), 10)
		assert.Positive(t, state.Pace)
		assert.Less(t, state.Pace, 20.0, "a small part of the 100 calls per second")
		calls.Wait()

		assert.Len(t, recorder.reports, 500)
		assert.Equal(t, 500, strings.Count(logOutput.String(), `level=WARN msg="idem call failed"`))
		assert.Greater(t, strings.Count(logOutput.String(), `reason="the host is down"`), 400)
		assert.Greater(t, recorder.reports[250].Waited, 8*time.Second)
		assert.Zero(t, queuedCount.Load())
		assert.Zero(t, idem.Snapshot(client.Transport)["api.test"].Waiting)
		synctest.Sleep(3 * time.Minute)
		assert.Empty(t, idem.Snapshot(client.Transport))
	})
}

func TestSnapshotOfRateLimitedHost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := startInMemoryServer(t, injectFaults(newRetryAfterFault(429, "1")))
		client := server.newClient(keyed)
		doPost(t.Context(), client, server.URL)
		state := idem.Snapshot(client.Transport)["api.test"]
		assert.True(t, state.Limited)
		assert.False(t, state.Down)
		assert.Nil(t, idem.Snapshot(server.base))
	})
}

func TestSnapshotShowsInvalidCertificateAndCallsInBackoff(t *testing.T) {
	server := startServer(t, http2, echoHandler)
	client, url := server.newClient(keyed), strings.Replace(server.URL, "127.0.0.1", "localhost", 1)
	doPost(t.Context(), client, url).requireError(t, idem.NotApplied)
	assert.True(t, idem.Snapshot(client.Transport)[strings.TrimPrefix(url, "https://")].Down)

	runWithFakeClock(t, "backoff", func(t *testing.T) {
		client := startInMemoryServer(t, injectFaults(newRetryAfterFault(503, "5"))).newClient(keyed, idem.WithoutBudget())
		time.AfterFunc(time.Second, func() { assert.Equal(t, 1, idem.Snapshot(client.Transport)["api.test"].Waiting) })
		doPost(t.Context(), client, apiURL).requireStatus(t, 200, idem.Applied)
	})
}

func TestTraceReportsEachAttempt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var finishedAttempts []string
		trace := idem.WithTrace(idem.Trace{Send: func(r *http.Request) func(idem.Attempt) {
			r.Header.Set("Span", fmt.Sprint(idem.AttemptNumber(r.Context())))
			return func(a idem.Attempt) {
				finishedAttempts = append(finishedAttempts, fmt.Sprint(a.Number, " ", a.Reason, " ", a.Took))
			}
		}})
		server := startInMemoryServer(t, injectFaults(serviceUnavailable, stallForever))
		req := newRequest(t.Context(), "GET", server.URL, nil)
		assert.True(t, doRequest(server.newClient(keyed, trace, idem.WithTrace(idem.Trace{Send: func(*http.Request) func(idem.Attempt) { return nil }})), req).Read)
		assert.Equal(t, []string{"1 server error 0s", "2 no response 10m0s", "3 success 0s"}, finishedAttempts)
		assert.Equal(t, []string{"1", "2", "3"}, server.headerValues("Span"))
		assert.Empty(t, req.Header)
	})
}

func TestErrorOfAReadHasNoOutcome(t *testing.T) {
	server := startServer(t, http1, injectAlways(dropResponse))
	client := server.newClient(unkeyed, idem.WithMaxAttempts(1))
	assert.NotContains(t, doGet(t.Context(), client, server.URL).err.Error(), "outcome")
	assert.Contains(t, doPost(t.Context(), client, server.URL).err.Error(), "outcome unknown")
}

func TestOutcomeTextMarshaling(t *testing.T) {
	outcomes := []idem.Outcome{idem.Unknown, idem.NotApplied, idem.Applied}
	text, err := json.Marshal(outcomes)
	require.NoError(t, err)
	assert.JSONEq(t, `["unknown", "not applied", "applied"]`, string(text))
	for _, text := range []string{string(text), `[" Unknown", "NOT_APPLIED", "Applied"]`} {
		var actual []idem.Outcome
		require.NoError(t, json.Unmarshal([]byte(text), &actual))
		assert.Equal(t, outcomes, actual)
	}
	assert.ErrorContains(t, new(idem.Outcome).UnmarshalText([]byte("done")), `"done" is not an outcome`)
}

func TestObserver(t *testing.T) {
	runWithFakeClock(t, "receives each retry decision", func(t *testing.T) {
		var observed []string
		observer := idem.WithObserver(func(a idem.Attempt) {
			observed = append(observed, fmt.Sprintf("%d %v %v %v: %s", a.Number, a.Took, a.Retry, a.Wait, a.Reason))
		})
		server := startInMemoryServer(t, injectFaults(idemtest.Status(429), idemtest.Stall(time.Second)))
		client := server.newClient(unkeyed, observer, idem.WithDelay(func(idem.Attempt) time.Duration { return 2 * time.Second }))
		doPost(t.Context(), client, server.URL)
		server = startInMemoryServer(t, injectAlways(serviceUnavailable))
		doPost(t.Context(), server.newClient(unkeyed, observer), server.URL)
		assert.Equal(t, []string{"1 0s true 2s: rate limited", "2 1s false 0s: success", "1 0s false 0s: a retry could apply it twice"}, observed)
	})
}

func TestLoggerOmitsSecrets(t *testing.T) {
	var logOutput bytes.Buffer
	logger := slog.New(slog.NewTextHandler(&logOutput, &slog.HandlerOptions{Level: slog.LevelDebug}))
	server := startServer(t, http1, injectFaults(dropResponse, serviceUnavailable.WithHeader("Set-Cookie", "secret")))
	url := strings.Replace(server.URL, "://", "://user:secret@", 1) + "/a%0Ab?token=secret"
	result := doRequest(server.newClient(keyed, idem.WithLogger(logger)), newRequest(t.Context(), "POST", url, strings.NewReader("secret"), "X-Token", "secret"))

	lines := strings.Split(strings.TrimSpace(logOutput.String()), "\n")
	require.Len(t, lines, 3)
	assert.Regexp(t, `level=INFO .*attempt=2 status=503 .*key=`+result.Key+` outcome=unknown retry=true reason="server error"`, lines[1])
	assert.Contains(t, lines[2], "level=DEBUG")
	assert.NotContains(t, logOutput.String(), "secret")
}

func TestReportHasOriginAfterClientTimeout(t *testing.T) {
	for name, tc := range map[string]struct {
		contract     keys.Contract
		refusesDials bool
	}{"with a key": {keyed, true}, "without a key": {unkeyed, true}, "redirected by a 307": {keyed, false}} {
		runWithFakeClock(t, name, func(t *testing.T) {
			server := startOrigins(t, injectAlways(newRedirectFault(307, urlB)), injectAlways(stallForever))
			if tc.refusesDials {
				server.refusedHosts.Store("a.test", true)
			}
			client := server.newClient(tc.contract, idem.WithFallbacks(urlA, urlB))
			client.Timeout = time.Second
			result := doPost(t.Context(), client, urlA)
			result.requireError(t, idem.Unknown)
			assert.Equal(t, urlB, result.Origin)
			assert.Equal(t, urlB, idem.Inspect(nil, errors.New(result.err.Error())).Origin, "parsed from the error message")
		})
	}
}

func TestUnrelatedErrorHasNoOrigin(t *testing.T) {
	assert.Empty(t, idem.Inspect(nil, errors.New("job 7 failed, outcome unknown at step 3")).Origin)
}
