package guard

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"time"
)

// failingTxLifetime bounds the goroutine that database/sql runs for each open transaction.
const failingTxLifetime = 5 * time.Second

// NewFailingTx returns a transaction without a database. Each of its statements
// returns cause, or [sql.ErrTxDone] after failingTxLifetime.
func NewFailingTx(cause error) *sql.Tx {
	db := sql.OpenDB(failingDriver{cause})
	tx, _ := db.BeginTx(context.Background(), nil) // Connect and Begin return no error
	time.AfterFunc(failingTxLifetime, func() {
		_ = tx.Rollback()
		_ = db.Close()
	})
	return tx
}

// A failingDriver is also its own connector, connection and transaction.
type failingDriver struct{ cause error }

func (d failingDriver) Open(string) (driver.Conn, error)             { return d, nil }
func (d failingDriver) Connect(context.Context) (driver.Conn, error) { return d, nil }
func (d failingDriver) Driver() driver.Driver                        { return d }
func (d failingDriver) Begin() (driver.Tx, error)                    { return d, nil }
func (d failingDriver) Prepare(string) (driver.Stmt, error)          { return nil, d.cause }
func (d failingDriver) Commit() error                                { return d.cause }
func (d failingDriver) Rollback() error                              { return d.cause }
func (d failingDriver) Close() error                                 { return nil }
