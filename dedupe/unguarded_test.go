package dedupe_test

import (
	"context"
	"database/sql"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/postgres"
)

// failingStatements each fail through a *sql.Tx, and return the error.
var failingStatements = map[string]func(context.Context, *sql.Tx) error{
	"exec": func(ctx context.Context, tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, uniqueViolationSQL)
		return err
	},
	"query": func(ctx context.Context, tx *sql.Tx) error {
		return tx.QueryRowContext(ctx, uniqueViolationSQL+chooseSQL(ctx, ` RETURNING n`, ``)).Scan(new(int))
	},
	"syntax": func(ctx context.Context, tx *sql.Tx) error {
		return execPrepared(ctx, tx, `INSERT nonsense`)
	},
	"prepared": func(ctx context.Context, tx *sql.Tx) error { return execPrepared(ctx, tx, uniqueViolationSQL) },
	"argument count": func(ctx context.Context, tx *sql.Tx) error {
		return execPrepared(ctx, tx, chooseSQL(ctx, insertEffect, `INSERT INTO effects VALUES (?)`))
	},
	"argument type": func(ctx context.Context, tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, `INSERT INTO uniques VALUES (`+chooseSQL(ctx, `$1`, `?`)+`)`, make(chan int))
		return err
	},
	"scan": func(ctx context.Context, tx *sql.Tx) error {
		return tx.QueryRowContext(ctx, `SELECT 'text'`).Scan(new(int))
	},
	"second row": func(ctx context.Context, tx *sql.Tx) error {
		rows, err := tx.QueryContext(ctx, getOverflowQuery(ctx))
		if err != nil {
			return err
		}
		defer rows.Close()
		for rows.Next() {
			_ = rows.Scan(new(int))
		}
		return rows.Err()
	},
}

func execDirect(ctx context.Context, tx *sql.Tx, query string) error {
	_, err := tx.ExecContext(ctx, query)
	return err
}

func execPrepared(ctx context.Context, tx *sql.Tx, query string) error {
	stmt, err := tx.PrepareContext(ctx, query)
	if err != nil {
		return err
	}
	defer stmt.Close()
	_, err = stmt.ExecContext(ctx)
	return err
}

func TestIgnoredUnguardedErrorCommitsNothing(t *testing.T) {
	test := func(t *testing.T, a *app) {
		for name, runStatement := range failingStatements {
			assertNothingCommits(t, a, name, func(ctx context.Context, tx *dedupe.Tx) {
				assert.Error(t, runStatement(ctx, tx.Unguarded()), name)
			})
		}
		for name, recovery := range map[string]func(context.Context, *sql.Tx){
			"later savepoint": func(_ context.Context, tx *sql.Tx) {
				_, _ = tx.Exec(`SAVEPOINT later`)
				_, _ = tx.Exec(`ROLLBACK TO later`)
			},
			"release": func(_ context.Context, tx *sql.Tx) { _, _ = tx.Exec(`RELEASE earlier`) },
			"rollback that is only prepared": func(ctx context.Context, tx *sql.Tx) {
				_, _ = tx.PrepareContext(ctx, `ROLLBACK TO earlier`)
			},
		} {
			assertNothingCommits(t, a, name, func(ctx context.Context, tx *dedupe.Tx) {
				_, _ = tx.Unguarded().Exec(`SAVEPOINT earlier`)
				_ = failingStatements["argument type"](ctx, tx.Unguarded())
				recovery(ctx, tx.Unguarded())
			})
		}
	}
	forEachApp(t, test)
	forEachUserPool(t, test)
}

func TestSavepointUndoesUnguardedError(t *testing.T) {
	test := func(t *testing.T, a *app) {
		for name, runStatement := range failingStatements {
			_, err := a.Once(t.Context(), "c", name, func(ctx context.Context, tx *dedupe.Tx) error {
				require.Error(t, tx.Savepoint(ctx, func() error {
					_ = writeEffect(ctx, "undone")
					_ = runStatement(ctx, tx.Unguarded())
					return nil
				}), name)

				// An ORM issues its own savepoints.
				execSavepoint := execPrepared
				if isMySQL(a.Store) { // which cannot prepare these statements
					execSavepoint = execDirect
				}
				require.NoError(t, execSavepoint(ctx, tx.Unguarded(), `SAVEPOINT orm`))
				require.Error(t, runStatement(ctx, tx.Unguarded()))
				require.NoError(t, execSavepoint(ctx, tx.Unguarded(), `/* orm */ rollback to savepoint orm`))

				require.ErrorIs(t, tx.Unguarded().QueryRow(`SELECT n FROM uniques WHERE false`).Scan(new(int)), sql.ErrNoRows)
				return writeEffect(ctx, name)
			})
			require.NoError(t, err, name)
		}
		assert.Len(t, a.listEffects(), len(failingStatements))
	}
	forEachApp(t, test)
	forEachUserPool(t, test)
}

