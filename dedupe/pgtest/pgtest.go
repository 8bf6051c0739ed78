// Package pgtest creates test databases on a temporary PostgreSQL server.
//
// The server listens on loopback, behind a random password, and keeps
// PostgreSQL's default durability. It is started by the first call of [URL],
// from the binaries on PATH or where Debian and Red Hat install them.
package pgtest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"testing"

	"github.com/idemhttp/idem/dedupe/internal/pgserver"
)

// sharedServer is the one server of a test binary.
var sharedServer struct {
	sync.Mutex
	inMain    bool
	server    *pgserver.Server
	err       error
	databases int
}

// Main runs the tests and then removes the server. Call it from TestMain:
//
//	func TestMain(m *testing.M) { pgtest.Main(m) }
func Main(m *testing.M) {
	sharedServer.inMain = true
	defer func() {
		if sharedServer.server != nil {
			sharedServer.server.Stop()
		}
	}()
	m.Run() // the test binary exits with its result
}

// URL creates an empty database and returns its postgres:// URL. The database
// is dropped when the test ends.
//
// If PostgreSQL is not installed, URL skips the test, or fails it when the
// environment has IDEM_REQUIRE_POSTGRES=1.
func URL(tb testing.TB) string {
	tb.Helper()
	s, name, err := reserveDatabase()
	if errors.Is(err, pgserver.ErrNotInstalled) && os.Getenv("IDEM_REQUIRE_POSTGRES") != "1" {
		tb.Skipf("pgtest: skipping: %v", err)
	}
	if err == nil {
		err = s.Exec(tb.Context(), "CREATE DATABASE "+name)
	}
	if err != nil {
		tb.Fatalf("pgtest: %v", err)
	}
	tb.Cleanup(func() {
		if err := s.Exec(context.Background(), "DROP DATABASE "+name+" WITH (FORCE)"); err != nil {
			tb.Errorf("pgtest: %v", err)
		}
	})
	return s.URL(name)
}

// reserveDatabase returns the running server and an unused database name.
func reserveDatabase() (*pgserver.Server, string, error) {
	sharedServer.Lock()
	defer sharedServer.Unlock()
	if !sharedServer.inMain {
		return nil, "", errors.New("TestMain must call pgtest.Main, or the server would never be removed")
	}
	if sharedServer.server == nil && sharedServer.err == nil {
		sharedServer.server, sharedServer.err = pgserver.Start()
	}
	sharedServer.databases++
	return sharedServer.server, fmt.Sprintf("test_%d", sharedServer.databases), sharedServer.err
}
