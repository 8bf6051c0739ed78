package guard

import (
	"context"
	"database/sql/driver"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"modernc.org/sqlite"
)

// A countingConnector counts the connections and statements of an in-memory database.
type countingConnector struct {
	driver.Connector
	connCount, prepareCount int
}

type countingConn struct {
	DriverConn
	connector *countingConnector
}

func (c *countingConnector) Connect(ctx context.Context) (driver.Conn, error) {
	conn, err := c.Connector.Connect(ctx)
	if err != nil {
		return nil, err
	}
	c.connCount++
	return Wrap(countingConn{conn.(DriverConn), c}, nil, func() StringSyntax { return StandardStrings }), nil
}

func (c countingConn) PrepareContext(ctx context.Context, query string) (driver.Stmt, error) {
	c.connector.prepareCount++
	return c.DriverConn.PrepareContext(ctx, query)
}

func (c countingConn) Close() error {
	c.connector.connCount--
	return c.DriverConn.Close()
}

func openExclusive(t *testing.T) (*DB, *countingConnector) {
	connector, err := sqlite.NewConnector(":memory:")
	require.NoError(t, err)
	counts := &countingConnector{Connector: connector}
	return OpenExclusive(counts), counts
}

func TestExclusivePoolKeepsItsConnectionAndStatements(t *testing.T) {
	db, counts := openExclusive(t)
	for i := range 2 * maxCachedStatements {
		statement, err := db.Prepare(`SELECT ` + strconv.Itoa(i))
		require.NoError(t, err)
		for range 3 {
			var actual int
			require.NoError(t, statement.QueryRow().Scan(&actual))
			require.Equal(t, i, actual)
		}
		require.NoError(t, statement.Close())
	}
	assert.Equal(t, 2*maxCachedStatements, counts.prepareCount)
	assert.Equal(t, 1, counts.connCount)
	require.NoError(t, db.Close())
	assert.Zero(t, counts.connCount)
}

func TestExclusivePoolClosesWhileInUse(t *testing.T) {
	db, counts := openExclusive(t)
	tx, err := db.Begin()
	require.NoError(t, err)
	waiterErr := make(chan error)
	go func() { waiterErr <- db.Ping() }()

	require.NoError(t, db.Close())
	require.ErrorContains(t, <-waiterErr, "closed")
	_ = tx.Rollback() // fails if Close has already closed the connection
	assert.Zero(t, counts.connCount)
}

func TestIsReadOnly(t *testing.T) {
	for script, expected := range map[string]bool{
		`(SELECT 'insert into') UNION SELECT updated_at FROM t; SHOW x`: true,
		`WITH a AS (SELECT 1) SELECT * FROM a -- delete`:                true,
		`WITH a AS (DELETE FROM t RETURNING *) SELECT * FROM a`:         false,
		`SELECT * INTO u FROM t`:                                        false,
		`select * from t for update`:                                    false,
		`SELECT 1; TRUNCATE t`:                                          false,
	} {
		assert.Equal(t, expected, isReadOnly(script, StandardStrings), script)
	}
}
