package dedupe_test

import (
	"context"
	"crypto/rand"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/mysql"
	"github.com/idemhttp/idem/dedupe/mysqltest"
	"github.com/idemhttp/idem/dedupe/pgtest"
	"github.com/idemhttp/idem/dedupe/postgres"
)

// startPartitionProxy returns a URL that reaches databaseURL through a TCP proxy.
// Once partitioned is set, the proxy forwards nothing and closes no connection until the test ends.
func startPartitionProxy(t *testing.T, databaseURL string) (proxyURL string, partitioned *atomic.Bool) {
	parsed, err := url.Parse(databaseURL)
	require.NoError(t, err)
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, listener.Close()) })

	partitioned = new(atomic.Bool)
	forward := func(destination, source net.Conn) {
		context.AfterFunc(t.Context(), func() { _ = source.Close() })
		buffer := make([]byte, 32<<10)
		for {
			n, err := source.Read(buffer)
			if partitioned.Load() {
				return
			}
			if _, writeErr := destination.Write(buffer[:n]); err != nil || writeErr != nil {
				_ = destination.Close()
				return
			}
		}
	}
	serverAddress := parsed.Host
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			if server, err := net.Dial("tcp", serverAddress); err == nil {
				go forward(server, client)
				go forward(client, server)
			}
		}
	}()
	parsed.Host = listener.Addr().String()
	return parsed.String(), partitioned
}

// createUnprivilegedRole returns a URL of the same database for a new role that can only create tables.
func createUnprivilegedRole(t *testing.T, adminURL string) string {
	admin, err := pgx.Connect(t.Context(), adminURL)
	require.NoError(t, err)
	defer admin.Close(t.Context())
	name, password := "role_"+strings.ToLower(rand.Text()), rand.Text()
	_, err = admin.Exec(t.Context(), `CREATE ROLE `+name+` LOGIN PASSWORD '`+password+`'; GRANT CREATE ON SCHEMA public TO `+name)
	require.NoError(t, err)
	parsed, err := url.Parse(adminURL)
	require.NoError(t, err)
	parsed.User = url.UserPassword(name, password)
	return parsed.String()
}

func TestPartitionInMidStatementReleasesLocks(t *testing.T) {
	t.Parallel()
	const routeTimeout = 2 * time.Second
	databaseURL := createUnprivilegedRole(t, pgtest.URL(t))
	healthy := newApp(t, postgres.URL(databaseURL))

	// This transaction is older than the others, but its own timeout is longer.
	pause := newBarrier(t)
	slowServer := healthy.startServer(healthy.newBlockingHandler(pause), dedupe.WithRouteTimeout(time.Minute))
	getSlowResponse := runAsync(func() testResponse { return slowServer.post("slow", "slow") })
	<-pause.reached

	statements := map[string]func(ctx context.Context, tx pgx.Tx, partition func()){
		"copy": func(ctx context.Context, tx pgx.Tx, partition func()) {
			_, _ = tx.CopyFrom(ctx, pgx.Identifier{"effects"}, []string{"name"}, pgx.CopyFromSlice(1000, func(index int) ([]any, error) {
				if index == 500 {
					assert.Eventually(t, func() bool {
						return healthy.countRows(`pg_stat_progress_copy WHERE datname = current_database() AND bytes_processed > 0`) == 1
					}, waitTimeout, time.Millisecond)
					partition()
				}
				return []any{strings.Repeat("x", 1000)}, nil
			}))
		},
		"large result": func(ctx context.Context, tx pgx.Tx, partition func()) {
			rows, _ := tx.Query(ctx, `SELECT repeat('x', 1 << 20), generate_series(1, 1000)`)
			defer rows.Close()
			for rows.Next() {
				partition()
			}
		},
	}
	var requests sync.WaitGroup
	for key, runStatement := range statements {
		proxyURL, partitioned := startPartitionProxy(t, databaseURL)
		isolated := newApp(t, postgres.URL(proxyURL))
		isolatedServer := isolated.startServer(func(w http.ResponseWriter, r *http.Request) {
			isolated.handleCreate(w, r)
			runStatement(r.Context(), postgres.TxFrom(r.Context()), func() { partitioned.Store(true) })
		}, dedupe.WithRouteTimeout(routeTimeout))
		requests.Go(func() {
			assert.Equal(t, http.StatusServiceUnavailable, isolatedServer.post(key, key).status)
			assert.True(t, partitioned.Load(), "the partition must begin in mid-statement")
		})
	}
	requests.Wait()

	healthyServer := healthy.startServer(healthy.handleCreate)
	for key := range statements {
		assert.Equal(t, http.StatusCreated, healthyServer.postUntilFinal(key, key).status, key)
	}
	pause.release()
	assert.Equal(t, http.StatusCreated, getSlowResponse().status)
	assert.Equal(t, []string{"copy", "large result", "slow"}, healthy.listEffects())
	assert.Empty(t, healthy.log.String())
}

// The statements have a context that never ends, so only the transaction's deadline interrupts them.
func TestMySQLPartitionInMidStatementReleasesLocks(t *testing.T) {
	t.Parallel()
	databaseURL := mysqltest.URL(t)
	healthy := newApp(t, mysql.URL(databaseURL))
	healthyServer := healthy.startServer(healthy.handleCreate)
	statements := map[string]func(tx *dedupe.Tx, partition func()){
		"large result": func(tx *dedupe.Tx, partition func()) {
			rows, err := tx.QueryContext(context.Background(),
				`WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 500) SELECT REPEAT(n, 100000) FROM numbers`)
			for err == nil && rows.Next() {
				partition()
			}
		},
		"long query": func(tx *dedupe.Tx, partition func()) {
			const query = `SELECT SLEEP(600)`
			wait := runAsync(func() error { return tx.QueryRowContext(t.Context(), query).Scan(new(int)) })
			healthy.waitForMySQLStatement(query)
			partition()
			assert.Error(t, wait())
		},
	}
	var requests sync.WaitGroup
	for key, runStatement := range statements {
		proxyURL, partitioned := startPartitionProxy(t, databaseURL)
		isolated := newApp(t, mysql.URL(proxyURL))
		isolatedServer := isolated.startServer(func(w http.ResponseWriter, r *http.Request) {
			isolated.handleCreate(w, r)
			runStatement(dedupe.TxFrom(r.Context()), func() { partitioned.Store(true) })
		}, dedupe.WithRouteTimeout(3*time.Second))
		requests.Go(func() {
			assert.Equal(t, http.StatusServiceUnavailable, isolatedServer.post(key, key).status)
			assert.True(t, partitioned.Load(), "the partition must begin in mid-statement")
			assert.Equal(t, http.StatusCreated, healthyServer.postUntilFinal(key, key).status, key)
		})
	}
	requests.Wait()
	assert.Equal(t, []string{"large result", "long query"}, healthy.listEffects())
}

func TestApplicationAdvisoryLocksAreNotTerminated(t *testing.T) {
	t.Parallel()
	a := newApp(t, newPostgres(t))
	tx, err := a.DB().BeginTx(t.Context(), nil)
	require.NoError(t, err)
	_, err = tx.Exec(`SELECT pg_advisory_xact_lock_shared(1, 1), pg_advisory_xact_lock(1684366454, 1),
		pg_advisory_xact_lock_shared((1684366454::bigint << 32) + 1)`)
	require.NoError(t, err)
	require.Equal(t, http.StatusCreated, a.startServer(a.handleCreate).post("k", "x").status)
	assert.NoError(t, tx.Commit())
}
