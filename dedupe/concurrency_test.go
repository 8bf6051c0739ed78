package dedupe_test

import (
	"context"
	"database/sql"
	"fmt"
	"math/rand/v2"
	"net/http"
	"path"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/pgtest"
	"github.com/idemhttp/idem/dedupe/postgres"
)

// newBlockingHandler returns handleCreate followed by a wait at the barrier.
func (a *app) newBlockingHandler(pause *barrier) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		a.handleCreate(w, r)
		pause.wait()
	}
}

func TestDuplicateInFlightUsesNoConnection(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		a.DB().SetMaxOpenConns(1)
		pause := newBarrier(t)
		s := a.startServer(a.newBlockingHandler(pause))
		first := runAsync(func() testResponse { return s.post("k", "x") })
		<-pause.reached

		responses := make([]testResponse, 20)
		runConcurrently(len(responses), func(i int) { responses[i] = s.post("k", "x") })
		for _, r := range responses {
			assertProblem(t, r, http.StatusConflict, "outstanding")
			assert.Equal(t, "1", r.header.Get("Retry-After"))
		}
		assert.Zero(t, a.DB().Stats().WaitCount)

		pause.release()
		assert.Equal(t, http.StatusCreated, first().status)
		assert.True(t, s.post("k", "x").isReplayed())
	})
}

func TestDuplicateInAnotherProcessDoesNotWait(t *testing.T) {
	forEachServer(t, func(t *testing.T, db dedupe.Database) {
		a, b, pause := newApp(t, db), newApp(t, db), newBarrier(t)
		b.DB().SetMaxOpenConns(1)
		one, other := a.startServer(a.newBlockingHandler(pause)), b.startServer(b.handleCreate)
		first := runAsync(func() testResponse { return one.post("k", "x") })
		<-pause.reached

		assertProblem(t, other.post("k", "x"), http.StatusConflict, "outstanding")
		assert.Equal(t, http.StatusCreated, other.post("unrelated", "y").status)
		pause.release()
		assert.Equal(t, first().body, other.post("k", "x").body)
		assert.Equal(t, []string{"x", "y"}, a.listEffects())
	})
}

func TestReplayWhileAnotherReplayHoldsTheLock(t *testing.T) {
	t.Parallel()
	a := newApp(t, newPostgres(t))
	s := a.startServer(a.handleCreate)
	s.post("k", "x")

	other, err := a.DB().Begin()
	require.NoError(t, err)
	_, err = other.Exec(`SELECT pg_advisory_xact_lock(('x' || encode(substr(id, 1, 8), 'hex'))::bit(64)::bigint) FROM dedupe_keys`)
	require.NoError(t, err)
	assert.True(t, s.post("k", "x").isReplayed())
	require.NoError(t, other.Rollback())
}

// For any interleaving of duplicates, failures and processes, each key has one effect
// and all its requests get the same response.
func TestConcurrentDuplicatesHaveOneEffect(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, db dedupe.Database) {
		const keyCount, clientCount = 40, 6
		var servers []*server
		var a *app
		for range 2 {
			a = newApp(t, db)
			servers = append(servers, a.startServer(func(w http.ResponseWriter, r *http.Request) {
				if !assert.NoError(t, writeEffect(r.Context(), r.Header.Get("Idempotency-Key"))) || r.Header.Get("Fail") == "0" {
					w.WriteHeader(http.StatusBadGateway)
				}
				fmt.Fprint(w, rand.Uint64())
			}))
		}

		var responseByKey sync.Map
		runConcurrently(clientCount, func(clientIndex int) {
			random := rand.New(rand.NewPCG(1, uint64(clientIndex)))
			for key, deadline := 0, time.Now().Add(waitTimeout); key < keyCount && time.Now().Before(deadline); {
				s := servers[random.IntN(len(servers))]
				req := s.newRequest("POST", "/", strconv.Itoa(key), "x")
				req.Header.Set("Fail", strconv.Itoa(random.IntN(3)))
				if r := s.doRequest(req); r.status == http.StatusOK {
					firstBody, _ := responseByKey.LoadOrStore(key, r.body)
					assert.Equal(t, firstBody, r.body)
					key++
				} else {
					assert.Contains(t, []int{http.StatusConflict, http.StatusBadGateway}, r.status)
				}
			}
		})
		assert.Equal(t, keyCount, a.countRows("effects"))
		assert.Equal(t, keyCount, a.countRows("(SELECT DISTINCT name FROM effects) AS names"))
	})
}

func TestDisconnectDoesNotRollBack(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		ctx, disconnect := context.WithCancel(t.Context())
		pause := newBarrier(t)
		inner := a.wrapHandler(func(w http.ResponseWriter, r *http.Request) {
			disconnect()
			pause.wait()
			a.handleCreate(w, r)
		})
		s := newServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			context.AfterFunc(r.Context(), pause.release)
			inner.ServeHTTP(w, r)
		}))
		_, err := s.tryRequest(s.newRequest("POST", "/", "k", "x").WithContext(ctx))
		require.ErrorIs(t, err, context.Canceled)
		<-pause.released

		assert.True(t, s.postUntilFinal("k", "x").isReplayed())
		assert.Equal(t, []string{"x"}, a.listEffects())
	})
}

