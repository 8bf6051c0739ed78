package upstream

import (
	"context"
	"sync"
	"time"

	"github.com/idemhttp/idem/internal/origin"
	"github.com/idemhttp/idem/retry"
)

const (
	// An origin is unresponsive when minUnansweredCount requests have had no response for much longer
	// than responses take. That is at least minSilence, and initialSilence before the first response.
	minUnansweredCount         = 10
	minSilence, initialSilence = 250 * time.Millisecond, 500 * time.Millisecond
	// riskyProbeInterval leaves probing to calls that could fail over afterwards, if there are any.
	riskyProbeInterval = maxFailoverProbeInterval + 2*time.Second
)

// A latencyTracker estimates the response time of an origin or a path pattern, as TCP estimates a round trip.
type latencyTracker struct {
	mu                       sync.Mutex
	smoothedRTT, rttVariance time.Duration
	hasSample                bool
	lastResponseAt           time.Time
	unansweredCount          int // requests sent since lastResponseAt
}

func (l *latencyTracker) recordSend() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.unansweredCount++
}

// recordResponse takes latency as a sample only for a success, since errors tend to be fast.
func (l *latencyTracker) recordResponse(latency time.Duration, isSuccess bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.unansweredCount, l.lastResponseAt = 0, time.Now()
	if !isSuccess {
		return
	}
	if !l.hasSample {
		l.smoothedRTT, l.rttVariance, l.hasSample = latency, latency/2, true
	}
	l.rttVariance += ((latency - l.smoothedRTT).Abs() - l.rttVariance) / 4
	l.smoothedRTT += (latency - l.smoothedRTT) / 8
}

// silenceThreshold returns the shortest time without a response that is abnormal.
func (l *latencyTracker) silenceThreshold() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.hasSample {
		return initialSilence
	}
	return max(minSilence, 2*l.smoothedRTT+4*l.rttVariance)
}

func (l *latencyTracker) isSampled() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.hasSample
}

func (l *latencyTracker) silence() (duration time.Duration, unansweredCount int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return time.Since(l.lastResponseAt), l.unansweredCount
}

func (t *Table) findOrigin(o origin.Origin) *originState {
	return t.findOrAdd(entryKey{origin: o}).origin
}

// IsFailing reports whether calls should prefer another origin to o.
func (t *Table) IsFailing(o origin.Origin) bool {
	d := t.findOrigin(o).findDegraded()
	return d != nil && d.failoverBreaker.IsOpen()
}

// TryProbe reports whether a call may now test the failing origin o. isRisky says that the call
// could not fail over after that attempt.
func (t *Table) TryProbe(o origin.Origin, isRisky bool) bool {
	var req retry.AcquireRequest
	if isRisky {
		req.MinProbeInterval = riskyProbeInterval
	}
	d := t.findOrigin(o).findDegraded()
	return d == nil || d.failoverBreaker.Acquire(context.Background(), req) != retry.Rejected
}

// SilenceThreshold returns the shortest time without a response that is abnormal for o.
func (t *Table) SilenceThreshold(o origin.Origin) time.Duration {
	return t.findOrigin(o).latency.silenceThreshold()
}

// CheckUnresponsive reports whether o has responded to no call for threshold, although it was sent
// many requests or is already failing. If so, o counts as failing from now on. Only an attempt that
// isOverdue, as in [Permit.IsOverdue], can show that.
func (t *Table) CheckUnresponsive(o origin.Origin, threshold time.Duration, isOverdue bool) bool {
	state := t.findOrigin(o)
	silence, unansweredCount := state.latency.silence()
	switch {
	case silence < threshold:
		return false
	case t.IsFailing(o):
		return true
	case unansweredCount < minUnansweredCount || !isOverdue:
		return false
	}
	state.markDegraded(&t.config, 0).failoverBreaker.Trip(retry.Failure{Latency: threshold})
	return true
}
