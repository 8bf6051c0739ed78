package mysql

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"strings"

	"github.com/idemhttp/idem/dedupe/internal/guard"
)

// An xid is the identifier of an XA transaction, in SQL. The server lets one session
// at a time use it, so it is also a non-blocking lock that ends with the transaction.
type xid string

// newXID returns the identifier for id in the database whose name has the hash databaseHash.
func newXID(id []byte, databaseHash [32]byte) xid {
	return xid(fmt.Sprintf("x'%x', x'%x'", id, databaseHash[:16]))
}

// xidKey is the context key of the xid with which BeginTx starts a transaction of the store.
type xidKey struct{}

// BeginTx starts an ordinary transaction unless ctx has an xid.
func (c *xaConn) BeginTx(ctx context.Context, options driver.TxOptions) (driver.Tx, error) {
	id, ok := ctx.Value(xidKey{}).(xid)
	if !ok {
		return c.DriverConn.BeginTx(ctx, options)
	}
	err := c.applyTimeouts(ctx)
	if err == nil {
		err = c.startXA(ctx, id, sql.IsolationLevel(options.Isolation))
	}
	switch {
	case err == nil:
		c.txContext = ctx
		return xaTx{c, id}, nil
	case hasNumber(err, errDuplicateXID):
		return nil, err
	}
	c.disconnect()
	if ctx.Err() != nil {
		return nil, err
	}
	return nil, fmt.Errorf("%w: %w", driver.ErrBadConn, err) // database/sql retries on another connection
}

func (c *xaConn) startXA(ctx context.Context, id xid, isolation sql.IsolationLevel) error {
	if isolation == sql.LevelDefault {
		return c.exec(ctx, `XA START `+string(id))
	}
	if err := c.exec(ctx, `SET TRANSACTION ISOLATION LEVEL `+strings.ToUpper(isolation.String())); err != nil {
		return err
	}
	err := c.exec(ctx, `XA START `+string(id))
	if hasNumber(err, errDuplicateXID) {
		// The level would otherwise apply to the session's next transaction.
		if err := c.exec(ctx, `ROLLBACK`); err != nil {
			return err
		}
	}
	return err
}

// An xaTx is never prepared, so it cannot outlive its session.
type xaTx struct {
	conn *xaConn
	id   xid
}

func (tx xaTx) Commit() error {
	c := tx.conn
	defer func() { c.txContext = nil }()
	if err := c.exec(c.txContext, `XA END `+string(tx.id)); err != nil {
		c.abortSession()
		return fmt.Errorf("%w: %w", guard.ErrRejected, err)
	}
	err := c.exec(c.txContext, `XA COMMIT `+string(tx.id)+` ONE PHASE`)
	if err != nil {
		c.disconnect() // the session may still be in the transaction
	}
	return err
}

func (tx xaTx) Rollback() error {
	c := tx.conn
	defer func() { c.txContext = nil }()
	_ = c.exec(c.txContext, `XA END `+string(tx.id)) // fails after a deadlock, which has ended the transaction
	if err := c.exec(c.txContext, `XA ROLLBACK `+string(tx.id)); err != nil {
		c.abortSession()
	}
	return nil
}

// abortSession rolls back by ending the session. The server does not notice a disconnect
// while it runs a statement or waits for a lock, so another connection also kills the session.
func (c *xaConn) abortSession() {
	c.disconnect()
	c.connector.terminator.terminate(c.lockName)
}
