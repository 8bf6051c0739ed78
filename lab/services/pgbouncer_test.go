package services

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/pgtest"
	"github.com/idemhttp/idem/dedupe/postgres"
)

// startPgBouncer starts PgBouncer in transaction mode with three server connections, and returns
// the URL of an empty database behind it.
func startPgBouncer(t *testing.T) string {
	executable, err := exec.LookPath("pgbouncer")
	if err != nil {
		executable, err = exec.LookPath("/usr/sbin/pgbouncer")
	}
	if err != nil && os.Getenv("IDEM_REQUIRE_PROXIES") == "" {
		t.Skip("PgBouncer is not installed")
	}
	require.NoError(t, err)
	server, err := pgx.ParseConfig(pgtest.URL(t))
	require.NoError(t, err)
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	require.NoError(t, listener.Close())

	config := fmt.Sprintf(`[databases]
shop = host=127.0.0.1 port=%d dbname=%s user=%s password=%s
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %d
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 3
log_connections = 0
log_disconnections = 0
`, server.Port, server.Database, server.User, server.Password, listener.Addr().(*net.TCPAddr).Port)
	if os.Geteuid() == 0 {
		config += "user = nobody\n"
	}
	configPath := filepath.Join(t.TempDir(), "pgbouncer.ini")
	require.NoError(t, os.WriteFile(configPath, []byte(config), 0o600))
	cmd := exec.Command(executable, configPath)
	cmd.Stderr = t.Output()
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		assert.NoError(t, cmd.Process.Kill())
		_ = cmd.Wait() // always fails after a kill
	})
	require.Eventually(t, func() bool {
		conn, err := net.Dial("tcp", listener.Addr().String())
		return err == nil && conn.Close() == nil
	}, time.Minute, 10*time.Millisecond)
	return "postgres://shop@" + listener.Addr().String() + "/shop?sslmode=disable"
}

func TestBehindPgBouncer(t *testing.T) {
	for name, database := range map[string]func(*testing.T, string) dedupe.Database{
		"URL": func(_ *testing.T, url string) dedupe.Database { return postgres.URL(url) },
		"PgxPool": func(t *testing.T, url string) dedupe.Database {
			return postgres.PgxPool(newPool(t, url+"&default_query_exec_mode=cache_describe"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			const workerCount, keyCount = 6, 30
			url := startPgBouncer(t)
			store := openShopStore(t, database(t, url))
			otherStore, err := dedupe.Open(t.Context(), database(t, url))
			require.NoError(t, err)
			defer otherStore.Close()

			replicas := []testServer{startServer(t, newSqlcHandler(store)), startServer(t, newSqlcHandler(otherStore))}
			var workers sync.WaitGroup
			for worker := range workerCount {
				workers.Go(func() {
					for i := range keyCount {
						key := (i + worker/2*10) % keyCount // two workers send each key concurrently
						path := fmt.Sprint([]string{"/pgx/", "/sql/"}[key%2], key)
						assert.Contains(t, []int{http.StatusCreated, http.StatusConflict}, replicas[worker%2].post(path).status)
					}
				})
			}
			workers.Wait()
			assert.Len(t, strings.Fields(listItems(t, store)), keyCount)

			result, err := otherStore.Settle(t.Context(), "alice", "/pgx/0")
			require.NoError(t, err)
			assert.Equal(t, dedupe.Applied, result.State)
			assertOutboxDelivers(t, store)

			var timeout string
			require.NoError(t, store.DB().QueryRow(`SHOW statement_timeout`).Scan(&timeout))
			assert.Equal(t, "0", timeout, "no session setting persists on a pooled connection")
		})
	}
}

func assertOutboxDelivers(t *testing.T, store *dedupe.Store) {
	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	defer stop()
	receiver := startServer(t, http.HandlerFunc(func(http.ResponseWriter, *http.Request) { stop() }))
	_, err := store.Once(ctx, "mail", "1", func(ctx context.Context, tx *dedupe.Tx) error {
		_, err := tx.Enqueue(ctx, dedupe.Call{URL: receiver.URL})
		return err
	})
	require.NoError(t, err)
	require.NoError(t, store.Relay(ctx, receiver.Client(), time.Hour))
	assert.ErrorIs(t, ctx.Err(), context.Canceled, "the receiver was called")
}
