package transport

import (
	"cmp"
	"time"

	"github.com/idemhttp/idem/internal/roundtrip"
)

// The default timeouts. They double each time that one of them expires in a call.
const (
	// defaultHedgeDelay is when a small keyed write without a response gets a hedged attempt.
	defaultHedgeDelay = 30 * time.Second
	maxHedgedBodySize = 1 << 20
	// defaultResponseTimeout cancels any other repeatable request. It is long because of long polls.
	defaultResponseTimeout = 10 * time.Minute
	// defaultBodyTimeout cancels a resumable response body that makes no progress.
	defaultBodyTimeout = 30 * time.Second

	maxTimeoutDoublings = 12
)

// scaleTimeout returns the current value of a default timeout.
func (c *call) scaleTimeout(initial time.Duration) time.Duration {
	return initial << min(c.timeoutCount, maxTimeoutDoublings)
}

// hasDefaultTimeoutExpired reports whether an attempt of the call has outlasted a default timeout.
func (c *call) hasDefaultTimeoutExpired() bool {
	return c.timeoutCount > 0 && c.settings.AttemptTimeout == 0
}

// isDefaultTimeout reports whether err is the expiry of a default timeout. The attempts that failover
// or Config.IdleTimeout cancels sooner are ordinary failures.
func (c *call) isDefaultTimeout(err error) bool {
	timeout, ok := err.(roundtrip.TimeoutError) //nolint:errorlint // a wrapped one is another call's
	return ok && c.settings.AttemptTimeout == 0 && time.Duration(timeout) >= defaultBodyTimeout
}

// selectTimeout returns the user's timeout if there is one, and otherwise the scaled default, or 0 for
// none. A default must not fail a call that would otherwise keep waiting, and a deadline says how long
// the caller wants to wait.
func (c *call) selectTimeout(initialDefault time.Duration) time.Duration {
	if timeout, isSet := c.settings.attemptTimeout(); isSet {
		return timeout
	}
	if _, hasDeadline := c.ctx.Deadline(); hasDeadline || !c.hasAttemptsLeft() || !c.body.IsReplayable() {
		return 0
	}
	return c.scaleTimeout(initialDefault)
}

// responseTimeout returns the time without progress after which a is canceled, or 0 for none.
func (c *call) responseTimeout(a *attempt) time.Duration {
	if !a.params.IsRepeatable || c.isSmallKeyedWrite(a) {
		return c.selectTimeout(0)
	}
	return c.selectTimeout(defaultResponseTimeout)
}

// bodyTimeout is responseTimeout for one Read of a resumable response body.
func (c *call) bodyTimeout() time.Duration { return c.selectTimeout(defaultBodyTimeout) }

func (c *call) isSmallKeyedWrite(a *attempt) bool {
	size, isKnown := c.body.Size()
	return a.params.API != nil && isKnown && size <= maxHedgedBodySize
}

// supervisionDelay returns the time without progress after which a needs a hedgeGroup, or 0 for never.
func (c *call) supervisionDelay(a *attempt) time.Duration {
	return minNonZero(minNonZero(c.userHedgeDelay(a), c.timeoutHedgeDelay(a)), a.candidate.SilenceThreshold())
}

// userHedgeDelay returns Config.HedgeDelay if it applies to a, and otherwise 0.
func (c *call) userHedgeDelay(a *attempt) time.Duration {
	if c.settings.HedgeDelay == 0 || !c.op.IsRead() || !c.body.IsShareable() || roundtrip.IsUpgrade(a.reportedRequest) || !c.hasAttemptsLeft() {
		return 0
	}
	return c.settings.HedgeDelay
}

// timeoutHedgeDelay returns the time without progress after which a keyed write may get a hedged
// attempt, or 0 for never. The size of its body may be known only then.
func (c *call) timeoutHedgeDelay(a *attempt) time.Duration {
	if a.params.API == nil || c.settings.AttemptTimeout != 0 || !c.hasAttemptsLeft() {
		return 0
	}
	return c.scaleTimeout(defaultHedgeDelay)
}

// minNonZero returns the shorter of two durations, where 0 means unlimited.
func minNonZero(a, b time.Duration) time.Duration { return min(cmp.Or(a, b), cmp.Or(b, a)) }
