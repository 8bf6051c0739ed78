// Package postgres keeps a [dedupe.Store] in PostgreSQL, through pgx, so that
// several servers can share it.
//
// However the store is opened, a handler can write through database/sql, with
// [dedupe.TxFrom], or through pgx, with [TxFrom]. Both are the same transaction.
package postgres

import (
	"cmp"
	"context"
	"database/sql"
	_ "embed"
	"errors"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/internal/backend"
	"github.com/idemhttp/idem/dedupe/internal/guard"
	"github.com/idemhttp/idem/dedupe/internal/sqlstore"
)

const (
	poolSize       = 16
	connectTimeout = 5 * time.Second
)

var errNilPool = errors.New("postgres: the pool is nil")

//go:embed schema_1.sql
var schema1 string

//go:embed schema_2.sql
var schema2 string

//go:embed schema_3.sql
var schema3 string

//go:embed schema_4.sql
var schema4 string

// Migrations returns the schema as SQL scripts, oldest first, for your own
// migration tool. Releases only append to the list. Once all are applied,
// [dedupe.Open] needs no right to create tables.
func Migrations() []string { return []string{schema1, schema2, schema3, schema4} }

// URL is the database at a postgres:// or postgresql:// URL, or at a
// keyword/value connection string. Its pool holds up to 16 connections;
// change that on [dedupe.Store.DB]. In [sql.Conn.Raw], reach pgx through
// interface{ Conn() *pgx.Conn }.
//
// Behind a pooler such as PgBouncer it leaves no prepared statements on the
// server, unless the URL sets default_query_exec_mode.
func URL(url string) dedupe.Database {
	return func(ctx context.Context) (*backend.Backend, error) {
		config, err := parseURL(url)
		if err != nil {
			return nil, err
		}
		config.ConnectTimeout = cmp.Or(config.ConnectTimeout, connectTimeout)
		if !strings.Contains(url, "default_query_exec_mode") {
			config.DefaultQueryExecMode, err = detectQueryMode(ctx, config)
			if err != nil {
				return nil, err
			}
		}
		db := guard.Open(connector{Connector: stdlib.GetConnector(*config)})
		db.SetMaxOpenConns(poolSize)
		db.SetMaxIdleConns(poolSize)
		return newBackend(db, newPoolSizeGetter(db.DB)), nil
	}
}

// Pool is the database behind a pool that the program already has, opened with
// pgx's database/sql driver. The store borrows its connections, and closing the
// store leaves it open.
func Pool(db *sql.DB) dedupe.Database {
	return func(context.Context) (*backend.Backend, error) {
		if db == nil {
			return nil, errNilPool
		}
		return newBackend(guard.Open(connector{Connector: guard.Borrow(db), isPooled: true}), newPoolSizeGetter(db)), nil
	}
}

// PgxPool is like [Pool], for a native pgx pool.
func PgxPool(pool *pgxpool.Pool) dedupe.Database {
	return func(context.Context) (*backend.Backend, error) {
		if pool == nil {
			return nil, errNilPool
		}
		size := int(pool.Config().MaxConns)
		return newBackend(guard.Open(connector{Connector: stdlib.GetPoolConnector(pool), isPooled: true}), func() int { return size }), nil
	}
}

func newPoolSizeGetter(db *sql.DB) func() int {
	return func() int { return db.Stats().MaxOpenConnections }
}

func parseURL(url string) (*pgx.ConnConfig, error) {
	url = strings.TrimSpace(url)
	if url == "" {
		// pgx would fall back to whatever database is local.
		return nil, errors.New("postgres: the URL is empty")
	}
	if scheme, rest, ok := strings.Cut(url, "://"); ok && !strings.Contains(scheme, "=") {
		scheme = strings.ToLower(scheme)
		if scheme != "postgres" && scheme != "postgresql" {
			return nil, errors.New("postgres: the URL does not start with postgres:// or postgresql://")
		}
		url = scheme + "://" + rest
	}
	return pgx.ParseConfig(url)
}

// detectQueryMode returns the fastest query mode that the server at config supports. A
// pooler may run each transaction on another server connection, where named statements
// are missing. It is detected by a process ID in the handshake that differs from
// pg_backend_pid().
func detectQueryMode(ctx context.Context, config *pgx.ConnConfig) (pgx.QueryExecMode, error) {
	conn, err := pgx.ConnectConfig(ctx, config)
	if err != nil {
		return 0, err
	}
	defer conn.Close(ctx)
	var pid uint32
	if err := conn.QueryRow(ctx, `SELECT pg_backend_pid()`, pgx.QueryExecModeExec).Scan(&pid); err != nil {
		return 0, err
	}
	if pid != conn.PgConn().PID() {
		return pgx.QueryExecModeCacheDescribe, nil
	}
	return config.DefaultQueryExecMode, nil
}

func newBackend(db *guard.DB, size func() int) *backend.Backend {
	b := sqlstore.NewBackend(&sqlstore.DB{Dialect: newDialect(), Writer: db, Reader: db.DB})
	b.Size, b.Reap, b.Close = size, (&reaper{db: db.DB}).reap, db.Close
	return b
}
