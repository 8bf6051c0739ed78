package probe

import (
	"errors"
	"fmt"
	"time"
)

// A Verdict is the outcome of one check, or of all of them.
type Verdict int

// The zero value is Inconclusive, so a skipped check never passes.
const (
	Inconclusive Verdict = iota
	Pass
	Fail
)

func (v Verdict) String() string {
	switch v {
	case Pass:
		return "pass"
	case Fail:
		return "fail"
	}
	return "inconclusive"
}

// A Finding is the result of one check. Detail is one printable line, and contains no value from a
// request or response.
type Finding struct {
	Check       string // a short, stable identifier
	Description string // the property that the check verifies
	Verdict     Verdict
	Detail      string

	diagnosis Diagnosis
}

// A Report has a finding for every check.
type Report struct {
	Findings []Finding

	// RequestCount is the number of requests sent, including partially sent ones.
	RequestCount int

	// Retention is the value of the Idempotency-Retention response header, or 0 if it is absent.
	Retention time.Duration
}

// Verdict is Fail if any check failed, and Pass only if all passed.
func (r Report) Verdict() Verdict {
	passCount := 0
	for _, f := range r.Findings {
		switch f.Verdict {
		case Fail:
			return Fail
		case Pass:
			passCount++
		}
	}
	if passCount < len(checks) {
		return Inconclusive
	}
	return Pass
}

// A Diagnosis identifies a common cause of failure. Its text completes the sentence "the API ...".
type Diagnosis string

// With IgnoresKeys, every retry is unsafe. With IgnoresBodies, retries are safe, but the API discards
// a new write that reuses a key.
const (
	IgnoresKeys   Diagnosis = "ignores keys"
	IgnoresBodies Diagnosis = "deduplicates, but does not compare bodies"
)

// Diagnosis returns the diagnosis of the first check that did not pass, or "" if it has none.
func (r Report) Diagnosis() Diagnosis {
	for _, f := range r.Findings {
		if f.Verdict != Pass {
			return f.diagnosis
		}
	}
	return ""
}

// A violation is an error that produces the verdict Fail. Any other error produces Inconclusive.
type violation struct {
	error
	diagnosis Diagnosis
}

func newViolation(format string, args ...any) error {
	return violation{error: fmt.Errorf(format, args...)}
}

// withDiagnosis attaches d to err if err is a violation, and otherwise returns err unchanged.
func withDiagnosis(err error, d Diagnosis) error {
	if v, ok := errors.AsType[violation](err); ok {
		return violation{v.error, d}
	}
	return err
}
