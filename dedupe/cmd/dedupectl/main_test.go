package main

import (
	"context"
	"crypto/rand"
	"database/sql"
	"encoding/json/v2"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/mysql"
	"github.com/idemhttp/idem/dedupe/mysqltest"
	"github.com/idemhttp/idem/dedupe/pgtest"
	"github.com/idemhttp/idem/dedupe/postgres"
	"github.com/idemhttp/idem/dedupe/sqlite"
)

func TestMain(m *testing.M) {
	defer mysqltest.Stop()
	pgtest.Main(m)
}

type commandResult struct {
	exitCode       int
	stdout, stderr string
}

func runCommand(t *testing.T, stdin string, args ...string) commandResult {
	var stdout, stderr strings.Builder
	exitCode := run(t.Context(), args, strings.NewReader(stdin), &stdout, &stderr)
	return commandResult{exitCode, stdout.String(), stderr.String()}
}

// A fixture is a service's store, and the location at which dedupectl opens it.
type fixture struct {
	*dedupe.Store
	t        *testing.T
	location string
}

func forEachDatabase(t *testing.T, test func(*testing.T, fixture)) {
	t.Parallel()
	runTest := func(t *testing.T, location string, database dedupe.Database) {
		store, err := dedupe.Open(t.Context(), database)
		require.NoError(t, err)
		defer store.Close()
		test(t, fixture{store, t, location})
	}
	t.Run("sqlite", func(t *testing.T) {
		path := filepath.Join(t.TempDir(), "my #1?.db")
		runTest(t, path, sqlite.File(path))
	})
	t.Run("postgres", func(t *testing.T) {
		databaseURL := pgtest.URL(t)
		runTest(t, databaseURL, postgres.URL(databaseURL))
	})
	t.Run("mysql", func(t *testing.T) {
		databaseURL := mysqltest.URL(t)
		runTest(t, databaseURL, mysql.URL(databaseURL))
	})
}

func (f fixture) runCommand(stdin string, args ...string) commandResult {
	return runCommand(f.t, stdin, append([]string{"-db", f.location}, args...)...)
}

func (f fixture) requireOutput(args ...string) string {
	f.t.Helper()
	result := f.runCommand("", args...)
	require.Equal(f.t, exitSuccess, result.exitCode, result.stderr)
	return result.stdout
}

func decodeOutput[T any](f fixture, args ...string) (value T) {
	f.t.Helper()
	require.NoError(f.t, json.Unmarshal([]byte(f.requireOutput(append(args, "-json")...)), &value))
	return value
}

func (f fixture) listCallIDs(filters ...string) (ids []string) {
	for _, view := range decodeOutput[[]callView](f, append([]string{"list"}, filters...)...) {
		ids = append(ids, view.ID)
	}
	return ids
}

// Column assignments for enqueueCall.
const (
	pendingColumns       = `attempts = 0`
	inFlightColumns      = `doubts = 1, leases = 1`
	rejectedColumns      = `due_at = NULL, attempts = 1, last_error = 'status 404 Not Found'`
	expiredColumns       = `due_at = NULL, attempts = 9, doubts = 1, retry_until = 0`
	untrustedErrorColumn = "last_error = 'Post \"https://h.example/SECRET\": \x1b[2J\r\n\u009b\u202e\x7f'"
)

func (f fixture) enqueueCall(call dedupe.Call, columns string) (id string) {
	_, err := f.Once(f.t.Context(), "test", rand.Text(), func(ctx context.Context, tx *dedupe.Tx) (err error) {
		id, err = tx.Enqueue(ctx, call)
		if err == nil {
			_, err = tx.ExecContext(ctx, `UPDATE dedupe_outbox SET `+columns+` WHERE id = '`+id+`'`)
		}
		return err
	})
	require.NoError(f.t, err)
	return id
}

// postAsAlice sends a request through the middleware to a handler that responds with a token.
func (f fixture) postAsAlice(key string) (status int) {
	req := httptest.NewRequestWithContext(f.t.Context(), http.MethodPost, "/", nil)
	req.Header.Set("Idempotency-Key", key)
	recorder := httptest.NewRecorder()
	f.Middleware(func(*http.Request) string { return "alice" })(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("X-Token", "SECRET")
		w.WriteHeader(http.StatusCreated)
		_, _ = io.WriteString(w, "SECRET\x1b")
	})).ServeHTTP(recorder, req)
	return recorder.Code
}

