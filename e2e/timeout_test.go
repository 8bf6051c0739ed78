package e2e_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

func TestDefaultResponseTimeout(t *testing.T) {
	for _, method := range []string{"GET", "PUT"} {
		runWithFakeClock(t, method+" is canceled after 10 minutes, and then 20", func(t *testing.T) {
			var inFlightCount atomic.Int64
			server := startInMemoryServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				inFlightCount.Add(1)
				defer inFlightCount.Add(-1)
				time.Sleep(time.Millisecond) // the handler of a canceled attempt returns at the same instant
				assert.EqualValues(t, 1, inFlightCount.Load())
				respondAfter(25*time.Minute).ServeHTTP(w, r)
			}))
			doRequest(server.newClientWithDefaults(unkeyed), newRequest(t.Context(), method, server.URL, nil)).requireStatus(t, 201, idem.Applied)
			require.Len(t, server.requestIntervals(), 2)
			assertBetween(t, server.requestIntervals()[0], 10*time.Minute, 10*time.Minute+5*time.Second)
			assertBetween(t, server.requestIntervals()[1], 20*time.Minute, 20*time.Minute+5*time.Second)
		})
	}
	runWithFakeClock(t, "a keyed write of over 1 MiB is not hedged", func(t *testing.T) {
		server := startInMemoryServer(t, respondAfter(5*time.Minute))
		assert.Equal(t, 1, doRequest(server.newClientWithDefaults(keyed), newRequest(t.Context(), "POST", server.URL, bytes.NewReader(make([]byte, 1<<20+1)))).Attempts)
	})
	runWithFakeClock(t, "is followed by a retry although no wait is allowed", func(t *testing.T) {
		server := startInMemoryServer(t, respondAfter(15*time.Minute))
		doGet(t.Context(), server.newClientWithDefaults(keyed, idem.WithMaxWait(0)), server.URL).requireStatus(t, 201, idem.Applied)
	})
	runWithFakeClock(t, "does not apply to these calls", func(t *testing.T) {
		server := startInMemoryServer(t, respondAfter(time.Hour))
		for _, result := range []callResult{
			doPost(t.Context(), server.newClientWithDefaults(unkeyed), server.URL),
			doGet(newTimeoutContext(t, 24*time.Hour), server.newClientWithDefaults(keyed), server.URL),
			doGet(t.Context(), server.newClientWithDefaults(keyed, idem.WithMaxAttempts(1)), server.URL),
			doGet(t.Context(), server.newClientWithDefaults(keyed, idem.WithAttemptTimeout(0)), server.URL),
			doPost(t.Context(), server.newClientWithDefaults(keyed, idem.WithRetryRule(func(idem.Attempt) (idem.Decision, error) { return idem.Stop, nil })), server.URL),
			doRequest(server.newClientWithDefaults(keyed, idem.WithBodyLimit(5)), newRequest(t.Context(), "POST", server.URL, io.LimitReader(zeroReader{}, 10))),
		} {
			result.requireStatus(t, 201, idem.Applied)
			assert.Equal(t, 1, result.Attempts)
		}
	})
}

func TestClientTimeoutDuringADialIsNotApplied(t *testing.T) {
	runWithFakeClock(t, "both timers of http.Client race", func(t *testing.T) {
		base := &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) {
			<-t.Context().Done()
			return nil, t.Context().Err()
		}}
		for range 50 {
			client := idem.NewClient(keyed, idem.WithBase(base))
			client.Timeout = time.Second
			result := doPost(t.Context(), client, urlA)
			result.requireError(t, idem.NotApplied)
			assert.Equal(t, urlA, result.Origin)
			assert.NotEmpty(t, result.Key)
		}
	})
}

func TestDeadlineWhileWaitingForANewHTTP2ConnectionIsNotApplied(t *testing.T) {
	hasArrived, release := make(chan struct{}), make(chan struct{})
	server := startServer(t, http2, serveInSequence(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		close(hasArrived)
		<-release
	}), echoHandler))
	client := server.newClient(unkeyed)
	var first sync.WaitGroup
	first.Go(func() { assert.Equal(t, idem.Applied, doPost(t.Context(), client, server.URL).Outcome) })
	<-hasArrived
	for range 20 {
		// The context ends once the connection is chosen, before the header can be written.
		ctx, cancel := context.WithCancel(t.Context())
		ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { cancel() }})
		time.AfterFunc(5*time.Millisecond, cancel)
		doPost(ctx, client, server.URL).requireError(t, idem.NotApplied)
	}
	close(release)
	first.Wait()
	assert.Equal(t, 1, server.requestCount())
}

func TestEveryAttemptTimesOut(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		server := startServer(t, proto, injectAlways(stallForever))
		result := doPost(t.Context(), server.newClient(keyed, idem.WithAttemptTimeout(50*time.Millisecond), idem.WithMaxAttempts(3)), server.URL)
		assert.True(t, os.IsTimeout(result.err), result.err)
		require.ErrorIs(t, result.err, context.DeadlineExceeded)
		require.NotErrorIs(t, result.err, context.Canceled)
		assert.Equal(t, 3, result.Attempts)
	})
	runWithFakeClock(t, "an explicit timeout does not grow", func(t *testing.T) {
		server := startInMemoryServer(t, injectAlways(stallForever))
		client := server.newClient(keyed, idem.WithAttemptTimeout(time.Second), idem.WithMaxAttempts(3), idem.WithBackoff(0, 0))
		assert.Equal(t, 3*time.Second, doPost(newTimeoutContext(t, time.Hour), client, server.URL).elapsed)
	})
}

func TestCancel(t *testing.T) {
	cause := errors.New("shutting down")
	for name, fault := range map[string]idemtest.Fault{"status 503": newRetryAfterFault(503, "30"), "shutting down": stallForever} {
		runWithFakeClock(t, name, func(t *testing.T) {
			server := startInMemoryServer(t, injectFaults(fault))
			ctx, cancel := context.WithCancelCause(t.Context())
			time.AfterFunc(time.Second, func() { cancel(cause) })
			result := doPost(ctx, server.newClientWithDefaults(keyed), server.URL)
			result.requireError(t, idem.Unknown)
			assert.Equal(t, time.Second, result.elapsed)
			require.ErrorIs(t, result.err, context.Canceled)
			require.ErrorIs(t, result.err, cause)
			require.ErrorContains(t, result.err, name)
			assert.False(t, os.IsTimeout(result.err))

			result = doPost(ctx, server.newClientWithDefaults(keyed), server.URL)
			result.requireError(t, idem.NotApplied)
			assert.Zero(t, result.Attempts)
		})
	}
}

func TestClientTimeoutPreservesKey(t *testing.T) {
	runWithFakeClock(t, "whether or not http.Client preserves the error type", func(t *testing.T) {
		for range 20 {
			server := startInMemoryServer(t, injectAlways(stallForever))
			client := server.newClientWithDefaults(keyed)
			client.Timeout = time.Second
			result := doPost(t.Context(), client, server.URL+"?secret=1")
			result.requireError(t, idem.Unknown)
			assert.True(t, os.IsTimeout(result.err))
			assert.Equal(t, server.requireSameKey(t, 1), result.Key)
			assert.NotContains(t, errors.Unwrap(result.err).Error(), "secret")
		}
	})
}
