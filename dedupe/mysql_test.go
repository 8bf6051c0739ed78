package dedupe_test

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	gomysql "github.com/go-sql-driver/mysql"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/internal/mysqlserver"
	"github.com/idemhttp/idem/dedupe/mysql"
	"github.com/idemhttp/idem/dedupe/mysqltest"
)

// createMySQLUser returns the DSN of the same database for a new user, who has only privileges.
func createMySQLUser(t *testing.T, adminDSN, privileges string) string {
	admin, err := sql.Open("mysql", adminDSN)
	require.NoError(t, err)
	defer admin.Close()
	config, err := gomysql.ParseDSN(adminDSN)
	require.NoError(t, err)
	config.User, config.Passwd = rand.Text(), rand.Text()
	account := `'` + config.User + `'@'127.0.0.1'`
	for _, statement := range []string{
		`CREATE USER ` + account + ` IDENTIFIED BY '` + config.Passwd + `'`,
		`GRANT ` + privileges + ` ON ` + config.DBName + `.* TO ` + account,
	} {
		_, err = admin.Exec(statement)
		require.NoError(t, err)
	}
	return config.FormatDSN()
}

func hasMySQLNumber(err error, number uint16) bool {
	return errors.Is(err, &gomysql.MySQLError{Number: number})
}

// lockUniques locks the row of the table uniques until the test ends.
func (a *app) lockUniques() {
	tx, err := a.DB().BeginTx(a.t.Context(), nil)
	require.NoError(a.t, err)
	_, err = tx.Exec(`UPDATE uniques SET n = n WHERE n = 1`)
	require.NoError(a.t, err)
}

// waitForMySQLStatement waits until another session of the database runs statement.
func (a *app) waitForMySQLStatement(statement string) {
	var databaseName string
	assert.NoError(a.t, a.DB().QueryRow(`SELECT DATABASE()`).Scan(&databaseName)) //nolint:testifylint // it also runs in handlers
	assert.Eventually(a.t, func() bool {
		sessions, err := mysqlserver.ListSessions(a.t.Context(), a.DB(), databaseName)
		return err == nil && slices.ContainsFunc(sessions, func(s mysqlserver.Session) bool { return s.Statement == statement })
	}, waitTimeout, 5*time.Millisecond)
}

// Outside an XA transaction, each of these statements commits the claim and the earlier writes.
func TestMySQLImplicitCommitCommitsNothing(t *testing.T) {
	t.Parallel()
	a := newApp(t, mysql.URL(mysqltest.URL(t)+"?multiStatements=true"))
	a.exec(`CREATE PROCEDURE commit_now() COMMIT`)
	for _, statement := range []string{
		`CREATE TABLE created (n INTEGER)`, `DROP TABLE missing`, `TRUNCATE uniques`, `ANALYZE TABLE uniques`, `LOCK TABLES effects WRITE`,
		`CALL commit_now()`, `PREPARE hidden FROM 'COMMIT'; EXECUTE hidden`, `/*!50000 COMMIT */`, `XA COMMIT 'other'`,
		`SET autocommit = 0; SET autocommit = 1`,
	} {
		assertNothingCommits(t, a, statement, func(ctx context.Context, tx *dedupe.Tx) {
			_, err := tx.Unguarded().ExecContext(ctx, statement)
			assert.Error(t, err, statement)
		})
	}
}

func TestMySQLTextThatOnlyResemblesACommit(t *testing.T) {
	t.Parallel()
	a := newApp(t, newMySQL(t))
	_, err := a.Once(t.Context(), "c", "1", func(ctx context.Context, tx *dedupe.Tx) error {
		_, err := tx.ExecContext(ctx, "INSERT INTO effects SELECT CONCAT('\\'; COMMIT', \"\\\"; COMMIT\") AS `; COMMIT` # ; COMMIT")
		return err
	})
	require.NoError(t, err)
	assert.Equal(t, []string{`'; COMMIT"; COMMIT`}, a.listEffects())
}