func TestBacklogAndList(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, f fixture) {
		assert.JSONEq(t, `[]`, f.requireOutput("list", "-json"))
		deadID := f.enqueueCall(dedupe.Call{URL: "https://a.example/hook", Queue: "webhooks"}, rejectedColumns+`, created_at = 0`)
		pendingID := f.enqueueCall(dedupe.Call{Topic: "orders", OrderingKey: "k"}, pendingColumns)

		assert.Regexp(t, `\(default\) +1 +0 .* NONE\nwebhooks +0 +1 `, f.requireOutput("backlog"))
		assert.Equal(t, backlogView{Queue: "webhooks", DeadLetterCount: 1}, decodeOutput[[]backlogView](f, "backlog")[1])
		assert.Regexp(t, deadID+` +dead +webhooks +POST https://a.example +1970-01-01T00:00:00Z +1 +no +status 404`, f.requireOutput(" LIST"))

		for _, filter := range [][]string{{"-status", " Dead"}, {"-queue", "Webhooks"}, {"-url", "https://a."}, {"-error", "404"}, {"-before", "1H"}} {
			assert.Equal(t, []string{deadID}, f.listCallIDs(filter...), filter)
		}
		for _, filter := range [][]string{{"-queue", ""}, {"-queue", "(Default)"}, {"-topic", "orders"}, {"-ordering-key", "k"}, {"-since", "2000-01-01t00:00:00z"}} {
			assert.Equal(t, []string{pendingID}, f.listCallIDs(filter...), filter)
		}
		assert.Empty(t, f.listCallIDs("-scope", "alice"))
		assert.Equal(t, []string{deadID}, f.listCallIDs("-limit", "1"))
		assert.Contains(t, f.runCommand("", "list", "-limit", "1").stderr, "More than 1 calls match")
	})
}

func TestOutputHasNoCredentialOrControlCharacter(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, f fixture) {
		id := f.enqueueCall(dedupe.Call{
			URL: "https://SECRET:SECRET@h.example/SECRET?token=SECRET", Header: http.Header{"X-Signature": {"SECRET"}},
			Body: []byte("SECRET\x1b\xff"), State: []byte("SECRET"), Queue: "q\u202e",
		}, untrustedErrorColumn)
		f.postAsAlice("k")
		for _, args := range [][]string{{"list"}, {"get", id}, {"lookup", "alice", "k"}, {"settle", "alice", "k"}} {
			for _, format := range []string{"-json=false", "-json"} {
				redactedOutput, fullOutput := f.requireOutput(append(args, format)...), f.requireOutput(append(args, format, "-reveal")...)
				assert.NotContains(t, redactedOutput, "SECRET", args)
				assert.NotContains(t, redactedOutput, "U0VDUkVU", "base64")
				assert.Contains(t, fullOutput, "SECRET", args)
				output := redactedOutput + fullOutput + f.requireOutput("backlog", format)
				assert.True(t, utf8.ValidString(output))
				assert.False(t, strings.ContainsFunc(output, func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }), "%q", output)
			}
		}
		assert.Equal(t, 2, strings.Count(f.requireOutput("list"), "\n"), "stored text cannot add a row")
		view := decodeOutput[callView](f, "get", id, "-reveal")
		assert.Equal(t, "q\u202e SECRET\x1b\xff", view.Queue+" "+string(view.Body), "escaping is lossless")
	})
}

func TestBulkChangeRequiresConfirmation(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, f fixture) {
		call := dedupe.Call{Topic: "t"}
		rejectedID, expiredID := f.enqueueCall(call, rejectedColumns), f.enqueueCall(call, expiredColumns)
		for _, reply := range []string{"", "\n", "no\n"} {
			for _, args := range [][]string{{"retry", "-status", "dead"}, {"cancel", "-topic", "t"}, {"discard", rejectedID, expiredID}} {
				result := f.runCommand(reply, args...)
				assert.Equal(t, exitFailure, result.exitCode)
				assert.Contains(t, result.stderr, "2 call(s) (0 pending, 2 dead; 1 may have been applied)")
			}
		}
		require.Len(t, f.listCallIDs("-status", "dead"), 2)

		result := f.runCommand(" Y\n", "requeue", "-status", "dead")
		assert.Equal(t, exitFailure, result.exitCode)
		assert.Contains(t, result.stdout, rejectedID+"  requeued")
		assert.Contains(t, result.stdout, expiredID+"  expired")
		assert.Equal(t, []string{expiredID}, f.listCallIDs("-status", "dead"))

		f.requireOutput("retry", expiredID, "-receiver-asked")
		assert.Empty(t, f.listCallIDs("-status", "dead"))
		f.requireOutput("cancel", "-topic", "t", "-yes")
		assert.Empty(t, f.listCallIDs())
	})
}

