package retry

import (
	"math"
	"time"
)

const (
	// An adaptive detector trips on a failure streak that chance would give less often than this.
	falseTripProbability = 1e-7
	// It also needs the streak to last minStreakDuration, or to be longer by extraFailureCount.
	minStreakDuration = 500 * time.Millisecond
	extraFailureCount = 17
	// streakSmoothing is the weight of one streak in the moving average of their lengths.
	streakSmoothing = 1.0 / 32
	// minResourceFailures is the number of its own failures that shows that one resource is unavailable.
	minResourceFailures = 3
	// maxTrackedResources limits the memory of a streak.
	maxTrackedResources = 64
)

// A failureStreak describes consecutive failures. The zero value has none.
type failureStreak struct {
	errorCount, timeoutCount int
	firstSentAt              time.Time
	firstFailedAt            time.Time
	maxTimeout               time.Duration
	resourceFailures         map[uint64]int // the count for each of the first resources that have failed
	// singletonCount is the number of resources that have failed once, or are not tracked.
	singletonCount int
}

func (s *failureStreak) length() int { return s.errorCount + s.timeoutCount }

func (s *failureStreak) add(f Failure) {
	if s.length() == 0 {
		s.firstFailedAt = time.Now()
		s.firstSentAt = s.firstFailedAt.Add(-f.Latency)
		s.resourceFailures = map[uint64]int{}
	}
	if f.IsTimeout {
		s.timeoutCount++
		s.maxTimeout = max(s.maxTimeout, f.Latency)
	} else {
		s.errorCount++
	}
	count := s.resourceFailures[f.Resource]
	if count > 0 || len(s.resourceFailures) < maxTrackedResources {
		s.resourceFailures[f.Resource]++
	}
	switch count {
	case 0:
		s.singletonCount++
	case 1:
		s.singletonCount--
	}
}

// isWidespread reports whether resources that have not failed yet are likely to. By the Good-Turing
// estimate, the share of singletons is the probability that the next failure is of a new resource.
func (s *failureStreak) isWidespread() bool {
	return s.singletonCount >= minResourceFailures && 3*s.singletonCount >= s.length()
}

// isOverload reports whether the streak consists mostly of timeouts.
func (s *failureStreak) isOverload() bool { return s.timeoutCount > s.errorCount }

// predictsFailure reports whether req is like the operations that have failed. Timeouts say
// nothing about an operation that would wait much longer, nor one resource about the others.
func (s *failureStreak) predictsFailure(req *AcquireRequest) bool {
	if s.isOverload() && (req.Timeout == 0 || req.Timeout/2 > s.maxTimeout) {
		return false
	}
	return s.isWidespread() || s.resourceFailures[req.Resource] >= min(minResourceFailures, s.length())
}

// A failureDetector decides when consecutive failures show an outage.
type failureDetector struct {
	minFailures int
	isAdaptive  bool

	streak     failureStreak
	meanLength float64 // of the streak before each success
}

func (d *failureDetector) threshold() int {
	if !d.isAdaptive {
		return d.minFailures
	}
	failureRate := d.meanLength / (1 + d.meanLength)
	return max(d.minFailures, int(math.Log(falseTripProbability)/math.Log(failureRate)))
}

// recordFailure reports whether the streak now shows an outage.
func (d *failureDetector) recordFailure(f Failure) bool {
	d.streak.add(f)
	excess := d.streak.length() - d.threshold()
	return excess >= 0 && (!d.isAdaptive || excess >= extraFailureCount || time.Since(d.streak.firstFailedAt) >= minStreakDuration)
}

func (d *failureDetector) recordSuccess() {
	d.meanLength += streakSmoothing * (float64(min(d.streak.length(), d.threshold())) - d.meanLength)
	d.streak = failureStreak{}
}
