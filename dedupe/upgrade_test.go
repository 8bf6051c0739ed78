package dedupe_test

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/pgtest"
	"github.com/idemhttp/idem/dedupe/postgres"
	"github.com/idemhttp/idem/dedupe/sqlite"
)

// fixtureOrigin is the receiver of the fixtures' calls. Only in-memory clients send to it.
const fixtureOrigin = "http://receiver.invalid"

// runOnFixture runs test on a copy of each database in directory. Those were
// written by a release, and never change. Every later migration is tested from them.
func runOnFixture(t *testing.T, directory string, test func(*testing.T, *app)) {
	t.Parallel()
	t.Run("sqlite", func(t *testing.T) {
		copyDirectory := t.TempDir()
		require.NoError(t, os.CopyFS(copyDirectory, os.DirFS(directory)))
		test(t, newApp(t, sqlite.File(filepath.Join(copyDirectory, "sqlite.db"))))
	})
	t.Run("postgres", func(t *testing.T) {
		dump, err := os.ReadFile(filepath.Join(directory, "postgres.sql"))
		require.NoError(t, err)
		db, err := sql.Open("pgx", pgtest.URL(t))
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, db.Close()) })
		_, err = db.Exec(string(dump))
		require.NoError(t, err)
		test(t, newApp(t, postgres.Pool(db)))
	})
}

// newInMemoryClient returns a client whose requests all go to handler, whatever their URL.
func newInMemoryClient(t *testing.T, handler http.HandlerFunc) *http.Client {
	return httptest.NewTestServer(t, handler).Client()
}

func TestSchema1DatabaseIsUpgraded(t *testing.T) { runOnFixture(t, "testdata/schema1", assertUpgraded) }

func assertUpgraded(t *testing.T, a *app) {
	s := a.startServer(a.handleCreate)
	for key, testCase := range map[string]struct{ request, response string }{
		"json": {`{"b": 1, "a": 2}`, "run 1"}, "plain": {"plain", "run 2"}, "refused": {"", "declined\n"},
	} {
		r := s.post(key, testCase.request)
		assert.True(t, r.isReplayed(), key)
		assert.Equal(t, testCase.response, r.body)
		assertProblem(t, s.post(key, "other"), http.StatusUnprocessableEntity, "already used")
	}
	assert.Equal(t, dedupe.Applied, a.queryState(a.Settle, "alice", "json"))
	assert.False(t, a.runOnce(t.Context(), "billing", "1"))
	assert.Equal(t, "run 1", s.post("new", "new").body)
	assert.Equal(t, []string{"billing/1", "new", "plain", `{"b": 1, "a": 2}`}, a.listEffects())

	deadLetters := a.listDeadLetters()
	require.Len(t, deadLetters, 1)
	assert.Equal(t, "http://receiver.invalid/kept", deadLetters[0].URL)
	ctx, stop := context.WithTimeout(t.Context(), waitTimeout)
	defer stop()
	var received string
	receiver := httptest.NewTestServer(t, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		received = r.URL.Path + " " + string(body)
		stop()
	}))
	require.NoError(t, a.Relay(ctx, receiver.Client(), time.Hour))
	assert.Equal(t, "/due due", received)

	assert.Equal(t, 1, a.countRows(`dedupe_outbox WHERE lane = 'http://receiver.invalid' AND doubts = 1 AND due_at IS NULL`))
	require.ErrorIs(t, a.Requeue(t.Context(), deadLetters[0].ID), dedupe.ErrExpired)
	require.NoError(t, a.Discard(t.Context(), deadLetters[0].ID))

	// A process of the first release that is still running can enqueue, but not lease.
	a.exec(`DELETE FROM dedupe_outbox`)
	a.exec(`INSERT INTO dedupe_outbox (id, method, url, header, body, created_at, due_at)
		VALUES ('old', 'POST', 'http://receiver.invalid/old', '', NULL, 0, 0)`)
	_, err := a.DB().Exec(`UPDATE dedupe_outbox SET send_until = 0`)
	require.ErrorContains(t, err, "send_until")
	ctx, stop = context.WithTimeout(t.Context(), waitTimeout)
	defer stop()
	require.NoError(t, a.Relay(ctx, receiver.Client(), time.Hour))
	assert.Equal(t, "/old ", received)
}

