package dedupe_test

import (
	"context"
	"database/sql"
	"errors"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
)

// A faultFunc causes a statement to fail and ignores the error.
type faultFunc func(context.Context, *dedupe.Tx)

// assertNothingCommits checks a handler and a Once that call injectFault between two
// writes and then report success.
func assertNothingCommits(t *testing.T, a *app, name string, injectFault faultFunc) {
	t.Helper()
	ignoreErrors := func(ctx context.Context, tx *dedupe.Tx) error {
		_ = writeEffect(ctx, "before")
		injectFault(ctx, tx)
		_ = writeEffect(ctx, "after")
		return nil
	}
	r := a.startServer(func(w http.ResponseWriter, r *http.Request) {
		_ = ignoreErrors(r.Context(), dedupe.TxFrom(r.Context()))
		w.WriteHeader(http.StatusOK)
	}).post(name, "")
	assert.Equal(t, http.StatusInternalServerError, r.status, name)

	_, err := a.Once(t.Context(), "c", name, ignoreErrors)
	require.Error(t, err, name)
	assert.Empty(t, a.listEffects(), name)
	assert.Zero(t, a.countRows("dedupe_keys"), name)
}

func TestIgnoredErrorCommitsNothing(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		var n int
		for name, fault := range map[string]faultFunc{
			"exec":     func(ctx context.Context, tx *dedupe.Tx) { _, _ = tx.ExecContext(ctx, uniqueViolationSQL) },
			"commit":   func(ctx context.Context, tx *dedupe.Tx) { _, _ = tx.ExecContext(ctx, "\n commit work;") },
			"rollback": func(ctx context.Context, tx *dedupe.Tx) { _, _ = tx.ExecContext(ctx, `ROLLBACK`) },
			"comment":  func(ctx context.Context, tx *dedupe.Tx) { _, _ = tx.ExecContext(ctx, "-- a\n/* b\n*/ COMMIT") },
			"script":   func(ctx context.Context, tx *dedupe.Tx) { _, _ = tx.ExecContext(ctx, `BEGIN; SELECT 1; COMMIT;`) },
			"query":    func(ctx context.Context, tx *dedupe.Tx) { _, _ = tx.QueryContext(ctx, `SELECT nonsense`) },
			"row": func(ctx context.Context, tx *dedupe.Tx) {
				_ = tx.QueryRowContext(ctx, uniqueViolationSQL+chooseSQL(ctx, ` RETURNING n`, ``)).Scan(&n)
			},
			"scan":     func(ctx context.Context, tx *dedupe.Tx) { _ = tx.QueryRowContext(ctx, `SELECT 'text'`).Scan(&n) },
			"enqueue":  func(ctx context.Context, tx *dedupe.Tx) { _, _ = tx.Enqueue(ctx, dedupe.Call{}) },
			"next row": func(ctx context.Context, tx *dedupe.Tx) { drainRows(ctx, t, tx, getOverflowQuery(ctx)) },
			"inner Once": func(ctx context.Context, _ *dedupe.Tx) {
				_, _ = a.Once(ctx, "c", "inner", func(context.Context, *dedupe.Tx) error { return errInjected })
			},
			"panic in a savepoint": func(ctx context.Context, tx *dedupe.Tx) {
				assert.Panics(t, func() { _ = tx.Savepoint(ctx, func() error { panic(errInjected) }) })
			},
		} {
			assertNothingCommits(t, a, name, fault)
		}
		assert.Contains(t, a.log.String(), "ignored error")
	})
}

var errInjected = errors.New("boom")

// getOverflowQuery returns a query that fails on its second row.
func getOverflowQuery(ctx context.Context) string {
	return chooseSQL(ctx, `SELECT abs(column1 - 1) FROM (VALUES (0), (-9223372036854775807)) AS v`,
		`SELECT n - 2 FROM (SELECT 0 AS n UNION ALL SELECT -9223372036854775807 LIMIT 2) AS v`)
}

func drainRows(ctx context.Context, t *testing.T, tx *dedupe.Tx, query string) {
	rows, err := tx.QueryContext(ctx, query)
	if assert.NoError(t, err) {
		assert.True(t, rows.Next())
		assert.False(t, rows.Next())
	}
}

