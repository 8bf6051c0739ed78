package operation

import (
	"maps"
	"sync"
	"time"

	"github.com/idemhttp/idem/classify"
)

// A sendLog is what all calls under one [Name] have sent, so that a later call is as safe as
// a later attempt of the first. It is safe for concurrent use.
type sendLog struct {
	mu        sync.Mutex
	firstSent time.Time
	// isComplete says that no send of the key precedes the log, according to WithFirstRun.
	isComplete     bool
	inFlightCount  int
	mayHaveApplied bool
	destination    destination // valid while isBound
}

func (l *sendLog) isBound() bool { return l.mayHaveApplied || l.inFlightCount > 0 }

// beginCall reports whether the call is a first run, which needs both the caller's
// assertion, isFirstRun, and no evidence of an earlier send.
func (l *sendLog) beginCall(isFirstRun bool) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	isFirstRun = isFirstRun && !l.isBound()
	l.isComplete = l.isComplete || isFirstRun
	return isFirstRun
}

// A sendSummary is a copy of the state of a sendLog.
type sendSummary struct {
	firstSent  time.Time
	isComplete bool
	// bound is where the write may have been applied. It is not set if no attempt may have been.
	bound destination
}

// merge adds what other, which may be nil, knows.
func (s sendSummary) merge(other *sendSummary) sendSummary {
	if other == nil {
		return s
	}
	if !s.bound.isSet() {
		s.bound = other.bound
	}
	if s.firstSent.IsZero() || !other.firstSent.IsZero() && other.firstSent.Before(s.firstSent) {
		s.firstSent = other.firstSent
	}
	return s
}

func (l *sendLog) summarize() sendSummary {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.summarizeLocked()
}

func (l *sendLog) summarizeLocked() sendSummary {
	summary := sendSummary{firstSent: l.firstSent, isComplete: l.isComplete}
	if l.isBound() {
		summary.bound = l.destination
	} else if l.isComplete {
		summary.firstSent = time.Time{} // no server has the key, so it cannot expire
	}
	return summary
}

// reserve runs admit and records the destination that it returns as one step, so that concurrent
// calls cannot choose different origins or credentials. Each success needs one release.
func (l *sendLog) reserve(admit func(sendSummary) (destination, error)) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	summary := l.summarizeLocked()
	to, err := admit(summary)
	if err != nil {
		return err
	}
	if !l.isBound() {
		l.destination = to
	}
	if summary.firstSent.IsZero() {
		l.firstSent = time.Now()
	}
	l.inFlightCount++
	return nil
}

// release records the end of an attempt. credentials includes those seen only as it was written.
func (l *sendLog) release(effect classify.Effect, credentials map[string]uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.inFlightCount--
	if effect == classify.Declined {
		l.mayHaveApplied = false
	}
	if effect == classify.Declined || effect == classify.NoEffect {
		return
	}
	l.mayHaveApplied = true
	if credentials != nil {
		merged := maps.Clone(credentials)
		maps.Copy(merged, l.destination.credentials)
		l.destination.credentials = merged
	}
}
