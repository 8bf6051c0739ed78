package dedupe_test

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	gomysql "github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/mysql"
	"github.com/idemhttp/idem/dedupe/mysqltest"
	"github.com/idemhttp/idem/dedupe/pgtest"
	"github.com/idemhttp/idem/dedupe/postgres"
)

// A faultyNetwork injects faults between a process and a database server.
type faultyNetwork struct {
	isDown, dropCommit, dropCommitResponse atomic.Bool

	// isPartitioned drops all writes, and hides from the server that a connection was closed.
	isPartitioned atomic.Bool
}

var errNetworkDown = errors.New("the network is down")

// forEachNetwork runs test on an empty database of each kind of server. It is reached through network as faulty, and without it as direct.
func forEachNetwork(t *testing.T, test func(t *testing.T, network *faultyNetwork, faulty, direct dedupe.Database)) {
	t.Parallel()
	t.Run("postgres", func(t *testing.T) {
		network, url := new(faultyNetwork), pgtest.URL(t)
		test(t, network, network.openDatabase(t, url), postgres.URL(url))
	})
	t.Run("mysql", func(t *testing.T) {
		network, dsn := new(faultyNetwork), mysqltest.DSN(t)
		test(t, network, network.openMySQL(t, dsn), mysql.URL(dsn))
	})
}

func (network *faultyNetwork) newDialer(t *testing.T) func(context.Context, string, string) (net.Conn, error) {
	return func(ctx context.Context, protocol, addr string) (net.Conn, error) {
		if network.isDown.Load() || network.isPartitioned.Load() {
			return nil, errNetworkDown
		}
		conn, err := new(net.Dialer).DialContext(ctx, protocol, addr)
		if err == nil {
			t.Cleanup(func() { conn.Close() })
		}
		return faultyConn{conn, network}, err
	}
}

func (network *faultyNetwork) openDatabase(t *testing.T, url string) dedupe.Database {
	config, err := pgx.ParseConfig(url)
	require.NoError(t, err)
	config.DialFunc = network.newDialer(t)
	config.DefaultQueryExecMode = pgx.QueryExecModeExec // so that each COMMIT is sent as text
	db := stdlib.OpenDB(*config)
	t.Cleanup(func() { db.Close() })
	return postgres.Pool(db)
}

func (network *faultyNetwork) openMySQL(t *testing.T, dsn string) dedupe.Database {
	config, err := gomysql.ParseDSN(dsn)
	require.NoError(t, err)
	config.DialFunc, config.Logger = network.newDialer(t), new(gomysql.NopLogger)
	connector, err := gomysql.NewConnector(config)
	require.NoError(t, err)
	db := sql.OpenDB(connector)
	t.Cleanup(func() { db.Close() })
	return mysql.Pool(db)
}

type faultyConn struct {
	net.Conn
	network *faultyNetwork
}

func (c faultyConn) Write(p []byte) (int, error) {
	isCommit := bytes.Contains(p, []byte("commit\x00")) || bytes.Contains(p, []byte("XA COMMIT"))
	switch {
	case c.network.isDown.Load(), c.network.isPartitioned.Load(), isCommit && c.network.dropCommit.Swap(false):
	case isCommit && c.network.dropCommitResponse.Swap(false):
		_, _ = c.Conn.Write(p)
		_, _ = c.Read(make([]byte, 64))
	default:
		return c.Conn.Write(p)
	}
	c.Close()
	return len(p), errNetworkDown
}

func (c faultyConn) Close() error {
	if c.network.isPartitioned.Load() {
		return nil
	}
	return c.Conn.Close()
}

func TestClosedDatabase(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		require.NoError(t, a.DB().Close())
		r := a.startServer(a.handleCreate).post("k", "x")
		assertProblem(t, r, http.StatusServiceUnavailable, "unavailable")
		assert.Equal(t, "1", r.header.Get("Retry-After"))
		assert.Zero(t, a.runCount.Load())
		assert.Contains(t, a.log.String(), "database is closed")
		assert.NotContains(t, r.body, "closed", "the cause is only logged")
	})
}

