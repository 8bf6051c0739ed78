package guard

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
)

// Borrow returns a connector that borrows the connections of db. Each is a [BorrowedConn].
func Borrow(db *sql.DB) driver.Connector { return pooledConnector{db} }

type pooledConnector struct{ db *sql.DB }

func (c pooledConnector) Driver() driver.Driver { return c.db.Driver() }

func (c pooledConnector) Connect(ctx context.Context) (driver.Conn, error) {
	pooled, err := c.db.Conn(ctx)
	if err != nil {
		return nil, err
	}
	// The driver's connection may be used only while Raw is running.
	acquired, released, done := make(chan driver.Conn), make(chan struct{}), make(chan error)
	go func() {
		err := pooled.Raw(func(raw any) error {
			acquired <- raw.(driver.Conn)
			<-released
			return nil
		})
		done <- errors.Join(err, pooled.Close())
	}()
	select {
	case raw := <-acquired:
		return BorrowedConn{raw, func() error { close(released); return <-done }}, nil
	case err := <-done:
		return nil, err
	}
}

// A BorrowedConn returns to its pool when it is closed.
type BorrowedConn struct {
	driver.Conn
	release func() error
}

// Close implements [driver.Conn].
func (c BorrowedConn) Close() error { return c.release() }