// A storedRequest is one that testdata/schema2 has a key for. Its response body is its key.
type storedRequest struct {
	key         string // as sent in the header
	target      string
	contentType string
	body        string
	options     []dedupe.MiddlewareOption

	equivalentKey, equivalentBody string // other encodings that also replay, if not empty
}

func (r storedRequest) send(s *server, key, body string) testResponse {
	req := s.newRequest(http.MethodPost, cmp.Or(r.target, "/"), key, body)
	req.Header.Set("Content-Type", r.contentType)
	return s.doRequest(req)
}

func listSchema2Requests() []storedRequest {
	const (
		jsonType = "application/json"
		formType = "application/x-www-form-urlencoded"
		partA    = "--x\r\nContent-Disposition: form-data; name=\"a\"\r\n\r\n1\r\n"
		partB    = "--x\r\nContent-Disposition: form-data; name=\"b\"; filename=\"b.txt\"\r\n\r\n2\r\n"
	)
	byFirstByte := dedupe.WithFingerprint(func(r *http.Request) (string, error) {
		first, err := io.ReadAll(io.LimitReader(r.Body, 1))
		return string(first), err
	})
	requests := []storedRequest{
		{key: "json", contentType: jsonType, body: `{"b": [1, {"c": null}], "a": "\u00e9"}`, equivalentBody: `{"a":"é","b":[1,{"c":null}]}`},
		{key: "json-as-form", contentType: formType, body: `{"b": 1, "a": 2}`, equivalentBody: `{"a":2,"b":1}`},
		{key: "form", contentType: formType, body: "b=2&a=1+1&c=%2f&a=0"},
		{key: "multipart", contentType: "multipart/form-data; boundary=x", body: partB + partA + "--x--", equivalentBody: partA + partB + "--x--"},
		{key: "query", target: "/orders?b=2&a=1", contentType: "text/plain", body: "plain"},
		{key: "custom", body: "a1", equivalentBody: "a2", options: []dedupe.MiddlewareOption{byFirstByte}},
		{key: `"quoted \"key\" \\"`, equivalentKey: `quoted "key" \`, body: "plain"},
		{key: "bare;v=1", equivalentKey: `"bare;v=1"`, body: "plain"},
	}
	for _, depth := range []int{200, 2000, 9990} {
		requests = append(requests,
			storedRequest{key: fmt.Sprint("arrays-", depth), contentType: jsonType, body: strings.Repeat("[", depth) + strings.Repeat("]", depth)},
			storedRequest{key: fmt.Sprint("objects-", depth), contentType: jsonType, body: strings.Repeat(`{"a":`, depth) + "1" + strings.Repeat("}", depth)})
	}
	return requests
}

func TestSchema2KeysReplay(t *testing.T) {
	runOnFixture(t, "testdata/schema2", func(t *testing.T, a *app) {
		for _, stored := range listSchema2Requests() {
			s := a.startServer(a.handleCreate, stored.options...)
			for _, r := range []testResponse{
				stored.send(s, stored.key, stored.body),
				stored.send(s, cmp.Or(stored.equivalentKey, stored.key), cmp.Or(stored.equivalentBody, stored.body)),
			} {
				assert.True(t, r.isReplayed(), stored.key)
				assert.Equal(t, http.StatusCreated, r.status, stored.key)
				assert.Equal(t, stored.key, r.body)
				assert.Equal(t, "/orders/1", r.header.Get("Location"), stored.key)
			}
			assertProblem(t, stored.send(s, stored.key, "other"), http.StatusUnprocessableEntity, "already used")
		}

		s := a.startServer(a.handleCreate)
		assert.Equal(t, "declined\n", s.post("refused", "").body)
		assert.Equal(t, dedupe.Refused, a.queryState(a.Lookup, "alice", "refused"))
		assert.Equal(t, http.StatusGone, s.post("settled", "").status)
		assert.Equal(t, dedupe.Void, a.queryState(a.Lookup, "alice", "settled"))
		assert.Zero(t, a.runCount.Load())
		assert.False(t, a.runOnce(t.Context(), "billing", "1"))
	})
}

func TestSchema2CallsAreDelivered(t *testing.T) {
	runOnFixture(t, "testdata/schema2", func(t *testing.T, a *app) {
		a.HandleAnswers("pass", forwardAnswer)
		a.HandleAnswers("note", recordAnswer)
		s := a.startServer(a.handleCreate)
		assert.Equal(t, http.StatusConflict, s.post("awaited", "").status)
		deadLetters := make(map[string]dedupe.UndeliveredCall)
		for _, call := range a.listDeadLetters() {
			deadLetters[strings.TrimPrefix(call.URL, fixtureOrigin)] = call
		}
		require.Len(t, deadLetters, 3)
		var pendingID string
		require.NoError(t, a.ReadDB().QueryRow(`SELECT id FROM dedupe_outbox WHERE method = 'PUT'`).Scan(&pendingID))

		var mu sync.Mutex
		var received []string
		record := func(fields ...string) {
			mu.Lock()
			defer mu.Unlock()
			received = append(received, strings.TrimSpace(strings.Join(fields, " ")))
		}
		client := newInMemoryClient(t, func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			record(r.Method, r.URL.Path, r.Header.Get("X-Note"), string(body))
			assert.Equal(t, r.Method == http.MethodPut, r.Header.Get("Idempotency-Key") == pendingID)
			w.WriteHeader(http.StatusCreated)
		})
		ctx, stop := context.WithTimeout(t.Context(), waitTimeout)
		defer stop()
		waitForRelay := runAsync(func() error {
			return a.Relay(ctx, client, 200*365*24*time.Hour, dedupe.WithPublisher(func(_ context.Context, _ string, call dedupe.Call) error {
				record(call.Topic, string(call.Body))
				return nil
			}))
		})
		a.waitForRowCount("dedupe_outbox", len(deadLetters)+1) // "/blocked" is ordered after "/rejected"
		assert.Equal(t, http.StatusCreated, s.post("awaited", "").status)
		for name, expected := range map[string]int{"paid": 201, "declined": 402, "interrupted": 201} {
			answer, err := a.Send(ctx, name, dedupe.Call{URL: fixtureOrigin + "/" + name, Declines: []int{http.StatusPaymentRequired}})
			require.NoError(t, err)
			assert.Equal(t, expected, answer.Status, name)
		}

		require.ErrorIs(t, a.Requeue(ctx, deadLetters["/expired"].ID), dedupe.ErrExpired)
		require.NoError(t, a.Discard(ctx, deadLetters["/expired"].ID))
		require.NoError(t, a.Requeue(ctx, deadLetters["/answered"].ID))
		require.NoError(t, a.Requeue(ctx, deadLetters["/rejected"].ID))
		a.waitForRowCount("dedupe_outbox", 0)
		stop()
		require.NoError(t, waitForRelay())
		assert.ElementsMatch(t, []string{
			"PUT /pending a b body", "POST /retried", "POST /awaited", "POST /interrupted", "orders shipped", "POST /rejected", "POST /blocked",
		}, received)
		assert.Equal(t, []string{"answered: 201 true", "billing/1", "order"}, a.listEffects())
	})
}

func TestSchema2RecordsUnderLaterRules(t *testing.T) {
	runOnFixture(t, "testdata/schema2", func(t *testing.T, a *app) {
		ran, err := a.Once(t.Context(), "billing", "1", newEffectWriter("repeat"), dedupe.WithPayload([]byte("payload")))
		require.NoError(t, err)
		assert.False(t, ran)

		// Schema version 2 kept no record of the keys that it purged.
		assert.Equal(t, dedupe.Unknown, a.settleSince("before the upgrade", time.Now().Add(-time.Hour)))
		assert.Equal(t, dedupe.Void, a.queryState(a.Settle, "alice", "settled"))

		a.startRelay(newInMemoryClient(t, func(http.ResponseWriter, *http.Request) {}), time.Hour)
		for name, expected := range map[string]int{"unauthorized": http.StatusOK, "declined": http.StatusPaymentRequired} {
			assert.Equal(t, expected, a.sendForStatus(name, dedupe.Call{URL: fixtureOrigin + "/" + name}))
		}
	})
}

func TestKeyOfARunningEarlierReleaseRaisesTheWatermark(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		if isMySQL(a.Store) {
			t.Skip("no earlier release supports MySQL")
		}
		// Schema versions 1 and 2 insert a key without created_at.
		firstSent := time.Now()
		_, err := a.DB().Exec(`INSERT INTO dedupe_keys (id, fingerprint, expires_at, status) VALUES ($1, $1, 1, 201)`, []byte("key"))
		require.NoError(t, err)
		require.EqualValues(t, 1, a.purgeAfter(0))
		assert.Equal(t, dedupe.Unknown, a.settleSince("key", firstSent.Add(-time.Second)))
	})
}

func TestUpgradeDoesNotDeadlockWithARunningProcess(t *testing.T) {
	t.Parallel()
	for name, tables := range map[string][2]string{
		"handler":         {"dedupe_keys", "dedupe_outbox"},
		"answer function": {"dedupe_outbox", "dedupe_keys"},
	} {
		t.Run(name, func(t *testing.T) {
			db, err := sql.Open("pgx", pgtest.URL(t))
			require.NoError(t, err)
			defer db.Close()
			for _, migration := range postgres.Migrations()[:2] {
				_, err := db.Exec(migration)
				require.NoError(t, err)
			}
			tx, err := db.BeginTx(t.Context(), nil)
			require.NoError(t, err)
			_, err = tx.Exec(`DELETE FROM ` + tables[0])
			require.NoError(t, err)

			waitForOpen := runAsync(func() error {
				store, err := dedupe.Open(t.Context(), postgres.Pool(db))
				if err != nil {
					return err
				}
				return store.Close()
			})
			require.Eventually(t, func() (isWaiting bool) {
				err := db.QueryRow(`SELECT EXISTS (SELECT 1 FROM pg_stat_activity
					WHERE datname = current_database() AND wait_event = 'relation')`).Scan(&isWaiting)
				return err == nil && isWaiting
			}, waitTimeout, 5*time.Millisecond)
			_, err = tx.Exec(`DELETE FROM ` + tables[1])
			assert.NoError(t, err)
			assert.NoError(t, tx.Commit())
			assert.NoError(t, waitForOpen())
		})
	}
}

func TestUpgradedDatabaseSupportsQueuesAndDelays(t *testing.T) {
	for _, directory := range []string{"testdata/schema1", "testdata/schema2"} {
		t.Run(directory, func(t *testing.T) {
			runOnFixture(t, directory, func(t *testing.T, a *app) {
				const defaultQueueCalls = "dedupe_outbox WHERE queue = '' AND not_before = 0 AND caller IS NULL"
				fixtureCallCount := a.countRows("dedupe_outbox")
				require.Positive(t, fixtureCallCount)
				a.mustEnqueue(dedupe.Call{URL: fixtureOrigin + "/delayed", Queue: "new", NotBefore: time.Now().Add(time.Hour)},
					dedupe.Call{URL: fixtureOrigin + "/due", Queue: "new"})
				a.startRelay(newInMemoryClient(t, func(_ http.ResponseWriter, r *http.Request) {
					assert.Equal(t, "/due", r.URL.Path)
				}), time.Hour, dedupe.WithQueue("new"))
				a.waitForRowCount("dedupe_outbox WHERE queue = 'new'", 1)
				assert.Equal(t, fixtureCallCount, a.countRows(defaultQueueCalls))
			})
		})
	}
}
