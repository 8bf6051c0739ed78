package dedupe_test

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
)

// startRelay runs a relay with a short backoff, and returns a function that stops it.
func (a *app) startRelay(client *http.Client, retention time.Duration, opts ...dedupe.RelayOption) (stop func()) {
	ctx, cancel := context.WithCancel(a.t.Context())
	opts = append(opts, dedupe.WithBackoff(5*time.Millisecond, 50*time.Millisecond), dedupe.WithGracePeriod(0))
	waitForResult := runAsync(func() error { return a.Relay(ctx, client, retention, opts...) })
	stop = func() {
		cancel()
		assert.NoError(a.t, waitForResult())
	}
	a.t.Cleanup(stop)
	return stop
}

// ageCalls moves the first attempt of every call back by d.
func (a *app) ageCalls(d time.Duration) {
	a.exec(fmt.Sprintf(`UPDATE dedupe_outbox SET first_attempt_at = first_attempt_at - %d, retry_until = retry_until - %[1]d`, d.Milliseconds()))
}

// waitForRetryWindow waits until the call with id has the retry window expected.
func (a *app) waitForRetryWindow(id string, expected time.Duration) {
	a.t.Helper()
	a.waitForRowCount(fmt.Sprintf(`dedupe_outbox WHERE id = '%s' AND attempts > 0 AND retry_until - first_attempt_at = %d`, id, expected.Milliseconds()), 1)
}

func discardMessage(context.Context, string, dedupe.Call) error { return nil }

func TestConflictingRelayIsRejected(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		rc, client := newReceiver(t, respondOK), &http.Client{}
		stop := a.startRelay(client, time.Hour, dedupe.WithPublisher(discardMessage))
		a.waitForRowCount("dedupe_retentions", 2)

		ctx, cancel := context.WithTimeout(t.Context(), waitTimeout)
		defer cancel()
		require.ErrorContains(t, a.Relay(ctx, &http.Client{}, time.Hour), "another client")
		require.ErrorContains(t, a.Relay(ctx, client, 2*time.Hour), "retention is 2h0m0s, but a running relay of this store has 1h0m0s")
		require.ErrorContains(t, a.Relay(ctx, client, time.Minute), "retention is 1m0s")
		require.ErrorContains(t, a.Relay(ctx, nil, time.Hour, dedupe.WithPublisher(discardMessage)), "already has WithPublisher")
		assert.Contains(t, a.log.String(), "a relay was not started")
		assert.Equal(t, 2, a.countRows("dedupe_retentions"), "a rejected relay stores no retention")

		// A stopped relay conflicts with none. Nor do equal ones, or those for different kinds of call.
		stop()
		client = &http.Client{}
		a.startRelay(client, 2*time.Hour)
		a.startRelay(client, 2*time.Hour)
		a.startRelay(nil, time.Minute, dedupe.WithPublisher(discardMessage))
		a.mustEnqueue(dedupe.Call{URL: rc.URL}, dedupe.Call{Topic: "orders"})
		a.waitForRowCount("dedupe_outbox", 0)
	})
}

func TestShortestRetentionOfAllProcessesApplies(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, db dedupe.Database) {
		long, short, rc := newApp(t, db), newApp(t, db), newScriptedReceiver(t)
		earlierID := long.mustEnqueue(dedupe.Call{URL: rc.URL + "/500"})[0]
		short.startRelay(nil, time.Minute, dedupe.WithPublisher(discardMessage)) // it sends no HTTP call, so it does not count
		long.waitForRowCount("dedupe_retentions", 1)
		stopLong := long.startRelay(&http.Client{}, 100*time.Hour)
		long.waitForRetryWindow(earlierID, 90*time.Hour)
		stopLong()

		// The relay with the short retention stops without leasing a call.
		long.exec(`UPDATE dedupe_outbox SET due_at = retry_until`)
		stopShort := short.startRelay(&http.Client{}, 10*time.Hour)
		long.waitForRowCount("dedupe_retentions", 3)
		stopShort()
		long.ageCalls(9 * time.Hour)
		long.exec(`UPDATE dedupe_outbox SET due_at = 0`)
		attemptCount := long.sumAttempts()

		stopLong = long.startRelay(&http.Client{}, 100*time.Hour)
		assert.True(t, long.waitForDeadLetter().Expired)
		assert.Equal(t, attemptCount, long.sumAttempts(), "it is not sent past the shorter retention")
		long.waitForRetryWindow(long.mustEnqueue(dedupe.Call{URL: rc.URL + "/500"})[0], 9*time.Hour)
		stopLong()

		long.exec(`UPDATE dedupe_retentions SET expires_at = 0`)
		long.startRelay(&http.Client{}, 100*time.Hour)
		long.waitForRetryWindow(long.mustEnqueue(dedupe.Call{URL: rc.URL + "/500"})[0], 90*time.Hour)
	})
}

