package postgres

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/idemhttp/idem/dedupe/internal/guard"
)

var isolationLevels = map[sql.IsolationLevel]pgx.TxIsoLevel{
	sql.LevelReadCommitted:  pgx.ReadCommitted,
	sql.LevelRepeatableRead: pgx.RepeatableRead,
	sql.LevelSerializable:   pgx.Serializable,
}

// A pipeliner sends the claim with BEGIN and the response with COMMIT, so a
// request takes no more round trips than it would without a key.
type pipeliner struct{ conn *pgx.Conn }

func (c pipeliner) BeginWith(ctx context.Context, options guard.StartOptions) (_ guard.Pipeline, rowCount int64, err error) {
	p := &pipeline{ctx: ctx, conn: c.conn, awaitsStandby: true, stopWatch: func() bool { return true }}
	var batch pgx.Batch
	batch.BeginTx(pgx.TxOptions{IsoLevel: isolationLevels[options.Isolation]})
	batch.Queue(options.First.SQL, options.First.Args...).Query(func(rows pgx.Rows) error {
		for rows.Next() {
			rowCount++
			if err := rows.Scan(&p.awaitsStandby); err != nil {
				return err
			}
		}
		return nil // pgx reports the rows' error
	})
	results := c.conn.SendBatch(ctx, &batch)
	if err := results.Close(); err != nil {
		if c.conn.IsClosed() && ctx.Err() == nil {
			return nil, 0, fmt.Errorf("%w: %w", driver.ErrBadConn, err) // database/sql retries on another connection
		}
		return nil, 0, p.abort(err)
	}
	p.tx = results.Tx()
	// A statement that was given another context would keep the connection past the deadline.
	socket := c.conn.PgConn().Conn()
	p.stopWatch = context.AfterFunc(ctx, func() { _ = socket.Close() })
	return p, rowCount, nil
}

// A pipeline is a transaction that a pipeliner began.
type pipeline struct {
	ctx  context.Context
	conn *pgx.Conn
	tx   pgx.Tx // for the handler's statements; it is never ended

	awaitsStandby bool // true unless the first statement returned false
	stopWatch     func() bool
}

func (p *pipeline) InTransaction() bool { return p.conn.PgConn().TxStatus() != 'I' }

// stopDeadlineWatch cancels the closing of the socket at the deadline. If that has
// already happened, it closes the connection and returns false.
func (p *pipeline) stopDeadlineWatch() bool {
	stopped := p.stopWatch()
	p.stopWatch = func() bool { return stopped }
	if !stopped {
		_ = p.conn.Close(p.ctx)
	}
	return stopped
}

func (p *pipeline) Commit(last guard.Statement) error {
	switch pg := p.conn.PgConn(); {
	case !p.stopDeadlineWatch():
		return fmt.Errorf("%w: %w", guard.ErrRejected, p.ctx.Err())
	case pg.IsBusy():
		return p.abort(fmt.Errorf("%w: rows or a batch were left open", guard.ErrRejected))
	case pg.TxStatus() != 'T':
		// PostgreSQL would roll back and respond to COMMIT without an error.
		return p.abort(fmt.Errorf("%w: an earlier statement had failed or ended it", guard.ErrRejected))
	}

	var batch pgx.Batch
	if last.SQL != "" {
		batch.Queue(last.SQL, last.Args...)
	}
	if !p.awaitsStandby {
		batch.Queue("commit")
	}
	err := p.conn.SendBatch(p.ctx, &batch).Close()
	if err == nil && p.awaitsStandby {
		err = p.commitOnStandby()
	}
	if err != nil {
		return p.abort(err)
	}
	return nil
}

// commitOnStandby commits, and fails unless the standby has confirmed it. If that wait
// is canceled, PostgreSQL reports success with a warning. pgx passes warnings only to
// the pool's notice handler, so this reads the protocol messages directly.
func (p *pipeline) commitOnStandby() (failure error) {
	pg := p.conn.PgConn()
	pg.Frontend().Send(&pgproto3.Query{String: "set local client_min_messages = warning; commit"})
	err := pg.Frontend().Flush()
	for err == nil {
		var message pgproto3.BackendMessage
		message, err = pg.ReceiveMessage(p.ctx)
		switch m := message.(type) {
		case *pgproto3.ErrorResponse:
			failure = pgconn.ErrorResponseToPgError(m)
		case *pgproto3.NoticeResponse:
			if m.Routine == "SyncRepWaitForLSN" {
				failure = errors.New("postgres: the standby has not confirmed the commit: " + m.Message)
			}
		case *pgproto3.ReadyForQuery:
			return failure
		}
	}
	// The response has not been read. Cancel the wait, or its server process remains for as
	// long as the standby is unavailable.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(p.ctx), connectTimeout)
	defer cancel()
	return errors.Join(err, pg.CancelRequest(ctx), p.conn.Close(ctx))
}

func (p *pipeline) Rollback() error {
	if !p.stopDeadlineWatch() || !p.InTransaction() || p.conn.IsClosed() {
		return nil
	}
	_, err := p.conn.Exec(p.ctx, "rollback")
	if err != nil {
		// The transaction may still be open, and would hold the lock on its key.
		_ = p.conn.Close(p.ctx)
	}
	return err
}

// abort rolls back, and returns cause.
func (p *pipeline) abort(cause error) error {
	_ = p.Rollback()
	return cause
}
