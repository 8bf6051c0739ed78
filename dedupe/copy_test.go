package dedupe_test

import (
	"net/http"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
)

// runOnShardPairs runs test with each kind of database as the source and as the destination.
func runOnShardPairs(t *testing.T, test func(t *testing.T, source, destination *app)) {
	t.Parallel()
	t.Run("sqlite to postgres", func(t *testing.T) { test(t, newApp(t, newSQLite(t)), newApp(t, newPostgres(t))) })
	t.Run("postgres to mysql", func(t *testing.T) { test(t, newApp(t, newPostgres(t)), newApp(t, newMySQL(t))) })
	t.Run("mysql to sqlite", func(t *testing.T) { test(t, newApp(t, newMySQL(t)), newApp(t, newSQLite(t))) })
}

func TestCopyKeysMovesOneCaller(t *testing.T) {
	runOnShardPairs(t, func(t *testing.T, source, destination *app) {
		const keyCount = 60 // more than one batch
		assert.Equal(t, dedupe.Void, source.queryState(source.Settle, "alice", "void"))
		assert.Equal(t, dedupe.Void, source.queryState(source.Settle, "bob", "0"))
		firstSent := time.Now()
		source.startServer(source.handleCreate, dedupe.WithRetention(time.Second)).post("purged", "")
		source.purgeAfter(time.Minute)
		assert.Equal(t, dedupe.Unknown, source.queryState(source.Settle, "alice", "blocked"))
		s := source.startServer(source.handleCreate)
		for i := range keyCount {
			s.post(strconv.Itoa(i), `{"a": 1, "b": 2}`)
		}
		source.runOnce(t.Context(), "billing", "1")

		for range 2 {
			copiedCount, err := source.CopyKeys(t.Context(), destination.Store, "alice")
			require.NoError(t, err)
			assert.EqualValues(t, keyCount+2, copiedCount)
		}
		s = destination.startServer(destination.handleCreate)
		for i := range keyCount {
			assert.Equal(t, "run "+strconv.Itoa(i+2), s.post(strconv.Itoa(i), `{"b":2,"a":1}`).body)
		}
		assert.Equal(t, http.StatusUnprocessableEntity, s.post("0", "other").status)
		assert.Equal(t, dedupe.Void, destination.queryState(destination.Lookup, "alice", "void"))
		assert.Equal(t, dedupe.Unknown, destination.queryState(destination.Lookup, "alice", "blocked"))
		assert.Equal(t, dedupe.Unknown, destination.settleSince("purged", firstSent))
		assert.Equal(t, dedupe.Unused, destination.queryState(destination.Lookup, "bob", "0"))
		assert.True(t, destination.runOnce(t.Context(), "billing", "1"), "the destination still does its own inbox work")
		assert.EqualValues(t, keyCount, destination.purgeAfter(25*time.Hour))

		_, err := source.CopyKeys(t.Context(), source.Store, "alice")
		require.ErrorContains(t, err, "destination must be another store")
		_, err = source.CopyKeys(t.Context(), destination.Store, "")
		assert.ErrorContains(t, err, "scope is empty")
	})
}

func TestCopyKeysFailsWhileAKeyAwaitsACall(t *testing.T) {
	runOnShardPairs(t, func(t *testing.T, source, destination *app) {
		source.HandleAnswers("forward", forwardAnswer)
		rc := newScriptedReceiver(t)
		s := source.startServer(newAwaitingHandler(t, rc.URL+"/201"))
		waitForResponse := runAsync(func() testResponse { return s.post("k", "") })
		source.waitForRowCount("dedupe_outbox", 1)
		_, err := source.CopyKeys(t.Context(), destination.Store, "alice")
		require.ErrorContains(t, err, "awaits call")

		source.startRelay(rc.Client(), time.Hour)
		waitForResponse()
		_, err = source.CopyKeys(t.Context(), destination.Store, "alice")
		require.NoError(t, err)
		r := destination.startServer(destination.handleCreate).post("k", "")
		assert.Equal(t, http.StatusCreated, r.status)
		assert.True(t, r.isReplayed())
	})
}
