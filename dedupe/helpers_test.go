package dedupe_test

import (
	"bytes"
	"context"
	"database/sql"
	"database/sql/driver"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	gomysql "github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/mysql"
	"github.com/idemhttp/idem/dedupe/mysqltest"
	"github.com/idemhttp/idem/dedupe/pgtest"
	"github.com/idemhttp/idem/dedupe/postgres"
	"github.com/idemhttp/idem/dedupe/sqlite"
)

func TestMain(m *testing.M) {
	defer mysqltest.Stop()
	pgtest.Main(m)
}

// waitTimeout limits waits for events that normally take milliseconds.
const waitTimeout = 20 * time.Second

func newSQLite(t *testing.T) dedupe.Database {
	return sqlite.File(filepath.Join(t.TempDir(), "test.db"))
}

func newPostgres(t *testing.T) dedupe.Database { return postgres.URL(pgtest.URL(t)) }

func newMySQL(t *testing.T) dedupe.Database { return mysql.URL(mysqltest.URL(t)) }

func isMySQL(store *dedupe.Store) bool {
	if store == nil {
		return false
	}
	_, ok := store.DB().Driver().(*gomysql.MySQLDriver)
	return ok
}

// chooseSQL returns mysqlSQL on MySQL, and otherwise standardSQL. ctx carries a transaction, if there is one.
func chooseSQL(ctx context.Context, standardSQL, mysqlSQL string) string {
	if isMySQL(dedupe.GetStore(dedupe.TxFrom(ctx))) {
		return mysqlSQL
	}
	return standardSQL
}

// chooseSQL returns mysqlSQL on MySQL, and otherwise standardSQL.
func (a *app) chooseSQL(standardSQL, mysqlSQL string) string {
	if isMySQL(a.Store) {
		return mysqlSQL
	}
	return standardSQL
}

// getPlaceholder returns the first parameter of a statement.
func (a *app) getPlaceholder() string { return a.chooseSQL(`$1`, `?`) }

func newPgxPool(t *testing.T, url string) *pgxpool.Pool {
	pool, err := pgxpool.New(t.Context(), url+"&pool_max_conns=8")
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	return pool
}

// forEachDatabase runs test on an empty database of each kind.
func forEachDatabase(t *testing.T, test func(*testing.T, dedupe.Database)) {
	t.Parallel()
	t.Run("sqlite", func(t *testing.T) { test(t, newSQLite(t)) })
	t.Run("postgres", func(t *testing.T) { test(t, newPostgres(t)) })
	t.Run("pgxpool", func(t *testing.T) { test(t, postgres.PgxPool(newPgxPool(t, pgtest.URL(t)))) })
	t.Run("mysql", func(t *testing.T) { test(t, newMySQL(t)) })
}

// forEachServer is forEachDatabase for a test that needs concurrent writers.
func forEachServer(t *testing.T, test func(*testing.T, dedupe.Database)) {
	t.Parallel()
	t.Run("postgres", func(t *testing.T) { test(t, newPostgres(t)) })
	t.Run("mysql", func(t *testing.T) { test(t, newMySQL(t)) })
}

// forEachUserPool runs test on each kind of application-owned database/sql pool.
func forEachUserPool(t *testing.T, test func(*testing.T, *app)) {
	forEachPostgresPool(t, test)
	t.Run("mysql pool", func(t *testing.T) {
		db, err := sql.Open("mysql", mysqltest.DSN(t)+"?clientFoundRows=true&interpolateParams=true&multiStatements=true")
		require.NoError(t, err)
		defer db.Close()
		test(t, newApp(t, mysql.Pool(db)))
		assert.Eventually(t, func() bool { return db.Stats().InUse == 0 }, waitTimeout, time.Millisecond, "every connection is returned to the pool")
	})
}

// forEachPostgresPool runs test on an application-owned database/sql pool, once with the pgx
// driver and once with pgx behind a wrapper.
func forEachPostgresPool(t *testing.T, test func(*testing.T, *app)) {
	for name, wrap := range map[string]func(driver.Connector) driver.Connector{
		"own pool":     func(c driver.Connector) driver.Connector { return c },
		"wrapped pool": func(c driver.Connector) driver.Connector { return wrappingConnector{c} },
	} {
		t.Run(name, func(t *testing.T) {
			config, err := pgx.ParseConfig(pgtest.URL(t))
			require.NoError(t, err)
			db := sql.OpenDB(wrap(stdlib.GetConnector(*config)))
			defer db.Close()
			test(t, newApp(t, postgres.Pool(db)))
			assert.Zero(t, db.Stats().InUse, "every connection is returned to the pool")
		})
	}
}

