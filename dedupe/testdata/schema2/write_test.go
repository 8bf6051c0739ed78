// This wrote the two databases beside it. It runs in the dedupe directory of
// the release 63d7575, with upgrade_test.go of the commit that added this file:
//
//	OUT=/path/to/this/directory go test -run TestWriteFixtures
package dedupe_test

import (
	"context"
	"errors"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/pgtest"
	"github.com/idemhttp/idem/dedupe/postgres"
	"github.com/idemhttp/idem/dedupe/sqlite"
)

func TestWriteFixtures(t *testing.T) {
	outputDirectory, url := os.Getenv("OUT"), pgtest.URL(t)
	for _, db := range []dedupe.Database{sqlite.File(filepath.Join(outputDirectory, "sqlite.db")), postgres.URL(url)} {
		a := newApp(t, db)
		writeKeys(t, a)
		writeCalls(t, a)
		require.NoError(t, a.Close())
	}
	dump, err := exec.Command("pg_dump", "--inserts", "--no-owner", url).Output()
	require.NoError(t, err)
	onlyForPsql := regexp.MustCompile(`(?m)^(--.*|\\.*|SET .*|SELECT pg_catalog.*|)\n`)
	require.NoError(t, os.WriteFile(filepath.Join(outputDirectory, "postgres.sql"), onlyForPsql.ReplaceAll(dump, nil), 0o644))
}

const longRetention = 200 * 365 * 24 * time.Hour

func writeKeys(t *testing.T, a *app) {
	for _, stored := range listSchema2Requests() {
		s := a.serve(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Location", "/orders/1")
			w.WriteHeader(http.StatusCreated)
			_, _ = w.Write([]byte(stored.key))
		}, append(stored.options, dedupe.WithRetention(longRetention))...)
		require.Equal(t, http.StatusCreated, stored.send(s, stored.key, stored.body).status, stored.key)
	}
	a.serve(func(w http.ResponseWriter, r *http.Request) {
		dedupe.StoreRefusal(r.Context())
		http.Error(w, "declined", http.StatusPaymentRequired)
	}, dedupe.WithRetention(longRetention)).post("refused", "")
	require.Equal(t, dedupe.Void, a.state(a.Settle, "alice", "settled"))
	require.True(t, a.once(t.Context(), "billing", "1"))
}

func writeCalls(t *testing.T, a *app) {
	a.HandleAnswers("pass", pass)
	a.HandleAnswers("note", func(context.Context, *dedupe.Tx, dedupe.Call, dedupe.Answer) error { return errors.New("broken") })

	// The relay finishes these calls, or dead-letters them.
	ctx, stop := context.WithCancel(t.Context())
	client := newInMemoryClient(t, func(w http.ResponseWriter, r *http.Request) {
		w.WriteHeader(map[string]int{
			"/rejected": 400, "/expired": 500, "/answered": 201, "/paid": 201, "/declined": 402, "/unauthorized": 401, "/retried": 503,
		}[r.URL.Path])
	})
	relay := async(func() error { return a.Relay(ctx, client, time.Second) })
	for _, name := range []string{"paid", "declined", "unauthorized"} {
		_, err := a.Send(ctx, name, dedupe.Call{URL: fixtureOrigin + "/" + name, Declines: []int{http.StatusPaymentRequired}})
		require.NoError(t, err)
	}
	a.mustEnqueue(dedupe.Call{URL: fixtureOrigin + "/rejected", OrderingKey: "order-1"}, dedupe.Call{URL: fixtureOrigin + "/expired"},
		dedupe.Call{URL: fixtureOrigin + "/answered", OnAnswer: "note", State: []byte("answered")})
	a.awaitCount("dedupe_outbox WHERE due_at IS NULL", 3)
	stop()
	require.NoError(t, relay())

	// This call is pending after one attempt.
	ctx, stop = context.WithCancel(t.Context())
	relay = async(func() error { return a.Relay(ctx, client, longRetention) })
	a.mustEnqueue(dedupe.Call{URL: fixtureOrigin + "/retried"})
	a.awaitCount("dedupe_outbox WHERE due_at IS NOT NULL AND attempts = 1", 1)
	stop()
	require.NoError(t, relay())

	// These calls are pending, and have had no attempt.
	a.mustEnqueue(
		dedupe.Call{Method: http.MethodPut, URL: fixtureOrigin + "/pending", Header: http.Header{"X-Note": {"a b"}}, Body: []byte("body")},
		dedupe.Call{URL: fixtureOrigin + "/blocked", OrderingKey: "order-1"},
		dedupe.Call{Topic: "orders", Body: []byte("shipped")})
	s := a.serve(awaiting(t, fixtureOrigin+"/awaited"), dedupe.WithRetention(longRetention), dedupe.WithRouteTimeout(time.Second))
	require.Equal(t, http.StatusServiceUnavailable, s.post("awaited", "").status)
	ctx, stop = context.WithTimeout(t.Context(), time.Second)
	defer stop()
	_, err := a.Send(ctx, "interrupted", dedupe.Call{URL: fixtureOrigin + "/interrupted"})
	require.ErrorIs(t, err, context.DeadlineExceeded)
}
