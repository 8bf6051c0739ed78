package dedupe_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
)

func (a *app) enqueue(calls ...dedupe.Call) (ids []string, err error) {
	_, err = a.Once(a.t.Context(), "test", rand.Text(), func(ctx context.Context, tx *dedupe.Tx) error {
		for _, call := range calls {
			id, err := tx.Enqueue(ctx, call)
			if err != nil {
				return err
			}
			ids = append(ids, id)
		}
		return nil
	})
	return ids, err
}

func (a *app) mustEnqueue(calls ...dedupe.Call) []string {
	ids, err := a.enqueue(calls...)
	require.NoError(a.t, err)
	return ids
}

// startRelayFor starts a relay with a short backoff and the transport of target, and returns a function that stops it.
func (a *app) startRelayFor(target *server, retention time.Duration, opts ...dedupe.RelayOption) (stop func()) {
	ctx, cancel := context.WithCancel(a.t.Context())
	client := &http.Client{Transport: target.Client().Transport}
	opts = slices.Insert(opts, 0, dedupe.WithBackoff(5*time.Millisecond, 50*time.Millisecond), dedupe.WithGracePeriod(0))
	waitForRelay := runAsync(func() error { return a.Relay(ctx, client, retention, opts...) })
	stop = func() {
		cancel()
		assert.NoError(a.t, waitForRelay())
	}
	a.t.Cleanup(stop)
	return stop
}

// waitUntilNonePending waits until every call is delivered or dead-lettered.
func (a *app) waitUntilNonePending() {
	a.t.Helper()
	require.Eventually(a.t, func() bool { return a.countRows("dedupe_outbox WHERE due_at IS NOT NULL") == 0 }, waitTimeout, 5*time.Millisecond)
}

func (a *app) listDeadLetters() (calls []dedupe.UndeliveredCall) {
	for call, err := range a.Undelivered(a.t.Context()) {
		require.NoError(a.t, err)
		calls = append(calls, call)
	}
	return calls
}

// A receiver is a server that records the arrival times of each Idempotency-Key.
type receiver struct {
	*server
	mu       sync.Mutex
	arrivals map[string][]time.Time
}

// newReceiver responds with handler. attemptNumber counts the requests with the same key, from 1.
func newReceiver(t *testing.T, handler func(w http.ResponseWriter, r *http.Request, attemptNumber int)) *receiver {
	rc := &receiver{arrivals: make(map[string][]time.Time)}
	rc.server = newServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		key := r.Header.Get("Idempotency-Key")
		rc.mu.Lock()
		rc.arrivals[key] = append(rc.arrivals[key], time.Now())
		attemptNumber := len(rc.arrivals[key])
		rc.mu.Unlock()
		handler(w, r, attemptNumber)
	}))
	return rc
}

func (rc *receiver) listArrivalTimes(key string) []time.Time {
	rc.mu.Lock()
	defer rc.mu.Unlock()
	return slices.Clone(rc.arrivals[key])
}

func (rc *receiver) listKeys() []string {
	rc.mu.Lock()
	defer rc.mu.Unlock()
	return slices.Sorted(maps.Keys(rc.arrivals))
}

func TestCallIsSentOnlyIfItsTransactionCommits(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		received := make(chan string, 10)
		rc := newReceiver(t, func(_ http.ResponseWriter, r *http.Request, _ int) {
			body, _ := io.ReadAll(r.Body)
			received <- fmt.Sprintf("%s %s %s %s %v", r.Method, r.URL, r.Header["X-Note"], r.Header["Idempotency-Key"], body)
		})
		a.startRelayFor(rc.server, time.Hour)
		s := a.startServer(func(w http.ResponseWriter, r *http.Request) {
			id, err := dedupe.TxFrom(r.Context()).Enqueue(r.Context(), dedupe.Call{
				Method: "put", URL: " " + rc.URL + "/hook?a=b\n", Header: http.Header{"x-note": {"1", "2"}}, Body: []byte{0, 255},
			})
			assert.NoError(t, err)
			if a.runCount.Load() == 1 {
				w.WriteHeader(http.StatusBadRequest)
			}
			_, _ = io.WriteString(w, id)
		})
		s.post("k", "")
		id := s.post("k", "").body
		s.post("k", "")

		a.waitUntilNonePending()
		require.Len(t, received, 1)
		assert.Equal(t, "PUT /hook?a=b [1 2] ["+id+"] [0 255]", <-received)
		assert.Zero(t, a.countRows("dedupe_outbox"))
	})
}

