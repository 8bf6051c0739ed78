package sqlstore_test

import (
	"bytes"
	"context"
	"database/sql"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/internal/backend"
	"github.com/idemhttp/idem/dedupe/internal/guard"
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

func TestKeyLifecycle(t *testing.T) {
	t.Run("sqlite", func(t *testing.T) { testKeyLifecycle(t, sqlite.File(filepath.Join(t.TempDir(), "test.db"))) })
	t.Run("postgres", func(t *testing.T) { testKeyLifecycle(t, postgres.URL(pgtest.URL(t))) })
	t.Run("mysql", func(t *testing.T) { testKeyLifecycle(t, mysql.URL(mysqltest.URL(t))) })
}

func testKeyLifecycle(t *testing.T, open dedupe.Database) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	store, err := dedupe.Open(ctx, open) // creates the tables
	require.NoError(t, err)
	require.NoError(t, store.Close())
	db, err := open(ctx)
	require.NoError(t, err)
	defer func() { assert.NoError(t, db.Close()) }()

	key := &backend.Key{ID: bytes.Repeat([]byte{1}, 32), Fingerprint: []byte("f"), Caller: []byte("c"), Retention: time.Hour}
	response := backend.Response{Status: 201, Header: "A=b", Body: []byte("body")}
	tx, _, err := db.Keys.Claim(ctx, sql.LevelDefault, key)
	require.NoError(t, err)
	require.NotNil(t, tx)
	require.NoError(t, tx.Commit(ctx, db.Keys.BuildSaveStatement(key, response)))
	record, err := db.Records.Find(ctx, key.ID)
	require.NoError(t, err)
	assert.Equal(t, &backend.Record{Response: response, Fingerprint: key.Fingerprint}, record)

	_, err = db.Writer.ExecContext(ctx, `UPDATE dedupe_keys SET expires_at = 1, created_at = created_at - 60000`)
	require.NoError(t, err)
	row, err := db.KeyAdmin.Export(ctx, key.ID)
	require.NoError(t, err)
	tx, existing, err := db.Keys.Claim(ctx, sql.LevelDefault, key)
	require.NoError(t, err)
	require.Nil(t, tx)
	assert.Equal(t, record, existing, "an expired key exists until it is purged")
	tx, err = db.Keys.Begin(ctx, sql.LevelReadCommitted)
	require.NoError(t, err)
	defer tx.Rollback()
	keyCount, err := db.Purges.DeleteExpired(ctx, tx, 10)
	require.NoError(t, err)
	assert.Equal(t, 1, keyCount)

	inserted, err := db.Keys.Insert(ctx, tx, key)
	require.NoError(t, err)
	assert.True(t, inserted)
	voided, err := db.Purges.Block(ctx, tx, key.ID, time.Hour)
	require.NoError(t, err)
	assert.False(t, voided, "a key of the last hour was purged")
	voided, err = db.Purges.Block(ctx, tx, key.ID, time.Second)
	require.NoError(t, err)
	assert.True(t, voided)
	require.NoError(t, tx.Commit(ctx, guard.Statement{}))
	watermark, err := db.Purges.ReadWatermark(ctx)
	require.NoError(t, err)
	assert.Equal(t, row.CreatedAt, watermark)
}