type wrappingConnector struct{ driver.Connector }

func (c wrappingConnector) Connect(ctx context.Context) (driver.Conn, error) {
	conn, err := c.Connector.Connect(ctx)
	if err != nil {
		return nil, err
	}
	return struct{ *stdlib.Conn }{conn.(*stdlib.Conn)}, nil
}

// An app is one process of a service whose effects are rows of a table.
type app struct {
	*dedupe.Store
	t        *testing.T
	log      *lockedBuffer
	runCount atomic.Int64 // number of handler invocations
}

func forEachApp(t *testing.T, test func(*testing.T, *app)) {
	forEachDatabase(t, func(t *testing.T, db dedupe.Database) { test(t, newApp(t, db)) })
}

// forEachDialect is forEachApp for a test that does not depend on the pool type.
func forEachDialect(t *testing.T, test func(*testing.T, *app)) {
	t.Parallel()
	t.Run("sqlite", func(t *testing.T) { test(t, newApp(t, newSQLite(t))) })
	t.Run("postgres", func(t *testing.T) { test(t, newApp(t, newPostgres(t))) })
	t.Run("mysql", func(t *testing.T) { test(t, newApp(t, newMySQL(t))) })
}

func newApp(t *testing.T, db dedupe.Database, opts ...dedupe.Option) *app {
	t.Helper()
	a := &app{t: t, log: new(lockedBuffer)}
	var err error
	a.Store, err = dedupe.Open(t.Context(), db, append(opts, dedupe.WithLogger(slog.New(slog.NewTextHandler(a.log, nil))))...)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, a.Close()) })
	a.exec(`CREATE TABLE IF NOT EXISTS effects (name ` + a.chooseSQL(`TEXT`, `LONGTEXT COLLATE utf8mb4_bin`) + ` NOT NULL)`)
	a.exec(`CREATE TABLE IF NOT EXISTS uniques (n INTEGER PRIMARY KEY)`)
	a.exec(a.chooseSQL(`INSERT INTO uniques VALUES (1) ON CONFLICT DO NOTHING`, `INSERT IGNORE INTO uniques VALUES (1)`))
	return a
}

// uniqueViolationSQL is a statement that always fails.
const uniqueViolationSQL = `INSERT INTO uniques VALUES (1)`

func (a *app) exec(statement string) {
	a.t.Helper()
	_, err := a.DB().ExecContext(a.t.Context(), statement)
	require.NoError(a.t, err)
}

// countRows returns the number of rows in a table, which may have a WHERE clause.
func (a *app) countRows(from string) (n int) {
	assert.NoError(a.t, a.ReadDB().QueryRow(`SELECT COUNT(*) FROM `+from).Scan(&n))
	return n
}

func (a *app) listEffects() (names []string) {
	rows, err := a.ReadDB().Query(`SELECT name FROM effects ORDER BY name`)
	require.NoError(a.t, err)
	defer rows.Close()
	for rows.Next() {
		var name string
		require.NoError(a.t, rows.Scan(&name))
		names = append(names, name)
	}
	require.NoError(a.t, rows.Err())
	return names
}

// ageKeys moves the expiry of every key back by d.
func (a *app) ageKeys(d time.Duration) {
	a.exec(fmt.Sprintf(`UPDATE dedupe_keys SET expires_at = expires_at - %d`, d.Milliseconds()))
}

func writeEffect(ctx context.Context, name string) error {
	_, err := dedupe.TxFrom(ctx).ExecContext(ctx, `INSERT INTO effects VALUES (`+chooseSQL(ctx, `$1`, `?`)+`)`, name)
	return err
}

// newEffectWriter returns a function for Once that writes one effect.
func newEffectWriter(name string) func(context.Context, *dedupe.Tx) error {
	return func(ctx context.Context, _ *dedupe.Tx) error { return writeEffect(ctx, name) }
}

