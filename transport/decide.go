package transport

import (
	"context"
	"errors"
	"time"

	"github.com/idemhttp/idem/classify"
	"github.com/idemhttp/idem/internal/roundtrip"
	"github.com/idemhttp/idem/internal/upstream"
)

// maxOpaqueErrors is the default limit on consecutive attempts that fail with a wrapper's own error.
// Most such errors, such as a missing credential, are permanent, but some hide a brief network failure.
const maxOpaqueErrors = 3

// A retryDecision says what follows an attempt.
type retryDecision struct {
	shouldRetry bool
	next        plan // if shouldRetry
	// stopErr is a rule's error, or what prevents a retry that could have helped. Otherwise it is nil.
	stopErr error
}

// A plan describes the next attempt. The zero value is a first attempt.
type plan struct {
	kind     upstream.Kind
	waitKind waitKind
	// isServerDelay says that the server requested the delay.
	isServerDelay bool
	isProbe       bool // of a failing origin of a group
	// delay, throttledDelay and maxWait are as in upstream.Request, and count from plannedAt if that is set.
	delay, throttledDelay, maxWait time.Duration
	plannedAt                      time.Time
	heldBytes                      int64 // of the previous response
	// stalled is an exchange whose default timeout has expired, and whose connection is to be avoided.
	stalled *roundtrip.Exchange
}

func (p *plan) isHedge() bool { return p.kind == upstream.Hedge || p.kind == upstream.TimeoutHedge }

// decideRetry decides whether another attempt follows a, which is classified and recorded. It is the
// only function that does.
func (c *call) decideRetry(ctx context.Context, a *attempt) retryDecision {
	cl := &a.classification
	// An invalid name or certificate is permanent only for that origin.
	canUseOtherOrigin := cl.Health == classify.HealthUnreachable && a.ruleDecision == NoOpinion && a.candidate.HasUntriedAlternative()
	if !cl.IsRetryable && !canUseOtherOrigin {
		return retryDecision{stopErr: a.ruleErr} // a retry could not help
	}
	if c.retries.isRepeatedMalformed(a.result.MalformedDetail) && a.ruleDecision == NoOpinion {
		return retryDecision{stopErr: classify.ReasonPermanent}
	}
	if err := c.op.CheckRetry(0); err != nil {
		return retryDecision{stopErr: err} // it could apply the write twice
	}
	isAtOpaqueLimit := c.retries.recordOpaqueError(a.result.IsOpaque && a.ruleDecision == NoOpinion)
	if isAtOpaqueLimit && c.settings.MaxAttempts == 0 && !a.candidate.HasUntriedAlternative() {
		return retryDecision{stopErr: classify.ReasonNoAttempts}
	}
	if !c.body.IsReplayable() || a.upload.Err() != nil {
		return retryDecision{stopErr: classify.ReasonNotReplayable}
	}

	if hasFailed(cl.Health) && a.candidate.HasUntriedAlternative() {
		c.retries.notBefore = time.Time{} // one origin's Retry-After does not apply to the next
	}
	retryAfter := c.retries.remainingRetryAfter()
	var next plan
	var err error
	switch {
	case cl.Reason == classify.ReasonTokenRejected:
		next, err = c.planFreeRetry(ctx, failureWait, a.token.RetryDelay())
	case cl.IsUnprocessed && !c.settings.operation.IsNested && c.retries.takeTransparentRetry():
		next, err = c.planFreeRetry(ctx, failureWait, 0)
	case cl.ShouldPoll, cl.Reason == classify.ReasonStillRunning && c.hasDefaultTimeoutExpired():
		next, err = c.planPoll(ctx, retryAfter)
	case c.isDefaultTimeout(a.result.Err):
		next, err = c.planDefaultTimeoutRetry(ctx, a)
	case cl.Health == classify.HealthRateLimited:
		next, err = c.planRateLimitRetry(ctx, a, retryAfter)
	default:
		next, err = c.planFailureRetry(ctx, a, retryAfter)
	}
	if err == nil {
		err = c.op.CheckRetry(next.delay) // the key may expire during the delay
	}
	if err != nil {
		return retryDecision{stopErr: err}
	}
	next.plannedAt = time.Now()
	return retryDecision{shouldRetry: true, next: next}
}

// notifyObservers passes a, and the decision that follows it, to the observers.
func (c *call) notifyObservers(a *attempt, d *retryDecision) {
	for _, observer := range c.settings.Hooks.Observers {
		description := a.describe(&a.classification, c.op.State())
		description.Retry, description.Delay = d.shouldRetry, d.next.delay
		if reason, ok := errors.AsType[classify.Reason](d.stopErr); ok && a.ruleErr == nil {
			description.Reason = reason
		}
		observer(description)
	}
}
