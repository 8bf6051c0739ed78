package dedupebench

import (
	"crypto/rand"
	"io"
	mathrand "math/rand/v2"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/mysql"
	"github.com/idemhttp/idem/dedupe/mysqltest"
	"github.com/idemhttp/idem/dedupe/pgtest"
	"github.com/idemhttp/idem/dedupe/postgres"
	"github.com/idemhttp/idem/dedupe/sqlite"
)

const (
	clientCount    = 8
	sampleDuration = 200 * time.Millisecond
	storedKeyCount = 1_000_000
)

func TestMain(m *testing.M) {
	defer mysqltest.Stop()
	pgtest.Main(m)
}

func BenchmarkSQLite(b *testing.B) {
	compareDesigns(b, newSQLDesigns(b, newStandardSQL("randomblob(32)"), func() dedupe.Database { return sqlite.File(filepath.Join(b.TempDir(), "bench.db")) }))
}

func BenchmarkPostgres(b *testing.B) {
	compareDesigns(b, newSQLDesigns(b, newStandardSQL("sha256(n::text::bytea)"), func() dedupe.Database { return postgres.URL(pgtest.URL(b)) }))
}

func BenchmarkMySQL(b *testing.B) {
	compareDesigns(b, newSQLDesigns(b, mysqlStatements, func() dedupe.Database { return mysql.URL(mysqltest.URL(b)) }))
}

func BenchmarkPgx(b *testing.B) {
	newPool := func() (*pgxpool.Pool, *dedupe.Store) {
		pool, err := pgxpool.New(b.Context(), pgtest.URL(b)+"&pool_max_conns=16")
		require.NoError(b, err)
		b.Cleanup(pool.Close)
		return pool, openStore(b, postgres.PgxPool(pool))
	}
	pool, _ := newPool()
	_, store := newPool()
	compareDesigns(b, []*design{newDesign(b, "bare", newBaselinePgxHandler(b, pool)), newDesign(b, "dedupe", newOneCommitPgxHandler(b, store))})
}

// newSQLDesigns returns the designs that use database/sql.
func newSQLDesigns(b *testing.B, queries statements, newDatabase func() dedupe.Database) []*design {
	populatedStore := openStore(b, newDatabase())
	_, err := populatedStore.DB().Exec(queries.populateKeys,
		time.Now().Add(time.Hour).UnixMilli(), responseBody, storedKeyCount)
	require.NoError(b, err)

	return []*design{
		newDesign(b, "bare", newBaselineHandler(b, queries, openStore(b, newDatabase()))),
		newDesign(b, "dedupe", newOneCommitHandler(b, queries, openStore(b, newDatabase()))),
		newDesign(b, "million", newOneCommitHandler(b, queries, populatedStore)),
		newDesign(b, "3commits", newThreeCommitHandler(b, queries, openStore(b, newDatabase()))),
	}
}

// compareDesigns runs designs in random order in each round, and reports each median rate and its
// ratio to the rate of designs[0].
func compareDesigns(b *testing.B, designs []*design) {
	for _, d := range designs {
		d.measureRate(b) // warm-up, which opens the connections
	}
	for b.Loop() {
		for _, i := range mathrand.Perm(len(designs)) {
			designs[i].rates = append(designs[i].rates, designs[i].measureRate(b))
		}
	}

	b.ReportMetric(0, "ns/op")
	for _, d := range designs {
		b.ReportMetric(median(d.rates), d.name+"-req/s")
	}
	for _, d := range designs[1:] {
		var ratios []float64
		for round, rate := range d.rates {
			ratios = append(ratios, rate/designs[0].rates[round])
		}
		b.ReportMetric(median(ratios), d.name+"/bare")
	}
}

func openStore(b *testing.B, db dedupe.Database) *dedupe.Store {
	store, err := dedupe.Open(b.Context(), db)
	require.NoError(b, err)
	b.Cleanup(func() { assert.NoError(b, store.Close()) })
	_, err = store.DB().Exec(`CREATE TABLE effects (body TEXT NOT NULL)`)
	require.NoError(b, err)
	return store
}

type design struct {
	name   string
	server *httptest.Server
	rates  []float64 // requests per second, by round
}

func newDesign(b *testing.B, name string, h http.Handler) *design {
	server := httptest.NewServer(h)
	b.Cleanup(server.Close)
	server.Client().Transport.(*http.Transport).MaxIdleConnsPerHost = clientCount
	return &design{name: name, server: server}
}

// measureRate sends requests with unique keys for sampleDuration, and returns requests per second.
func (d *design) measureRate(b *testing.B) float64 {
	var completedCount atomic.Int64
	var wg sync.WaitGroup
	start := time.Now()
	for range clientCount {
		wg.Go(func() {
			for time.Since(start) < sampleDuration && d.sendRequest(b) {
				completedCount.Add(1)
			}
		})
	}
	wg.Wait()
	return float64(completedCount.Load()) / time.Since(start).Seconds()
}

func (d *design) sendRequest(b *testing.B) bool {
	req, _ := http.NewRequest(http.MethodPost, d.server.URL, strings.NewReader(`{"amount": 42}`))
	req.Header.Set("Idempotency-Key", rand.Text())
	resp, err := d.server.Client().Do(req)
	if err != nil {
		b.Error(err)
		return false
	}
	defer resp.Body.Close()
	_, err = io.Copy(io.Discard, resp.Body)
	return assert.NoError(b, err) && assert.Equal(b, http.StatusCreated, resp.StatusCode)
}

func median(values []float64) float64 {
	return slices.Sorted(slices.Values(values))[len(values)/2]
}
