package guard

import (
	"cmp"
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
)

// A DriverConn is the set of driver interfaces that the guard requires.
type DriverConn interface {
	driver.Conn
	driver.ConnBeginTx
	driver.ConnPrepareContext
	driver.ExecerContext
	driver.QueryerContext
	driver.Pinger
}

// A Pipeliner is a DriverConn that can send several statements in one round trip.
type Pipeliner interface {
	// BeginWith sends BEGIN together with options.First, and returns the number of rows that
	// it affected. ctx bounds the whole transaction.
	BeginWith(ctx context.Context, o StartOptions) (p Pipeline, changed int64, err error)
}

// A Pipeline is the transaction of a [Pipeliner].
type Pipeline interface {
	// Commit sends last, if it has any SQL, and a COMMIT that depends on it.
	Commit(finalStatement Statement) error
	Rollback() error

	// InTransaction is false once a statement has ended the transaction.
	InTransaction() bool
}

// A Conn is a driver's connection, which is guarded during a transaction from
// [DB.Start]. database/sql never calls it from two goroutines at once.
type Conn struct {
	DriverConn
	db           *DB
	pipeliner    Pipeliner
	stringSyntax func() StringSyntax
	session      *session // nil outside a guarded transaction
}

// Wrap guards conn. pipeliner may be nil. stringSyntax returns conn's current setting.
func Wrap(conn DriverConn, pipeliner Pipeliner, stringSyntax func() StringSyntax) *Conn {
	return &Conn{DriverConn: conn, pipeliner: pipeliner, stringSyntax: stringSyntax}
}

// BeginTx implements [driver.ConnBeginTx].
func (c *Conn) BeginTx(ctx context.Context, opts driver.TxOptions) (_ driver.Tx, err error) {
	s, ok := ctx.Value(sessionKey{}).(*session)
	if !ok {
		if !opts.ReadOnly {
			if err := c.db.checkOutsideTx(ctx); err != nil {
				return nil, err
			}
		}
		return c.DriverConn.BeginTx(ctx, opts)
	}
	tx := &driverTx{ctx: ctx, conn: c}
	if c.pipeliner != nil {
		s.pipeline, s.rowCount, err = c.pipeliner.BeginWith(ctx, s.options)
	} else {
		tx.unpipelined, err = c.DriverConn.BeginTx(ctx, opts)
	}
	if err != nil {
		return nil, err
	}
	c.session, s.stringSyntax = s, c.stringSyntax
	s.classifier, _ = c.DriverConn.(FailureClassifier)
	return tx, nil
}

// ExecContext implements [driver.ExecerContext].
func (c *Conn) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	return runGuarded(ctx, c, query, func() (driver.Result, error) { return c.DriverConn.ExecContext(ctx, query, args) })
}

// QueryContext implements [driver.QueryerContext].
func (c *Conn) QueryContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Rows, error) {
	return c.query(ctx, query, func() (driver.Rows, error) { return c.DriverConn.QueryContext(ctx, query, args) })
}

// PrepareContext implements [driver.ConnPrepareContext].
func (c *Conn) PrepareContext(ctx context.Context, query string) (driver.Stmt, error) {
	prepared, err := c.prepare(ctx, query)
	if err != nil {
		return nil, err
	}
	contextStmt, ok := prepared.(DriverStmt)
	if !ok {
		return nil, errors.Join(fmt.Errorf("dedupe: the driver's %T takes no context", prepared), prepared.Close())
	}
	return stmt{contextStmt, c, query}, nil
}

// prepare does not execute query, so it never clears the session's failure.
func (c *Conn) prepare(ctx context.Context, query string) (prepared driver.Stmt, err error) {
	s := c.session
	if s == nil {
		return c.DriverConn.PrepareContext(ctx, query)
	}
	err = s.run(func() (err error) {
		err = s.CheckQueries(query)
		if err == nil {
			prepared, err = c.DriverConn.PrepareContext(ctx, query)
		}
		return err
	})
	return prepared, err
}

