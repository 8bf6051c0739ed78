// Package sqlite keeps a [dedupe.Store] in a file, through modernc.org/sqlite,
// which needs no cgo.
//
// SQLite has one writer at a time, and a handler is that writer for as long as
// it runs. Keep handlers short, and leave network calls to the outbox.
package sqlite

import (
	"context"
	"database/sql"
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"

	modernc "modernc.org/sqlite"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/internal/backend"
	"github.com/idemhttp/idem/dedupe/internal/guard"
	"github.com/idemhttp/idem/dedupe/internal/sqlstore"
)

const (
	// Context cancellation interrupts a lock wait before busy_timeout does.
	sharedSettings = "_pragma=busy_timeout(60000)&_time_format=sqlite"

	writerSettings = sharedSettings + "&_pragma=journal_mode(WAL)&_pragma=foreign_keys(1)" +
		// A deferred transaction that reads and then writes fails at once when
		// another has written, so take the write lock at the start.
		"&_txlock=immediate" +
		// A commit must survive a power failure, on macOS too.
		"&_pragma=synchronous(FULL)&_pragma=fullfsync(1)" +
		// Keys are hashes, so index access is random: cache 32 MiB, and checkpoint at 16 MiB.
		"&_pragma=cache_size(-32768)&_pragma=wal_autocheckpoint(4096)"

	readerSettings = sharedSettings + "&_pragma=query_only(1)"
)

//go:embed schema_1.sql
var schema1 string

//go:embed schema_2.sql
var schema2 string

//go:embed schema_3.sql
var schema3 string

//go:embed schema_4.sql
var schema4 string

// Migrations returns the schema as SQL scripts, oldest first, for your own
// migration tool. Releases only append to the list.
func Migrations() []string { return []string{schema1, schema2, schema3, schema4} }

// File is the database in the file at path, which is created, for its owner
// only, if its directory exists. The path is taken literally: it is not a URI.
//
// The database gets a write-ahead log, a sync at every commit, foreign keys,
// one connection for writing and a pool for reading.
func File(path string) dedupe.Database {
	return func(context.Context) (*backend.Backend, error) {
		uri, err := createFile(path)
		if err != nil {
			return nil, fmt.Errorf("sqlite: %w", err)
		}
		writeConnector, err := modernc.NewConnector(uri + "?" + writerSettings)
		if err != nil {
			return nil, err
		}
		readConnector, err := modernc.NewConnector(uri + "?" + readerSettings)
		if err != nil {
			return nil, err
		}

		// Writers queue in the pool, which is much faster and fairer than
		// several connections polling for the file's lock.
		writer := guard.OpenExclusive(connector{writeConnector})
		reader := sql.OpenDB(readConnector)
		readerCount := max(8, runtime.GOMAXPROCS(0))
		reader.SetMaxOpenConns(readerCount)
		reader.SetMaxIdleConns(readerCount)

		db := sqlstore.NewBackend(&sqlstore.DB{
			Writer:     writer,
			Reader:     reader,
			Migrations: Migrations(),
			HasSchema:  `SELECT EXISTS (SELECT 1 FROM sqlite_schema WHERE name = 'dedupe_schema')`,
			Now:        `CAST(unixepoch('subsec') * 1000 AS INTEGER)`,
			InSubquery: `IN (%s)`,
			UnnestJSON: `json_each`,
			Prepare:    true,
		})
		db.Size = func() int { return 1 }
		db.Close = func() error { return errors.Join(reader.Close(), writer.Close()) }
		return db, nil
	}
}

// createMutex keeps one store from locking a file that another is about to close: POSIX
// releases all of a process's locks on a file when it closes any descriptor of it.
var createMutex sync.Mutex

// createFile creates the file at path unless it exists, and returns its URI.
func createFile(path string) (uri string, err error) {
	switch normalized := strings.ToLower(strings.TrimSpace(path)); {
	case normalized == "":
		return "", errors.New("the path is empty")
	case normalized == ":memory:":
		return "", errors.New("an in-memory database would lose its keys; pass a file path")
	case strings.HasPrefix(normalized, "file:"), strings.Contains(normalized, "://"):
		return "", errors.New("pass a plain file path, not a URI")
	}
	path, err = filepath.Abs(path)
	if err != nil {
		return "", err
	}
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return "", fmt.Errorf("%s is a directory", path)
	}

	createMutex.Lock()
	defer createMutex.Unlock()
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err == nil {
		err = file.Close()
	}
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return "", err
	}
	// A Windows path needs a slash before its drive letter.
	absolutePath := "/" + strings.TrimPrefix(filepath.ToSlash(path), "/")
	return (&url.URL{Scheme: "file", Path: absolutePath}).String(), nil
}
