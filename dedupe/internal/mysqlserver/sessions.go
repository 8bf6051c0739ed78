package mysqlserver

import (
	"context"
	"database/sql"
	"errors"
)

// A Session is a row of the server's process list.
type Session struct{ ID, Statement string }

// ListSessions returns the sessions that use the database with name. It does not read
// information_schema.processlist, which fails on MySQL while any statement has a binary argument.
func ListSessions(ctx context.Context, pool *sql.DB, name string) (sessions []Session, err error) {
	rows, err := pool.QueryContext(ctx, `SHOW PROCESSLIST`)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	columns, err := rows.Columns()
	valueByColumn, targets := make(map[string]*sql.Null[string]), make([]any, len(columns))
	for i, column := range columns {
		valueByColumn[column] = new(sql.Null[string])
		targets[i] = valueByColumn[column]
	}
	for err == nil && rows.Next() {
		if err = rows.Scan(targets...); valueByColumn["db"].V == name {
			sessions = append(sessions, Session{valueByColumn["Id"].V, valueByColumn["Info"].V})
		}
	}
	return sessions, errors.Join(err, rows.Err())
}
