package dedupe_test

import (
	"context"
	"fmt"
	"net/http"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
)

func (a *app) queryState(query func(context.Context, string, string) (dedupe.Result, error), scope, key string) dedupe.State {
	result, err := query(a.t.Context(), scope, key)
	assert.NoError(a.t, err)
	return result.State
}

func TestLookupAndSettle(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		s := a.startServer(a.handleCreate)
		assert.Equal(t, dedupe.Unused, a.queryState(a.Lookup, "alice", "k"))
		s.post("k", "x")
		for _, query := range []func(context.Context, string, string) (dedupe.Result, error){a.Lookup, a.Settle} {
			result, err := query(t.Context(), "alice", ` "k" `)
			require.NoError(t, err)
			assert.Equal(t, dedupe.Result{State: dedupe.Applied, Status: 201, Header: http.Header{}, Body: []byte("run 1")}, result)
			_, err = query(t.Context(), "", "k")
			require.ErrorContains(t, err, "scope is empty")
		}
		assert.Equal(t, dedupe.Void, a.queryState(a.Settle, "bob", "k"))
		assert.True(t, s.post("k", "x").isReplayed(), "bob's key is not alice's")

		assert.Equal(t, dedupe.Void, a.queryState(a.Settle, "alice", "late"))
		a.ageKeys(100 * 365 * 24 * time.Hour)
		_, err := a.Purge(t.Context())
		require.NoError(t, err)
		assertProblem(t, s.post("late", "y"), http.StatusGone, "void")
		assert.Equal(t, dedupe.Void, a.queryState(a.Lookup, "alice", "late"))
		assert.Equal(t, []string{"x"}, a.listEffects())
	})
}

// In either order of Settle and the request, a key is void if and only if its request had no effect.
func TestSettleRacesWithTheRequest(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, db dedupe.Database) {
		a, b, pause := newApp(t, db), newApp(t, db), newBarrier(t)
		blockingServer := a.startServer(a.newBlockingHandler(pause))
		first := runAsync(func() testResponse { return blockingServer.post("held", "held") })
		<-pause.reached
		assert.Equal(t, dedupe.Unused, b.queryState(b.Lookup, "alice", "held"))
		settled := runAsync(func() dedupe.State { return b.queryState(b.Settle, "alice", "held") })
		pause.release()
		assert.Equal(t, dedupe.Applied, settled())
		assert.Equal(t, http.StatusCreated, first().status)

		s := a.startServer(a.handleCreate)
		for i := range 20 {
			key := strconv.Itoa(i)
			posted := runAsync(func() testResponse { return s.postUntilFinal(key, key) })
			time.Sleep(time.Duration(i) * 50 * time.Microsecond) // varies the winner
			state, status := b.queryState(b.Settle, "alice", key), posted().status
			assert.Equal(t, map[int]dedupe.State{201: dedupe.Applied, 410: dedupe.Void}[status], state)
			assert.Equal(t, state == dedupe.Applied, a.countRows(`effects WHERE name = '`+key+`'`) == 1)
		}
	})
}

func TestSettleHandler(t *testing.T) {
	t.Parallel()
	a := newApp(t, newSQLite(t))
	a.startServer(a.handleCreate).post("a&b", "x")
	s := newServer(t, a.SettleHandler(getCaller))
	query := func(method, query string) testResponse { return s.doRequest(s.newRequest(method, "/?"+query, "", "")) }

	assert.JSONEq(t, `{"state": "applied", "status": 201, "body": "cnVuIDE="}`, query("POST", "key=a%26b").body)
	assertProblem(t, query("GET", "key=k"), http.StatusMethodNotAllowed, "POST")
	assertProblem(t, query("POST", ""), http.StatusBadRequest, "empty")
	anonymous := s.newRequest("POST", "/?key=k", "", "")
	anonymous.Header.Del("Caller")
	assertProblem(t, s.doRequest(anonymous), http.StatusForbidden, "not identified")
	inside := a.startServer(a.SettleHandler(getCaller).ServeHTTP)
	assertProblem(t, inside.doRequest(inside.newRequest("POST", "/?key=k", "other", "")), http.StatusInternalServerError, "failed")
	assert.Contains(t, a.log.String(), "inside the middleware")

	assert.Equal(t, dedupe.Unused, a.queryState(a.Lookup, "alice", "k"))
	assert.JSONEq(t, `{"state": "void"}`, query("POST", "key=k").body)
}

