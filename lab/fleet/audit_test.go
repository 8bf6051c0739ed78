package fleet

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
)

// violations counts the calls that violated each invariant.
type violations struct {
	AppliedTwice int
	NotInLedger  int // although the response was 200
	ChangedKey   int // would cause a duplicate payment if a response were lost
}

func countViolations(results []result, log serverLog) (v violations) {
	paymentCounts := map[int]int{}
	for _, order := range log.ledger {
		paymentCounts[order]++
	}
	for _, r := range results {
		paymentCount := paymentCounts[r.Call.Order]
		switch {
		case paymentCount > 1:
			v.AppliedTwice++
		case paymentCount == 0 && r.OK:
			v.NotInLedger++
		}
		keys := log.keysByOrder[r.Call.Order]
		if slices.ContainsFunc(keys, func(key string) bool { return key != keys[0] }) {
			v.ChangedKey++
		}
	}
	return v
}

func TestAuditFindsEachViolation(t *testing.T) {
	api := newServer(interval{})
	var results []result
	for order, keys := range [][]string{
		{"a", "a"}, // a deduplicated retry
		{"b", "c"}, // paid under two keys
		{"a"},      // deduplicated against a different call
	} {
		for _, key := range keys {
			api.applyPayment(order, key)
		}
		results = append(results, result{Call: call{Order: order}, OK: true})
	}
	assert.Equal(t, violations{AppliedTwice: 1, NotInLedger: 1, ChangedKey: 1}, countViolations(results, api.log))
}
