package soak

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/lab/internal/ledgerproc"
)

// violations counts the operations for which the client's report and the ledger disagree.
type violations struct {
	Duplicated, AppliedButAbsent, NotAppliedButPresent, WrongReceipt, Unrequested int
}

type outcomeCounts struct {
	Operations, Applied, Receipts, NotApplied, UnknownPresent, UnknownAbsent int
	Attempts, Retried, Replayed, Resumed                                     int
}

// auditResults compares results with ledger. The amount of results[i] is i+1.
func auditResults(results []result, ledger []ledgerproc.Charge) (v violations, byPolicy [policyCount]outcomeCounts, total outcomeCounts) {
	entries := make(map[int][]ledgerproc.Charge)
	for _, c := range ledger {
		entries[int(c.Amount)] = append(entries[int(c.Amount)], c)
	}
	for i, r := range results {
		matches := entries[i+1]
		delete(entries, i+1)
		present := len(matches) > 0
		incrementIf(&v.Duplicated, len(matches) > 1)
		incrementIf(&v.AppliedButAbsent, r.outcome == idem.Applied && !present)
		incrementIf(&v.NotAppliedButPresent, r.outcome == idem.NotApplied && present)
		incrementIf(&v.WrongReceipt, present && r.receipt != 0 && r.receipt != computeDigest(matches[0]))
		byPolicy[selectPolicy(i+1)].add(r, present)
		total.add(r, present)
	}
	v.Unrequested = len(entries)
	return v, byPolicy, total
}

func (c *outcomeCounts) add(r result, present bool) {
	c.Operations++
	c.Attempts += r.attempts
	incrementIf(&c.Applied, r.outcome == idem.Applied)
	incrementIf(&c.Receipts, r.receipt != 0)
	incrementIf(&c.NotApplied, r.outcome == idem.NotApplied)
	incrementIf(&c.UnknownPresent, r.outcome == idem.Unknown && present)
	incrementIf(&c.UnknownAbsent, r.outcome == idem.Unknown && !present)
	incrementIf(&c.Retried, r.attempts > 1)
	incrementIf(&c.Replayed, r.replayed)
	incrementIf(&c.Resumed, r.resumed)
}

func incrementIf(n *int, condition bool) {
	if condition {
		*n++
	}
}

func TestAuditFindsEachViolation(t *testing.T) {
	v, _, _ := auditResults(
		[]result{{outcome: idem.Unknown}, {outcome: idem.Applied}, {outcome: idem.NotApplied}, {outcome: idem.Applied, receipt: 1}},
		[]ledgerproc.Charge{{Amount: 1}, {Amount: 1}, {Amount: 3}, {Amount: 4}, {Amount: 5}})
	assert.Equal(t, violations{1, 1, 1, 1, 1}, v)
}
