package dedupe_test

import (
	"context"
	"fmt"
	"math"
	"net/http"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
)

func respondOK(http.ResponseWriter, *http.Request, int) {}

func TestSeveralRelaysSendEachCallOnce(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, db dedupe.Database) {
		rc := newReceiver(t, respondOK)
		apps := []*app{newApp(t, db), newApp(t, db), newApp(t, db)}
		for _, a := range apps {
			a.startRelayFor(rc.server, time.Hour, dedupe.WithConcurrency(4))
		}
		ids := apps[0].mustEnqueue(slices.Repeat([]dedupe.Call{{URL: rc.URL}}, 150)...)
		apps[0].waitUntilNonePending()
		for _, id := range ids {
			assert.Len(t, rc.listArrivalTimes(id), 1)
		}
	})
}

func TestStalledCallBlocksNeitherOthersNorShutdown(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		barrier := newBarrier(t)
		rc := newReceiver(t, func(_ http.ResponseWriter, r *http.Request, attemptNumber int) {
			if r.URL.Path == "/stall" && attemptNumber == 1 {
				barrier.wait()
			}
		})
		stalled := a.mustEnqueue(dedupe.Call{URL: rc.URL + "/stall"})[0]
		stop := a.startRelayFor(rc.server, 24*time.Hour, dedupe.WithConcurrency(2), dedupe.WithSendTimeout(time.Hour))
		<-barrier.reached
		a.mustEnqueue(slices.Repeat([]dedupe.Call{{URL: rc.URL}}, 5)...)
		require.Eventually(t, func() bool { return a.countRows("dedupe_outbox") == 1 }, waitTimeout, 5*time.Millisecond)

		stop()
		a.startRelayFor(rc.server, 24*time.Hour)
		a.waitUntilNonePending() // before the lease would expire
		assert.Len(t, rc.listArrivalTimes(stalled), 2)
	})
}

func TestMaxSendTimeoutDoesNotExpireTheLease(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		rc := newReceiver(t, func(http.ResponseWriter, *http.Request, int) { time.Sleep(100 * time.Millisecond) })
		id := a.mustEnqueue(dedupe.Call{URL: rc.URL})[0]
		a.startRelayFor(rc.server, math.MaxInt64, dedupe.WithSendTimeout(math.MaxInt64))
		a.waitUntilNonePending()
		assert.Len(t, rc.listArrivalTimes(id), 1)
	})
}

func TestRelayThatLostItsLeaseChangesNothing(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, db dedupe.Database) {
		a, b := newApp(t, db), newApp(t, db)
		barriers := []*barrier{newBarrier(t), newBarrier(t)}
		rc := newReceiver(t, func(w http.ResponseWriter, _ *http.Request, attemptNumber int) {
			barriers[attemptNumber-1].wait()
			if attemptNumber == 1 {
				w.WriteHeader(http.StatusBadRequest)
			}
		})
		a.mustEnqueue(dedupe.Call{URL: rc.URL})
		stop := a.startRelayFor(rc.server, time.Hour, dedupe.WithConcurrency(1))
		<-barriers[0].reached
		a.exec(`UPDATE dedupe_outbox SET due_at = 0, leases = leases + 1`)
		b.startRelayFor(rc.server, time.Hour, dedupe.WithSendTimeout(time.Minute))
		<-barriers[1].reached

		barriers[0].release()
		require.Eventually(t, func() bool { return a.log.String() != "" }, waitTimeout, time.Millisecond)
		stop()
		assert.Empty(t, a.listDeadLetters())
		barriers[1].release()
		a.waitUntilNonePending()
	})
}

