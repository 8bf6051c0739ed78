package guard

import (
	"cmp"
	"context"
	"database/sql"
	"database/sql/driver"
)

// A DB is a pool whose connections come from [Wrap]. Transactions begun with
// its sql.DB's own methods are not guarded.
type DB struct {
	*sql.DB
	prepared map[string]*sql.Stmt
}

// Open returns a pool of c's connections, each of which must be or embed a [Conn].
func Open(c driver.Connector) *DB {
	db := &DB{prepared: make(map[string]*sql.Stmt)}
	db.DB = sql.OpenDB(bindingConnector{c, db})
	return db
}

// PrepareAhead prepares queries for [Tx.Exec]. Call it before any transaction starts.
func (db *DB) PrepareAhead(ctx context.Context, queries ...string) (err error) {
	for _, query := range queries {
		db.prepared[query], err = db.PrepareContext(ctx, query)
		if err != nil {
			return err
		}
	}
	return nil
}

// StartOptions holds the parameters of [DB.Start].
type StartOptions struct {
	Isolation sql.IsolationLevel
	First     Statement // may be empty unless the driver is a Pipeliner
}

type sessionKey struct{}

// Start begins a transaction, which is rolled back when ctx is done. It returns the
// number of rows that options.First affected.
func (db *DB) Start(ctx context.Context, options StartOptions) (tx *Tx, rowCount int64, err error) {
	tx = &Tx{db: db, session: &session{options: options}}
	tx.SQL, err = db.BeginTx(context.WithValue(ctx, sessionKey{}, tx.session), &sql.TxOptions{Isolation: options.Isolation})
	if err != nil {
		return nil, 0, err
	}
	if tx.pipeline != nil || options.First.SQL == "" {
		return tx, tx.rowCount, nil
	}
	rowCount, err = RowsAffected(tx.Exec(ctx, options.First.SQL, options.First.Args...))
	if err != nil {
		tx.Rollback()
		return nil, 0, cmp.Or(tx.Violation(), err)
	}
	return tx, rowCount, nil
}

// RowsAffected returns how many rows a statement changed.
func RowsAffected(result sql.Result, err error) (int64, error) {
	if err != nil {
		return 0, err
	}
	return result.RowsAffected()
}
