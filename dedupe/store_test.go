package dedupe_test

import (
	"context"
	"database/sql"
	"encoding/hex"
	"net/http"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/mysql"
	"github.com/idemhttp/idem/dedupe/mysqltest"
	"github.com/idemhttp/idem/dedupe/pgtest"
	"github.com/idemhttp/idem/dedupe/postgres"
	"github.com/idemhttp/idem/dedupe/sqlite"
)

func TestConcurrentOpenMigratesOnce(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, db dedupe.Database) {
		runConcurrently(8, func(int) {
			store, err := dedupe.Open(t.Context(), db)
			if assert.NoError(t, err) {
				assert.NoError(t, store.Close())
			}
		})
		a, migrations := newApp(t, db), sqlite.Migrations()
		if isMySQL(a.Store) {
			migrations = mysql.Migrations()
		}
		assert.Equal(t, len(migrations), a.countRows("dedupe_schema"))
	})
}

func TestNewerSchemaIsRejected(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, db dedupe.Database) {
		newApp(t, db).exec(`INSERT INTO dedupe_schema VALUES (99)`)
		_, err := dedupe.Open(t.Context(), db)
		assert.ErrorContains(t, err, "version 99")
	})
}

func TestExternalMigrationTool(t *testing.T) {
	t.Parallel()
	apply := func(t *testing.T, driver, source string, scripts []string) {
		db, err := sql.Open(driver, source)
		require.NoError(t, err)
		defer db.Close()
		for _, script := range scripts {
			_, err := db.Exec(script)
			require.NoError(t, err)
		}
	}
	verifyStore := func(t *testing.T, db dedupe.Database) {
		store, err := dedupe.Open(t.Context(), db)
		require.NoError(t, err)
		defer store.Close()
		ran, err := store.Once(t.Context(), "c", "1", func(context.Context, *dedupe.Tx) error { return nil })
		require.NoError(t, err)
		assert.True(t, ran)
	}
	t.Run("sqlite", func(t *testing.T) {
		path := filepath.Join(t.TempDir(), "own.db")
		apply(t, "sqlite", path, sqlite.Migrations())
		verifyStore(t, sqlite.File(path))
	})
	t.Run("postgres, as a role that cannot create tables", func(t *testing.T) {
		url := pgtest.URL(t)
		apply(t, "pgx", url, append(postgres.Migrations(), `REVOKE CREATE ON SCHEMA public FROM PUBLIC;
			GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO pg_monitor`))
		verifyStore(t, postgres.URL(url+"&role=pg_monitor"))
	})
	t.Run("mysql, as a user who cannot create tables", func(t *testing.T) {
		dsn := mysqltest.DSN(t)
		apply(t, "mysql", dsn+"?multiStatements=true", mysql.Migrations())
		verifyStore(t, mysql.URL(createMySQLUser(t, dsn, `SELECT, INSERT, UPDATE, DELETE`)))
	})
}

// The stored format must remain readable in every release. The digests here were
// computed outside this package.
func TestStoredFormat(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		s := a.startServer(func(w http.ResponseWriter, _ *http.Request) {
			w.Header()["Link"] = []string{"</a>; rel=x", "b"}
			w.Header()["Content-Type"] = nil
			w.WriteHeader(http.StatusCreated)
			_, _ = w.Write([]byte("made"))
		})
		s.doRequest(s.newRequest("POST", "/charges?x=1", "key-1", `{"amount":42}`))
		a.runOnce(t.Context(), "billing", "msg-1")

		var id, fingerprint, body []byte
		var header string
		var expires int64
		require.NoError(t, a.DB().QueryRow(`SELECT id, fingerprint, header, body, expires_at FROM dedupe_keys WHERE status = 201`).
			Scan(&id, &fingerprint, &header, &body, &expires))
		assert.Equal(t, "c75fd700f64921f65ef4bd46342cc5032fe427e5274a7cf19508b522e7cc087e", hex.EncodeToString(id))
		assert.Equal(t, "8adeafaabd9cdef9bfde286af2ccfde513448fc10658fdc903753f743542df8b", hex.EncodeToString(fingerprint))
		assert.Equal(t, "Content-Type=%00&Link=%3C%2Fa%3E%3B+rel%3Dx&Link=b", header)
		assert.Equal(t, "made", string(body))
		assert.WithinDuration(t, time.Now().Add(24*time.Hour), time.UnixMilli(expires), time.Minute)

		var caller, content []byte
		require.NoError(t, a.DB().QueryRow(`SELECT caller, content FROM dedupe_keys WHERE status = 201`).Scan(&caller, &content))
		assert.Equal(t, "2b96713a77838bf6af4fbf051981f9086a5d24597179b8656cba018e971a48e8", hex.EncodeToString(caller))
		assert.Equal(t, "1817513d2927c555fa6767c6ba9d6d8c5d5c168336782596d6c9f41c520aa055", hex.EncodeToString(content))

		require.NoError(t, a.DB().QueryRow(`SELECT id FROM dedupe_keys WHERE expires_at IS NULL AND fingerprint IS NULL`).Scan(&id))
		assert.Equal(t, "31bcef69a3e4f52e3de3a48bc4d3060e1709986c78c96a609595686c35ea497c", hex.EncodeToString(id))
	})
}