func TestMiddlewareRecoversFromADatabaseOutage(t *testing.T) {
	forEachNetwork(t, func(t *testing.T, network *faultyNetwork, faulty, _ dedupe.Database) {
		a := newApp(t, faulty)
		s := a.startServer(a.handleCreate)

		network.isDown.Store(true)
		for range 3 {
			assertProblem(t, s.post("k", "x"), http.StatusServiceUnavailable, "unavailable")
		}
		assert.Zero(t, a.runCount.Load())
		network.isDown.Store(false)
		assert.Equal(t, http.StatusCreated, s.post("k", "x").status)
	})
}

func TestCommitWithUnknownOutcome(t *testing.T) {
	forEachNetwork(t, func(t *testing.T, network *faultyNetwork, faulty, _ dedupe.Database) {
		a := newApp(t, faulty)
		s := a.startServer(a.handleCreate)

		for key, fault := range map[string]*atomic.Bool{"dropped": &network.dropCommit, "committed": &network.dropCommitResponse} {
			fault.Store(true)
			assertProblem(t, s.post(key, key), http.StatusServiceUnavailable, "may have been applied")
			retry := s.postUntilFinal(key, key)
			assert.Equal(t, http.StatusCreated, retry.status)
			assert.Equal(t, key == "committed", retry.isReplayed())
		}
		assert.Equal(t, []string{"committed", "dropped"}, a.listEffects())
	})
}

func TestRejectedCommitIsNotASuccess(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		if isMySQL(a.Store) {
			t.Skip("MySQL has no deferred constraints")
		}
		a.exec(`CREATE TABLE children (parent INTEGER REFERENCES uniques DEFERRABLE INITIALLY DEFERRED)`)
		s := a.startServer(func(w http.ResponseWriter, r *http.Request) {
			a.handleCreate(w, r)
			if a.runCount.Load() == 1 {
				http.SetCookie(w, &http.Cookie{Name: "a", Value: "b"})
				_, err := dedupe.TxFrom(r.Context()).ExecContext(r.Context(), `INSERT INTO children VALUES (404)`)
				assert.NoError(t, err)
			}
		})
		r := s.post("k", "x")
		assertProblem(t, r, http.StatusInternalServerError, "rolled back")
		assert.Contains(t, strings.ToLower(a.log.String()), "foreign key")
		assert.Empty(t, r.header["Set-Cookie"])
		assert.Equal(t, "run 2", s.post("k", "x").body)
		assert.Equal(t, []string{"x"}, a.listEffects())
	})
}

func TestTimeoutRollsBack(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, db dedupe.Database) {
		a := newApp(t, db, dedupe.WithTimeout(200*time.Millisecond))
		a.DB().SetMaxOpenConns(1)
		deadlocked := a.startServer(func(w http.ResponseWriter, r *http.Request) {
			a.handleCreate(w, r)
			// A handler that uses the pool waits for the connection that it holds.
			assert.Error(t, a.DB().PingContext(r.Context()))
		})
		assert.Equal(t, http.StatusServiceUnavailable, deadlocked.post("k", "x").status)
		assert.Empty(t, a.listEffects())

		b := newApp(t, db)
		assert.Equal(t, "run 1", b.startServer(b.handleCreate).postUntilFinal("k", "x").body)
	})
}

func TestHungHandlerReleasesItsKey(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, db dedupe.Database) {
		a := newApp(t, db, dedupe.WithTimeout(time.Second))
		barrier := newBarrier(t)
		hung, healthy := a.startServer(a.newBlockingHandler(barrier)), a.startServer(a.handleCreate)
		waitForFirst := runAsync(func() testResponse { return hung.post("k", "x") })
		<-barrier.reached

		assert.Equal(t, http.StatusCreated, healthy.postUntilFinal("k", "x").status)
		barrier.release()
		assertProblem(t, waitForFirst(), http.StatusServiceUnavailable, "handler ran past its timeout")
		assert.Contains(t, a.log.String(), "handler was still running")
		assert.Equal(t, []string{"x"}, a.listEffects())
	})
}

