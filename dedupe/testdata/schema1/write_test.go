// This wrote the two databases beside it. It runs in the dedupe directory of the
// last commit with schema version 1, 3ef3556:
//
//	OUT=/path/to/this/directory go test -run TestWriteFixtures
package dedupe_test

import (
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
	out, url := os.Getenv("OUT"), pgtest.URL(t)
	for _, db := range []dedupe.Database{sqlite.File(filepath.Join(out, "sqlite.db")), postgres.URL(url)} {
		a := newApp(t, db)
		forever := dedupe.WithRetention(200 * 365 * 24 * time.Hour)
		a.serve(a.create, forever).post("json", `{"b": 1, "a": 2}`)
		a.serve(a.create, forever).post("plain", "plain")
		a.serve(func(w http.ResponseWriter, r *http.Request) {
			dedupe.StoreRefusal(r.Context())
			http.Error(w, "declined", http.StatusPaymentRequired)
		}, forever).post("refused", "")
		a.once(t.Context(), "billing", "1")
		a.mustEnqueue(dedupe.Call{URL: "http://receiver.invalid/kept"})
		a.exec(`UPDATE dedupe_outbox SET due_at = NULL, send_until = created_at, attempts = 3, last_error = 'status 400'`)
		a.mustEnqueue(dedupe.Call{URL: "http://receiver.invalid/due", Body: []byte("due")})
		require.NoError(t, a.Close())
	}
	dump, err := exec.Command("pg_dump", "--inserts", "--no-owner", url).Output()
	require.NoError(t, err)
	onlyForPsql := regexp.MustCompile(`(?m)^(--.*|\\.*|SET .*|SELECT pg_catalog.*|)\n`)
	require.NoError(t, os.WriteFile(filepath.Join(out, "postgres.sql"), onlyForPsql.ReplaceAll(dump, nil), 0o644))
}
