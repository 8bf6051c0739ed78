package guard

import (
	"context"
	"database/sql/driver"
	"errors"
	"slices"
	"strings"
)

var errOutsideTx = errors.New("dedupe: store.DB() was used with the context of a running transaction, and would commit " +
	"outside it: write through dedupe.TxFrom(ctx), and read through it or store.ReadDB()")

// checkOutsideTx returns an error if ctx carries a running transaction of db. That
// transaction then cannot commit, so that ignoring the error does not lose a write.
func (db *DB) checkOutsideTx(ctx context.Context) error {
	if tx := FromContext(ctx); tx != nil && tx.db == db && !tx.sealed.Load() {
		return tx.recordViolation(errOutsideTx)
	}
	return nil
}

// checkAutocommit applies checkOutsideTx to a write that is not part of a guarded transaction.
// Reads are allowed, because a backend may use the same pool for them.
func (c *Conn) checkAutocommit(ctx context.Context, script string) error {
	if c.session != nil || FromContext(ctx) == nil || isReadOnly(script, c.stringSyntax()) {
		return nil
	}
	return c.db.checkOutsideTx(ctx)
}

// isReadOnly reports whether script has only queries. It cannot detect a function that writes.
func isReadOnly(script string, syntax StringSyntax) bool {
	for words := range splitStatements(script, syntax) {
		if !slices.Contains([]string{"select", "with", "values", "table", "show", "explain"}, words[0]) {
			return false
		}
	}
	for script != "" {
		n, isWord := nextToken(script, syntax)
		if isWord && slices.Contains([]string{"into", "update", "delete"}, strings.ToLower(script[:n])) {
			return false
		}
		script = script[n:]
	}
	return true
}

// A bindingConnector tells each [Conn] which pool it belongs to.
type bindingConnector struct {
	driver.Connector
	db *DB
}

func (c bindingConnector) Connect(ctx context.Context) (driver.Conn, error) {
	conn, err := c.Connector.Connect(ctx)
	if guarded, ok := conn.(interface{ bind(*DB) }); ok && err == nil {
		guarded.bind(c.db)
	}
	return conn, err
}

func (c *Conn) bind(db *DB) { c.db = db }
