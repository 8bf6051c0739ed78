package mysql

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"

	gomysql "github.com/go-sql-driver/mysql"

	"github.com/idemhttp/idem/dedupe/internal/guard"
)

// The server's error numbers.
const (
	errRecordChanged = 1020 // MariaDB's serialization failure, with innodb_snapshot_isolation
	errDeadlock      = 1213
	errDuplicateXID  = 1440
	errXADeadlock    = 1614
)

func hasNumber(err error, number uint16) bool {
	return errors.Is(err, &gomysql.MySQLError{Number: number})
}

// A connector wraps each connection of another connector in a guard.
type connector struct {
	driver.Connector

	// These are set before the first transaction.
	timeouts   sessionTimeouts
	terminator *terminator
}

func (c *connector) Connect(ctx context.Context) (driver.Conn, error) {
	opened, err := c.Connector.Connect(ctx)
	if err != nil {
		return nil, err
	}
	conn := &xaConn{connector: c, close: opened.Close}
	if borrowed, ok := opened.(guard.BorrowedConn); ok {
		opened, conn.isBorrowed = borrowed.Conn, true
	}
	var ok bool
	if conn.DriverConn, ok = opened.(guard.DriverConn); !ok {
		return nil, errors.Join(fmt.Errorf("the pool's connections are %T, not those of go-sql-driver/mysql", opened), conn.close())
	}
	return &guardedConn{guard.Wrap(conn, nil, func() guard.StringSyntax { return guard.MySQLSyntax }), conn}, nil
}

type guardedConn struct {
	*guard.Conn
	xa *xaConn
}

// An xaConn is a driver's connection on which the store's transactions are XA transactions.
// database/sql never calls it from two goroutines at once.
type xaConn struct {
	guard.DriverConn
	connector  *connector
	isBorrowed bool         // from the application's pool
	close      func() error // returns a borrowed connection to that pool

	txContext      context.Context // nil outside a transaction of the store
	isDisconnected bool

	// These are zero while the session has its original timeouts.
	timeoutSeconds int64
	lockName       string
}

// IsSerializationFailure implements [guard.FailureClassifier].
func (*xaConn) IsSerializationFailure(err error) bool {
	return hasNumber(err, errDeadlock) || hasNumber(err, errXADeadlock) || hasNumber(err, errRecordChanged)
}

func (c *xaConn) exec(ctx context.Context, statement string) error {
	_, err := c.DriverConn.ExecContext(ctx, statement, nil)
	return err
}

// disconnect ends the session, even if it is borrowed. The server then rolls back its transaction.
func (c *xaConn) disconnect() {
	if !c.isDisconnected {
		c.isDisconnected = true
		_ = c.DriverConn.Close() // fails only to send COM_QUIT
	}
}

func (c *xaConn) Close() error {
	if c.isBorrowed {
		c.restoreTimeouts(context.Background())
		return c.close()
	}
	c.disconnect()
	return nil
}

// ResetSession is called with the context of a pooled connection's next user. Only
// another transaction of the store keeps the timeouts of the previous one. If wait_timeout has
// ended the session, restoring them or starting that transaction fails, and database/sql retries.
func (c *xaConn) ResetSession(ctx context.Context) error {
	if resetter, ok := c.DriverConn.(driver.SessionResetter); ok {
		if err := resetter.ResetSession(ctx); err != nil {
			return err
		}
	}
	if ctx.Value(xidKey{}) == nil {
		c.restoreTimeouts(ctx)
	}
	if c.isDisconnected {
		return driver.ErrBadConn
	}
	return nil
}

// IsValid makes database/sql close a borrowed connection after each use, which returns it to its pool.
func (c *xaConn) IsValid() bool {
	validator, ok := c.DriverConn.(driver.Validator)
	return !c.isBorrowed && !c.isDisconnected && (!ok || validator.IsValid())
}

func (c *xaConn) CheckNamedValue(value *driver.NamedValue) error {
	if checker, ok := c.DriverConn.(driver.NamedValueChecker); ok {
		return checker.CheckNamedValue(value)
	}
	return driver.ErrSkip
}

// limitContext returns a context that also ends with the transaction's. A statement
// with an unrelated context would otherwise keep the connection past the deadline.
func (c *xaConn) limitContext(ctx context.Context) context.Context {
	switch {
	case c.txContext == nil || ctx.Done() == c.txContext.Done():
		return ctx
	case ctx.Done() == nil:
		return valueOverlay{c.txContext, ctx}
	}
	ctx, cancel := context.WithCancel(ctx)
	context.AfterFunc(c.txContext, cancel)
	return ctx
}

// A valueOverlay is a context with the values of another.
type valueOverlay struct {
	context.Context
	values context.Context
}

func (c valueOverlay) Value(key any) any { return c.values.Value(key) }

func (c *xaConn) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	return c.DriverConn.ExecContext(c.limitContext(ctx), query, args)
}

func (c *xaConn) QueryContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Rows, error) {
	return c.DriverConn.QueryContext(c.limitContext(ctx), query, args)
}

func (c *xaConn) PrepareContext(ctx context.Context, query string) (driver.Stmt, error) {
	prepared, err := c.DriverConn.PrepareContext(c.limitContext(ctx), query)
	if statement, ok := prepared.(guard.DriverStmt); ok && err == nil {
		return xaStmt{statement, c}, nil
	}
	return prepared, err
}

// An xaStmt applies [xaConn.limitContext] to a prepared statement.
type xaStmt struct {
	guard.DriverStmt
	conn *xaConn
}

func (s xaStmt) ExecContext(ctx context.Context, args []driver.NamedValue) (driver.Result, error) {
	return s.DriverStmt.ExecContext(s.conn.limitContext(ctx), args)
}

func (s xaStmt) QueryContext(ctx context.Context, args []driver.NamedValue) (driver.Rows, error) {
	return s.DriverStmt.QueryContext(s.conn.limitContext(ctx), args)
}