// handleCreate inserts the request body as an effect, and responds with the handler's run count.
func (a *app) handleCreate(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	if err := writeEffect(r.Context(), string(body)); err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.WriteHeader(http.StatusCreated)
	fmt.Fprintf(w, "run %d", a.runCount.Load())
}

func getCaller(r *http.Request) string { return r.Header.Get("Caller") }

func (a *app) wrapHandler(h http.HandlerFunc, opts ...dedupe.MiddlewareOption) http.Handler {
	return a.Middleware(getCaller, opts...)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		a.runCount.Add(1)
		h(w, r)
	}))
}

func (a *app) startServer(h http.HandlerFunc, opts ...dedupe.MiddlewareOption) *server {
	return newServer(a.t, a.wrapHandler(h, opts...))
}

type server struct {
	*httptest.Server
	t *testing.T
}

func newServer(t *testing.T, h http.Handler) *server {
	s := httptest.NewUnstartedServer(h)
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	s.Start()
	t.Cleanup(s.Close)
	s.Client().CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return &server{s, t}
}

type testResponse struct {
	status int
	header http.Header
	body   string
}

func (r testResponse) isReplayed() bool { return r.header.Get("Idempotent-Replayed") == "true" }

// newRequest returns a request whose caller is alice.
func (s *server) newRequest(method, target, key, body string) *http.Request {
	// It has no GetBody, so net/http will not resend it by itself.
	req := httptest.NewRequestWithContext(s.t.Context(), method, s.URL+target, strings.NewReader(body))
	req.RequestURI = ""
	req.Header.Set("Caller", "alice")
	if key != "" {
		req.Header.Set("Idempotency-Key", key)
	}
	return req
}

func (s *server) tryRequest(req *http.Request) (testResponse, error) {
	resp, err := s.Client().Do(req)
	if err != nil {
		return testResponse{}, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	for name, values := range resp.Trailer {
		resp.Header[http.TrailerPrefix+name] = values
	}
	return testResponse{resp.StatusCode, resp.Header, string(body)}, err
}

func (s *server) doRequest(req *http.Request) testResponse {
	r, err := s.tryRequest(req)
	assert.NoError(s.t, err)
	return r
}

func (s *server) post(key, body string) testResponse {
	return s.doRequest(s.newRequest(http.MethodPost, "/", key, body))
}

// postUntilFinal posts until the response has no Retry-After header.
func (s *server) postUntilFinal(key, body string) (r testResponse) {
	assert.Eventually(s.t, func() bool {
		r = s.post(key, body)
		return r.header.Get("Retry-After") == ""
	}, waitTimeout, 2*time.Millisecond)
	return r
}

func assertProblem(t *testing.T, r testResponse, status int, expectedText string) {
	t.Helper()
	require.Equal(t, status, r.status, r.body)
	assert.Equal(t, "application/problem+json", r.header.Get("Content-Type"))
	var p struct {
		Status        int
		Title, Detail string
	}
	require.NoError(t, json.Unmarshal([]byte(r.body), &p))
	assert.Equal(t, status, p.Status)
	assert.Contains(t, p.Title+" "+p.Detail, expectedText)
}

// A barrier blocks a goroutine in wait until the test calls release.
type barrier struct {
	reached, released    chan struct{}
	markReached, release func()
}

func newBarrier(t *testing.T) *barrier {
	h := &barrier{reached: make(chan struct{}), released: make(chan struct{})}
	h.markReached = sync.OnceFunc(func() { close(h.reached) })
	h.release = sync.OnceFunc(func() { close(h.released) })
	context.AfterFunc(t.Context(), h.release)
	return h
}

func (h *barrier) wait() {
	h.markReached()
	<-h.released
}

// runAsync runs f in a new goroutine, and returns a function that waits for its result.
func runAsync[T any](f func() T) func() T {
	result := sync.OnceValue(f)
	go result()
	return result
}

// runConcurrently calls f in n goroutines and waits for all of them.
func runConcurrently(n int, f func(i int)) {
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { f(i) })
	}
	wg.Wait()
}

type lockedBuffer struct {
	mu  sync.Mutex
	buf bytes.Buffer
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buf.Write(p)
}

func (b *lockedBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buf.String()
}