func TestRollbackStatementFailsTheTransaction(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		assertNothingCommits(t, a, "second statement", func(ctx context.Context, tx *dedupe.Tx) {
			_, _ = tx.ExecContext(ctx, `SELECT 1; ROLLBACK`)
		})
		assertNothingCommits(t, a, "then a query", func(ctx context.Context, tx *dedupe.Tx) {
			_, _ = tx.Unguarded().ExecContext(ctx, `ROLLBACK`)
			_ = tx.QueryRowContext(ctx, `INSERT INTO effects VALUES ('query') RETURNING name`).Scan(new(string))
		})

		_, err := a.Once(t.Context(), "c", "last statement", func(ctx context.Context, tx *dedupe.Tx) error {
			_, err := tx.ExecContext(ctx, `INSERT INTO effects VALUES ('lost'); ROLLBACK`)
			return err
		})
		require.Error(t, err, "the message would be acknowledged")
		assert.Equal(t, http.StatusCreated, a.startServer(a.handleCreate).post("k", "x").status, "the connection is still usable")
	})
}

func TestPostgresAbortThroughUnguardedCommitsNothing(t *testing.T) {
	t.Parallel()
	a := newApp(t, newPostgres(t))
	assertNothingCommits(t, a, "unguarded", func(ctx context.Context, tx *dedupe.Tx) {
		_, _ = tx.Unguarded().ExecContext(ctx, uniqueViolationSQL)
	})
}

// SQLite rolls back by itself after these, and would commit each later statement.
func TestSQLiteEndsTheTransactionItself(t *testing.T) {
	t.Parallel()
	a := newApp(t, newSQLite(t))
	const orRollback = `INSERT OR ROLLBACK INTO uniques VALUES (1)`
	for name, fault := range map[string]faultFunc{
		"or rollback": func(ctx context.Context, tx *dedupe.Tx) { _, _ = tx.ExecContext(ctx, orRollback) },
		"commit":      func(ctx context.Context, tx *dedupe.Tx) { _, _ = tx.Unguarded().ExecContext(ctx, `COMMIT`) },
		"interrupted": func(ctx context.Context, tx *dedupe.Tx) {
			ctx, cancel := context.WithTimeout(ctx, 10*time.Millisecond)
			defer cancel()
			_, _ = tx.ExecContext(ctx, `WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c)
				INSERT INTO effects SELECT n FROM c`)
		},
		"in a savepoint": func(ctx context.Context, tx *dedupe.Tx) {
			_ = tx.Savepoint(ctx, func() error { _, err := tx.ExecContext(ctx, orRollback); return err })
		},
		"unguarded": func(ctx context.Context, tx *dedupe.Tx) { _, _ = tx.Unguarded().ExecContext(ctx, orRollback) },
		"unguarded, then a new transaction": func(ctx context.Context, tx *dedupe.Tx) {
			_, _ = tx.Unguarded().ExecContext(ctx, orRollback)
			_, _ = tx.Unguarded().ExecContext(ctx, `SAVEPOINT orm`)
		},
	} {
		assertNothingCommits(t, a, name, fault)
	}
	assert.Equal(t, http.StatusCreated, a.startServer(a.handleCreate).post("k", "x").status, "the connection is still usable")
}

func TestOnlyTheStoreEndsTheTransaction(t *testing.T) {
	test := func(t *testing.T, a *app) {
		const leak = `INSERT INTO effects VALUES ('leak')`
		script := func(text string) faultFunc {
			return func(ctx context.Context, tx *dedupe.Tx) { _, _ = tx.Unguarded().ExecContext(ctx, text) }
		}
		for name, fault := range map[string]faultFunc{
			"Commit":         func(_ context.Context, tx *dedupe.Tx) { assert.Error(t, tx.Unguarded().Commit()) },
			"Rollback":       func(_ context.Context, tx *dedupe.Tx) { _ = tx.Unguarded().Rollback() },
			"commit last":    script(leak + `; COMMIT`),
			"chain":          script(leak + `; commit and chain`),
			"write after":    script(`SELECT ';'; ROLLBACK; ` + leak),
			"another begins": script(`SELECT 1; END; BEGIN; ` + leak),
			"query": func(ctx context.Context, tx *dedupe.Tx) {
				_ = tx.Unguarded().QueryRowContext(ctx, `COMMIT`).Scan()
			},
			"prepared": func(ctx context.Context, tx *dedupe.Tx) {
				if stmt, err := tx.Unguarded().PrepareContext(ctx, `COMMIT`); err == nil {
					_, _ = stmt.ExecContext(ctx)
				}
			},
		} {
			assertNothingCommits(t, a, name, fault)
		}
		assert.Contains(t, a.log.String(), "remove the call of Commit or Rollback")
		assert.False(t, a.startServer(a.handleCreate).post("Commit", "").isReplayed(), "the key is unused")
	}
	forEachApp(t, test)
	forEachUserPool(t, test)
}

