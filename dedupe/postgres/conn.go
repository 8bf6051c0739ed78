package postgres

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/idemhttp/idem/dedupe/internal/guard"
)

// A connector wraps each connection of another connector in a guard.
type connector struct {
	driver.Connector
	isPooled bool // connections are borrowed from the application's pool
}

func (c connector) Connect(ctx context.Context) (driver.Conn, error) {
	opened, err := c.Connector.Connect(ctx)
	if err != nil {
		return nil, err
	}
	wrapped := &conn{borrowed: c.isPooled, close: opened.Close}
	if borrowed, ok := opened.(guard.BorrowedConn); ok {
		opened = borrowed.Conn
	}
	switch opened := opened.(type) {
	case *stdlib.Conn:
		wrapped.pgx = opened.Conn()
		wrapped.guarded = guard.Wrap(opened, pipeliner{opened.Conn()}, wrapped.stringSyntax)
	case guard.DriverConn: // pgx behind a wrapper, as for tracing
		wrapped.guarded = guard.Wrap(opened, nil, wrapped.stringSyntax)
	default:
		return nil, errors.Join(fmt.Errorf("postgres: the pool's connections are %T, not those of pgx", opened), wrapped.Close())
	}
	return wrapped, nil
}

// guarded is embedded under this name so as not to hide the Conn method.
type guarded = guard.Conn

type conn struct {
	*guarded
	pgx      *pgx.Conn // nil behind a wrapper
	borrowed bool
	close    func() error
}

func (c *conn) Conn() *pgx.Conn { return c.pgx }

// stringSyntax uses the setting that the server reports whenever it changes.
func (c *conn) stringSyntax() guard.StringSyntax {
	if c.pgx != nil {
		switch c.pgx.PgConn().ParameterStatus("standard_conforming_strings") {
		case "on":
			return guard.StandardStrings
		case "off":
			return guard.EscapeStrings
		}
	}
	return guard.UnknownStrings
}

func (c *conn) Close() error { return c.close() }

// IsValid makes database/sql close a borrowed connection after each use, which returns
// it to its pool.
func (c *conn) IsValid() bool { return !c.borrowed }