func (a *app) sumAttempts() (attemptCount int) {
	require.NoError(a.t, a.ReadDB().QueryRow(`SELECT SUM(attempts) FROM dedupe_outbox`).Scan(&attemptCount))
	return attemptCount
}

func TestRunningRelayRenewsItsRetention(t *testing.T) {
	forEachDialect(t, func(_ *testing.T, a *app) {
		a.startRelay(&http.Client{}, time.Second)
		a.waitForRowCount("dedupe_retentions", 1)
		a.exec(`UPDATE dedupe_retentions SET expires_at = 0`)
		a.waitForRowCount("dedupe_retentions WHERE expires_at > 0", 1)
	})
}

func TestReceiversRetentionLimitsRetries(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		rc := newReceiver(t, func(w http.ResponseWriter, r *http.Request, _ int) {
			w.Header().Set("Idempotency-Retention", r.URL.Path[1:])
			switch r.URL.RawQuery {
			case "dropped":
				panic(http.ErrAbortHandler)
			case "unprocessed":
				w.WriteHeader(http.StatusTooEarly)
			case "":
				w.WriteHeader(http.StatusInternalServerError)
			}
		})
		stop := a.startRelay(&http.Client{Transport: &http.Transport{DisableKeepAlives: true}}, 10*time.Hour)
		a.mustEnqueue(dedupe.Call{URL: rc.URL + "/7200?delivered"})
		a.waitForRowCount("dedupe_outbox", 0)
		for target, expected := range map[string]time.Duration{
			"/3600": 54 * time.Minute, "/7200?dropped": 108 * time.Minute, "/3600?unprocessed": 9 * time.Hour,
			"/360000": 9 * time.Hour, "/0": 9 * time.Hour, "/-1": 9 * time.Hour, "/1h": 9 * time.Hour, "/99999999999999999999": 9 * time.Hour,
		} {
			a.waitForRetryWindow(a.mustEnqueue(dedupe.Call{URL: rc.URL + target})[0], expected)
		}

		// The limit is stored, so it applies to a relay that has received no response.
		stop()
		a.exec(`DELETE FROM dedupe_outbox WHERE url NOT LIKE '%dropped'`)
		a.ageCalls(2 * time.Hour)
		attemptCount := a.sumAttempts()
		a.startRelay(&http.Client{}, 10*time.Hour)
		assert.True(t, a.waitForDeadLetter().Expired)
		assert.Equal(t, attemptCount, a.sumAttempts())
	})
}

func TestBearerTransportSendsTheTokenToOneOrigin(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		var providerTokenCount, webhookTokenCount atomic.Int64
		startCountingReceiver := func(tokenCount *atomic.Int64) *receiver {
			return newReceiver(t, func(_ http.ResponseWriter, r *http.Request, _ int) {
				tokenCount.Add(int64(len(r.Header["Authorization"])))
			})
		}
		provider, webhook := startCountingReceiver(&providerTokenCount), startCountingReceiver(&webhookTokenCount)
		a.mustEnqueue(slices.Repeat([]dedupe.Call{{URL: provider.URL + "/charges"}, {URL: webhook.URL + "/" + provider.URL}}, 10)...)
		a.startRelay(&http.Client{Transport: bearerTransport{origin: provider.URL, token: "secret"}}, time.Hour)
		a.waitForRowCount("dedupe_outbox", 0)
		assert.EqualValues(t, 10, providerTokenCount.Load())
		assert.Zero(t, webhookTokenCount.Load())
	})
}