// A deadlock rolls back the claim. Outside an XA transaction, the victim's next write would commit by itself.
func TestMySQLDeadlockVictimCommitsNothing(t *testing.T) {
	t.Parallel()
	a := newApp(t, newMySQL(t))
	a.exec(`INSERT INTO uniques VALUES (2)`)
	var firstLocks sync.WaitGroup
	firstLocks.Add(2)
	s := a.startServer(func(w http.ResponseWriter, r *http.Request) {
		ctx, tx, key := r.Context(), dedupe.TxFrom(r.Context()), r.Header.Get("Idempotency-Key")
		_ = writeEffect(ctx, key+" before")
		_, _ = tx.ExecContext(ctx, `UPDATE uniques SET n = n WHERE n = ?`, key)
		if a.runCount.Load() <= 2 {
			firstLocks.Done()
			firstLocks.Wait()
		}
		err := tx.Savepoint(ctx, func() error {
			_, err := tx.Unguarded().ExecContext(ctx, `UPDATE uniques SET n = n WHERE n = 3 - ?`, key)
			if err != nil {
				assert.IsType(t, new(gomysql.MySQLError), err, "an ORM asserts the type") //nolint:testifylint // the error must not be wrapped
			}
			return err
		})
		assert.True(t, err == nil || hasMySQLNumber(err, 1213), err)
		_, _ = tx.Unguarded().ExecContext(ctx, `INSERT INTO effects VALUES (?)`, key+" after")
		w.WriteHeader(http.StatusCreated)
	})
	keys, statuses := []string{"1", "2"}, make([]int, 2)
	runConcurrently(2, func(i int) { statuses[i] = s.post(keys[i], "").status })
	require.ElementsMatch(t, []int{http.StatusCreated, http.StatusServiceUnavailable}, statuses)
	winner, victim := keys[0], keys[1]
	if statuses[0] != http.StatusCreated {
		winner, victim = victim, winner
	}
	assert.Equal(t, []string{winner + " after", winner + " before"}, a.listEffects())

	assert.Equal(t, http.StatusCreated, s.post(victim, "").status)
	assert.Equal(t, []string{"1 after", "1 before", "2 after", "2 before"}, a.listEffects())
}

// A lock wait timeout rolls back only its statement, and INSERT IGNORE must not report it as a duplicate.
func TestMySQLLockWaitTimeoutCommitsNothing(t *testing.T) {
	t.Parallel()
	a, pause := newApp(t, mysql.URL(mysqltest.URL(t)+"?innodb_lock_wait_timeout=1")), newBarrier(t)
	waitForHolder := runAsync(func() error {
		_, err := a.Once(t.Context(), "c", "held", func(context.Context, *dedupe.Tx) error { pause.wait(); return errInjected })
		return err
	})
	<-pause.reached
	assertNothingCommits(t, a, "inner Once", func(ctx context.Context, _ *dedupe.Tx) {
		_, err := a.Once(ctx, "c", "held", newEffectWriter("inner"))
		assert.True(t, hasMySQLNumber(err, 1205), err)
	})
	pause.release()
	assert.ErrorIs(t, waitForHolder(), errInjected)
}

// A lock from GET_LOCK would survive each of these rollbacks, while its connection stays in the pool.
func TestMySQLRollbackReleasesTheKeyToOtherProcesses(t *testing.T) {
	t.Parallel()
	db := newMySQL(t)
	a, b := newApp(t, db), newApp(t, db)
	for key, handler := range map[string]http.HandlerFunc{
		"error":    func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) },
		"panic":    func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) },
		"Rollback": func(_ http.ResponseWriter, r *http.Request) { _ = dedupe.TxFrom(r.Context()).Unguarded().Rollback() },
	} {
		s := a.startServer(handler)
		_, _ = s.tryRequest(s.newRequest(http.MethodPost, "/", key, key))
		assert.Equal(t, http.StatusCreated, b.startServer(b.handleCreate).post(key, key).status, key)
	}
	assert.EqualValues(t, 3, a.runCount.Load())
}

// An xid is server-wide.
func TestMySQLDatabasesOfOneServerDoNotShareKeys(t *testing.T) {
	t.Parallel()
	a, b, pause := newApp(t, newMySQL(t)), newApp(t, newMySQL(t)), newBarrier(t)
	blocking := a.startServer(a.newBlockingHandler(pause))
	waitForFirst := runAsync(func() testResponse { return blocking.post("k", "x") })
	<-pause.reached
	assert.Equal(t, http.StatusCreated, b.startServer(b.handleCreate).post("k", "x").status)
	pause.release()
	assert.Equal(t, http.StatusCreated, waitForFirst().status)
}

