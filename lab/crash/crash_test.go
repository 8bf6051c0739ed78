package crash

import (
	"context"
	"flag"
	"math/rand/v2"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/mysql"
	"github.com/idemhttp/idem/dedupe/mysqltest"
	"github.com/idemhttp/idem/dedupe/pgtest"
	"github.com/idemhttp/idem/dedupe/postgres"
	"github.com/idemhttp/idem/dedupe/sqlite"
	"github.com/idemhttp/idem/lab/internal/ledgerproc"
)

var (
	killCount = flag.Int("kills", 5, "number of service kills for each database")
	seed      = flag.Uint64("seed", 1, "seed for the times and targets of the kills")
)

// operationTimeout limits the wait for one operation, or for the outbox to drain.
const operationTimeout = time.Minute

func TestMain(m *testing.M) {
	defer mysqltest.Stop()
	pgtest.Main(m)
}

func TestLedgerSurvivesKills(t *testing.T) {
	runOnEachDatabase(t, ledgerproc.Build(t), testLedgerKills)
}

// runOnEachDatabase runs test with one process on SQLite, and with two on PostgreSQL and on MySQL.
func runOnEachDatabase(t *testing.T, binary ledgerproc.Binary, test func(t *testing.T, binary ledgerproc.Binary, processCount int, dbFlag string, db dedupe.Database)) {
	t.Parallel()
	t.Run("sqlite", func(t *testing.T) {
		t.Parallel()
		path := filepath.Join(t.TempDir(), "crash.db")
		test(t, binary, 1, path, sqlite.File(path))
	})
	t.Run("postgres", func(t *testing.T) {
		t.Parallel()
		url := pgtest.URL(t)
		test(t, binary, 2, url, postgres.URL(url))
	})
	t.Run("mysql", func(t *testing.T) {
		t.Parallel()
		url := mysqltest.URL(t)
		test(t, binary, 2, url, mysql.URL(url))
	})
}

// killUnderLoad kills and restarts a random process of targets, killCount times. Before each kill
// it waits for operations to increase, so that the clients are sending and not in backoff.
func killUnderLoad(t *testing.T, targets []*ledgerproc.Process, operations *atomic.Int64) {
	random := rand.New(rand.NewPCG(*seed, 0))
	for range *killCount {
		targetCount := operations.Load() + 2*workerCount
		require.Eventually(t, func() bool { return operations.Load() >= targetCount }, operationTimeout, time.Millisecond)
		time.Sleep(time.Duration(20+random.IntN(100)) * time.Millisecond)
		targets[random.IntN(len(targets))].Crash()
	}
}

func testLedgerKills(t *testing.T, binary ledgerproc.Binary, processCount int, dbFlag string, db dedupe.Database) {
	webhook := newWebhook(t)
	var ledgers []*ledgerproc.Process
	for range processCount {
		ledgers = append(ledgers, binary.Start(t, dbFlag, "-webhook", webhook.url, "-webhook-timeout", "1s"))
	}

	load := startLoad(t, ledgers)
	killUnderLoad(t, ledgers, &load.startedCount)
	acknowledged := load.stopAndWait()
	waitForEmptyOutbox(t, db)

	charges := countViolations(acknowledged, ledgers[0].Charges(token))
	receipts := countViolations(acknowledged, webhook.listReceipts(t))
	assert.Zero(t, charges, "charges")
	assert.Zero(t, receipts, "receipts")
	assert.Positive(t, load.retriedCount.Load(), "no kill interrupted a request")
	t.Logf("%d kills, %d charges: %d retried, %d replayed, %d resent by the caller, %d timed out, %+v",
		*killCount, len(acknowledged), load.retriedCount.Load(), load.replayedCount.Load(), load.resentCount.Load(), load.timeoutCount.Load(), charges)
	t.Logf("receipts: %d duplicate deliveries, %+v", webhook.requestCount.Load()-int64(len(acknowledged)), receipts)
}

type violations struct{ Duplicated, Lost, Unknown int }

// countViolations compares effects with the acknowledged charge IDs. The amount uniquely identifies
// each operation.
func countViolations(acknowledged map[int64]string, effects []ledgerproc.Charge) (result violations) {
	seenAmounts := make(map[int64]bool)
	result.Lost = len(acknowledged)
	for _, effect := range effects {
		switch {
		case seenAmounts[effect.Amount]:
			result.Duplicated++
		case acknowledged[effect.Amount] == effect.ID:
			result.Lost--
		default:
			result.Unknown++
		}
		seenAmounts[effect.Amount] = true
	}
	return result
}

func waitForEmptyOutbox(t *testing.T, db dedupe.Database) {
	store := openStore(t, db)
	assert.Eventually(t, func() bool {
		var hasPendingCalls bool
		err := store.ReadDB().QueryRow(`SELECT EXISTS (SELECT 1 FROM dedupe_outbox)`).Scan(&hasPendingCalls)
		return assert.NoError(t, err) && !hasPendingCalls
	}, operationTimeout, 50*time.Millisecond, "the outbox did not drain")
}

func openStore(t *testing.T, db dedupe.Database) *dedupe.Store {
	store, err := dedupe.Open(context.Background(), db)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, store.Close()) })
	return store
}