// sqlc's prepared queries are made once, and bound to each transaction.
func TestStatementPreparedOnTheStore(t *testing.T) {
	test := func(t *testing.T, a *app) {
		insert, err := a.DB().Prepare(a.chooseSQL(`INSERT INTO effects VALUES ($1) RETURNING name`, `INSERT INTO effects VALUES (?)`))
		require.NoError(t, err)
		defer insert.Close()
		for _, name := range []string{"a", "b"} {
			_, err = a.Once(t.Context(), "c", name, func(ctx context.Context, tx *dedupe.Tx) error {
				if isMySQL(a.Store) {
					_, err := tx.Unguarded().StmtContext(ctx, insert).ExecContext(ctx, name)
					return err
				}
				return tx.Unguarded().StmtContext(ctx, insert).QueryRowContext(ctx, name).Scan(new(string))
			})
			require.NoError(t, err)
		}
		assert.Equal(t, []string{"a", "b"}, a.listEffects())
	}
	forEachApp(t, test)
	forEachUserPool(t, test)
}

func TestSavepoint(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		_, err := a.Once(t.Context(), "c", "1", func(ctx context.Context, tx *dedupe.Tx) error {
			return tx.Savepoint(ctx, func() error {
				require.NoError(t, writeEffect(ctx, "before"))
				require.Error(t, tx.Savepoint(ctx, func() error {
					_ = writeEffect(ctx, "undone by a statement")
					_, _ = tx.ExecContext(ctx, uniqueViolationSQL)
					require.ErrorContains(t, writeEffect(ctx, "rejected"), "already failed")
					return nil
				}))
				require.ErrorIs(t, tx.Savepoint(ctx, func() error {
					require.NoError(t, tx.Savepoint(ctx, func() error { return writeEffect(ctx, "undone by its parent") }))
					return errInjected
				}), errInjected)
				return writeEffect(ctx, "after")
			})
		})
		require.NoError(t, err)
		assert.Equal(t, []string{"after", "before"}, a.listEffects())
	})
}

func TestQueriesThatAreNotFailures(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		var retainedTx *dedupe.Tx
		r := a.startServer(func(w http.ResponseWriter, r *http.Request) {
			w.WriteHeader(http.StatusOK)
			ctx := r.Context()
			retainedTx = dedupe.TxFrom(ctx)
			var name string
			assert.ErrorIs(t, retainedTx.QueryRowContext(ctx, `SELECT name FROM effects`).Scan(&name), sql.ErrNoRows)
			if isMySQL(a.Store) { // which has no RETURNING
				_, err := retainedTx.ExecContext(ctx, `INSERT INTO effects VALUES ('a'), ('b'), ('c')`)
				assert.NoError(t, err)
			}
			const selectNames = `SELECT name FROM effects ORDER BY name`
			assert.NoError(t, retainedTx.QueryRowContext(ctx, a.chooseSQL(`INSERT INTO effects VALUES ('a') RETURNING name`, selectNames)).Scan(&name))
			assert.Equal(t, "a", name)

			neverClosed, err := retainedTx.QueryContext(ctx, a.chooseSQL(`INSERT INTO effects VALUES ('b'), ('c') RETURNING name`, selectNames))
			assert.NoError(t, err)
			columns, _ := neverClosed.Columns()
			assert.Equal(t, []string{"name"}, columns)
		}).post("k", "")
		assert.Equal(t, http.StatusOK, r.status)
		assert.Equal(t, []string{"a", "b", "c"}, a.listEffects())

		_, err := retainedTx.ExecContext(t.Context(), `DELETE FROM effects`)
		assert.ErrorIs(t, err, sql.ErrTxDone)
	})
}
