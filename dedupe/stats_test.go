package dedupe_test

import (
	"log/slog"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
)

func TestStats(t *testing.T) {
	t.Parallel()
	a, barrier := newApp(t, newSQLite(t)), newBarrier(t)
	s := a.startServer(a.newBlockingHandler(barrier))
	waitForFirst := runAsync(func() testResponse { return s.post("k", "x") })
	<-barrier.reached
	s.post("k", "x")
	barrier.release()
	waitForFirst()
	for _, body := range []string{"x", "x", "x", "x", "x", "y", "z"} {
		s.post("k", body)
	}
	a.startServer(http.NotFound).post("rejected", "")
	a.startServer(func(http.ResponseWriter, *http.Request) {}).post("no status", "")
	a.startServer(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) }).post("failed", "")
	panickingServer := a.startServer(func(http.ResponseWriter, *http.Request) { panic(errInjected) })
	_, err := panickingServer.tryRequest(panickingServer.newRequest("POST", "/", "panic", ""))
	require.Error(t, err)
	assert.Equal(t, dedupe.Stats{Runs: 5, Replays: 5, Conflicts: 1, Mismatches: 2, Failures: 3}, a.Stats())
}

// This test is not parallel, since it replaces the default logger.
func TestCauseOfA5xxIsLoggedToTheDefaultLogger(t *testing.T) {
	store, err := dedupe.Open(t.Context(), newSQLite(t))
	require.NoError(t, err)
	defer store.Close()
	var log lockedBuffer
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewTextHandler(&log, nil)))

	newServer(t, store.Middleware(getCaller)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = dedupe.TxFrom(r.Context()).Unguarded().ExecContext(r.Context(), `SELECT missing_column`)
		w.WriteHeader(http.StatusInternalServerError)
	}))).post("k", "")
	assert.Contains(t, log.String(), "no such column: missing_column")
}
