package sqlite

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"time"

	modernc "modernc.org/sqlite"
	sqlite3 "modernc.org/sqlite/lib"

	"github.com/idemhttp/idem/dedupe/internal/guard"
)

const (
	maxConnectAttempts = 500
	connectRetryDelay  = 10 * time.Millisecond
)

// A connector opens the write connection.
type connector struct{ driver.Connector }

func (c connector) Connect(ctx context.Context) (driver.Conn, error) {
	opened, err := c.Connector.Connect(ctx)
	// When several processes switch a new file to WAL concurrently, SQLite returns
	// SQLITE_BUSY to some of them without waiting for busy_timeout.
	for attempt := 1; hasCode(err, sqlite3.SQLITE_BUSY) && attempt < maxConnectAttempts && ctx.Err() == nil; attempt++ {
		time.Sleep(connectRetryDelay)
		opened, err = c.Connector.Connect(ctx)
	}
	if err != nil {
		return nil, err
	}
	hookable, ok := opened.(driverConn)
	if !ok {
		return nil, errors.Join(fmt.Errorf("sqlite: the driver's %T lacks a required method", opened), opened.Close())
	}

	conn := &hookedConn{driverConn: hookable}
	hookable.RegisterRollbackHook(func() { conn.rolledBack = true })
	hookable.RegisterCommitHook(func() int32 {
		if conn.inTx {
			return 1 // turns the commit into a rollback
		}
		return 0
	})
	return guard.Wrap(conn, nil, func() guard.StringSyntax { return guard.StandardStrings }), nil
}

func hasCode(err error, primaryCode int) bool {
	sqliteErr, ok := errors.AsType[*modernc.Error](err)
	return ok && sqliteErr.Code()&0xff == primaryCode
}

// driverConn is the set of interfaces that the driver's connections implement.
type driverConn interface {
	guard.DriverConn
	driver.SessionResetter
	driver.Validator
	modernc.HookRegisterer
}

// A hookedConn ensures that a transaction commits atomically, and only through Commit.
//
// Some errors, such as an interrupted write, make SQLite roll back by itself.
// database/sql does not notice, and each later statement of the same sql.Tx
// would then commit on its own, without the key.
//
// The hooks run inside calls on the connection, which database/sql serializes.
type hookedConn struct {
	driverConn
	inTx       bool
	rolledBack bool
}

func (c *hookedConn) BeginTx(ctx context.Context, opts driver.TxOptions) (driver.Tx, error) {
	tx, err := c.driverConn.BeginTx(ctx, opts)
	if err != nil {
		return nil, err
	}
	c.inTx, c.rolledBack = true, false
	return hookedTx{tx, c}, nil
}

type hookedTx struct {
	driver.Tx
	conn *hookedConn
}

func (tx hookedTx) Commit() error {
	if tx.conn.rolledBack {
		_ = tx.Rollback() // in case a later statement began another transaction
		return fmt.Errorf("%w: an earlier statement had ended it", guard.ErrRejected)
	}
	tx.conn.inTx = false
	err := tx.Tx.Commit()
	if hasCode(err, sqlite3.SQLITE_CONSTRAINT) {
		return fmt.Errorf("%w: %w", guard.ErrRejected, err)
	}
	return err
}

func (tx hookedTx) Rollback() error {
	tx.conn.inTx = false
	return tx.Tx.Rollback()
}