func TestErase(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		s := a.startServer(a.handleCreate)
		s.post("k", `{"secret": 1}`)
		bobRequest := s.newRequest("POST", "/", "k", "bob's")
		bobRequest.Header.Set("Caller", "bob")
		s.doRequest(bobRequest)
		a.queryState(a.Settle, "alice", "void")

		erased, err := a.Erase(t.Context(), "alice")
		require.NoError(t, err)
		assert.EqualValues(t, 2, erased)
		assert.Equal(t, 1, a.countRows(`dedupe_keys WHERE COALESCE(caller, fingerprint, content, body) IS NOT NULL OR header IS NOT NULL`))
		assert.Equal(t, dedupe.Applied, a.queryState(a.Lookup, "bob", "k"))
		assert.Equal(t, dedupe.Erased, a.queryState(a.Settle, "alice", "k"))
		assert.Equal(t, dedupe.Void, a.queryState(a.Lookup, "alice", "void"))
		assertProblem(t, s.post("k", `{"secret": 1}`), http.StatusInternalServerError, "not stored")
		assert.Equal(t, 2, a.countRows("effects"), "a late retry has no effect")
	})
}

func (a *app) settleSince(key string, firstSent time.Time) dedupe.State {
	result, err := a.SettleSince(a.t.Context(), "alice", key, firstSent)
	assert.NoError(a.t, err)
	return result.State
}

// purgeAfter moves the expiry of every key back by d, purges, and returns the number of purged keys.
func (a *app) purgeAfter(d time.Duration) int64 {
	a.ageKeys(d)
	keyCount, err := a.Purge(a.t.Context())
	require.NoError(a.t, err)
	return keyCount
}

func TestSettleReportsVoidOnlyWithProof(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, db dedupe.Database) {
		// The process that settles has no middleware, and knows no retention.
		a, operator := newApp(t, db, dedupe.WithInboxRetention(time.Second)), newApp(t, db)
		a.runOnce(t.Context(), "c", "1")
		require.EqualValues(t, 1, a.purgeAfter(time.Minute))
		assert.Equal(t, dedupe.Void, operator.queryState(operator.Settle, "alice", "void"), "no request key has been purged")

		const age = 25 * time.Hour
		s, firstSent := a.startServer(a.handleCreate), time.Now().Add(-age)
		s.post("purged", "purged")
		s.post("skewed", "skewed")
		a.exec(fmt.Sprint(`UPDATE dedupe_keys SET created_at = created_at - `, age.Milliseconds()))
		require.EqualValues(t, 2, a.purgeAfter(age))

		assert.Equal(t, dedupe.Unknown, operator.queryState(operator.Settle, "alice", "purged"))
		assert.Equal(t, dedupe.Unknown, operator.settleSince("purged", firstSent))
		assert.Equal(t, dedupe.Unknown, operator.settleSince("skewed", firstSent.Add(time.Hour)))
		assert.Equal(t, dedupe.Void, operator.settleSince("recent", time.Now().Add(-20*time.Hour)))
		assert.Equal(t, dedupe.Void, operator.queryState(operator.Settle, "alice", "recent"), "void is final")
		assert.Equal(t, dedupe.Unknown, operator.queryState(operator.Settle, "alice", "late proof"))
		assert.Equal(t, dedupe.Void, operator.settleSince("late proof", time.Now().Add(time.Second)))
		_, err := operator.SettleSince(t.Context(), "alice", "purged", time.Now().Add(time.Hour))
		require.ErrorContains(t, err, "in the future")

		assert.Zero(t, a.purgeAfter(1000*time.Hour))
		assert.Equal(t, dedupe.Unknown, operator.queryState(operator.Lookup, "alice", "purged"))
		blocked := s.post("purged", "purged")
		assertProblem(t, blocked, http.StatusInternalServerError, "may have been applied")
		assert.True(t, blocked.isReplayed())
		assertProblem(t, s.post("late proof", ""), http.StatusGone, "void")
		assert.Equal(t, []string{"c/1", "purged", "skewed"}, a.listEffects())
	})
}

func TestSettleHandlerTakesTheTimeOfTheFirstSend(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		a.startServer(a.handleCreate).post("purged", "")
		a.exec(`UPDATE dedupe_keys SET created_at = created_at - 3600000`)
		a.purgeAfter(25 * time.Hour)
		s := newServer(t, a.SettleHandler(getCaller))
		postQuery := func(query string) testResponse { return s.doRequest(s.newRequest("POST", "/?"+query, "", "")) }

		assert.JSONEq(t, `{"state": "unknown"}`, postQuery("key=purged").body)
		assert.JSONEq(t, `{"state": "unknown"}`, postQuery("key=purged&first_sent=2020-01-01t00:00:00z").body)
		assert.JSONEq(t, `{"state": "void"}`, postQuery("key=k&first_sent="+time.Now().In(time.FixedZone("", 7200)).Format(time.RFC3339)).body)
		assertProblem(t, postQuery("key=purged&first_sent=yesterday"), http.StatusBadRequest, "RFC 3339")
		assertProblem(t, postQuery("key=purged&first_sent=9999-01-01T00:00:00Z"), http.StatusBadRequest, "in the future")
	})
}