func TestInvalidCallsAreRejected(t *testing.T) {
	t.Parallel()
	a := newApp(t, newSQLite(t))
	const url = "http://127.0.0.1/"
	for expectedText, call := range map[string]dedupe.Call{
		"and a host":               {URL: "http://:80/?secret"},
		"needs http://":            {URL: "127.0.0.1/hook?secret"},
		"invalid port":             {URL: "http://127.0.0.1:x/?secret"},
		"invalid method":           {URL: url, Method: "a b"},
		"invalid name or value":    {URL: url, Header: http.Header{"X": {"secret\r\nY: b"}}},
		"the relay sets itself":    {URL: url, Header: http.Header{"idempotency-key": {"mine"}}},
		"limit of 16384 bytes":     {URL: url, Header: http.Header{"X": {strings.Repeat("x", 17<<10)}}},
		"the state has":            {URL: url, State: make([]byte, 1<<20+1)},
		"both a URL and a topic":   {URL: url, Topic: "t"},
		"not all 4xx":              {URL: url, Declines: []int{402, 500}},
		"the ordering key has":     {URL: url, OrderingKey: "secret\x00"},
		"the topic has 256":        {Topic: strings.Repeat("t", 256)},
		`no function is named "x"`: {URL: url, OnAnswer: "x"},
		"and the limit is 10485":   {URL: url, Body: make([]byte, 1<<20+1)},
	} {
		_, err := a.enqueue(call)
		require.ErrorContains(t, err, expectedText)
		assert.NotContains(t, err.Error(), "secret")
	}
}

func TestRetryDecisionByStatus(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		rc := newReceiver(t, func(w http.ResponseWriter, r *http.Request, attemptNumber int) {
			status, _ := strconv.Atoi(r.URL.Path[1:])
			switch {
			case attemptNumber > 2:
			case status == 0:
				panic(http.ErrAbortHandler)
			default:
				w.Header().Set("Location", "/200")
				w.Header().Set("Idempotent-Replayed", strconv.FormatBool(r.URL.RawQuery == "replayed"))
				if r.URL.RawQuery == "running" {
					w.Header().Set("Retry-After", "0")
				}
				w.WriteHeader(status)
			}
		})
		expectedAttemptCounts := map[string]int{
			"204": 1, "201?replayed": 1,
			"abort": 3, "408": 3, "409?running": 3, "421": 3, "425": 3, "429": 3, "500": 3, "503": 3,
			"301": 1, "302": 1, "303": 1, "409": 1, "501": 1, "307": 1, "400": 1, "422": 1, "409?replayed": 1,
		}
		ids := make(map[string]string)
		for path := range expectedAttemptCounts {
			ids[path] = a.mustEnqueue(dedupe.Call{URL: rc.URL + "/" + path})[0]
		}
		a.startRelayFor(rc.server, time.Hour)
		a.waitUntilNonePending()

		for path, expected := range expectedAttemptCounts {
			assert.Len(t, rc.listArrivalTimes(ids[path]), expected, path)
		}
		var deadLetters []string
		for _, call := range a.listDeadLetters() {
			deadLetters = append(deadLetters, strings.TrimPrefix(call.URL, rc.URL+"/"))
		}
		assert.ElementsMatch(t, []string{"301", "302", "303", "409", "501", "307", "400", "422", "409?replayed"}, deadLetters)
	})
}

func TestRelayHonorsRetryAfterAndBacksOff(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		rc := newReceiver(t, func(w http.ResponseWriter, r *http.Request, _ int) {
			w.Header().Set("Retry-After", r.URL.RawQuery)
			w.WriteHeader(http.StatusServiceUnavailable)
		})
		a.mustEnqueue(dedupe.Call{URL: rc.URL + "?7200"}, dedupe.Call{URL: rc.URL + "?0"})
		a.exec(`UPDATE dedupe_outbox SET attempts = 3`)
		a.startRelayFor(rc.server, 24*time.Hour, dedupe.WithBackoff(5*time.Minute, time.Hour))
		require.Eventually(t, func() bool { return a.countRows("dedupe_outbox WHERE last_error <> ''") == 2 }, waitTimeout, 5*time.Millisecond)

		minutes := `(due_at - created_at) ` + a.chooseSQL(`/`, `DIV`) + ` 60000`
		assert.Equal(t, 1, a.countRows(`dedupe_outbox WHERE url LIKE '%?7200' AND `+minutes+` = 120`))
		assert.Equal(t, 1, a.countRows(`dedupe_outbox WHERE url LIKE '%?0' AND `+minutes+` BETWEEN 20 AND 40`))
	})
}

