//go:build linux

package proxies

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
)

// violations counts the writes that violated each invariant.
type violations struct {
	Duplicates      int
	FalseApplied    int
	FalseNotApplied int
	Mismatched      int // the ledger's key or body, or the caller's receipt, differs from the write's
	KeyedFailed     int // had a key and was not declined, but failed
}

type outcomeCounts struct{ Writes, Applied, NotApplied, Unknown, Retried int }

// auditWrites verifies each write against the ledger, and returns the effect count by operation.
func auditWrites(t *testing.T, p *proxy, writes []*write) (effectCounts map[string]int) {
	t.Helper()
	entries, err := readLedger(ledgerPath(p.Dir))
	require.NoError(t, err)
	effectCounts, lastEntries := map[string]int{}, map[string]ledgerEntry{}
	for _, e := range entries {
		effectCounts[e.operation]++
		lastEntries[e.operation] = e
	}

	var v violations
	var totals outcomeCounts
	var violatingWrite *write
	for _, w := range writes {
		n, outcome, before := effectCounts[w.operation], w.report.Outcome, v
		incrementIf(&v.Duplicates, n > 1)
		incrementIf(&v.FalseApplied, outcome == idem.Applied && n == 0)
		incrementIf(&v.FalseNotApplied, outcome == idem.NotApplied && n > 0)
		incrementIf(&v.Mismatched, n > 0 && lastEntries[w.operation] != ledgerEntry{w.operation, w.report.Key, w.body()} ||
			outcome == idem.Applied && w.err == nil && w.receipt != w.operation)
		incrementIf(&v.KeyedFailed, w.keyed && w.fault != faultDecline && (outcome != idem.Applied || w.err != nil))
		if v != before {
			violatingWrite = w
		}

		totals.Writes++
		incrementIf(&totals.Applied, outcome == idem.Applied)
		incrementIf(&totals.NotApplied, outcome == idem.NotApplied)
		incrementIf(&totals.Unknown, outcome == idem.Unknown)
		incrementIf(&totals.Retried, w.report.Attempts > 1)
	}
	t.Logf("%+v, %d kills, %d reloads", totals, p.killCount.Load(), p.Generation-1)
	if !assert.Zero(t, v, "%+v", v) {
		t.Logf("for example %v, fault %s: %d effects, %+v, error %v",
			violatingWrite.writeKind, violatingWrite.fault, effectCounts[violatingWrite.operation], violatingWrite.report, violatingWrite.err)
	}
	return effectCounts
}

func incrementIf(n *int, condition bool) {
	if condition {
		*n++
	}
}
