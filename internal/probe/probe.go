// Package probe tests whether an API honors idempotency keys by comparing its responses. It implements
// the checks of idemcheck and idemtest.Check.
//
// The first check detects the identity fields: the response fields that are unique to each key and
// constant across its retries. A result is a successful response that contains them. The other checks
// use them to distinguish a replay from a duplicate effect.
package probe

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/idemhttp/idem/keys"
)

type check struct {
	name, description string
	// run returns the detail message of a pass, or an error.
	run func(*checker, context.Context) (string, error)
}

// checks lists the checks in execution order. Their names are stable values in idemcheck's JSON report.
var checks = []check{
	{"repeat", "a retry returns the original result, a new key a new one", (*checker).checkRetry},
	{"concurrent", "concurrent duplicates are applied once", (*checker).checkConcurrent},
	{"cut", "a retry after a disconnect returns the original result", (*checker).checkDisconnect},
	{"other-body", "key reuse with a different body is rejected", (*checker).checkOtherBody},
}

// A Plan is a validated Target, with the number of writes and requests that its checks require.
type Plan struct {
	Target // with defaults applied

	// WriteCount is the number of writes applied by an API that honors keys.
	WriteCount int
	// MaxRequests is the upper bound on requests, and therefore on the writes applied by any API.
	MaxRequests int
}

// NewPlan applies defaults to t and validates it. It sends no request.
func NewPlan(t Target) (Plan, error) {
	t = t.withDefaults()
	if err := t.validate(); err != nil {
		return Plan{}, err
	}
	p := Plan{
		Target:      t,
		WriteCount:  retryKeyCount + concurrentRounds + 1,
		MaxRequests: len(retryKeyOrder) + concurrentRounds*(duplicatesPerRound+1) + disconnectRequestCount + maxRetriesPerRun,
	}
	if t.OtherBody != nil {
		p.WriteCount++
		p.MaxRequests += otherBodyRequestCount
	}
	return p, nil
}

// Run executes the checks. If the first check does not pass, the others are skipped, because they
// would be inconclusive and might apply duplicate writes.
func (p Plan) Run(ctx context.Context) Report {
	c := &checker{Target: p.Target, sender: sender{target: p.Target}, remainingRetries: maxRetriesPerRun}
	var report Report
	for i, definition := range checks {
		finding := Finding{Check: definition.name, Description: definition.description, Detail: "skipped because the first check did not pass"}
		if i == 0 || report.Findings[0].Verdict == Pass {
			finding.Verdict, finding.Detail, finding.diagnosis = c.evaluateCheck(ctx, definition)
		}
		report.Findings = append(report.Findings, finding)
	}
	report.RequestCount = int(c.sender.sentCount.Load())
	report.Retention = c.retention
	return report
}

// A checker holds the state of one Plan.Run, including the API properties detected so far.
type checker struct {
	Target
	sender           sender
	keyCount         int // number of keys generated
	remainingRetries int // initially maxRetriesPerRun

	results        []response // the first result for each key
	identityFields []string   // sorted names of the fields that distinguish results
	sequenceField  string     // an identity field that increments by 1 with each key, or ""

	// replaysTimestamps is true if timestamps are also unique to each key and constant across retries.
	replaysTimestamps bool

	processingTime time.Duration // minimum estimated server processing time of a write
	retention      time.Duration
}

func (c *checker) newKey() string {
	c.keyCount++
	return keys.Random()
}

func (c *checker) evaluateCheck(ctx context.Context, definition check) (Verdict, string, Diagnosis) {
	detail, err := c.runWithEffectCount(ctx, definition)
	if err == nil {
		return Pass, replaceNonPrintable(detail), ""
	}
	c.sequenceField = "" // unobserved writes may have advanced the sequence
	if failure, isViolation := errors.AsType[violation](err); isViolation {
		return Fail, replaceNonPrintable(err.Error()), failure.diagnosis
	}
	return Inconclusive, replaceNonPrintable(err.Error()), ""
}

// runWithEffectCount runs a check. If Target.Effects is set, it also verifies that each key used by
// the check caused exactly one effect.
func (c *checker) runWithEffectCount(ctx context.Context, definition check) (string, error) {
	if c.Effects == nil {
		return definition.run(c, ctx)
	}
	keysBefore, effectsBefore := c.keyCount, c.Effects()
	detail, err := definition.run(c, ctx)
	keysUsed, effects := c.keyCount-keysBefore, c.Effects()-effectsBefore
	if effects > keysUsed || err == nil && effects < keysUsed {
		return "", newViolation("the effect count increased by %d, expected %d (one for each key)", effects, keysUsed)
	}
	return fmt.Sprintf("%s; one effect for each key", detail), err
}
