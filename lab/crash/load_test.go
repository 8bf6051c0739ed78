package crash

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/lab/internal/ledgerproc"
)

const (
	token       = "crash"
	workerCount = 8
)

// A chargeLoad is a closed-loop load generator: each worker creates charges sequentially.
type chargeLoad struct {
	client  *http.Client
	url     string
	stop    context.CancelFunc
	workers sync.WaitGroup

	startedCount, retriedCount, replayedCount, resentCount, timeoutCount atomic.Int64

	mu           sync.Mutex
	acknowledged map[int64]string // charge IDs by amount
}

func startLoad(t *testing.T, ledgers []*ledgerproc.Process) *chargeLoad {
	base := &roundRobinTransport{ledgers: ledgers, base: &http.Transport{MaxIdleConnsPerHost: workerCount}}
	t.Cleanup(base.base.CloseIdleConnections)
	ctx, stop := context.WithCancel(t.Context())
	l := &chargeLoad{
		client: idem.NewClient(idem.KeysHonoredBy(ledgers[0].Addr),
			idem.WithBase(base), idem.WithBackoff(10*time.Millisecond, 200*time.Millisecond)),
		url:          ledgers[0].ChargesURL(),
		stop:         stop,
		acknowledged: make(map[int64]string),
	}
	t.Cleanup(l.workers.Wait)
	for range workerCount {
		l.workers.Go(func() {
			for ctx.Err() == nil {
				if err := l.createCharge(t.Context(), l.startedCount.Add(1)); err != nil {
					l.timeoutCount.Add(1)
					t.Error(err)
					return
				}
			}
		})
	}
	return l
}

// createCharge repeats one operation until it succeeds or operationTimeout elapses. When the client
// stops retrying, it resends the request with Report.Key, as an application would.
func (l *chargeLoad) createCharge(ctx context.Context, amount int64) error {
	ctx, cancel := context.WithTimeout(ctx, operationTimeout)
	defer cancel()
	for key := ""; ; l.resentCount.Add(1) {
		id, report, err := l.postCharge(ctx, amount, key)
		if err == nil {
			l.recordSuccess(amount, id, report)
			return nil
		}
		key = report.Key
		select {
		case <-time.After(50 * time.Millisecond):
		case <-ctx.Done():
			return fmt.Errorf("charge %d timed out: %w", amount, err)
		}
	}
}

func (l *chargeLoad) postCharge(ctx context.Context, amount int64, key string) (id string, report idem.Report, err error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, l.url, strings.NewReader(fmt.Sprintf(`{"amount": %d}`, amount)))
	if err != nil {
		return "", report, err
	}
	req.Header.Set("Authorization", "Bearer "+token)
	if key != "" {
		req.Header.Set("Idempotency-Key", key)
	}
	resp, err := l.client.Do(req)
	report = idem.Inspect(resp, err)
	if err != nil {
		return "", report, err
	}
	defer resp.Body.Close()
	if report.Outcome != idem.Applied {
		return "", report, fmt.Errorf("%s, outcome %v", resp.Status, report.Outcome)
	}
	var c ledgerproc.Charge
	err = json.NewDecoder(resp.Body).Decode(&c)
	return c.ID, report, err
}

func (l *chargeLoad) recordSuccess(amount int64, id string, report idem.Report) {
	if report.Attempts > 1 {
		l.retriedCount.Add(1)
	}
	if report.Replayed {
		l.replayedCount.Add(1)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.acknowledged[amount] = id
}

// stopAndWait waits for the in-flight operations and returns the acknowledged charge IDs by amount.
func (l *chargeLoad) stopAndWait() map[int64]string {
	l.stop()
	l.workers.Wait()
	return l.acknowledged
}

// A roundRobinTransport sends each attempt to the next process in ledgers, so a retry often reaches
// a different process than the first attempt.
type roundRobinTransport struct {
	ledgers      []*ledgerproc.Process
	base         *http.Transport
	requestCount atomic.Int64
}

func (b *roundRobinTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	req = req.Clone(req.Context())
	req.URL.Host = b.ledgers[int(b.requestCount.Add(1))%len(b.ledgers)].Addr
	return b.base.RoundTrip(req)
}