// The default collations ignore case, accents and trailing spaces.
func TestSimilarNamesStayDistinct(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		for _, id := range []string{"Key-e", "key-E", "Key-é", "Key-e "} {
			assert.True(t, a.runOnce(t.Context(), "c", id), id)
		}
		names := []string{"Key-e", "key-E", "Key-é", "Key-😀", "Key-😁"}
		for _, name := range names {
			a.mustEnqueue(dedupe.Call{Topic: name, OrderingKey: name, Queue: name})
		}
		for _, name := range names {
			for _, filter := range []dedupe.CallFilter{{Topic: name}, {OrderingKey: name}} {
				var topics []string
				for call, err := range a.Calls(t.Context(), filter) {
					require.NoError(t, err)
					assert.NotZero(t, call.NextAttempt, "%s is first in its sequence", name)
					topics = append(topics, call.Topic)
				}
				assert.Equal(t, []string{name}, topics)
			}
		}
		backlogs, err := a.QueueBacklogs(t.Context())
		require.NoError(t, err)
		assert.Len(t, backlogs, len(names)-1, "only the case of a queue's name is ignored")
	})
}

// Without a strict sql_mode the server truncates a value that is too long, and
// with clientFoundRows an upsert reports a row whether or not it inserts one.
func TestMySQLPermissiveSessionStoresEverything(t *testing.T) {
	t.Parallel()
	a := newApp(t, mysql.URL(mysqltest.URL(t)+"?sql_mode=''&clientFoundRows=true&charset=latin1&time_zone='-08:00'"))
	body, name := strings.Repeat("\xff\x00é", 1<<18), strings.Repeat("é", 127)+"x"
	call := dedupe.Call{
		Method: http.MethodPost, URL: "https://" + strings.Repeat("h", 255) + "/" + strings.Repeat("p", 1<<17),
		Body: []byte(body), State: []byte(body), Queue: name, OrderingKey: name, OnAnswer: name,
	}
	a.HandleAnswers(name, recordAnswer)
	var id string
	s := a.startServer(func(w http.ResponseWriter, r *http.Request) {
		id, _ = dedupe.TxFrom(r.Context()).Enqueue(r.Context(), call)
		_, _ = w.Write([]byte(body))
	})
	require.Equal(t, http.StatusOK, s.post("k", "").status, a.log)
	replay := s.post("k", "")
	assert.True(t, replay.isReplayed() && replay.body == body)

	stored, err := a.LookupCall(t.Context(), id)
	require.NoError(t, err)
	stored.Header = nil
	assert.True(t, assert.ObjectsAreEqual(call, stored.Call))
	assert.WithinDuration(t, time.Now(), stored.Enqueued, time.Minute)
	assert.Equal(t, 1, a.countRows(`dedupe_outbox WHERE LENGTH(lane) > 3 * 255`))
}

// At repeatable read, INSERT finds a row that a plain SELECT does not.
func TestMySQLInnerOnceSeesAClaimNewerThanItsSnapshot(t *testing.T) {
	t.Parallel()
	a := newApp(t, newMySQL(t))
	_, err := a.Once(t.Context(), "c", "outer", func(ctx context.Context, tx *dedupe.Tx) error {
		require.NoError(t, tx.QueryRowContext(ctx, `SELECT n FROM uniques`).Scan(new(int)))
		_, err := a.Once(t.Context(), "c", "inner", newEffectWriter("first"), dedupe.WithPayload([]byte("first")))
		require.NoError(t, err)
		_, err = a.Once(ctx, "c", "inner", newEffectWriter("second"), dedupe.WithPayload([]byte("second")))
		return err
	})
	require.ErrorIs(t, err, dedupe.ErrPayloadMismatch)
	assert.Equal(t, []string{"first"}, a.listEffects())
}

