// Package mysql keeps a [dedupe.Store] in MySQL or MariaDB, through
// github.com/go-sql-driver/mysql, so that several servers can share it.
//
// Each transaction is an XA transaction that commits in one phase. In it the server
// rejects statements that would commit implicitly, such as DDL, and every write after a deadlock.
//
// [dedupe.Open] returns an error that names the cause if the server, a setting or
// a table's storage engine cannot commit a key atomically with the handler's writes.
package mysql

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"database/sql/driver"
	_ "embed"
	"errors"
	"fmt"
	"time"

	gomysql "github.com/go-sql-driver/mysql"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/internal/backend"
	"github.com/idemhttp/idem/dedupe/internal/guard"
	"github.com/idemhttp/idem/dedupe/internal/sqlstore"
)

const (
	poolSize       = 16
	connectTimeout = 5 * time.Second

	// maxIdleTime closes a connection before the wait_timeout of a default transaction does, which the server would log.
	maxIdleTime = 15 * time.Second
)

//go:embed schema_1.sql
var schema1 string

// Migrations returns the schema as SQL scripts, oldest first, for your own
// migration tool. Each script has several statements. Releases only append to the
// list. Once all are applied, [dedupe.Open] needs no right to create tables.
func Migrations() []string { return []string{schema1} }

// URL is the database at a URL such as mysql://user:password@host:3306/name, or at
// a data source name such as user:password@tcp(host:3306)/name. Both take the
// driver's parameters, such as ?tls=true&parseTime=true. The pool holds up to 16
// connections; change that on [dedupe.Store.DB].
func URL(url string) dedupe.Database {
	return func(ctx context.Context) (*backend.Backend, error) {
		config, err := parseURL(url)
		if err != nil {
			return nil, fmt.Errorf("mysql: %w", err)
		}
		if config.Timeout == 0 {
			config.Timeout = connectTimeout
		}
		connector, err := gomysql.NewConnector(config)
		if err != nil {
			return nil, fmt.Errorf("mysql: %w", err)
		}
		b, err := openBackend(ctx, connector)
		if err != nil {
			return nil, err
		}
		b.Writer.SetMaxOpenConns(poolSize)
		b.Writer.SetMaxIdleConns(poolSize)
		b.Writer.SetConnMaxIdleTime(maxIdleTime)
		b.Size = func() int { return b.Writer.Stats().MaxOpenConnections }
		return b, nil
	}
}

// Pool is the database behind a pool that the program already has, opened with
// go-sql-driver/mysql. The store borrows its connections, and closing the store
// leaves it open. A transaction takes more round trips than with [URL], since each
// connection is returned with its session variables restored.
func Pool(db *sql.DB) dedupe.Database {
	return func(ctx context.Context) (*backend.Backend, error) {
		if db == nil {
			return nil, errors.New("mysql: the pool is nil")
		}
		b, err := openBackend(ctx, guard.Borrow(db))
		if err != nil {
			return nil, err
		}
		b.Size = func() int { return db.Stats().MaxOpenConnections }
		return b, nil
	}
}

// openBackend returns a backend without its Size.
func openBackend(ctx context.Context, source driver.Connector) (*backend.Backend, error) {
	c := &connector{Connector: source}
	pool := guard.Open(c)
	server, err := inspectServer(ctx, pool.DB)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("mysql: %w", err), pool.Close())
	}
	c.timeouts, c.terminator = newSessionTimeouts(server.isMariaDB), newTerminator(pool.DB)

	db := &sqlstore.DB{Dialect: newDialect(), Writer: pool, Reader: pool.DB}
	keys := &keyStore{sqlstore.NewKeys(db), sha256.Sum256([]byte(server.databaseName))}
	outbox, operator := outboxStore{sqlstore.NewOutbox(db)}, operatorStore{sqlstore.NewOperator(db)}
	prepared := []string{db.Bind(insertKey).SQL, db.Bind(saveResponse).SQL, outbox.EnqueueSQL()}
	return &backend.Backend{
		Writer: pool, Reader: pool.DB, Schema: schema{&sqlstore.Schema{DB: db, Prepared: prepared}},
		Keys: keys, Records: keys, Deferred: keys, Purges: keys, KeyAdmin: keys,
		Calls: outbox, Sequences: outbox, Leases: outbox, Retentions: outbox, Planner: outbox,
		Inspector: operator, Editor: operator,
		Close: func() error {
			c.terminator.stop()
			return pool.Close()
		},
	}, nil
}

// now is constant within a statement, and independent of the session's time zone.
const now = `(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)`

func newDialect() sqlstore.Dialect {
	return sqlstore.Dialect{
		Migrations: Migrations(),
		HasSchema:  `SELECT EXISTS (SELECT 1 FROM information_schema.tables WHERE table_schema = DATABASE() AND table_name = 'dedupe_schema')`,
		Now:        now,
		BigInt:     `SIGNED`,
		MinWhere:   `MIN(CASE WHEN %[2]s THEN %[1]s END)`,
		Lower:      `LOWER(CONVERT(%s USING utf8mb4)) COLLATE utf8mb4_bin`, // LOWER leaves a binary string unchanged
		Prepare:    true,

		HasPositionalParameters: true,
	}
}
