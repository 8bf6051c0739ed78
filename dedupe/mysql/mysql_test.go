package mysql

import (
	"context"
	"database/sql"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/internal/backend"
	"github.com/idemhttp/idem/dedupe/internal/guard"
	"github.com/idemhttp/idem/dedupe/mysqltest"
)

func TestMain(m *testing.M) {
	defer mysqltest.Stop()
	m.Run()
}

func TestParseURL(t *testing.T) {
	for text, expectedDSN := range map[string]string{
		"mysql://app:p%40ss%2F@db:3307/shop?parseTime=true": "app:p@ss/@tcp(db:3307)/shop?parseTime=true",
		"MySQL://app@db/shop/":                              "app@tcp(db:3306)/shop",
		"mariadb://app@[::1]/my%20shop?loc=Europe/Paris":    "app@tcp([::1]:3306)/my%20shop?loc=Europe%2FParis",
		"app:a://b@unix(/run/mysql.sock)/shop":              "app:a://b@unix(/run/mysql.sock)/shop",
	} {
		config, err := parseURL(" " + text + "\n")
		require.NoError(t, err, text)
		assert.Equal(t, expectedDSN, config.FormatDSN())
	}
	config, err := parseURL("mysql://app@db/shop?tls=true")
	require.NoError(t, err)
	assert.Equal(t, "db", config.TLS.ServerName)
}

func TestParseErrorsOmitThePassword(t *testing.T) {
	for text, expectedText := range map[string]string{
		" ":                                    "empty",
		"postgres://app:SECRET@db/shop":        "does not start with mysql://",
		"mysql://app:SECRET%zz@db/shop":        "percent-encoded",
		"mysql://app:1/SECRET@db/shop":         "percent-encoded",
		"mysql://app:1#SECRET@db/shop":         "percent-encoded",
		"mysql://app:SECRET@tcp(db:3306)/shop": "expected mysql://user:password@host:port/name",
		"mysql://app:SECRET@/shop":             "no host",
		"mysql://db/shop?password=SECRET":      "password parameter",
		"mysql://db/shop?Password=SECRET":      "password parameter",
		"mysql://db/shop?password=SECRET;1":    "password parameter",
		"app@tcp(db)/shop?password=SECRET":     "password parameter",
		"mysql://app:SECRET@db/shop?tls=typo":  "typo",
		"app:SECRET/shop":                      "expected user:password@tcp(host:port)/name",
	} {
		_, err := parseURL(text)
		require.ErrorContains(t, err, expectedText, text)
		assert.NotContains(t, err.Error(), "SECRET")
	}
	_, err := dedupe.Open(t.Context(), Pool(nil))
	assert.ErrorContains(t, err, "the pool is nil")
}

func TestCheckVersion(t *testing.T) {
	for version, expectedText := range map[string]string{
		"8.0.13": "", "9.6.0": "", "10.11.19-MariaDB-0+deb12u1": "", "12.0.2-MariaDB": "",
		"5.7.44-log": "MySQL 8.0.13 or later", "10.6.20-MariaDB": "MariaDB 10.11.0 or later", "": "or later",
		"8.0.11-TiDB-v8.5.0": "TiDB", "8.0.40-Vitess": "Vitess",
	} {
		err := checkVersion(variables{"version": version})
		if expectedText == "" {
			assert.NoError(t, err, version)
		} else {
			assert.ErrorContains(t, err, expectedText, version)
		}
	}
}

// These settings cannot be changed for one session of every server.
func TestCheckServerWideSettings(t *testing.T) {
	err := checkSettings(variables{
		"wsrep_on": "ON", "log_bin": "ON", "binlog_format": "STATEMENT", "max_allowed_packet": "1048576", "sql_mode": "EMPTY_STRING_IS_NULL",
	})
	for _, expectedText := range []string{"wsrep_on is ON", "binlog_format is STATEMENT", "max_allowed_packet is 1048576", "sql_mode is EMPTY"} {
		assert.ErrorContains(t, err, expectedText)
	}
}

func openPool(t *testing.T, dsn string) *sql.DB {
	db, err := sql.Open("mysql", dsn)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, db.Close()) })
	return db
}