func TestUnguardedRowsKeepColumnTypes(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		a.exec(`CREATE TABLE typed (name VARCHAR(9), price NUMERIC(5, 2))`)
		a.exec(`INSERT INTO typed VALUES ('a', 1.5)`)
		listColumnTypes := func(query func(string, ...any) (*sql.Rows, error)) []*sql.ColumnType {
			rows, err := query(`SELECT name, price FROM typed`)
			require.NoError(t, err)
			defer rows.Close()
			types, err := rows.ColumnTypes()
			require.NoError(t, err)
			assert.False(t, rows.NextResultSet())
			return types
		}
		expected := listColumnTypes(a.ReadDB().Query)
		_, err := a.Once(t.Context(), "c", "1", func(_ context.Context, tx *dedupe.Tx) error {
			assert.Equal(t, expected, listColumnTypes(tx.Unguarded().Query))
			return nil
		})
		require.NoError(t, err)
	})
}

func TestUnguardedWithoutTransactionReturnsErrors(t *testing.T) {
	t.Parallel()
	a := newApp(t, newSQLite(t))
	s := a.startServer(func(w http.ResponseWriter, r *http.Request) {
		tx := dedupe.TxFrom(r.Context())
		assert.Equal(t, r.Method == http.MethodPost, tx.Active())
		if !tx.Active() {
			for name, runStatement := range failingStatements {
				assert.Error(t, runStatement(r.Context(), tx.Unguarded()), name)
			}
			assert.ErrorContains(t, tx.Unguarded().QueryRow(`SELECT 1`).Scan(new(int)), "no transaction")
			assert.ErrorContains(t, tx.Unguarded().Commit(), "no transaction")
		}
		w.WriteHeader(http.StatusNoContent)
	})
	for _, method := range []string{"GET", "QUERY", "POST"} {
		assert.Equal(t, http.StatusNoContent, s.doRequest(s.newRequest(method, "/", "k", "")).status)
	}
}

func TestPostgresScriptCannotHideCommit(t *testing.T) {
	t.Parallel()
	const escapeStrings = `SET LOCAL standard_conforming_strings = off`
	test := func(t *testing.T, a *app) {
		a.exec(`CREATE TABLE periods (begin int)`)
		for name, scripts := range map[string][]string{
			"continuation":               {"SELECT E'a'\n'it\\'s'; COMMIT"},
			"continuation after comment": {"SELECT e'a' -- b\n -- c\r\n\t''\n'it\\'s'; COMMIT"},
			"escape strings":             {escapeStrings, `SELECT 'it\'s'; COMMIT`},
			"column named begin":         {`CREATE VIEW v AS SELECT begin atomic FROM periods; END`},
			"trigger on that column": {`CREATE TRIGGER t BEFORE UPDATE OF begin ON periods
				FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger(); END`},
		} {
			assertNothingCommits(t, a, name, func(ctx context.Context, tx *dedupe.Tx) {
				for _, script := range scripts {
					_, _ = tx.Unguarded().ExecContext(ctx, script)
				}
			})
		}
		_, err := a.Once(t.Context(), "c", "valid", func(ctx context.Context, tx *dedupe.Tx) error {
			_, err := tx.ExecContext(ctx, "INSERT INTO effects VALUES (E'a'\n'\\'; COMMIT')")
			if err == nil && !strings.HasSuffix(t.Name(), "wrapped_pool") { // where the setting is unknown
				_, err = postgres.TxFrom(ctx).Exec(ctx, `SELECT '\', '; COMMIT'`)
			}
			return err
		})
		require.NoError(t, err)
		assert.Equal(t, []string{"a'; COMMIT"}, a.listEffects())
	}
	forEachPostgresPool(t, test)
}
