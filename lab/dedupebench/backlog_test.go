package dedupebench

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/mysql"
	"github.com/idemhttp/idem/dedupe/mysqltest"
	"github.com/idemhttp/idem/dedupe/pgtest"
	"github.com/idemhttp/idem/dedupe/postgres"
	"github.com/idemhttp/idem/dedupe/sqlite"
)

const smallBacklogSize, largeBacklogSize = 2_000, 100_000

// BenchmarkBacklog compares the relay's throughput on a small backlog and on a large one enqueued
// at once.
func BenchmarkBacklog(b *testing.B) {
	for _, testCase := range []struct {
		name    string
		newCall func(i int) dedupe.Call
	}{
		{"plain", func(int) dedupe.Call { return dedupe.Call{} }},
		{"ordered", func(i int) dedupe.Call { return dedupe.Call{OrderingKey: fmt.Sprint(i % 100)} }},
		{"with-callback", func(int) dedupe.Call { return dedupe.Call{OnAnswer: "ignore"} }},
	} {
		b.Run(testCase.name+"/sqlite", func(b *testing.B) {
			compareBacklogs(b, sqlite.File(filepath.Join(b.TempDir(), "outbox.db")), testCase.newCall, `VACUUM`, `ANALYZE`)
		})
		b.Run(testCase.name+"/postgres", func(b *testing.B) {
			compareBacklogs(b, postgres.URL(pgtest.URL(b)), testCase.newCall, `VACUUM`, `ANALYZE`)
		})
		b.Run(testCase.name+"/mysql", func(b *testing.B) {
			compareBacklogs(b, mysql.URL(mysqltest.URL(b)), testCase.newCall, `OPTIMIZE TABLE dedupe_outbox`)
		})
	}
}

func compareBacklogs(b *testing.B, db dedupe.Database, newCall func(int) dedupe.Call, resetStatements ...string) {
	store, err := dedupe.Open(b.Context(), db, dedupe.WithTimeout(5*time.Minute))
	require.NoError(b, err)
	defer store.Close()
	store.HandleAnswers("ignore", func(context.Context, *dedupe.Tx, dedupe.Call, dedupe.Answer) error { return nil })

	var smallRates, largeRates, ratios []float64
	for b.Loop() {
		// Reset the query plans and statistics to those of an empty outbox.
		for _, statement := range resetStatements {
			_, err := store.DB().Exec(statement)
			require.NoError(b, err)
		}
		for range 20 {
			measureDrainRate(b, store, 1, newCall)
		}
		smallRate, largeRate := measureDrainRate(b, store, smallBacklogSize, newCall), measureDrainRate(b, store, largeBacklogSize, newCall)
		smallRates, largeRates, ratios = append(smallRates, smallRate), append(largeRates, largeRate), append(ratios, largeRate/smallRate)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(median(smallRates), "small/s")
	b.ReportMetric(median(largeRates), "large/s")
	b.ReportMetric(median(ratios), "ratio")
}

// measureDrainRate enqueues callCount calls and returns the relay's throughput in calls per second.
func measureDrainRate(b *testing.B, store *dedupe.Store, callCount int, newCall func(int) dedupe.Call) float64 {
	var requestCount atomic.Int64
	ctx, stop := context.WithCancel(b.Context())
	defer stop()
	receiver := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		if requestCount.Add(1) == int64(callCount) {
			go stopWhenEmpty(ctx, store, stop)
		}
	}))
	defer receiver.Close()
	_, err := store.Once(ctx, "fill", rand.Text(), func(ctx context.Context, tx *dedupe.Tx) (err error) {
		for i := 0; i < callCount && err == nil; i++ {
			c := newCall(i)
			c.URL, c.Body = receiver.URL, make([]byte, 256)
			_, err = tx.Enqueue(ctx, c)
		}
		return err
	})
	require.NoError(b, err)

	start := time.Now()
	require.NoError(b, store.Relay(ctx, &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 16}}, time.Hour))
	require.EqualValues(b, callCount, requestCount.Load())
	return float64(callCount) / time.Since(start).Seconds()
}

func stopWhenEmpty(ctx context.Context, store *dedupe.Store, stop func()) {
	defer stop()
	for {
		if backlog, err := store.Backlog(ctx); err != nil || backlog.Calls == 0 {
			return
		}
		time.Sleep(time.Millisecond)
	}
}