func TestPurgeTakesManyBatches(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		_, err := a.Once(t.Context(), "c", "outer", func(ctx context.Context, _ *dedupe.Tx) error {
			for i := range 600 {
				a.runOnce(ctx, "c", strconv.Itoa(i))
			}
			return nil
		})
		require.NoError(t, err)
		a.exec(`UPDATE dedupe_keys SET expires_at = 1`)
		purged, err := a.Purge(t.Context())
		require.NoError(t, err)
		assert.EqualValues(t, 601, purged)
	})
}

func TestBackgroundPurgeRunsUntilClose(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		a := newApp(t, newSQLite(t))
		a.runOnce(t.Context(), "c", "1")
		a.exec(`UPDATE dedupe_keys SET expires_at = 1`)
		time.Sleep(61 * time.Second)
		assert.Zero(t, a.countRows("dedupe_keys"))
		assert.Empty(t, a.log.String())

		a.exec(`DROP TABLE dedupe_keys`)
		time.Sleep(time.Minute)
		assert.Contains(t, a.log.String(), "purge failed")
	})
}

func TestInvalidOptionErrorsNameTheOption(t *testing.T) {
	t.Parallel()
	for name, opt := range map[string]dedupe.Option{
		"WithTimeout":        dedupe.WithTimeout(30),
		"WithInboxRetention": dedupe.WithInboxRetention(0),
		"WithLogger":         dedupe.WithLogger(nil),
	} {
		_, err := dedupe.Open(t.Context(), newSQLite(t), opt)
		require.ErrorContains(t, err, name)
	}

	a := newApp(t, newSQLite(t))
	assert.PanicsWithError(t, "dedupe: Middleware: the scope function is nil", func() { a.Middleware(nil) })
	for message, opt := range map[string]dedupe.MiddlewareOption{
		"WithRetention: 24ns is below the minimum of 1s":                                 dedupe.WithRetention(24),
		"WithMaxRequestBytes: 0 is below the minimum of 1":                               dedupe.WithMaxRequestBytes(0),
		"WithMaxResponseBytes: 0 is below the minimum of 1":                              dedupe.WithMaxResponseBytes(0),
		"WithRouteTimeout: 5ns is below the minimum of 1ms":                              dedupe.WithRouteTimeout(5),
		"WithFingerprint: the function is nil":                                           dedupe.WithFingerprint(nil),
		"WithIsolation: Snapshot is not Read Committed, Repeatable Read or Serializable": dedupe.WithIsolation(sql.LevelSnapshot),
	} {
		assert.PanicsWithError(t, "dedupe: "+message, func() { a.Middleware(getCaller, opt) })
	}

	for name, opt := range map[string]dedupe.RelayOption{
		"WithSendTimeout": dedupe.WithSendTimeout(0),
		"WithBackoff":     dedupe.WithBackoff(time.Minute, time.Second),
		"WithConcurrency": dedupe.WithConcurrency(0),
	} {
		require.ErrorContains(t, a.Relay(t.Context(), http.DefaultClient, time.Hour, opt), name)
	}
	require.ErrorContains(t, a.Relay(t.Context(), http.DefaultClient, 0), "retention")
	require.ErrorContains(t, a.Relay(t.Context(), nil, time.Hour), "client is nil")
}

func TestOnlyTheChosenDriverIsLinked(t *testing.T) {
	t.Parallel()
	for pkg, forbiddenPattern := range map[string]string{
		".": "modernc|jackc|go-sql-driver", "./sqlite": "jackc|go-sql-driver", "./postgres": "modernc|go-sql-driver", "./mysql": "modernc|jackc",
		"./pgtest": "modernc|go-sql-driver", "./mysqltest": "modernc|jackc",
	} {
		deps, err := exec.Command("go", "list", "-deps", pkg).Output()
		require.NoError(t, err)
		assert.Contains(t, string(deps), "database/sql")
		assert.NotRegexp(t, forbiddenPattern, string(deps), pkg)
	}
}

// Connection poolers need the modes without prepared statements.
func TestPostgresQueryModes(t *testing.T) {
	t.Parallel()
	url := pgtest.URL(t)
	for _, mode := range []string{"cache_describe", "exec", "simple_protocol"} {
		a := newApp(t, postgres.URL(url+"&default_query_exec_mode="+mode))
		s := a.startServer(a.handleCreate)
		assert.Equal(t, "run 1", s.post(mode, "x").body, a.log)
		assert.True(t, s.post(mode, "x").isReplayed(), mode)
		assert.True(t, a.runOnce(t.Context(), "c", mode))
	}
}
