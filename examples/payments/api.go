package main

import (
	"fmt"
	"net/http"
	"sync/atomic"

	"github.com/idemhttp/idem/idemtest"
)

// An api deduplicates by idempotency key, and injects a fault into one request in five.
type api struct {
	http.Handler
	faults *idemtest.Faults
	ledger [orderCount]atomic.Int64 // charge count by order
}

func newAPI() *api {
	a := &api{faults: idemtest.Random(1, 0.2,
		idemtest.LoseReply(),
		idemtest.LoseRequest(),
		idemtest.Stall(3*attemptTimeout),
		idemtest.Status(http.StatusTooManyRequests).WithHeader("Retry-After-Ms", "100"),
		idemtest.Status(http.StatusServiceUnavailable),
		idemtest.StatusAfterEffect(http.StatusBadGateway),
	)}
	a.Handler = a.faults.Handler(idemtest.NewAPI(http.HandlerFunc(a.handleCharge)))
	return a
}

func (a *api) handleCharge(w http.ResponseWriter, r *http.Request) {
	var order uint
	if _, err := fmt.Fscan(r.Body, &order); err != nil || order >= orderCount {
		http.Error(w, "no such order", http.StatusBadRequest)
		return
	}
	a.ledger[order].Add(1)
	w.WriteHeader(http.StatusCreated)
}

type chargeCounts struct{ chargedOnce, duplicated, missing, requestCount int }

func (a *api) countCharges() chargeCounts {
	t := chargeCounts{requestCount: a.faults.Requests()}
	for order := range a.ledger {
		switch a.ledger[order].Load() {
		case 0:
			t.missing++
		case 1:
			t.chargedOnce++
		default:
			t.duplicated++
		}
	}
	return t
}