// CheckNamedValue implements [driver.NamedValueChecker]. It applies the default
// conversion itself, since database/sql would not report its error to the session.
func (c *Conn) CheckNamedValue(v *driver.NamedValue) error {
	err := driver.ErrSkip
	if checker, ok := c.DriverConn.(driver.NamedValueChecker); ok {
		err = checker.CheckNamedValue(v)
	}
	if errors.Is(err, driver.ErrSkip) {
		v.Value, err = driver.DefaultParameterConverter.ConvertValue(v.Value)
	}
	if c.session == nil || errors.Is(err, driver.ErrRemoveArgument) {
		return err
	}
	return c.session.observe(err)
}

// ResetSession implements [driver.SessionResetter].
func (c *Conn) ResetSession(ctx context.Context) error {
	if resetter, ok := c.DriverConn.(driver.SessionResetter); ok {
		return resetter.ResetSession(ctx)
	}
	return nil
}

// IsValid implements [driver.Validator].
func (c *Conn) IsValid() bool {
	validator, ok := c.DriverConn.(driver.Validator)
	return !ok || validator.IsValid()
}

func (c *Conn) query(ctx context.Context, query string, op func() (driver.Rows, error)) (driver.Rows, error) {
	rows, err := runGuarded(ctx, c, query, op)
	if s := c.session; err == nil && s != nil {
		rows = observeRows(rows, s)
	}
	return rows, err
}

func runGuarded[T any](ctx context.Context, c *Conn, query string, op func() (T, error)) (result T, err error) {
	if err := c.checkAutocommit(ctx, query); err != nil {
		return result, err
	}
	s := c.session
	if s == nil {
		return op()
	}
	err = s.run(func() (err error) {
		result, err = op()
		return err
	}, query)
	return result, err
}

// A DriverStmt is the set of statement interfaces that the guard requires.
type DriverStmt interface {
	driver.Stmt
	driver.StmtExecContext
	driver.StmtQueryContext
}

// A stmt is checked at each use, since it outlives transactions.
type stmt struct {
	DriverStmt
	conn *Conn
	sql  string
}

// NumInput leaves the check of the argument count to the driver, whose error the session observes.
func (s stmt) NumInput() int { return -1 }

func (s stmt) ExecContext(ctx context.Context, args []driver.NamedValue) (driver.Result, error) {
	return runGuarded(ctx, s.conn, s.sql, func() (driver.Result, error) { return s.DriverStmt.ExecContext(ctx, args) })
}

func (s stmt) QueryContext(ctx context.Context, args []driver.NamedValue) (driver.Rows, error) {
	return s.conn.query(ctx, s.sql, func() (driver.Rows, error) { return s.DriverStmt.QueryContext(ctx, args) })
}

// A driverTx receives the Commit and Rollback calls of the owner, of user code, and of
// database/sql when the context is done.
type driverTx struct {
	ctx         context.Context
	conn        *Conn
	unpipelined driver.Tx // nil with a Pipeline
}

func (tx *driverTx) Commit() error {
	s := tx.conn.session
	finalStatement, byOwner := s.getOwnerEnd()
	if !byOwner {
		return errors.Join(errEndedEarly, tx.Rollback())
	}
	// Rows that were left open have only now been closed, and may have failed.
	if err := cmp.Or(s.Violation(), s.Failure()); err != nil {
		return errors.Join(err, tx.Rollback())
	}
	tx.detach()
	s.commitSent = true
	if tx.unpipelined != nil {
		return tx.unpipelined.Commit()
	}
	return s.pipeline.Commit(finalStatement)
}

func (tx *driverTx) Rollback() error {
	s := tx.conn.session
	if _, byOwner := s.getOwnerEnd(); !byOwner && tx.ctx.Err() == nil {
		_ = s.recordViolation(errEndedEarly)
	}
	tx.detach()
	if tx.unpipelined != nil {
		return tx.unpipelined.Rollback()
	}
	return s.pipeline.Rollback()
}

func (tx *driverTx) detach() {
	tx.conn.session.revokeConn()
	tx.conn.session = nil
}
