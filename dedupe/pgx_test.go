package dedupe_test

import (
	"context"
	"database/sql"
	"fmt"
	"io"
	"net/http"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/pgtest"
	"github.com/idemhttp/idem/dedupe/postgres"
)

func newPgxApp(t *testing.T) *app { return newApp(t, postgres.PgxPool(newPgxPool(t, pgtest.URL(t)))) }

const insertEffect = `INSERT INTO effects VALUES ($1)`

func TestPgxTxIsTheSameTransaction(t *testing.T) {
	t.Parallel()
	a := newPgxApp(t)
	var retainedTx pgx.Tx
	runStatements := func(ctx context.Context, storeTx *dedupe.Tx) error {
		tx := postgres.TxFrom(ctx)
		retainedTx = tx
		require.NoError(t, writeEffect(ctx, "sql"))
		_, err := tx.CopyFrom(ctx, pgx.Identifier{"effects"}, []string{"name"}, pgx.CopyFromRows([][]any{{"copy"}}))
		require.NoError(t, err)
		var batch pgx.Batch
		batch.Queue(insertEffect, "batch")
		require.NoError(t, tx.SendBatch(ctx, &batch).Close())

		require.Error(t, pgx.BeginFunc(ctx, tx, func(tx pgx.Tx) error {
			_, err := tx.Exec(ctx, `INSERT INTO effects VALUES ('undone'); `+uniqueViolationSQL)
			return err
		}))
		require.NoError(t, pgx.BeginFunc(ctx, tx, func(tx pgx.Tx) error {
			_, err := tx.Exec(ctx, insertEffect, "savepoint")
			return err
		}))
		cancelableCtx, cancel := context.WithCancel(ctx)
		require.ErrorIs(t, pgx.BeginFunc(cancelableCtx, tx, func(tx pgx.Tx) error {
			_, _ = tx.Exec(cancelableCtx, insertEffect, "half")
			cancel()
			_, err := tx.Exec(cancelableCtx, insertEffect, "other half")
			return err
		}), context.Canceled)
		_, err = tx.Exec(ctx, `SELECT lo_from_bytea(0, 'x')`)
		require.NoError(t, err)
		assert.Nil(t, tx.Conn())

		require.ErrorIs(t, tx.QueryRow(ctx, `SELECT 1 WHERE false`).Scan(new(int)), pgx.ErrNoRows)
		rows, _ := tx.Query(ctx, `SELECT name FROM effects ORDER BY name`)
		names, err := pgx.CollectRows(rows, pgx.RowToStructByName[struct{ Name string }])
		require.NoError(t, err)
		require.Len(t, names, 4)
		assert.Nil(t, rows.Conn())
		_, err = storeTx.Enqueue(ctx, dedupe.Call{URL: "http://127.0.0.1/"})
		return err
	}

	_, err := a.Once(t.Context(), "c", "1", func(ctx context.Context, tx *dedupe.Tx) error {
		require.NoError(t, runStatements(ctx, tx))
		return errInjected
	})
	require.ErrorIs(t, err, errInjected)
	assert.Zero(t, a.countRows("effects")+a.countRows("dedupe_outbox")+a.countRows("pg_largeobject_metadata"))

	_, err = a.Once(t.Context(), "c", "1", runStatements)
	require.NoError(t, err)
	assert.Equal(t, []string{"batch", "copy", "savepoint", "sql"}, a.listEffects())
	assert.Equal(t, 2, a.countRows("dedupe_outbox")+a.countRows("pg_largeobject_metadata"))

	_, err = retainedTx.Exec(t.Context(), insertEffect, "late")
	require.ErrorIs(t, err, sql.ErrTxDone)
	rows, _ := postgres.TxFrom(t.Context()).Query(t.Context(), `SELECT 1`)
	assert.ErrorContains(t, rows.Err(), "no pgx transaction")
}

func TestPgxCannotCommitWritesWithoutTheKey(t *testing.T) {
	t.Parallel()
	a := newPgxApp(t)
	for name, injectFault := range map[string]func(context.Context, pgx.Tx){
		"Commit":   func(ctx context.Context, tx pgx.Tx) { assert.Error(t, tx.Commit(ctx)) },
		"Rollback": func(ctx context.Context, tx pgx.Tx) { assert.Error(t, tx.Rollback(ctx)) },
		"script":   func(ctx context.Context, tx pgx.Tx) { _, _ = tx.Exec(ctx, `SELECT 1; COMMIT`) },
		"batch": func(ctx context.Context, tx pgx.Tx) {
			var batch pgx.Batch
			batch.Queue(`COMMIT`)
			assert.Error(t, tx.SendBatch(ctx, &batch).Close())
		},
		"large objects": func(ctx context.Context, tx pgx.Tx) {
			objects := tx.LargeObjects()
			_, err := objects.Create(ctx, 0)
			assert.Error(t, err)
		},
		"error in the client": func(ctx context.Context, tx pgx.Tx) { _, _ = tx.Exec(ctx, `SELECT $1::int`, int64(1)<<40) },
		"statement with open rows": func(ctx context.Context, tx pgx.Tx) {
			rows, _ := tx.Query(ctx, `SELECT 1`)
			defer rows.Close()
			_, _ = tx.Exec(ctx, insertEffect, "busy")
		},
		"ignored error": func(ctx context.Context, tx pgx.Tx) { _, _ = tx.Exec(ctx, uniqueViolationSQL) },
	} {
		assertNothingCommits(t, a, name, func(ctx context.Context, _ *dedupe.Tx) { injectFault(ctx, postgres.TxFrom(ctx)) })
	}

	_, err := a.Once(t.Context(), "c", "open rows", func(ctx context.Context, _ *dedupe.Tx) error {
		_, err := postgres.TxFrom(ctx).Query(ctx, insertEffect+` RETURNING name`, "x")
		return err
	})
	require.ErrorContains(t, err, "left open")
	assert.Empty(t, a.listEffects())
}

