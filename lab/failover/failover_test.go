//go:build unix

package failover

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/dedupe/pgtest"
	"github.com/idemhttp/idem/lab/internal/ledgerproc"
)

var roundCount = flag.Int("rounds", 1, "number of rounds, each of which kills two replicas and suspends one")

const (
	token          = "failover"
	chargeInterval = 5 * time.Millisecond
	timeout        = time.Minute
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// A chargeLoad is an open-loop load generator: it starts a charge every chargeInterval.
type chargeLoad struct {
	client *http.Client
	url    string

	mu       sync.Mutex
	receipts []ledgerproc.Charge
	reports  []idem.Report
}

func (load *chargeLoad) sendCharges(ctx context.Context, t *testing.T) {
	var calls sync.WaitGroup
	defer calls.Wait()
	for amount, tick := 1, time.Tick(chargeInterval); ctx.Err() == nil; amount++ {
		calls.Go(func() { assert.NoError(t, load.createCharge(t.Context(), amount)) })
		<-tick
	}
}

func (load *chargeLoad) createCharge(ctx context.Context, amount int) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	req, _ := http.NewRequestWithContext(ctx, http.MethodPost, load.url, strings.NewReader(fmt.Sprintf(`{"amount": %d}`, amount)))
	req.Header.Set("Authorization", "Bearer "+token)
	resp, err := load.client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	var receipt ledgerproc.Charge
	if err := json.NewDecoder(resp.Body).Decode(&receipt); err != nil || resp.StatusCode != http.StatusCreated {
		return fmt.Errorf("charge %d: %s: %w", amount, resp.Status, err)
	}
	load.mu.Lock()
	defer load.mu.Unlock()
	load.receipts, load.reports = append(load.receipts, receipt), append(load.reports, idem.Inspect(resp, nil))
	return nil
}

// waitForCharges blocks until remaining more charges have completed at origins that satisfy
// matchOrigin.
func (load *chargeLoad) waitForCharges(t *testing.T, remaining int, matchOrigin func(origin string) bool) {
	load.mu.Lock()
	nextIndex := len(load.reports)
	load.mu.Unlock()
	require.Eventually(t, func() bool {
		load.mu.Lock()
		defer load.mu.Unlock()
		for ; nextIndex < len(load.reports); nextIndex++ {
			if matchOrigin(load.reports[nextIndex].Origin) {
				remaining--
			}
		}
		return remaining <= 0
	}, timeout, chargeInterval)
}

func TestFailoverWhenReplicasAreKilledAndSuspended(t *testing.T) {
	binary, db := ledgerproc.Build(t), pgtest.URL(t)
	var replicas []*ledgerproc.Process
	var origins []string
	for range 3 {
		replicas = append(replicas, binary.Start(t, db))
		origins = append(origins, "http://"+replicas[len(replicas)-1].Addr)
	}
	load := &chargeLoad{client: idem.NewClient(idem.KeysHonoredBy(origins...), idem.WithReplicas(origins...)), url: replicas[0].ChargesURL()}
	ctx, stop := context.WithCancel(t.Context())
	var loadGroup sync.WaitGroup
	loadGroup.Go(func() { load.sendCharges(ctx, t) })
	defer loadGroup.Wait()
	defer stop()

	isPrimary := func(origin string) bool { return origin == origins[0] }
	isSecondary := func(origin string) bool { return origin != origins[0] }
	isLastReplica := func(origin string) bool { return origin == origins[2] }
	for range *roundCount {
		load.waitForCharges(t, 50, isPrimary)
		replicas[0].Signal(syscall.SIGKILL)
		load.waitForCharges(t, 50, isSecondary)
		replicas[0].Crash()

		load.waitForCharges(t, 50, isPrimary)
		replicas[0].Signal(syscall.SIGSTOP)
		load.waitForCharges(t, 100, isSecondary)
		replicas[1].Signal(syscall.SIGKILL)
		load.waitForCharges(t, 50, isLastReplica)
		replicas[0].Signal(syscall.SIGCONT) // it now reads requests that another replica has already applied
		replicas[1].Crash()
	}
	load.waitForCharges(t, 50, isPrimary)
	stop()
	loadGroup.Wait()

	byAmount := func(a, b ledgerproc.Charge) int { return int(a.Amount - b.Amount) }
	ledger := slices.SortedFunc(slices.Values(replicas[2].Charges(token)), byAmount)
	require.True(t, slices.Equal(slices.SortedFunc(slices.Values(load.receipts), byAmount), ledger),
		"%d receipts differ from the %d charges in the ledger", len(load.receipts), len(ledger))

	var failoverCount, retriedCount, replayedCount int
	var latencies []time.Duration
	for _, r := range load.reports {
		latencies = append(latencies, r.Took)
		for count, condition := range map[*int]bool{&failoverCount: isSecondary(r.Origin), &retriedCount: r.Attempts > 1, &replayedCount: r.Replayed} {
			if condition {
				*count++
			}
		}
	}
	slices.Sort(latencies)
	assert.Positive(t, retriedCount)
	t.Logf("%d kills, %d suspensions, %d charges: %d failed over, %d retried, %d replayed; p99 %v, max %v",
		2**roundCount, *roundCount, len(ledger), failoverCount, retriedCount, replayedCount, latencies[len(latencies)*99/100], latencies[len(latencies)-1])
}