// At repeatable read, a locking read of an index also locks the gap into which the next call is inserted.
func TestOpenTransactionsBlockNoOtherKeyOrCall(t *testing.T) {
	forEachServer(t, func(t *testing.T, db dedupe.Database) {
		a, receiver := newApp(t, db), newReceiver(t, respondOK)
		answerPause, handlerPause := newBarrier(t), newBarrier(t)
		a.HandleAnswers("slow", func(context.Context, *dedupe.Tx, dedupe.Call, dedupe.Answer) error { answerPause.wait(); return nil })
		a.mustEnqueue(dedupe.Call{URL: receiver.URL, OrderingKey: "k", OnAnswer: "slow"}, dedupe.Call{URL: receiver.URL, OrderingKey: "k"})
		a.exec(`UPDATE dedupe_keys SET expires_at = 1`)
		blocking := a.startServer(a.newBlockingHandler(handlerPause))
		waitForHandler := runAsync(func() testResponse { return blocking.post("slow", "x") })
		<-handlerPause.reached
		a.startRelayFor(receiver.server, time.Hour)
		<-answerPause.reached

		purgedCount, err := a.Purge(t.Context())
		require.NoError(t, err)
		assert.EqualValues(t, 1, purgedCount)
		a.mustEnqueue(dedupe.Call{URL: receiver.URL, OrderingKey: "k"}, dedupe.Call{URL: receiver.URL, OrderingKey: "l"}, dedupe.Call{URL: receiver.URL})
		a.waitForRowCount("dedupe_outbox", 3)

		answerPause.release()
		handlerPause.release()
		assert.Equal(t, http.StatusCreated, waitForHandler().status)
		a.waitForRowCount("dedupe_outbox", 0)
	})
}

// The server does not notice a disconnect during a lock wait. The transaction's timeout exceeds waitTimeout.
func TestMySQLCanceledLockWaitReleasesTheKey(t *testing.T) {
	t.Parallel()
	db := mysql.URL(createMySQLUser(t, mysqltest.DSN(t), `ALL`))
	a, b := newApp(t, db, dedupe.WithTimeout(time.Hour)), newApp(t, db)
	b.lockUniques()
	const blockedSQL = `DELETE FROM uniques`
	statementCtx, cancel := context.WithCancel(t.Context())
	blocked := a.startServer(func(_ http.ResponseWriter, r *http.Request) {
		_, _ = dedupe.TxFrom(r.Context()).ExecContext(statementCtx, blockedSQL)
	})
	waitForFirst := runAsync(func() testResponse { return blocked.post("k", "x") })
	b.waitForMySQLStatement(blockedSQL)
	cancel()
	assert.Equal(t, http.StatusInternalServerError, waitForFirst().status)
	assert.Equal(t, http.StatusCreated, b.startServer(b.handleCreate).postUntilFinal("k", "x").status)
}

func TestMySQLSessionStateEndsWithTheTransaction(t *testing.T) {
	t.Parallel()
	dsn := mysqltest.DSN(t) + "?wait_timeout=1234&innodb_lock_wait_timeout=7"
	userPool, err := sql.Open("mysql", dsn)
	require.NoError(t, err)
	defer userPool.Close()
	userPool.SetMaxOpenConns(1)
	own, borrowing := newApp(t, mysql.URL(dsn)), newApp(t, mysql.Pool(userPool))
	own.DB().SetMaxOpenConns(1)

	type sessionState struct{ connectionID, waitTimeout, lockWaitTimeout, writeTimeout int }
	const selectState = `SELECT CONNECTION_ID(), @@wait_timeout, @@innodb_lock_wait_timeout, @@net_write_timeout`
	readState := func(scan func(...any) error) (s sessionState) {
		require.NoError(t, scan(&s.connectionID, &s.waitTimeout, &s.lockWaitTimeout, &s.writeTimeout))
		return s
	}
	for a, pool := range map[*app]*sql.DB{own: own.DB(), borrowing: userPool} {
		original := readState(pool.QueryRow(selectState).Scan)
		for _, seconds := range []int{3600, 50, 7200} {
			ctx, cancel := context.WithTimeout(t.Context(), time.Duration(seconds)*time.Second)
			_, err := a.Once(ctx, "c", rand.Text(), func(ctx context.Context, tx *dedupe.Tx) error {
				state := readState(tx.QueryRowContext(ctx, selectState).Scan)
				assert.InDelta(t, seconds, state.waitTimeout, 10)
				assert.Equal(t, min(original.writeTimeout, state.waitTimeout), state.writeTimeout)
				assert.Equal(t, 7, state.lockWaitTimeout, "a shorter timeout is kept")
				return nil
			})
			cancel()
			require.NoError(t, err)
		}
		assert.Equal(t, original, readState(pool.QueryRow(selectState).Scan))
		var lockCount int
		require.NoError(t, pool.QueryRow(`SELECT RELEASE_ALL_LOCKS()`).Scan(&lockCount))
		assert.Zero(t, lockCount)
	}
}
