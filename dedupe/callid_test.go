package dedupe_test

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
)

const uuidV4Pattern = `^[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$`

// loseCommits leaves the store's tables as a failover to an empty standby would.
func (a *app) loseCommits() {
	a.exec(`DELETE FROM dedupe_keys`)
	a.exec(`DELETE FROM dedupe_outbox`)
}

// startEnqueuingServer starts a server whose handler enqueues a call for each
// path in the Paths header, with a body that differs in each run, and responds with their IDs.
func (a *app) startEnqueuingServer(opts ...dedupe.MiddlewareOption) (post func(scope, key, body, paths string) []string) {
	s := a.startServer(func(w http.ResponseWriter, r *http.Request) {
		for path := range strings.FieldsSeq(r.Header.Get("Paths")) {
			call := dedupe.Call{URL: "http://127.0.0.1/" + path, Body: fmt.Append(nil, a.runCount.Load())}
			id, err := dedupe.TxFrom(r.Context()).Enqueue(r.Context(), call)
			assert.NoError(a.t, err)
			fmt.Fprintln(w, id)
		}
	}, opts...)
	return func(scope, key, body, paths string) []string {
		req := s.newRequest(http.MethodPost, "/", key, body)
		req.Header.Set("Caller", scope)
		req.Header.Set("Paths", paths)
		req.Header.Set("Content-Type", "application/json")
		response := s.doRequest(req)
		require.Equal(a.t, http.StatusOK, response.status, response.body)
		return strings.Fields(response.body)
	}
}

func TestRerunOfALostRequestRepeatsItsCallIDs(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		post := a.startEnqueuingServer(dedupe.WithOptionalKey(), dedupe.WithRetention(100_000*time.Hour))
		ids := post("alice", "k", `{"amount":1}`, "charge charge email")
		require.Len(t, slices.Compact(slices.Sorted(slices.Values(ids))), 3)
		assert.Regexp(t, uuidV4Pattern, ids[0])

		a.loseCommits()
		assert.Equal(t, []string{ids[2], ids[0], ids[1]}, post("alice", "k", `{ "amount": 1 }`, "email charge charge"))

		for _, other := range [][3]string{{"alice", "k", `{"amount":2}`}, {"bob", "k", `{"amount":1}`}, {"alice", "k2", `{"amount":1}`}, {"alice"}, {"alice"}} {
			a.loseCommits()
			id := post(other[0], other[1], other[2], "charge")[0]
			assert.NotContains(t, ids, id, other)
			ids = append(ids, id)
		}
	})
}

func TestKeyReusedAfterItsRetentionGetsNewCallIDs(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		post := a.startEnqueuingServer(dedupe.WithRetention(time.Second))
		firstIDs := post("alice", "k", "{}", "charge")
		require.Eventually(t, func() bool { // the retention is measured by the database's clock
			purgedCount, err := a.Purge(t.Context())
			return err == nil && purgedCount == 1
		}, waitTimeout, 50*time.Millisecond)
		assert.NotEqual(t, firstIDs, post("alice", "k", "{}", "charge"))
		assert.Equal(t, 2, a.countRows("dedupe_outbox"))
	})
}

func TestOnceDerivesCallIDsFromItsMessageAndDatabase(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		consume := func(ctx context.Context, consumer *app, payload string) (id string) {
			_, err := consumer.Once(ctx, "billing", "message-1", func(ctx context.Context, tx *dedupe.Tx) (err error) {
				id, err = tx.Enqueue(ctx, dedupe.Call{Topic: "charges"})
				return err
			}, dedupe.WithPayload([]byte(payload)))
			assert.NoError(t, err)
			return id
		}
		id := consume(t.Context(), a, "1")
		a.loseCommits()
		assert.NotEqual(t, id, consume(t.Context(), a, "2"), "another payload")
		assert.NotEqual(t, id, consume(t.Context(), newApp(t, newSQLite(t)), "1"), "another database")

		a.loseCommits()
		response := a.startServer(func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprint(w, consume(r.Context(), a, "1"))
			_, err := dedupe.TxFrom(r.Context()).Enqueue(r.Context(), dedupe.Call{Topic: "charges"})
			assert.NoError(t, err)
		}).post("k", "")
		assert.Equal(t, id, response.body, "redelivered inside a request")
	})
}

func TestRerunOfSendAndOfAnAnswerFuncRepeatsItsCallIDs(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		provider := newReceiver(t, respondOK)
		a.HandleAnswers("refund", func(ctx context.Context, tx *dedupe.Tx, _ dedupe.Call, _ dedupe.Answer) error {
			_, err := tx.Enqueue(ctx, dedupe.Call{URL: provider.URL + "/refunds"})
			return err
		})
		a.startRelayFor(provider.server, time.Hour)
		for range 2 {
			a.loseCommits()
			assert.Equal(t, http.StatusOK, a.sendForStatus("pay", dedupe.Call{URL: provider.URL}))
			for _, messageID := range []string{"1", "2"} {
				_, err := a.Once(t.Context(), "billing", messageID, func(ctx context.Context, tx *dedupe.Tx) error {
					_, err := tx.Await(ctx, dedupe.Call{URL: provider.URL + "/charges", OnAnswer: "refund"})
					return err
				})
				require.NoError(t, err)
			}
			a.waitUntilNonePending()
		}
		require.Len(t, provider.listKeys(), 5, "Send, two charges and two refunds")
		for _, key := range provider.listKeys() {
			assert.Len(t, provider.listArrivalTimes(key), 2)
		}
	})
}

func TestConcurrentEnqueuesGetDistinctIDs(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		_, err := a.Once(t.Context(), "fan-out", "1", func(ctx context.Context, tx *dedupe.Tx) error {
			runConcurrently(200, func(int) {
				_, err := tx.Enqueue(ctx, dedupe.Call{Topic: "orders"})
				assert.NoError(t, err)
			})
			return nil
		})
		require.NoError(t, err)
		assert.Equal(t, 200, a.countRows("dedupe_outbox"))
	})
}

func TestReusedKeyGetsNewCallIDsAfterAwaitInJoinedOnce(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		provider := newReceiver(t, respondOK)
		a.HandleAnswers("respond", func(ctx context.Context, tx *dedupe.Tx, _ dedupe.Call, _ dedupe.Answer) error {
			return tx.Respond(ctx, dedupe.Answer{Status: http.StatusCreated})
		})
		a.startRelayFor(provider.server, time.Hour)
		s := a.startServer(func(w http.ResponseWriter, r *http.Request) {
			_, err := a.Once(r.Context(), "charge", fmt.Sprint(a.runCount.Load()), func(ctx context.Context, tx *dedupe.Tx) error {
				_, err := tx.Await(ctx, dedupe.Call{URL: provider.URL + "/charges", OnAnswer: "respond"})
				return err
			})
			assert.NoError(t, err)
			_, err = dedupe.TxFrom(r.Context()).Enqueue(r.Context(), dedupe.Call{URL: provider.URL + "/shipments"})
			assert.NoError(t, err)
			w.WriteHeader(http.StatusAccepted)
		}, dedupe.WithRetention(time.Second))
		for range 2 {
			require.Equal(t, http.StatusCreated, s.post("k", "").status)
			a.waitUntilNonePending()
			require.Eventually(t, func() bool {
				purgedCount, err := a.Purge(t.Context())
				return err == nil && purgedCount == 1
			}, waitTimeout, 50*time.Millisecond)
		}
		assert.Len(t, provider.listKeys(), 4, "two charges and two shipments")
	})
}
