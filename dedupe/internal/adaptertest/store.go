// Package adaptertest holds the fixtures and assertions that the tests of the framework adapters share.
package adaptertest

import (
	"context"
	"log/slog"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/mysql"
	"github.com/idemhttp/idem/dedupe/mysqltest"
	"github.com/idemhttp/idem/dedupe/pgtest"
	"github.com/idemhttp/idem/dedupe/postgres"
	"github.com/idemhttp/idem/dedupe/sqlite"
)

// databases lists the databases on which every adapter is tested.
var databases = []struct {
	name   string
	create func(testing.TB) dedupe.Database
}{
	{"sqlite", createSQLite},
	{"postgres", createPostgres},
	{"mysql", func(tb testing.TB) dedupe.Database { return mysql.URL(mysqltest.URL(tb)) }},
}

func createSQLite(tb testing.TB) dedupe.Database {
	return sqlite.File(filepath.Join(tb.TempDir(), "test.db"))
}

func createPostgres(tb testing.TB) dedupe.Database { return postgres.URL(pgtest.URL(tb)) }

// Main runs the tests, and then stops the database servers. Call it from TestMain.
func Main(m *testing.M) {
	defer mysqltest.Stop()
	pgtest.Main(m)
}

// A Store has the table effects, which [WriteEffect] writes to.
type Store struct {
	*dedupe.Store
	tb testing.TB
}

// ForEachStore runs test in parallel on a new store in each database.
func ForEachStore(t *testing.T, test func(*testing.T, Store)) {
	t.Parallel()
	for _, database := range databases {
		t.Run(database.name, func(t *testing.T) {
			t.Parallel()
			test(t, openStore(t, database.create(t)))
		})
	}
}

// OpenSQLiteStore returns a new store, for a test that does not depend on the database.
func OpenSQLiteStore(tb testing.TB) Store { return openStore(tb, createSQLite(tb)) }

// OpenPostgresStore returns a new store, for a test that calls [FailSerialization].
func OpenPostgresStore(tb testing.TB) Store { return openStore(tb, createPostgres(tb)) }

func openStore(tb testing.TB, db dedupe.Database) Store {
	store, err := dedupe.Open(tb.Context(), db, dedupe.WithLogger(slog.New(slog.NewTextHandler(tb.Output(), nil))))
	require.NoError(tb, err)
	tb.Cleanup(func() { assert.NoError(tb, store.Close()) })
	_, err = store.DB().Exec(`CREATE TABLE effects (n INTEGER)`)
	require.NoError(tb, err)
	return Store{store, tb}
}

// WriteEffect inserts a row in the transaction of ctx. It does nothing if there is none, so
// that one handler can run with and without dedupe.
func WriteEffect(ctx context.Context) {
	if tx := dedupe.TxFrom(ctx); tx.Active() {
		_, _ = tx.ExecContext(ctx, `INSERT INTO effects VALUES (1)`) // an error rolls the transaction back
	}
}

// FailStatement runs a statement that fails, so that the transaction of ctx cannot commit.
func FailStatement(ctx context.Context) {
	_, _ = dedupe.TxFrom(ctx).ExecContext(ctx, `INSERT INTO missing_table VALUES (1)`)
}

// FailSerialization causes a serialization failure in the PostgreSQL transaction of ctx, and returns it.
func FailSerialization(ctx context.Context) error {
	_, err := dedupe.TxFrom(ctx).ExecContext(ctx, `DO $$ BEGIN RAISE serialization_failure; END $$`)
	return err
}

// DeleteEffects deletes the committed effects and returns their number.
func (s Store) DeleteEffects() int {
	result, err := s.DB().Exec(`DELETE FROM effects`)
	require.NoError(s.tb, err)
	rowCount, err := result.RowsAffected()
	require.NoError(s.tb, err)
	return int(rowCount)
}

// AssertConcurrentDuplicates checks that duplicates of a running request are rejected, and that later ones get a replay.
// startServer gets a function for its handler to call, and returns one that sends the request. That
// returns "ok", "replay", "conflict" or a description of any other result.
func (s Store) AssertConcurrentDuplicates(startServer func(onRequest func()) (send func() string)) {
	var runCount atomic.Int64
	started, released := make(chan struct{}), make(chan struct{})
	send := startServer(func() {
		if runCount.Add(1) == 1 {
			close(started)
			<-released
		}
	})

	firstResult := make(chan string, 1)
	go func() { firstResult <- send() }()
	select {
	case <-started:
	case result := <-firstResult:
		require.Fail(s.tb, "the handler did not run", result)
	}
	var duplicates sync.WaitGroup
	for range 10 {
		duplicates.Go(func() { assert.Equal(s.tb, "conflict", send()) })
	}
	duplicates.Wait()
	close(released)
	assert.Equal(s.tb, "ok", <-firstResult)
	assert.Equal(s.tb, "replay", send())
	assert.Equal(s.tb, int64(1), runCount.Load())
	assert.Equal(s.tb, 1, s.DeleteEffects())
}