// Handlers that read and then write are what fails with SQLITE_BUSY in a
// deferred transaction, and with 40001 at a server's SERIALIZABLE.
func TestReadThenWriteLosesNothing(t *testing.T) {
	t.Parallel()
	for name, newDB := range map[string]func(*testing.T) dedupe.Database{
		"sqlite": newSQLite,
		"postgres": func(t *testing.T) dedupe.Database {
			return postgres.URL(pgtest.URL(t) + "&default_transaction_isolation=serializable")
		},
		"mysql": newMySQL,
	} {
		t.Run(name, func(t *testing.T) {
			db := newDB(t)
			apps := []*app{newApp(t, db), newApp(t, db)}
			options := []dedupe.MiddlewareOption{dedupe.WithReruns()}
			if name == "mysql" {
				options = append(options, dedupe.WithIsolation(sql.LevelSerializable))
			}
			runConcurrently(4, func(i int) {
				s := apps[i%2].startServer(func(w http.ResponseWriter, r *http.Request) {
					ctx, tx := r.Context(), dedupe.TxFrom(r.Context())
					var n int
					_ = tx.QueryRowContext(ctx, `SELECT n FROM uniques`).Scan(&n)
					if _, err := tx.ExecContext(ctx, `UPDATE uniques SET n = `+chooseSQL(ctx, `$1`, `?`), n+1); err != nil {
						http.Error(w, err.Error(), http.StatusInternalServerError)
					}
					w.WriteHeader(http.StatusOK)
				}, options...)
				for n := range 10 {
					assert.Equal(t, http.StatusOK, s.postUntilFinal(fmt.Sprint(i, "-", n), "").status)
				}
			})
			assert.Equal(t, 1, apps[0].countRows("uniques WHERE n = 41"))
		})
	}
}

func TestSerializationFailureRetriesAreBounded(t *testing.T) {
	t.Parallel()
	a := newApp(t, newPostgres(t))
	s := a.startServer(func(w http.ResponseWriter, r *http.Request) {
		ctx, tx := r.Context(), dedupe.TxFrom(r.Context())
		a.handleCreate(w, r)
		if code := r.Header.Get("Idempotency-Key"); code == "40001" || a.runCount.Load() < 3 {
			_ = tx.Savepoint(ctx, func() error {
				_, err := tx.ExecContext(ctx, `DO $$ BEGIN RAISE SQLSTATE '`+code+`'; END $$`)
				return err
			})
		}
	}, dedupe.WithReruns())
	assert.Equal(t, "run 3", s.post("40P01", "whole body").body)
	assertProblem(t, s.post("40001", "x"), http.StatusServiceUnavailable, "same key")
	assert.EqualValues(t, 3+8, a.runCount.Load())
	assert.Equal(t, []string{"whole body"}, a.listEffects())
}

func TestBulkheadReservesConnectionsForOtherCallers(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		const requestCount = 20
		bulkheadLimit := map[string]int64{"sqlite": 1, "postgres": 12, "pgxpool": 6, "mysql": 12}[path.Base(t.Name())]
		pause := newBarrier(t)
		fast, slow := a.startServer(a.handleCreate), a.startServer(a.newBlockingHandler(pause))
		fast.post("old", "x")
		waitForRequests := runAsync(func() bool {
			runConcurrently(requestCount, func(i int) { assert.Equal(t, http.StatusCreated, slow.post(strconv.Itoa(i), "x").status) })
			return true
		})
		require.Eventually(t, func() bool { return a.runCount.Load() >= 1+bulkheadLimit }, waitTimeout, time.Millisecond)

		assert.True(t, fast.post("old", "x").isReplayed(), "a replay for the slow caller")
		assert.Equal(t, 1, a.countRows("effects"), "a read")
		assert.Equal(t, 1+bulkheadLimit, a.runCount.Load())
		if bulkheadLimit > 1 { // SQLite has one writer
			bobRequest := fast.newRequest("POST", "/", "k", "x")
			bobRequest.Header.Set("Caller", "bob")
			assert.Equal(t, http.StatusCreated, fast.doRequest(bobRequest).status)
		}
		pause.release()
		waitForRequests()
	})
}

func TestSQLiteReplaysWhileAnotherCallerWrites(t *testing.T) {
	t.Parallel()
	a, pause := newApp(t, newSQLite(t)), newBarrier(t)
	fast, slow := a.startServer(a.handleCreate), a.startServer(a.newBlockingHandler(pause))
	fast.post("k", "x")
	bobRequest := slow.newRequest("POST", "/", "k", "x")
	bobRequest.Header.Set("Caller", "bob")
	waitForResponse := runAsync(func() testResponse { return slow.doRequest(bobRequest) })
	<-pause.reached
	assert.True(t, fast.post("k", "x").isReplayed())
	pause.release()
	assert.Equal(t, http.StatusCreated, waitForResponse().status)
}