func TestCancelReportsACallThatMayHaveBeenApplied(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, f fixture) {
		call := dedupe.Call{Topic: "t"}
		pendingID, inFlightID := f.enqueueCall(call, pendingColumns), f.enqueueCall(call, inFlightColumns)
		assert.Contains(t, f.runCommand("", "cancel", pendingID, "missing", "-yes").stderr, "nothing was changed")
		assert.Equal(t, []changeView{{ID: pendingID, Result: "canceled"}}, decodeOutput[[]changeView](f, "cancel", pendingID))
		for _, commandName := range []string{"discard", "cancel"} {
			result := f.runCommand("", commandName, inFlightID)
			assert.Equal(t, exitFailure, result.exitCode)
			assert.Contains(t, result.stdout, "not canceled: it may have been applied")
		}
		assert.Contains(t, f.requireOutput("discard", inFlightID), "discarded, may have been applied")
		assert.Empty(t, f.listCallIDs())
	})
}

func TestResolveStoresTheResponse(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, f fixture) {
		id := f.enqueueCall(dedupe.Call{Topic: "t"}, expiredColumns+`, on_answer = 'charged'`)
		assert.Contains(t, f.runCommand("", "resolve", id, "created").stderr, "STATUS must be")
		f.requireOutput("resolve", id, "201", "paid")
		var body string
		require.NoError(t, f.DB().QueryRow(`SELECT answer_body FROM dedupe_outbox WHERE answer_status = 201 AND due_at IS NOT NULL`).Scan(&body))
		assert.Equal(t, "paid", body)
	})
}

func TestLookupSettleAndErase(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, f fixture) {
		assert.Equal(t, dedupe.Unused, decodeOutput[keyView](f, "lookup", "alice", "k").State)
		require.Equal(t, http.StatusCreated, f.postAsAlice("k"))
		assert.Regexp(t, `State +applied\nStatus +201\n`, f.requireOutput("lookup", "alice", "k"))

		assert.Contains(t, f.requireOutput("settle", "-first-sent", "1h", "--", "alice", "-unsent"), "void")
		assert.Equal(t, http.StatusGone, f.postAsAlice("-unsent"))

		assert.Equal(t, exitFailure, f.runCommand("", "erase", "alice").exitCode)
		assert.JSONEq(t, `{"erased_keys": 2}`, f.runCommand("y\n", "erase", "alice", "-json").stdout)
		assert.Equal(t, dedupe.Erased, decodeOutput[keyView](f, "lookup", "alice", "k").State)
	})
}

func TestDatabaseIsNeverCreatedOrMigrated(t *testing.T) {
	t.Parallel()
	checkUnchanged := func(t *testing.T, location string, db *sql.DB, firstMigration string) {
		assert.Contains(t, runCommand(t, "", "-db", location, "backlog").stderr, "no dedupe tables")
		_, err := db.Exec(`SELECT 1 FROM dedupe_schema`)
		require.Error(t, err)

		_, err = db.Exec(firstMigration)
		require.NoError(t, err)
		assert.Contains(t, runCommand(t, "", "-db", location, "backlog").stderr, "the schema has version 1")
		var version int
		require.NoError(t, db.QueryRow(`SELECT MAX(version) FROM dedupe_schema`).Scan(&version))
		assert.Equal(t, 1, version)
	}
	t.Run("sqlite", func(t *testing.T) {
		path := filepath.Join(t.TempDir(), "typo.db")
		assert.Contains(t, runCommand(t, "", "-db", path, "backlog").stderr, "open the SQLite file")
		require.NoFileExists(t, path)

		require.NoError(t, os.WriteFile(path, nil, 0o600))
		runCommand(t, "", "-db", path, "backlog")
		content, err := os.ReadFile(path)
		require.NoError(t, err)
		assert.Empty(t, content)

		db, err := sql.Open("sqlite", path)
		require.NoError(t, err)
		defer db.Close()
		checkUnchanged(t, path, db, sqlite.Migrations()[0])
	})
	t.Run("postgres", func(t *testing.T) {
		databaseURL := pgtest.URL(t)
		db, err := sql.Open("pgx", databaseURL)
		require.NoError(t, err)
		defer db.Close()
		checkUnchanged(t, databaseURL, db, postgres.Migrations()[0])
	})
	t.Run("mysql", func(t *testing.T) {
		dsn := mysqltest.DSN(t)
		assert.Contains(t, runCommand(t, "", "-db", dsn, "backlog").stderr, "no dedupe tables")
		db, err := sql.Open("mysql", dsn)
		require.NoError(t, err)
		defer db.Close()
		assert.ErrorIs(t, db.QueryRow(`SHOW TABLES`).Scan(new(string)), sql.ErrNoRows)
	})
}

func TestCancelDeletesBlockedCallsFirst(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, f fixture) {
		call := dedupe.Call{Topic: "t", OrderingKey: "k"}
		olderID, newerID := f.enqueueCall(call, rejectedColumns), f.enqueueCall(call, pendingColumns)
		assert.Equal(t, newerID, decodeOutput[[]changeView](f, "cancel", newerID, olderID, "-yes")[0].ID)

		var expected []changeView
		for index := range 3 {
			expected = slices.Insert(expected, 0, changeView{ID: f.enqueueCall(call, fmt.Sprint("created_at = ", index)), Result: "canceled"})
		}
		assert.Equal(t, expected, decodeOutput[[]changeView](f, "cancel", "-ordering-key", "k", "-yes"), "newest first")
	})
}

