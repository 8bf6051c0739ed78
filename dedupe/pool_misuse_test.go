package dedupe_test

import (
	"context"
	"database/sql"
	"fmt"
	"net/http"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
)

const insertOutsideSQL = `INSERT INTO effects VALUES ('outside')`

func TestWriteThroughPoolFails(t *testing.T) {
	test := func(t *testing.T, a *app) {
		prepared, err := a.DB().Prepare(insertOutsideSQL)
		require.NoError(t, err)
		defer prepared.Close()
		for name, write := range map[string]func(context.Context) error{
			"exec": func(ctx context.Context) error {
				_, err := a.DB().ExecContext(ctx, insertOutsideSQL)
				return err
			},
			"query": func(ctx context.Context) error {
				return a.DB().QueryRowContext(ctx, a.chooseSQL(`WITH n AS (SELECT 1) `+insertOutsideSQL+` RETURNING name`, insertOutsideSQL)).Scan(new(string))
			},
			"prepared": func(ctx context.Context) error {
				_, err := prepared.ExecContext(ctx)
				return err
			},
			"transaction": func(ctx context.Context) error {
				_, err := a.DB().BeginTx(ctx, nil)
				return err
			},
		} {
			r := a.startServer(func(w http.ResponseWriter, r *http.Request) {
				a.handleCreate(w, r)
				assert.ErrorContains(t, write(r.Context()), "TxFrom", name)
			}).post(name, "x")
			assert.Equal(t, http.StatusInternalServerError, r.status, "%s: an ignored error rolls back", name)

			_, err := a.Once(t.Context(), "consumer", name, func(ctx context.Context, _ *dedupe.Tx) error { return write(ctx) })
			require.ErrorContains(t, err, "TxFrom", name)
		}
		assert.Empty(t, a.listEffects())
		assert.Contains(t, a.log.String(), "TxFrom")
	}
	forEachApp(t, test)
	forEachUserPool(t, test)
}

func TestWriteThroughPoolFailsWithMoreCallersThanConnections(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		const callerCount = 20
		pause := newBarrier(t)
		s := a.startServer(func(w http.ResponseWriter, r *http.Request) {
			pause.wait()
			_, err := a.DB().ExecContext(r.Context(), insertOutsideSQL)
			assert.ErrorContains(t, err, "TxFrom")
			w.WriteHeader(http.StatusCreated)
		})
		wait := runAsync(func() bool {
			runConcurrently(callerCount, func(i int) {
				req := s.newRequest(http.MethodPost, "/", "k", "x")
				req.Header.Set("Caller", strconv.Itoa(i))
				assert.Equal(t, http.StatusInternalServerError, s.doRequest(req).status)
			})
			return true
		})
		<-pause.reached
		waitUntilStable(a.runCount.Load)
		pause.release()
		wait()
		assert.Empty(t, a.listEffects())
	})
}

func TestOneCallerCannotHoldEveryTransactionOfASmallPool(t *testing.T) {
	t.Parallel()
	a := newApp(t, newPostgres(t))
	for poolSize := 2; poolSize <= 5; poolSize++ {
		a.DB().SetMaxOpenConns(poolSize)
		a.runCount.Store(0)
		pause := newBarrier(t)
		fast, slow := a.startServer(a.handleCreate), a.startServer(a.newBlockingHandler(pause), dedupe.WithRouteTimeout(time.Hour))
		waitForRequests := runAsync(func() bool {
			runConcurrently(poolSize, func(i int) { assert.Equal(t, http.StatusCreated, slow.post(fmt.Sprint(poolSize, "-", i), "x").status) })
			return true
		})
		require.Eventually(t, func() bool { return a.runCount.Load() >= int64(poolSize*3/4) }, waitTimeout, time.Millisecond)

		bobRequest := fast.newRequest(http.MethodPost, "/", strconv.Itoa(poolSize), "x")
		bobRequest.Header.Set("Caller", "bob")
		status := fast.doRequest(bobRequest).status
		pause.release()
		waitForRequests()
		require.Equal(t, http.StatusCreated, status, "pool size %d", poolSize)
	}
}

// waitUntilStable returns once getCount has not changed for 100 ms.
func waitUntilStable(getCount func() int64) {
	for previous := int64(-1); previous != getCount(); time.Sleep(100 * time.Millisecond) {
		previous = getCount()
	}
}

func TestPoolRemainsUsableBesideATransaction(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		other := newApp(t, newSQLite(t))
		var txContext context.Context
		_, err := a.Once(t.Context(), "consumer", "id", func(ctx context.Context, _ *dedupe.Tx) error {
			txContext = context.WithoutCancel(ctx)
			require.NoError(t, a.ReadDB().QueryRowContext(ctx, `/* update */ SELECT COUNT(*) FROM effects WHERE name <> 'delete'`).Scan(new(int)))
			readTx, err := a.ReadDB().BeginTx(ctx, &sql.TxOptions{ReadOnly: true})
			require.NoError(t, err)
			require.NoError(t, readTx.Rollback())
			_, err = other.DB().ExecContext(ctx, insertOutsideSQL)
			return err
		})
		require.NoError(t, err)
		_, err = a.DB().ExecContext(txContext, insertOutsideSQL)
		require.NoError(t, err, "the transaction has ended")
	})
}