func TestOpenRejectsUnsafeSettingsByName(t *testing.T) {
	dsn := mysqltest.DSN(t)
	db := openPool(t, dsn)
	requireRejected := func(dsn, expectedText string) {
		t.Helper()
		pool := openPool(t, dsn)
		for _, database := range []dedupe.Database{URL(dsn), Pool(pool)} {
			_, err := dedupe.Open(t.Context(), database)
			require.ErrorContains(t, err, expectedText)
		}
		assert.Zero(t, pool.Stats().InUse)
	}
	values, err := readVariables(t.Context(), db)
	require.NoError(t, err)
	isolationName := "transaction_isolation"
	if values[isolationName] == "" {
		isolationName = "tx_isolation"
	}
	requireRejected(dsn+"?autocommit=0", "autocommit is OFF")
	requireRejected(dsn+"?completion_type=1", "completion_type is CHAIN")
	requireRejected(dsn+"?sql_safe_updates=1", "sql_safe_updates is ON")
	requireRejected(dsn+"?default_storage_engine=MyISAM", "default_storage_engine is MyISAM")
	requireRejected(dsn+"?"+isolationName+"='READ-UNCOMMITTED'", isolationName+" is READ-UNCOMMITTED")
	requireRejected(dsn[:strings.LastIndex(dsn, "/")+1], "no database is selected")

	for _, statement := range []string{`CREATE VIEW constant_view AS SELECT 1`, `CREATE TABLE legacy (n INTEGER) ENGINE = MyISAM`} {
		_, err = db.Exec(statement)
		require.NoError(t, err)
	}
	requireRejected(dsn, `the table "legacy" has the storage engine MyISAM`)
	_, err = db.Exec(`SELECT 1 FROM dedupe_schema`)
	require.Error(t, err, "a rejected database is not migrated")

	_, err = db.Exec(`ALTER TABLE legacy ENGINE = InnoDB`)
	require.NoError(t, err)
	store, err := dedupe.Open(t.Context(), URL(dsn))
	require.NoError(t, err)
	assert.NoError(t, store.Close())
}

func TestInterruptedMigrationIsCompleted(t *testing.T) {
	dsn := mysqltest.DSN(t)
	db := openPool(t, dsn+"?multiStatements=true")
	db.SetMaxOpenConns(1)
	_, err := db.Exec(schema1[:strings.LastIndex(schema1, "INSERT")])
	require.NoError(t, err)
	_, err = dedupe.Open(t.Context(), Pool(db), dedupe.WithoutMigration())
	require.ErrorContains(t, err, "no dedupe tables")

	store, err := dedupe.Open(t.Context(), Pool(db))
	require.NoError(t, err)
	defer store.Close()
	var version, lockCount int
	require.NoError(t, db.QueryRow(`SELECT MAX(version), RELEASE_ALL_LOCKS() FROM dedupe_schema`).Scan(&version, &lockCount))
	assert.Equal(t, len(Migrations()), version)
	assert.Zero(t, lockCount)
}

// The server closes a pooled connection at the wait_timeout of its last transaction.
func TestPoolOutlivesTheTimeoutOfATransaction(t *testing.T) {
	store, err := dedupe.Open(t.Context(), URL(mysqltest.DSN(t)+"?checkConnLiveness=false"))
	require.NoError(t, err)
	defer store.Close()
	store.DB().SetMaxOpenConns(1)
	var waitSeconds int
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
	defer cancel()
	_, err = store.Once(ctx, "c", "1", func(ctx context.Context, tx *dedupe.Tx) error {
		return tx.QueryRowContext(ctx, `SELECT @@wait_timeout`).Scan(&waitSeconds)
	})
	require.NoError(t, err)
	time.Sleep(time.Duration(waitSeconds+1) * time.Second)
	session, err := store.DB().Conn(t.Context()) // database/sql retries no statement of a Conn
	require.NoError(t, err)
	defer session.Close()
	_, err = session.ExecContext(t.Context(), `DO 1`)
	assert.NoError(t, err)
}

// SET TRANSACTION applies to the session's next transaction, even if that of a duplicate never starts.
func TestDuplicateLeavesNoIsolationLevel(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	db, err := URL(mysqltest.DSN(t) + "?innodb_lock_wait_timeout=1")(ctx)
	require.NoError(t, err)
	defer func() { assert.NoError(t, db.Close()) }()
	db.Writer.SetMaxOpenConns(2)
	require.NoError(t, db.Schema.Migrate(ctx))
	key := &backend.Key{ID: []byte("key")}
	holder, _, err := db.Keys.Claim(ctx, sql.LevelDefault, key)
	require.NoError(t, err)
	defer holder.Rollback()

	_, _, err = db.Keys.(*keyStore).startXA(ctx, sql.LevelSerializable, key.ID, guard.Statement{})
	require.True(t, hasNumber(err, errDuplicateXID), err)
	tx, err := db.Keys.Begin(ctx, sql.LevelDefault)
	require.NoError(t, err)
	defer tx.Rollback()
	assert.NoError(t, tx.SQL.QueryRowContext(ctx, `SELECT COUNT(*) FROM dedupe_keys`).Scan(new(int)), "it blocks at SERIALIZABLE")
}