func TestBacklogShowsARunningRelay(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, f fixture) {
		f.enqueueCall(dedupe.Call{Topic: "t"}, pendingColumns)
		ctx, stopRelay := context.WithCancel(t.Context())
		require.NoError(t, f.Relay(ctx, nil, time.Hour, dedupe.WithPublisher(func(context.Context, string, dedupe.Call) error {
			defer stopRelay()
			assert.Regexp(t, `\(default\) +1 +0 .* running\n`, f.runCommand("", "backlog").stdout)
			return nil
		}), dedupe.WithSendTimeout(time.Minute)))
	})
}

func TestSettleProvesAKeyUnusedOnlyAfterTheLastPurge(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, f fixture) {
		_, err := f.DB().Exec(`INSERT INTO dedupe_purges (id, watermark) VALUES (1, ` + strconv.FormatInt(time.Now().Add(-2*time.Hour).UnixMilli(), 10) + `)`)
		require.NoError(t, err)
		assert.Equal(t, dedupe.Void, decodeOutput[keyView](f, "settle", "alice", "recent", "-first-sent", "1h").State)
		assert.NotEqual(t, dedupe.Void, decodeOutput[keyView](f, "settle", "alice", "old", "-first-sent", "3h").State)
	})
}

func TestErrorsOmitTheDatabasePassword(t *testing.T) {
	t.Parallel()
	server, err := url.Parse(pgtest.URL(t))
	require.NoError(t, err)
	mysqlServer, err := url.Parse(mysqltest.URL(t))
	require.NoError(t, err)
	for location, expectedError := range map[string]string{
		"postgres://app:SECRET@" + server.Host + "/db":                               "authentication failed",
		"host=" + server.Hostname() + " port=" + server.Port() + " password='SECRET": "malformed",
		"postgres://app:SECRET@" + server.Host + "/db?sslmode=typo":                  "malformed",
		"postgres://" + server.Host + "/SECRET@" + server.Host + "/db":               "percent-encode",
		"postgres://app:a@SECRET@" + server.Host + "/db":                             "percent-encode",
		"postgres://" + server.Host + "/db&password=SECRET":                          "outside its query",
		"mysql://app:SECRET@" + mysqlServer.Host + "/db":                             "denied",
		"app:SECRET@tcp(" + mysqlServer.Host + ")/db":                                "denied",
		"mysql://app:SECRET@tcp(" + mysqlServer.Host + ")/db":                        "malformed",
		"mysql://" + mysqlServer.Host + "/db?password=SECRET":                        "password parameter",
		"oracle://app:SECRET@" + server.Host + "/db":                                 "does not start with postgres://",
		"app:SECRET@" + server.Host + "/db":                                          "open the SQLite file",
	} {
		result := runCommand(t, "", "-db", location, "backlog")
		assert.Equal(t, exitFailure, result.exitCode)
		assert.Contains(t, result.stderr, expectedError)
		assert.NotContains(t, result.stderr+runCommand(t, "", location, "backlog").stderr, "SECRET")
	}
}

func TestUsageErrors(t *testing.T) {
	t.Setenv("DEDUPE_DATABASE", filepath.Join(t.TempDir(), "missing.db"))
	for expectedError, args := range map[string][]string{
		"the command is missing":               {},
		"unknown command":                      {"purge"},
		"cancel requires either":               {"cancel", "-yes"},
		"retry requires either":                {"retry", "id", "-status", "dead"},
		"-url: the value is empty":             {"discard", "-url", "", "-yes"},
		"-receiver-asked requires call IDs":    {"retry", "-status", "dead", "-receiver-asked"},
		"cancel does not accept -limit":        {"cancel", "-status", "dead", "-limit", "1"},
		"wrong number of arguments for lookup": {"lookup", "alice"},
		"expected pending or dead":             {"list", "-status", "failed"},
		"expected a timestamp":                 {"list", "-since", "yesterday"},
		"no database":                          {"backlog", "-db", ""},
	} {
		result := runCommand(t, "", args...)
		assert.Equal(t, exitUsage, result.exitCode, args)
		assert.Contains(t, result.stderr, expectedError)
	}
	assert.Contains(t, runCommand(t, "", "backlog").stderr, "open the SQLite file", "DEDUPE_DATABASE is the default")
	assert.Equal(t, commandResult{exitSuccess, usage, ""}, runCommand(t, "", "list", "-h"))
}
