package dedupe_test

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/pgtest"
	"github.com/idemhttp/idem/dedupe/postgres"
)

func TestBackoffIsCappedForACallWithAnAnswerFunc(t *testing.T) {
	t.Parallel()
	for name, testCase := range map[string]struct {
		onAnswer, retryAfter               string
		initialBackoff, minDelay, maxDelay time.Duration
	}{
		"with OnAnswer":                   {"record", "", time.Second, 4 * time.Second, 8 * time.Second},
		"without OnAnswer":                {"", "", time.Second, 30 * time.Minute, time.Hour},
		"Retry-After exceeds the cap":     {"record", "60", time.Second, time.Minute, time.Minute},
		"initial backoff exceeds the cap": {"record", "", time.Minute, 30 * time.Second, time.Minute},
	} {
		t.Run(name, func(t *testing.T) {
			a := newApp(t, newSQLite(t))
			a.HandleAnswers("record", recordAnswer)
			rc := newReceiver(t, func(w http.ResponseWriter, _ *http.Request, _ int) {
				w.Header().Set("Retry-After", testCase.retryAfter)
				w.WriteHeader(http.StatusServiceUnavailable)
			})
			const callCount = 16 // each delay has jitter
			a.mustEnqueue(slices.Repeat([]dedupe.Call{{URL: rc.URL, OnAnswer: testCase.onAnswer}}, callCount)...)
			a.exec(`UPDATE dedupe_outbox SET attempts = 30`)

			start := time.Now()
			a.startRelayFor(rc.server, 24*time.Hour, dedupe.WithBackoff(testCase.initialBackoff, time.Hour))
			a.waitForRowCount(`dedupe_outbox WHERE attempts > 30`, callCount)
			var earliest, latest int64
			require.NoError(t, a.ReadDB().QueryRow(`SELECT MIN(due_at), MAX(due_at) FROM dedupe_outbox`).Scan(&earliest, &latest))
			minDueAt, maxDueAt := start.Add(testCase.minDelay-2*time.Millisecond), time.Now().Add(testCase.maxDelay) // the database rounds
			assert.WithinRange(t, time.UnixMilli(earliest), minDueAt, maxDueAt)
			assert.WithinRange(t, time.UnixMilli(latest), minDueAt, maxDueAt)
		})
	}
}

// A pollTracer times the relay's queries for the routes that have due calls.
type pollTracer struct {
	mu    sync.Mutex
	polls []poll
}

type poll struct{ start, end time.Time }

func (p poll) duration() time.Duration { return p.end.Sub(p.start) }

type pollStartKey struct{}

func (*pollTracer) TraceQueryStart(ctx context.Context, _ *pgx.Conn, query pgx.TraceQueryStartData) context.Context {
	if !strings.HasPrefix(query.SQL, "WITH RECURSIVE lanes") {
		return ctx
	}
	return context.WithValue(ctx, pollStartKey{}, time.Now())
}

func (pt *pollTracer) TraceQueryEnd(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryEndData) {
	if start, ok := ctx.Value(pollStartKey{}).(time.Time); ok {
		pt.mu.Lock()
		defer pt.mu.Unlock()
		pt.polls = append(pt.polls, poll{start, time.Now()})
	}
}

// waitForPolls returns the first n polls.
func (pt *pollTracer) waitForPolls(t *testing.T, n int) (polls []poll) {
	require.Eventually(t, func() bool {
		pt.mu.Lock()
		defer pt.mu.Unlock()
		polls = slices.Clone(pt.polls)
		return len(polls) >= n
	}, waitTimeout, time.Millisecond)
	return polls[:n]
}

func newAppWithPollTracer(t *testing.T) (*app, *pollTracer) {
	config, err := pgxpool.ParseConfig(pgtest.URL(t))
	require.NoError(t, err)
	tracer := new(pollTracer)
	config.ConnConfig.Tracer = tracer
	pool, err := pgxpool.NewWithConfig(t.Context(), config)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	return newApp(t, postgres.PgxPool(pool)), tracer
}

func TestPollIntervalGrowsWithTheRouteCount(t *testing.T) {
	t.Parallel()
	a, tracer := newAppWithPollTracer(t)
	a.exec(fmt.Sprintf(`INSERT INTO dedupe_outbox (id, method, url, header, topic, lane, created_at, due_at)
		SELECT n, 'POST', '', '', n, 'topic:' || n, 0, %d FROM generate_series(1, 2000) n`, time.Now().Add(time.Hour).UnixMilli()))
	rc := newReceiver(t, respondOK)
	a.startRelayFor(rc.server, time.Hour, dedupe.WithBackoff(time.Millisecond, time.Second)) // sets the poll interval to 1 ms

	// CPU contention can only lengthen this interval.
	polls := tracer.waitForPolls(t, 3)
	assert.GreaterOrEqual(t, polls[2].start.Sub(polls[0].end), 10*min(polls[0].duration(), polls[1].duration()))

	// Only a poll finds a call that another process has made due.
	a.exec(`UPDATE dedupe_outbox SET due_at = 0, topic = '', lane = '` + rc.URL + `', url = '` + rc.URL + `' WHERE id = '1'`)
	a.waitForRowCount("dedupe_outbox", 1999)
	assert.Equal(t, []string{"1"}, rc.listKeys())
}