func TestCallThatCommitsLateIsNotSkipped(t *testing.T) {
	forEachServer(t, func(t *testing.T, db dedupe.Database) {
		a, barrier := newApp(t, db), newBarrier(t)
		rc := newReceiver(t, respondOK)
		a.startRelayFor(rc.server, time.Hour)
		waitForFirstID := runAsync(func() (id string) {
			_, err := a.Once(t.Context(), "c", "slow", func(ctx context.Context, tx *dedupe.Tx) (err error) {
				id, err = tx.Enqueue(ctx, dedupe.Call{URL: rc.URL})
				barrier.wait()
				return err
			})
			assert.NoError(t, err)
			return id
		})
		<-barrier.reached
		a.mustEnqueue(dedupe.Call{URL: rc.URL})
		a.waitUntilNonePending()

		barrier.release()
		id := waitForFirstID()
		a.waitUntilNonePending()
		assert.Len(t, rc.listArrivalTimes(id), 1)
	})
}

func TestRelayRetriesDatabaseErrorsAndStopsOnClose(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		rc := newReceiver(t, respondOK)
		a.mustEnqueue(dedupe.Call{URL: rc.URL})
		a.exec(`ALTER TABLE dedupe_outbox RENAME TO renamed_outbox`)
		waitForRelay := runAsync(func() error {
			return a.Relay(t.Context(), rc.Client(), time.Hour, dedupe.WithBackoff(5*time.Millisecond, time.Second))
		})
		require.Eventually(t, func() bool { return a.log.String() != "" }, waitTimeout, time.Millisecond)
		a.exec(`ALTER TABLE renamed_outbox RENAME TO dedupe_outbox`)
		a.waitUntilNonePending()

		require.NoError(t, a.Close())
		assert.ErrorContains(t, waitForRelay(), "closed")
	})
}

func TestStalledReceiverDelaysNoOther(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		var inFlightCount atomic.Int64
		stalled := newReceiver(t, func(_ http.ResponseWriter, r *http.Request, _ int) {
			inFlightCount.Add(1)
			<-r.Context().Done()
		})
		healthy := newReceiver(t, respondOK)
		a.mustEnqueue(slices.Repeat([]dedupe.Call{{URL: stalled.URL}}, 40)...)
		a.startRelayFor(healthy.server, 24*time.Hour, dedupe.WithSendTimeout(time.Hour))
		require.Eventually(t, func() bool { return inFlightCount.Load() >= 16 }, waitTimeout, time.Millisecond)
		a.mustEnqueue(slices.Repeat([]dedupe.Call{{URL: healthy.URL}}, 40)...)
		a.waitForRowCount("dedupe_outbox", 40)
		assert.EqualValues(t, 16, inFlightCount.Load())
	})
}

func TestLeaseIsRenewedWhileACallIsInFlight(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		rc, barrier := newBlockingProvider(t)
		a.mustEnqueue(dedupe.Call{URL: rc.URL})
		a.startRelayFor(rc.server, time.Hour)
		<-barrier.reached
		var leaseExpiry int64
		require.NoError(t, a.ReadDB().QueryRow(`SELECT due_at FROM dedupe_outbox`).Scan(&leaseExpiry))
		a.waitForRowCount(fmt.Sprint("dedupe_outbox WHERE leases = 1 AND due_at > ", leaseExpiry), 1)
	})
}

func TestPrefetchedCallsAreReleasedUnchanged(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		barrier := newBarrier(t)
		var requestCount atomic.Int64
		rc := newReceiver(t, func(http.ResponseWriter, *http.Request, int) {
			if requestCount.Add(1) > 1 {
				barrier.wait()
			}
		})
		a.mustEnqueue(slices.Repeat([]dedupe.Call{{URL: rc.URL}}, 4)...)
		a.startRelayFor(rc.server, time.Hour, dedupe.WithConcurrency(1))
		a.waitForRowCount("dedupe_outbox WHERE leases > 0 AND attempts = 0 AND doubts = 0 AND retry_until IS NULL", 2)
		barrier.release()
		a.waitUntilNonePending()
		assert.EqualValues(t, 4, requestCount.Load())
	})
}