func TestRelayStopsBeforeTheRetentionEnds(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		var isHealthy atomic.Bool
		rc := newReceiver(t, func(w http.ResponseWriter, _ *http.Request, _ int) {
			if !isHealthy.Load() {
				w.Header().Set("Retry-After", "7200")
				w.WriteHeader(http.StatusBadGateway)
			}
		})
		id := a.mustEnqueue(dedupe.Call{URL: rc.URL, Body: []byte("b")})[0]
		stop := a.startRelayFor(rc.server, 10*time.Hour)
		require.Eventually(t, func() bool { return a.countRows("dedupe_outbox WHERE attempts = 1") == 1 }, waitTimeout, 5*time.Millisecond)
		assert.Equal(t, 1, a.countRows("dedupe_outbox WHERE (retry_until - created_at) "+a.chooseSQL("/", "DIV")+" 60000 = 9 * 60"))

		// The receiver recovers after the retry window has ended.
		stop()
		isHealthy.Store(true)
		a.exec(`UPDATE dedupe_outbox SET due_at = created_at, retry_until = created_at`)
		a.startRelayFor(rc.server, 10*time.Hour)
		a.waitUntilNonePending()
		assert.Len(t, rc.listArrivalTimes(id), 1)
		deadLetters := a.listDeadLetters()
		require.Len(t, deadLetters, 1)
		assert.WithinDuration(t, time.Now(), deadLetters[0].Enqueued, time.Minute)
		assert.Equal(t, dedupe.UndeliveredCall{
			Method: "POST", URL: rc.URL, Header: http.Header{}, Body: []byte("b"),
			ID: id, Enqueued: deadLetters[0].Enqueued, Attempts: 1, LastError: "status 502 Bad Gateway", Expired: true,
		}, deadLetters[0])
		assert.Contains(t, a.log.String(), "dead-lettered")

		require.ErrorIs(t, a.Requeue(t.Context(), id), dedupe.ErrExpired)
		require.NoError(t, a.Requeue(t.Context(), " "+strings.ToUpper(id), dedupe.ReceiverAsked))
		a.waitUntilNonePending()
		assert.Len(t, rc.listArrivalTimes(id), 2)
		assert.Zero(t, a.countRows("dedupe_outbox"))
	})
}

func TestStalledAttemptIsCanceledWhenTheRetryWindowEnds(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		rc := newReceiver(t, func(_ http.ResponseWriter, r *http.Request, _ int) { <-r.Context().Done() })
		a.mustEnqueue(dedupe.Call{URL: rc.URL + "?secret"})
		a.startRelayFor(rc.server, time.Second, dedupe.WithSendTimeout(time.Hour))
		a.waitUntilNonePending()
		require.Len(t, a.listDeadLetters(), 1)
		assert.NotContains(t, a.listDeadLetters()[0].LastError+a.log.String(), "secret")
	})
}

func TestDeadLettersCanBeRequeuedOrDiscarded(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		rc := newReceiver(t, func(w http.ResponseWriter, _ *http.Request, _ int) { w.WriteHeader(http.StatusUnauthorized) })
		ids := a.mustEnqueue(slices.Repeat([]dedupe.Call{{URL: rc.URL}}, 130)...)
		stop := a.startRelayFor(rc.server, time.Hour)
		a.waitUntilNonePending()
		stop()

		var listed []string
		for call, err := range a.Undelivered(t.Context()) {
			require.NoError(t, err)
			assert.False(t, call.Expired)
			listed = append(listed, call.ID)
			if len(listed) <= 10 {
				require.NoError(t, a.Requeue(t.Context(), call.ID))
			} else {
				require.NoError(t, a.Discard(t.Context(), call.ID))
			}
		}
		assert.ElementsMatch(t, ids, listed)
		assert.Equal(t, 10, a.countRows("dedupe_outbox"))
		assert.Equal(t, 10, a.countRows("dedupe_outbox WHERE due_at IS NOT NULL AND retry_until IS NOT NULL"), "the time limit is deadLetters")
		assert.ErrorIs(t, a.Requeue(t.Context(), "nonsense"), dedupe.ErrNotFound)
	})
}
