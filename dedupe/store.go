package dedupe

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/idemhttp/idem/dedupe/internal/backend"
	"github.com/idemhttp/idem/dedupe/internal/bulkhead"
	"github.com/idemhttp/idem/dedupe/internal/relay"
)

// A Database opens the database that holds the tables of a [Store]. Get one from
// sqlite.File, postgres.URL, postgres.Pool, postgres.PgxPool, mysql.URL or mysql.Pool.
type Database func(context.Context) (*backend.Backend, error)

// A Store persists idempotency keys, responses and outbox calls in the same database as
// the application's own tables. It is safe for concurrent use, and several processes may
// open the same database.
type Store struct {
	db *backend.Backend

	// callIDSecret is the database's HMAC key. It makes call IDs unpredictable,
	// and distinct from those that another database derives from the same operation.
	callIDSecret []byte

	skipMigration bool

	timeout        time.Duration
	inboxRetention time.Duration // zero means that claims never expire
	logger         func() *slog.Logger

	inFlight inFlightKeys
	bulkhead *bulkhead.Bulkhead
	txLimit  *bulkhead.Bulkhead // keeps one connection free of transactions
	counters counters

	answerFuncs sync.Map // name to AnswerFunc
	notifier    relay.Notifier
	watchers    watchers
	registry    relayRegistry

	lifetime       context.Context // canceled by Close
	relayLock      sync.RWMutex    // each running relay holds a read lock
	cancelLifetime context.CancelFunc
	purger         sync.WaitGroup
}

// An Option changes a setting of [Open].
type Option func(*Store) error

// WithTimeout limits the duration of each transaction, including the wait for a
// connection. A transaction that times out is rolled back. The default is 30 seconds,
// and [WithRouteTimeout] overrides it.
func WithTimeout(d time.Duration) Option {
	return func(s *Store) error {
		s.timeout = d
		return checkMinimum("WithTimeout", d, time.Millisecond)
	}
}

// WithInboxRetention sets how long the store keeps the message IDs that [Store.Once] records
// from now on, and the names that [Store.Send] records. A message that is redelivered after
// its ID was purged is processed again. By default they never expire.
func WithInboxRetention(d time.Duration) Option {
	return func(s *Store) error {
		s.inboxRetention = d
		return checkMinimum("WithInboxRetention", d, time.Second)
	}
}

// WithLogger sets the logger for errors that are not returned to any caller: the cause
// of each 5xx behind the middleware, failed deliveries and failed purges. The default is
// [slog.Default].
func WithLogger(log *slog.Logger) Option {
	return func(s *Store) error {
		if log == nil {
			return errors.New("dedupe: WithLogger: the logger is nil")
		}
		s.logger = func() *slog.Logger { return log }
		return nil
	}
}

// checkMinimum returns an error that names option if value is below minimum.
func checkMinimum[T ~int | ~int64](option string, value, minimum T) error {
	if value < minimum {
		return fmt.Errorf("dedupe: %s: %v is below the minimum of %v", option, value, minimum)
	}
	return nil
}

// Open connects to db and creates or upgrades the tables, which is safe while
// other processes do the same. It changes nothing if they are up to date.
// ctx applies only to this call; the Store then purges expired keys in the
// background until it is closed.
func Open(ctx context.Context, db Database, opts ...Option) (*Store, error) {
	s := &Store{
		timeout: 30 * time.Second,
		logger:  slog.Default,
	}
	s.HandleAnswers(sendAnswerFuncName, respondWithAnswer)
	for _, opt := range opts {
		if err := opt(s); err != nil {
			return nil, err
		}
	}
	if db == nil {
		return nil, errors.New("dedupe: Open: the database is nil")
	}

	var err error
	s.db, err = db(ctx)
	if err != nil {
		return nil, fmt.Errorf("dedupe: open: %w", err)
	}
	s.bulkhead = bulkhead.New(s.db.Size)
	s.txLimit = bulkhead.NewWithReserve(s.db.Size)
	if s.skipMigration {
		err = s.db.Schema.CheckVersion(ctx)
	} else {
		err = s.db.Schema.Migrate(ctx)
	}
	if err == nil {
		s.callIDSecret, err = s.db.Schema.ReadCallIDSecret(ctx)
	}
	if err == nil {
		err = s.db.Schema.PrepareStatements(ctx)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("dedupe: open: %w", err), s.db.Close())
	}

	s.lifetime, s.cancelLifetime = context.WithCancel(context.Background())
	s.purger.Go(func() { s.runPurgeLoop(s.lifetime) })
	return s, nil
}

// DB returns the connection pool, for writes that need no key. Inside a handler or
// [Store.Once], use the [Tx] instead: a write through the pool would commit outside the
// key. With the context of a running Tx, such a write fails at once and the Tx rolls back.
// On SQLite a query does too, since the Tx holds the pool's only connection.
func (s *Store) DB() *sql.DB { return s.db.Writer.DB }

// ReadDB returns a pool for queries, such as those of GET handlers. On SQLite
// it is read-only and never waits for a writer; on PostgreSQL and MySQL it is [Store.DB].
func (s *Store) ReadDB() *sql.DB { return s.db.Reader }

// runReadCommitted runs fn in a read committed transaction without a claim. The store's
// timeout applies if ctx has no deadline.
func (s *Store) runReadCommitted(ctx context.Context, fn txFunc) error {
	ctx, cancel := s.withDefaultTimeout(ctx)
	defer cancel()
	_, err := s.runTransaction(ctx, txRequest{run: fn, isolation: sql.LevelReadCommitted})
	return err
}

// Close stops relays and purging, and closes the connections that [Open] opened.
// Shut down servers first.
func (s *Store) Close() error {
	s.cancelLifetime()
	s.purger.Wait()
	s.relayLock.Lock()
	defer s.relayLock.Unlock()
	return s.db.Close()
}
