package dedupe_test

import (
	"context"
	"io"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/internal/pgserver"
	"github.com/idemhttp/idem/dedupe/pgtest"
	"github.com/idemhttp/idem/dedupe/postgres"
)

// standbyWaitSessions selects the sessions whose commit no standby has acknowledged yet.
const standbyWaitSessions = `pg_stat_activity WHERE wait_event = 'SyncRep'`

// The subtests share a primary, which is slow to start. Each starts and
// ends with no standby connected.
func TestStandbyOutageAndFailover(t *testing.T) {
	t.Parallel()
	pgtest.URL(t) // skips without PostgreSQL
	primary, err := pgserver.Start()
	require.NoError(t, err)
	t.Cleanup(primary.Stop)
	a := newApp(t, postgres.URL(primary.URL("postgres")))
	a.exec(`ALTER SYSTEM SET synchronous_standby_names = '*'`)
	a.exec(`SELECT pg_reload_conf()`)
	standby := a.startStandby(primary)
	require.Equal(t, http.StatusCreated, a.startServer(a.handleCreate).post("safe", "safe").status)
	standby.Stop()

	t.Run("no commit is acknowledged", func(t *testing.T) { testNoCommitIsAcknowledged(t, primary) })
	t.Run("a lost commit is charged once", func(t *testing.T) { testLostCommitIsChargedOnce(t, primary) })
	t.Run("no call is sent", func(t *testing.T) { testNoCallIsSent(t, primary) })
}

// cancelStandbyWait cancels a commit's wait for the standby, after which PostgreSQL reports the commit as successful.
func (a *app) cancelStandbyWait() {
	a.waitForRowCount(standbyWaitSessions, 1)
	a.exec(`SELECT pg_cancel_backend(pid) FROM ` + standbyWaitSessions)
}

func (a *app) startStandby(primary *pgserver.Server) *pgserver.Server {
	standby, err := primary.StartStandby()
	require.NoError(a.t, err)
	a.t.Cleanup(standby.Stop)
	a.waitForRowCount(`pg_stat_replication WHERE sync_state = 'sync'`, 1)
	return standby
}

func testNoCommitIsAcknowledged(t *testing.T, primary *pgserver.Server) {
	a := newApp(t, postgres.PgxPool(newPgxPool(t, primary.URL("postgres")+"&client_min_messages=error")))
	longTimeoutServer, shortTimeoutServer := a.startServer(a.handleCreate), a.startServer(a.handleCreate, dedupe.WithRouteTimeout(300*time.Millisecond))

	waitForFirst := runAsync(func() testResponse { return longTimeoutServer.post("canceled", "canceled") })
	a.cancelStandbyWait()
	assertProblem(t, waitForFirst(), http.StatusServiceUnavailable, "may have been applied")

	// The timeout cancels the wait too.
	require.Eventually(t, func() bool {
		assert.NotEqual(t, http.StatusCreated, shortTimeoutServer.post("late", "late").status)
		return a.countRows(`effects WHERE name = 'late'`) == 1
	}, waitTimeout, time.Millisecond)

	for _, key := range []string{"canceled", "late"} {
		assert.Equal(t, http.StatusServiceUnavailable, shortTimeoutServer.post(key, key).status, "a retry of %s", key)
	}
	for _, queryKey := range []func(context.Context, string, string) (dedupe.Result, error){a.Lookup, a.Settle} {
		ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
		_, err := queryKey(ctx, "alice", "late")
		cancel()
		require.Error(t, err)
	}

	// With a standby again the retries get the stored responses, which survive a failover.
	standby := a.startStandby(primary)
	assert.True(t, longTimeoutServer.postUntilFinal("late", "late").isReplayed())
	assert.True(t, longTimeoutServer.postUntilFinal("canceled", "canceled").isReplayed())
	require.NoError(t, standby.Exec(t.Context(), `ALTER SYSTEM RESET synchronous_standby_names`))
	require.NoError(t, standby.Exec(t.Context(), `SELECT pg_reload_conf(), pg_promote()`))
	promotedApp := newApp(t, postgres.URL(standby.URL("postgres")))
	assert.True(t, promotedApp.startServer(promotedApp.handleCreate).post("late", "late").isReplayed())
	assert.Equal(t, []string{"canceled", "late", "safe"}, promotedApp.listEffects())
}

func testNoCallIsSent(t *testing.T, primary *pgserver.Server) {
	a, receiver := newApp(t, postgres.URL(primary.URL("postgres"))), newReceiver(t, respondOK)
	a.HandleAnswers("record", recordAnswer)
	s := a.startServer(func(w http.ResponseWriter, r *http.Request) {
		id, err := dedupe.TxFrom(r.Context()).Enqueue(r.Context(), dedupe.Call{URL: receiver.URL, OnAnswer: "record"})
		assert.NoError(t, err)
		_, _ = io.WriteString(w, id)
	})

	// The call is visible to a relay, although a failover would lose it.
	waitForFirst := runAsync(func() testResponse { return s.post("k", "") })
	a.cancelStandbyWait()
	require.Equal(t, http.StatusServiceUnavailable, waitForFirst().status)
	require.Equal(t, 1, a.countRows("dedupe_outbox"))

	// The commit of its lease waits too.
	a.startRelayFor(receiver.server, time.Hour, dedupe.WithSendTimeout(time.Second))
	a.cancelStandbyWait()
	a.waitForRowCount("dedupe_outbox WHERE leases = 1", 1)
	a.waitForRowCount(standbyWaitSessions, 1) // the lease has expired, and the relay acquires another
	require.Empty(t, receiver.listKeys())

	a.startStandby(primary)
	retry := s.postUntilFinal("k", "")
	assert.True(t, retry.isReplayed())
	a.waitForRowCount("dedupe_outbox", 0)
	assert.Equal(t, []string{retry.body}, receiver.listKeys())
	assert.Equal(t, 1, a.countRows(`effects WHERE name = ': 200 true'`))
}

func testLostCommitIsChargedOnce(t *testing.T, primary *pgserver.Server) {
	provider := newReceiver(t, respondOK)
	standby, err := primary.StartStandby()
	require.NoError(t, err)
	t.Cleanup(standby.Stop)
	require.NoError(t, standby.Exec(t.Context(), `SELECT pg_promote()`)) // it receives none of the following commits

	for _, database := range []*pgserver.Server{primary, standby} {
		a := newApp(t, postgres.URL(database.URL("postgres")+"&synchronous_commit=local"))
		response := a.startServer(func(w http.ResponseWriter, r *http.Request) {
			_, err := dedupe.TxFrom(r.Context()).Enqueue(r.Context(), dedupe.Call{URL: provider.URL})
			assert.NoError(t, err)
			w.WriteHeader(http.StatusCreated)
		}, dedupe.WithRetention(100_000*time.Hour)).post("lost", "")
		require.Equal(t, http.StatusCreated, response.status)
		require.False(t, response.isReplayed())
		stopRelay := a.startRelayFor(provider.server, time.Hour)
		a.waitForRowCount("dedupe_outbox", 0)
		stopRelay()
	}
	require.Len(t, provider.listKeys(), 1)
	assert.Len(t, provider.listArrivalTimes(provider.listKeys()[0]), 2)
}
