package crash

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/lab/internal/ledgerproc"
)

func TestKillsBetweenOrderAndCharge(t *testing.T) {
	runOnEachDatabase(t, ledgerproc.BuildExample(t, "orders"), testOrderKills)
}

type order struct {
	ID, State, Charge string
	Amount            int64
}

func testOrderKills(t *testing.T, binary ledgerproc.Binary, processCount int, dbFlag string, db dedupe.Database) {
	p := &provider{chargeIDByKey: make(map[string]string), chargeIDsByOrder: make(map[string][]string)}
	server := httptest.NewServer(p)
	t.Cleanup(server.Close)
	var shops []*ledgerproc.Process
	for range processCount {
		shops = append(shops, binary.Start(t, dbFlag, "-provider", server.URL))
	}

	load := startOrderLoad(t, shops)
	killUnderLoad(t, shops, &load.completedCount)
	lastRestartTime := time.Now()
	load.stop()
	waitForEmptyOutbox(t, db)
	drainDuration := time.Since(lastRestartTime)
	load.workers.Wait()
	waitForEmptyOutbox(t, db)

	orders := ledgerproc.List[order](shops[0], "/orders", token)
	seenAmounts, unacknowledgedCount := make(map[int64]bool), 0
	p.mu.Lock()
	defer p.mu.Unlock()
	chargeCount := len(p.chargeIDsByOrder)
	for _, o := range orders {
		assert.False(t, seenAmounts[o.Amount], "duplicate order for amount %d", o.Amount)
		seenAmounts[o.Amount] = true
		expectedState, expectedStatus, expectedChargeIDs := "paid", http.StatusCreated, []string{o.Charge}
		if shouldDecline(o.Amount) {
			expectedState, expectedStatus, expectedChargeIDs = "declined", http.StatusPaymentRequired, nil
		}
		assert.Equal(t, expectedState, o.State)
		assert.Equal(t, expectedChargeIDs, p.chargeIDsByOrder[o.ID])
		delete(p.chargeIDsByOrder, o.ID)
		if actualStatus, ok := load.statusByAmount.LoadAndDelete(o.Amount); ok {
			assert.Equal(t, expectedStatus, actualStatus)
		} else {
			unacknowledgedCount++
		}
	}
	assert.Empty(t, p.chargeIDsByOrder, "charges without an order")
	for amount := range load.statusByAmount.Range {
		t.Errorf("the acknowledged order for amount %d is missing", amount)
	}
	assert.Positive(t, p.duplicateCount, "no kill occurred between a charge and the commit of its result")
	t.Logf("%d kills, %d orders, %d charges: %d duplicate provider requests, %d orders completed without a response to the client, all within %v of the last restart",
		*killCount, len(orders), chargeCount, p.duplicateCount, unacknowledgedCount, drainDuration.Round(100*time.Millisecond))
}

func shouldDecline(amount int64) bool { return amount%5 == 0 }

// A provider is a fake payment API that deduplicates by idempotency key but sets no replay header.
type provider struct {
	mu               sync.Mutex
	chargeIDByKey    map[string]string
	chargeIDsByOrder map[string][]string
	duplicateCount   int
}

func (p *provider) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var charge struct {
		Order  string
		Amount int64
	}
	if json.NewDecoder(r.Body).Decode(&charge) != nil {
		w.WriteHeader(http.StatusBadRequest) // the shop was killed while sending the body
		return
	}
	if shouldDecline(charge.Amount) {
		w.WriteHeader(http.StatusPaymentRequired)
		return
	}
	id := p.createCharge(r.Header.Get("Idempotency-Key"), charge.Order)
	time.Sleep(20 * time.Millisecond) // makes a kill between the charge and its response likely
	w.WriteHeader(http.StatusCreated)
	fmt.Fprintf(w, `{"id": %q}`, id)
}

func (p *provider) createCharge(key, order string) (id string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if id, ok := p.chargeIDByKey[key]; ok {
		p.duplicateCount++
		return id
	}
	id = "ch_" + rand.Text()
	p.chargeIDByKey[key], p.chargeIDsByOrder[order] = id, append(p.chargeIDsByOrder[order], id)
	return id
}

// An orderLoad creates orders, each with a unique amount. Half of its workers never retry.
type orderLoad struct {
	url                        string
	stop                       context.CancelFunc
	workers                    sync.WaitGroup
	lastAmount, completedCount atomic.Int64
	statusByAmount             sync.Map
}

func startOrderLoad(t *testing.T, shops []*ledgerproc.Process) *orderLoad {
	// Keep-alives are disabled because net/http retries transparently only on a reused connection.
	base := &roundRobinTransport{ledgers: shops, base: &http.Transport{DisableKeepAlives: true}}
	plainClient := &http.Client{Transport: base}
	retryingClient := idem.NewClient(idem.KeysHonoredBy(shops[0].Addr), idem.WithBase(base))
	ctx, stop := context.WithCancel(t.Context())
	load := &orderLoad{url: "http://" + shops[0].Addr + "/orders", stop: stop}
	t.Cleanup(load.workers.Wait)
	for i := range workerCount {
		load.workers.Go(func() {
			for ctx.Err() == nil {
				amount := load.lastAmount.Add(1)
				if load.postOrder(t.Context(), plainClient, amount) {
					continue
				}
				if i%2 == 0 { // retry in the background, so that this worker has a request in flight at the next kill
					load.workers.Go(func() { load.retryUntilFinal(t, retryingClient, amount) })
				}
				time.Sleep(20 * time.Millisecond)
			}
		})
	}
	return load
}

func (load *orderLoad) retryUntilFinal(t *testing.T, client *http.Client, amount int64) {
	ctx, cancel := context.WithTimeout(t.Context(), 2*operationTimeout)
	defer cancel()
	for !load.postOrder(ctx, client, amount) {
		if ctx.Err() != nil {
			t.Errorf("the order for amount %d timed out", amount)
			return
		}
		time.Sleep(50 * time.Millisecond)
	}
}

// postOrder sends an order and reports whether the response was final: neither 409 nor 503.
func (load *orderLoad) postOrder(ctx context.Context, client *http.Client, amount int64) bool {
	req := httptest.NewRequestWithContext(ctx, http.MethodPost, load.url, strings.NewReader(fmt.Sprintf(`{"amount": %d}`, amount)))
	req.RequestURI = ""
	req.Header = http.Header{"Authorization": {"Bearer " + token}, "Idempotency-Key": {fmt.Sprint(amount)}}
	resp, err := client.Do(req)
	if err != nil {
		return false
	}
	resp.Body.Close()
	if resp.StatusCode == http.StatusConflict || resp.StatusCode == http.StatusServiceUnavailable {
		return false
	}
	load.statusByAmount.Store(amount, resp.StatusCode)
	load.completedCount.Add(1)
	return true
}
