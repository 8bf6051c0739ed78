package guard

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"sync"
)

// maxCachedStatements limits the prepared statements that an exclusive connection keeps.
const maxCachedStatements = 64

var errPoolClosed = errors.New("sql: database is closed")

// OpenExclusive is [Open] for a database with a single writer. It opens one connection of c,
// which must be a *[Conn], and its callers acquire that connection in FIFO order.
//
// [sql.DB.SetMaxOpenConns] would queue them inside database/sql, where no driver sees their
// contexts. A statement that waits for its own transaction's connection could not be rejected.
func OpenExclusive(c driver.Connector) *DB {
	db := &DB{prepared: make(map[string]*sql.Stmt)}
	db.DB = sql.OpenDB(&exclusiveConnector{
		Connector:  c,
		db:         db,
		semaphore:  make(chan struct{}, 1),
		closed:     make(chan struct{}),
		statements: make(map[string]DriverStmt),
	})
	db.SetMaxIdleConns(0)
	return db
}

// An exclusiveConnector hands out one connection, to one caller at a time.
type exclusiveConnector struct {
	driver.Connector
	db     *DB
	closed chan struct{}

	releaseMutex sync.Mutex // orders Close and the release of semaphore

	semaphore  chan struct{}         // guards the fields below
	conn       *Conn                 // nil until the first use, and after a failure
	statements map[string]DriverStmt // prepared on conn and not in use, by their SQL
}

func (c *exclusiveConnector) Connect(ctx context.Context) (driver.Conn, error) {
	if err := c.db.checkOutsideTx(ctx); err != nil {
		return nil, err
	}
	select {
	case c.semaphore <- struct{}{}:
	case <-c.closed:
		return nil, errPoolClosed
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if c.conn != nil && c.conn.ResetSession(ctx) != nil {
		_ = c.closeConn() // a new connection replaces it
	}
	if c.conn == nil {
		opened, err := c.Connector.Connect(ctx)
		if err != nil {
			return nil, errors.Join(err, c.release())
		}
		c.conn = opened.(*Conn)
	}
	return exclusiveConn{c.conn, c}, nil
}

// release lets the next caller acquire the connection, or closes it if the pool is closed.
func (c *exclusiveConnector) release() error {
	c.releaseMutex.Lock()
	defer c.releaseMutex.Unlock()
	select {
	case <-c.closed:
		return c.closeConn()
	default:
		<-c.semaphore
		return nil
	}
}

// Close is called once, by [sql.DB.Close]. A connection that is in use is closed on its release.
func (c *exclusiveConnector) Close() error {
	c.releaseMutex.Lock()
	defer c.releaseMutex.Unlock()
	close(c.closed)
	select {
	case c.semaphore <- struct{}{}:
		return c.closeConn()
	default:
		return nil
	}
}

func (c *exclusiveConnector) closeConn() (err error) {
	for _, statement := range c.statements {
		err = errors.Join(err, statement.Close())
	}
	clear(c.statements)
	if c.conn != nil {
		err = errors.Join(err, c.conn.Close())
		c.conn = nil
	}
	return err
}

// An exclusiveConn is one caller's use of the connection, which Close ends.
type exclusiveConn struct {
	*Conn
	connector *exclusiveConnector
}

func (c exclusiveConn) Close() error { return c.connector.release() }

// IsValid makes database/sql call Close after each use.
func (c exclusiveConn) IsValid() bool { return false }

// PrepareContext uses a cache, because database/sql closes the statements before each Close.
func (c exclusiveConn) PrepareContext(ctx context.Context, query string) (driver.Stmt, error) {
	statement, ok := c.connector.statements[query]
	delete(c.connector.statements, query)
	if !ok {
		prepared, err := c.Conn.PrepareContext(ctx, query)
		if err != nil {
			return nil, err
		}
		statement = prepared.(DriverStmt)
	}
	return cachedStmt{statement, query, c.connector.statements}, nil
}

// A cachedStmt returns to its cache when it is closed.
type cachedStmt struct {
	DriverStmt
	query string
	cache map[string]DriverStmt
}

func (s cachedStmt) Close() error {
	if s.cache[s.query] != nil {
		return s.DriverStmt.Close()
	}
	var err error
	if len(s.cache) == maxCachedStatements {
		for query, evicted := range s.cache { // map order is random
			delete(s.cache, query)
			err = evicted.Close()
			break
		}
	}
	s.cache[s.query] = s.DriverStmt
	return err
}
