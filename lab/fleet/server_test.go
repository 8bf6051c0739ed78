package fleet

import (
	"net/http"
	"strconv"
	"sync"
	"time"
)

const (
	keyHeader = "Idempotency-Key"

	bucketSize    = 60
	refillRate    = 300 // tokens per second
	successCost   = 1
	rejectionCost = 0.3

	successLatency = 20 * time.Millisecond
	failureLatency = 5 * time.Millisecond
)

// A tokenBucket models the server's capacity. A rejection also costs tokens, so a high retry rate
// can keep the bucket empty indefinitely.
type tokenBucket struct {
	tokens    float64
	updatedAt time.Duration
}

func (b *tokenBucket) tryAcquire(elapsed time.Duration) bool {
	b.tokens, b.updatedAt = min(b.tokens+refillRate*(elapsed-b.updatedAt).Seconds(), bucketSize), elapsed
	if b.tokens < successCost {
		b.tokens = max(b.tokens-rejectionCost, -bucketSize)
		return false
	}
	b.tokens -= successCost
	return true
}

// A serverLog records the requests that the server received and the payments that it applied.
type serverLog struct {
	ledger        map[string]int   // the order that was paid under each key
	keysByOrder   map[int][]string // the key of each request, by order
	lastRejection time.Duration
}

// A server applies one payment per idempotency key. Its clock starts at the first request, so
// clients that start slowly still encounter the outage.
type server struct {
	outage interval

	mu       sync.Mutex
	start    time.Time
	capacity tokenBucket
	log      serverLog
}

func newServer(outage interval) *server {
	return &server{
		outage:   outage,
		capacity: tokenBucket{tokens: bucketSize},
		log:      serverLog{ledger: map[string]int{}, keysByOrder: map[int][]string{}},
	}
}

func (s *server) newHandler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /v1/orders/{order}/pay", func(w http.ResponseWriter, req *http.Request) {
		order, err := strconv.Atoi(req.PathValue("order"))
		key := req.Header.Get(keyHeader)
		switch {
		case err != nil || key == "":
			w.WriteHeader(http.StatusBadRequest)
		case s.applyPayment(order, key):
			time.Sleep(successLatency)
		default:
			time.Sleep(failureLatency)
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	})
	return mux
}

// applyPayment logs an attempt, applies it if it is admitted and key is new, and reports whether it
// was admitted.
func (s *server) applyPayment(order int, key string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.start.IsZero() {
		s.start = time.Now()
	}
	elapsed := time.Since(s.start)
	s.log.keysByOrder[order] = append(s.log.keysByOrder[order], key)
	if s.outage.contains(elapsed) || !s.capacity.tryAcquire(elapsed) {
		s.log.lastRejection = elapsed
		return false
	}
	if _, isDuplicate := s.log.ledger[key]; !isDuplicate {
		s.log.ledger[key] = order
	}
	return true
}
