//go:build river

package services

import (
	"bytes"
	"context"
	"crypto/rand"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/pgtest"
	"github.com/idemhttp/idem/dedupe/postgres"
)

var backlogSize = flag.Int("backlog", 20_000, "calls to drain in each round")

var payload = bytes.Repeat([]byte("x"), 256)

// A benchmarkConfig holds the resources that one queue uses to deliver a backlog.
type benchmarkConfig struct {
	pool        *pgxpool.Pool
	client      *http.Client
	url         string
	senderCount int
}

// An enqueueFunc stores the backlog. It returns a function that delivers calls until its context is
// done, and an SQL query that reports whether any call is pending.
type enqueueFunc func(*testing.B, benchmarkConfig) (runWorkers func(context.Context), pendingQuery string)

// BenchmarkRiver alternates between the relay and River. Each POSTs the same backlog with
// idempotency keys, with the same server, pool, HTTP client and sender count.
func BenchmarkRiver(b *testing.B) {
	for _, senderCount := range []int{16, 100, 500} {
		b.Run(fmt.Sprint(senderCount, " senders"), func(b *testing.B) {
			var relayRates, riverRates, ratios []float64
			for b.Loop() {
				relayRate, riverRate := measureDrainRate(b, senderCount, enqueueForRelay), measureDrainRate(b, senderCount, enqueueForRiver)
				relayRates, riverRates, ratios = append(relayRates, relayRate), append(riverRates, riverRate), append(ratios, relayRate/riverRate)
			}
			b.ReportMetric(0, "ns/op")
			for unit, values := range map[string][]float64{"relay/s": relayRates, "river/s": riverRates, "ratio": ratios} {
				b.ReportMetric(slices.Sorted(slices.Values(values))[len(values)/2], unit)
			}
		})
	}
}

// measureDrainRate returns deliveries per second, measured until the last result is committed.
func measureDrainRate(b *testing.B, senderCount int, enqueue enqueueFunc) float64 {
	var requestCount atomic.Int64
	receiver := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { requestCount.Add(1) }))
	defer receiver.Close()
	pool, err := pgxpool.New(b.Context(), pgtest.URL(b)+"&pool_max_conns=16")
	require.NoError(b, err)
	defer pool.Close()
	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: senderCount}}
	runWorkers, pendingQuery := enqueue(b, benchmarkConfig{pool, client, receiver.URL, senderCount})

	ctx, stop := context.WithCancel(b.Context())
	stopped := make(chan struct{})
	defer func() { stop(); <-stopped }()
	start := time.Now()
	go func() { runWorkers(ctx); close(stopped) }()
	require.Eventually(b, func() bool {
		hasPending := true
		return requestCount.Load() >= int64(*backlogSize) && pool.QueryRow(ctx, pendingQuery).Scan(&hasPending) == nil && !hasPending
	}, 10*time.Minute, 5*time.Millisecond)
	require.EqualValues(b, *backlogSize, requestCount.Load())
	return float64(*backlogSize) / time.Since(start).Seconds()
}

func enqueueForRelay(b *testing.B, config benchmarkConfig) (func(context.Context), string) {
	store, err := dedupe.Open(b.Context(), postgres.PgxPool(config.pool), dedupe.WithTimeout(5*time.Minute))
	require.NoError(b, err)
	_, err = store.Once(b.Context(), "fill", rand.Text(), func(ctx context.Context, tx *dedupe.Tx) (err error) {
		for i := 0; i < *backlogSize && err == nil; i++ {
			_, err = tx.Enqueue(ctx, dedupe.Call{URL: config.url, Body: payload})
		}
		return err
	})
	require.NoError(b, err)
	return func(ctx context.Context) {
		defer store.Close()
		if err := store.Relay(ctx, config.client, time.Hour, dedupe.WithConcurrency(config.senderCount)); err != nil {
			b.Error(err)
		}
	}, `SELECT EXISTS (SELECT 1 FROM dedupe_outbox)`
}

type postArgs struct {
	URL  string
	Body []byte
}

func (postArgs) Kind() string { return "post" }

func enqueueForRiver(b *testing.B, config benchmarkConfig) (func(context.Context), string) {
	driver, discardLogger := riverpgxv5.New(config.pool), slog.New(slog.DiscardHandler)
	migrator, err := rivermigrate.New(driver, &rivermigrate.Config{Logger: discardLogger})
	require.NoError(b, err)
	_, err = migrator.Migrate(b.Context(), rivermigrate.DirectionUp, nil)
	require.NoError(b, err)

	workers := river.NewWorkers()
	river.AddWorker(workers, river.WorkFunc(config.deliver))
	client, err := river.NewClient(driver, &river.Config{
		Logger: discardLogger, Workers: workers, Queues: map[string]river.QueueConfig{river.QueueDefault: {MaxWorkers: config.senderCount}},
		// By default River fetches only ten times a second.
		FetchCooldown: river.FetchCooldownMin, FetchPollInterval: river.FetchPollIntervalMin,
	})
	require.NoError(b, err)
	_, err = client.InsertManyFast(b.Context(), slices.Repeat([]river.InsertManyParams{{Args: postArgs{config.url, payload}}}, *backlogSize))
	require.NoError(b, err)
	_, err = config.pool.Exec(b.Context(), `ANALYZE river_job`) // favors River; the relay's table is not analyzed
	require.NoError(b, err)
	return func(ctx context.Context) {
		if err := client.Start(ctx); err != nil {
			b.Error(err)
		}
		<-client.Stopped()
	}, `SELECT EXISTS (SELECT 1 FROM river_job WHERE state IN ('available', 'running', 'retryable'))`
}

func (config benchmarkConfig) deliver(ctx context.Context, job *river.Job[postArgs]) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, job.Args.URL, bytes.NewReader(job.Args.Body))
	if err != nil {
		return err
	}
	req.Header.Set("Idempotency-Key", strconv.FormatInt(job.ID, 10))
	resp, err := config.client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if _, err = io.Copy(io.Discard, resp.Body); err == nil && resp.StatusCode/100 != 2 {
		err = fmt.Errorf("status %d", resp.StatusCode)
	}
	return err
}
