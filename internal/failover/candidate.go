package failover

import (
	"net/url"
	"time"

	"github.com/idemhttp/idem/internal/origin"
)

// connectTimeoutFactor scales the silence threshold to the time after which a dial has failed.
const connectTimeoutFactor = 4

// A Candidate is one origin of a group, with the attempts that one call has made there.
// A nil Candidate stands for an origin that is in no group.
type Candidate struct {
	selector *Selector
	origin   origin.Origin
	url      *url.URL

	failureCount  int
	inFlightCount int
	redirectCount int       // responses that pointed to an origin where the call had failed
	isLeader      bool      // the group has redirected the call here
	notBefore     time.Time // from the origin's Retry-After
}

// A rank orders candidates for the next attempt, from the best.
type rank uint8

const (
	untried   rank = iota // healthy, and the call has no failed or running attempt there
	healthy               // the call has a failed or running attempt there
	failing               // its circuit breaker is open
	delayed               // its Retry-After has not passed
	forbidden             // sending there could apply the write twice
)

func (c *Candidate) rank() rank { return c.rankUnder(c.selector.isAllowed) }

func (c *Candidate) rankUnder(isAllowed func(*url.URL) bool) rank {
	switch s := c.selector; {
	case s.isPinned && c != s.current, !isAllowed(c.url):
		return forbidden
	case time.Now().Before(c.notBefore):
		return delayed
	case c.IsFailing() && !c.isLeader:
		return failing
	case c.attemptCount() > 0:
		return healthy
	}
	return untried
}

func (c *Candidate) attemptCount() int { return c.failureCount + c.inFlightCount + c.redirectCount }

// hasFewerAttemptsThan lets the origin that the request names win a tie.
func (c *Candidate) hasFewerAttemptsThan(other *Candidate) bool {
	return c.attemptCount() < other.attemptCount() || c.attemptCount() == other.attemptCount() && c == &c.selector.candidates[0]
}

func (c *Candidate) hasAlternative(matches func(*Candidate) bool) bool {
	if c == nil {
		return false
	}
	for other := range c.selector.byPreference {
		if other != c && matches(other) {
			return true
		}
	}
	return false
}

// IsUntried reports whether the origin is healthy, and the call has made no attempt there.
func (c *Candidate) IsUntried() bool { return c != nil && c.rank() == untried }

// HasUntriedAlternative reports whether the call can go to a healthy origin that it has not tried.
func (c *Candidate) HasUntriedAlternative() bool {
	return c.hasAlternative((*Candidate).IsUntried)
}

// HasUntriedAlternativeUnder is HasUntriedAlternative with isAllowed in place of the Selector's.
func (c *Candidate) HasUntriedAlternativeUnder(isAllowed func(*url.URL) bool) bool {
	return c.hasAlternative(func(other *Candidate) bool { return other.rankUnder(isAllowed) == untried })
}

// RedirectsToFailed reports whether location, to which c has redirected the call, is at another
// origin of the group where the call has failed. If so, the redirect counts as an attempt at c, and
// the next attempt follows it.
func (c *Candidate) RedirectsToFailed(location *url.URL) bool {
	target := c.selector.CandidateAt(location)
	if target == nil || target == c || target.failureCount == 0 {
		return false
	}
	c.redirectCount++
	target.isLeader, c.selector.redirectTarget = true, target
	return true
}

// IsFailing reports whether calls are avoiding the origin.
func (c *Candidate) IsFailing() bool { return c.selector.table.IsFailing(c.origin) }

// RemainingDelay returns what is left of the delay that the origin has requested from the call.
func (c *Candidate) RemainingDelay() time.Duration {
	if c == nil || c.notBefore.IsZero() {
		return 0
	}
	return max(time.Until(c.notBefore), 0)
}

// RecordSend records an attempt. It must be followed by [Candidate.RecordResult].
func (c *Candidate) RecordSend() {
	c.inFlightCount++
	c.selector.redirectTarget = nil
}

// RecordResult records the end of an attempt, and the delay that the origin requested if it failed.
func (c *Candidate) RecordResult(hasFailed bool, retryAfter time.Duration) {
	c.inFlightCount--
	if hasFailed {
		c.failureCount++
		c.notBefore = time.Now().Add(retryAfter)
	}
}

// SilenceThreshold is [Selector.SilenceThreshold], or 0 for a nil c.
func (c *Candidate) SilenceThreshold() time.Duration {
	if c == nil {
		return 0
	}
	return c.selector.SilenceThreshold()
}

// IsUnresponsive reports whether the origin seems to have stopped responding, given an attempt that
// has waited for idleTime. One slow response is no evidence of that, but one slow dial is.
// isOverdue is the result of upstream.Permit.IsOverdue.
func (c *Candidate) IsUnresponsive(idleTime time.Duration, isConnecting, isOverdue bool) bool {
	threshold := c.SilenceThreshold()
	if c == nil || idleTime < threshold {
		return false
	}
	return c.selector.table.CheckUnresponsive(c.origin, threshold, isConnecting || isOverdue) || isConnecting && idleTime >= connectTimeoutFactor*threshold
}
