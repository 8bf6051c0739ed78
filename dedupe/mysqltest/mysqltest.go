// Package mysqltest creates test databases on a temporary MySQL or MariaDB server.
//
// The server listens on loopback, behind a random password, and keeps its default
// durability. It is started by the first call of [URL] or [DSN], from the mysqld or
// mariadbd on PATH or in /usr/sbin. TestMain must remove it:
//
//	func TestMain(m *testing.M) {
//		defer mysqltest.Stop()
//		m.Run()
//	}
package mysqltest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/idemhttp/idem/dedupe/internal/mysqlserver"
)

const dropTimeout = time.Minute

// sharedServer is the one server of a test binary.
var sharedServer struct {
	sync.Mutex
	server        *mysqlserver.Server
	err           error
	databaseCount int
}

// Stop removes the server, if a test has started it.
func Stop() {
	sharedServer.Lock()
	defer sharedServer.Unlock()
	if sharedServer.server != nil {
		sharedServer.server.Stop()
		sharedServer.server = nil
	}
}

// URL creates an empty database and returns its mysql:// URL, which has no query. The
// database is dropped when the test ends.
//
// If no server is installed, URL skips the test, or fails it when the
// environment has IDEM_REQUIRE_MYSQL=1.
func URL(tb testing.TB) string {
	tb.Helper()
	server, name := createDatabase(tb)
	return server.URL(name)
}

// DSN is like [URL], but returns the data source name for sql.Open("mysql", ...).
func DSN(tb testing.TB) string {
	tb.Helper()
	server, name := createDatabase(tb)
	return server.DSN(name)
}

func createDatabase(tb testing.TB) (*mysqlserver.Server, string) {
	tb.Helper()
	server, name, err := reserveDatabase()
	if errors.Is(err, mysqlserver.ErrNotInstalled) && os.Getenv("IDEM_REQUIRE_MYSQL") != "1" {
		tb.Skipf("mysqltest: skipping: %v", err)
	}
	if err == nil {
		_, err = server.Admin.ExecContext(tb.Context(), "CREATE DATABASE "+name)
	}
	if err != nil {
		tb.Fatalf("mysqltest: %v", err)
	}
	tb.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), dropTimeout)
		defer cancel()
		if err := server.DropDatabase(ctx, name); err != nil {
			tb.Errorf("mysqltest: %v", err)
		}
	})
	return server, name
}

// reserveDatabase returns the running server and an unused database name.
func reserveDatabase() (*mysqlserver.Server, string, error) {
	sharedServer.Lock()
	defer sharedServer.Unlock()
	if sharedServer.server == nil && sharedServer.err == nil {
		sharedServer.server, sharedServer.err = mysqlserver.Start()
	}
	sharedServer.databaseCount++
	return sharedServer.server, fmt.Sprintf("test_%d", sharedServer.databaseCount), sharedServer.err
}