func TestTimedOutPgxHandlerCannotUseTheConnection(t *testing.T) {
	t.Parallel()
	a, pause := newPgxApp(t), newBarrier(t)
	hung := a.startServer(func(w http.ResponseWriter, r *http.Request) {
		tx := postgres.TxFrom(r.Context())
		rows, _ := tx.Query(t.Context(), `SELECT generate_series(1, 10)`)
		pause.wait()
		assert.False(t, rows.Next())
		assert.Error(t, rows.Err())
		_, err := tx.Exec(t.Context(), insertEffect, "late")
		assert.Error(t, err)
		w.WriteHeader(http.StatusCreated)
	}, dedupe.WithRouteTimeout(time.Second))
	first := runAsync(func() testResponse { return hung.post("k", "x") })
	<-pause.reached

	assert.Equal(t, http.StatusCreated, a.startServer(a.handleCreate).postUntilFinal("k", "x").status)
	pause.release()
	assertProblem(t, first(), http.StatusServiceUnavailable, "past its timeout")
	assert.Equal(t, []string{"x"}, a.listEffects())
}

func TestStatementWithoutADeadlineEndsWithItsTransaction(t *testing.T) {
	t.Parallel()
	a := newPgxApp(t)
	s := a.startServer(func(_ http.ResponseWriter, r *http.Request) {
		// With no limit at the server either, only closing the connection can end this.
		_, _ = dedupe.TxFrom(r.Context()).Unguarded().Exec(`SET LOCAL statement_timeout = 0`)
		_, _ = dedupe.TxFrom(r.Context()).Unguarded().Exec(`SELECT pg_sleep(3600)`)
	}, dedupe.WithRouteTimeout(time.Second))
	assert.Equal(t, http.StatusServiceUnavailable, s.post("k", "x").status)
}

func TestSerializationFailureReturns503ThroughEveryAPI(t *testing.T) {
	t.Parallel()
	test := func(t *testing.T, a *app, native bool) {
		a.exec(`CREATE FUNCTION lose(n int) RETURNS int LANGUAGE plpgsql AS $$
			BEGIN IF n = 2 THEN RAISE SQLSTATE '40P01'; END IF; RETURN n; END $$`)
		const onSecondRow = `SELECT lose(n) FROM generate_series(1, 2) AS n`
		queryFuncs := map[string]func(context.Context, *dedupe.Tx) error{
			"Tx": func(ctx context.Context, tx *dedupe.Tx) error {
				_, err := tx.ExecContext(ctx, onSecondRow)
				return err
			},
			"Unguarded": func(ctx context.Context, tx *dedupe.Tx) error {
				_, err := tx.Unguarded().ExecContext(ctx, onSecondRow)
				return err
			},
			"Unguarded row": func(ctx context.Context, tx *dedupe.Tx) error {
				return tx.Unguarded().QueryRowContext(ctx, onSecondRow).Scan(new(int))
			},
			"Unguarded rows": func(ctx context.Context, tx *dedupe.Tx) error {
				rows, err := tx.Unguarded().QueryContext(ctx, onSecondRow)
				if err != nil {
					return err
				}
				for rows.Next() {
					_ = rows.Scan(new(int))
				}
				return rows.Err()
			},
		}
		if native {
			queryFuncs["pgx row"] = func(ctx context.Context, _ *dedupe.Tx) error {
				return postgres.TxFrom(ctx).QueryRow(ctx, onSecondRow).Scan(new(int))
			}
			queryFuncs["pgx rows"] = func(ctx context.Context, _ *dedupe.Tx) error {
				rows, _ := postgres.TxFrom(ctx).Query(ctx, onSecondRow)
				_, err := pgx.CollectRows(rows, pgx.RowTo[int])
				return err
			}
		}
		s := a.startServer(func(w http.ResponseWriter, r *http.Request) {
			name, _ := io.ReadAll(r.Body)
			http.Error(w, fmt.Sprint(queryFuncs[string(name)](r.Context(), dedupe.TxFrom(r.Context()))), http.StatusInternalServerError)
		})
		for name := range queryFuncs {
			r := s.post("k", name)
			assert.Equal(t, http.StatusServiceUnavailable, r.status, name)
			assert.Equal(t, "1", r.header.Get("Retry-After"), name)
		}
		assert.EqualValues(t, len(queryFuncs), a.runCount.Load(), "no handler is run again")
	}
	test(t, newPgxApp(t), true)
	forEachPostgresPool(t, func(t *testing.T, a *app) { test(t, a, false) })
}

func TestIsolationOfEachRoute(t *testing.T) {
	t.Parallel()
	a := newPgxApp(t)
	for expected, level := range map[string]sql.IsolationLevel{
		"read committed": sql.LevelDefault, "repeatable read": sql.LevelRepeatableRead, "serializable": sql.LevelSerializable,
	} {
		assert.Equal(t, expected, a.startServer(newShowHandler(t, "transaction_isolation"), dedupe.WithIsolation(level)).post(expected, "").body)
	}
}

func newShowHandler(t *testing.T, setting string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var value string
		assert.NoError(t, postgres.TxFrom(r.Context()).QueryRow(r.Context(), `SHOW `+setting).Scan(&value))
		_, _ = io.WriteString(w, value)
	}
}

func TestShorterStatementTimeoutIsKept(t *testing.T) {
	t.Parallel()
	a := newApp(t, postgres.URL(pgtest.URL(t)+"&statement_timeout=20s"))
	assert.Equal(t, "20s", a.startServer(newShowHandler(t, "statement_timeout")).post("k", "").body)
}