func TestPartitionedProcessReleasesItsKey(t *testing.T) {
	forEachNetwork(t, func(t *testing.T, network *faultyNetwork, faulty, direct dedupe.Database) {
		a, b := newApp(t, faulty, dedupe.WithTimeout(time.Second)), newApp(t, direct)
		barrier := newBarrier(t)
		partitioned := a.startServer(a.newBlockingHandler(barrier))
		waitForFirst := runAsync(func() testResponse { return partitioned.post("k", "x") })
		<-barrier.reached
		network.isPartitioned.Store(true)

		retry := b.startServer(b.handleCreate).postUntilFinal("k", "x")
		assert.Equal(t, http.StatusCreated, retry.status)
		assert.False(t, retry.isReplayed())
		barrier.release()
		assert.Equal(t, http.StatusServiceUnavailable, waitForFirst().status)
		assert.Equal(t, []string{"x"}, b.listEffects())
	})
}

func TestConnectionTerminatedByTheServer(t *testing.T) {
	t.Parallel()
	db := newPostgres(t)
	a, admin := newApp(t, db), newApp(t, db)
	const otherBackends = `pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()`
	terminateOtherBackends := func() {
		_, err := admin.DB().Exec(`SELECT pg_terminate_backend(pid) FROM ` + otherBackends)
		require.NoError(t, err)
		assert.Eventually(t, func() bool { return admin.countRows(otherBackends) == 0 }, waitTimeout, time.Millisecond)
	}

	_, err := a.Once(t.Context(), "c", "1", func(ctx context.Context, _ *dedupe.Tx) error {
		defer terminateOtherBackends()
		return writeEffect(ctx, "terminated before its commit")
	})
	require.ErrorContains(t, err, "may or may not")
	assert.True(t, a.runOnce(t.Context(), "c", "1"))

	terminateOtherBackends()
	assert.Equal(t, "run 1", a.startServer(a.handleCreate).postUntilFinal("k", "x").body)
	assert.Equal(t, []string{"c/1", "x"}, a.listEffects())
}

func TestFailedClaimDoesNotRunTheHandler(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		s := a.startServer(a.handleCreate)
		s.post("first", "x")
		a.exec(`ALTER TABLE dedupe_keys RENAME TO hidden`)
		for range 2 {
			assertProblem(t, s.post("k", "y"), http.StatusServiceUnavailable, "unavailable")
		}
		a.exec(`ALTER TABLE hidden RENAME TO dedupe_keys`)
		assert.Equal(t, "run 2", s.post("k", "y").body)
	})
}

// A server process that waits for a lock does not notice that its client has disconnected.
func TestPartitionedProcessBlockedOnARowLockReleasesItsKey(t *testing.T) {
	forEachNetwork(t, func(t *testing.T, network *faultyNetwork, faulty, direct dedupe.Database) {
		a, b := newApp(t, faulty, dedupe.WithTimeout(time.Second)), newApp(t, direct)
		blocker, err := b.DB().BeginTx(t.Context(), nil)
		require.NoError(t, err)
		_, err = blocker.Exec(`SELECT n FROM uniques FOR UPDATE`)
		require.NoError(t, err)

		partitioned := a.startServer(func(_ http.ResponseWriter, r *http.Request) {
			_, _ = dedupe.TxFrom(r.Context()).ExecContext(t.Context(), `DELETE FROM uniques`)
		})
		waitForFirst := runAsync(func() testResponse { return partitioned.post("k", "x") })
		if isMySQL(b.Store) {
			b.waitForMySQLStatement(`DELETE FROM uniques`)
		} else {
			require.Eventually(t, func() bool {
				return b.countRows(`pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'`) == 1
			}, waitTimeout, time.Millisecond)
		}
		network.isPartitioned.Store(true)

		assert.Equal(t, http.StatusCreated, b.startServer(b.handleCreate).postUntilFinal("k", "x").status)
		require.NoError(t, blocker.Rollback())
		assert.Equal(t, http.StatusServiceUnavailable, waitForFirst().status)
	})
}
