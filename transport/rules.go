package transport

import (
	"cmp"
	"io"
	"net/http"
	"slices"

	"github.com/idemhttp/idem/classify"
	"github.com/idemhttp/idem/internal/operation"
	"github.com/idemhttp/idem/keys"
)

// A Decision is what a retry rule says about an attempt. Package idem documents each.
type Decision uint8

// The decisions.
const (
	NoOpinion Decision = iota
	Retry
	Stop
	StopApplied
	StopDeclined
	RetryNotApplied
)

var decisionsByMeaning = map[keys.Meaning]Decision{keys.Applied: StopApplied, keys.Declined: StopDeclined, keys.TryAgain: RetryNotApplied}

// applyRules returns cl, the classification of a, as the first of the user's rules with an opinion
// changes it. state is that of the operation, including a.
func (c *call) applyRules(a *attempt, cl classify.Classification, state operation.State) classify.Classification {
	description := a.describe(&cl, state)
	for _, rule := range slices.Backward(c.settings.Hooks.Rules) {
		if a.result.Response != nil {
			description.Response = c.peekResponse(a)
		}
		decision, err := rule(description)
		if err != nil {
			a.ruleDecision, a.ruleErr = Stop, hookError{err}
			if cl.Effect == classify.Succeeded {
				cl.Effect = classify.MaybeApplied // the rule has found an error in a 2xx
			}
			break
		}
		if decision != NoOpinion && decision <= RetryNotApplied {
			a.ruleDecision = decision
			break
		}
	}
	return c.applyDecision(a, cl, a.ruleDecision)
}

// applyDecision returns cl as d changes it. Only a direct response can determine an outcome.
func (c *call) applyDecision(a *attempt, cl classify.Classification, d Decision) classify.Classification {
	if d == NoOpinion {
		return cl
	}
	effect := cl.Effect
	switch {
	case a.result.Response == nil, d == Stop:
	case d == StopApplied:
		effect = classify.Succeeded
	case d == Retry || a.result.IsIndirect && !c.op.IsRead():
		if effect == classify.Succeeded {
			effect = classify.MaybeApplied // the rule has found an error in a 2xx
		}
	case d == StopDeclined && a.params.API != nil && c.op.State().IsAlwaysKeyed && followsKeyLookup(a.status()):
		effect = classify.Declined
	case effect != classify.Declined:
		effect = classify.NoEffect
	}
	if d == StopDeclined && cl.Health == classify.HealthRateLimited {
		cl.Health = classify.HealthUnknown // slowing down does not refill a quota
	}
	if isRetryable := d == Retry || d == RetryNotApplied; isRetryable != cl.IsRetryable || effect != cl.Effect {
		cl.IsRetryable, cl.Effect, cl.Reason = isRetryable, effect, classify.ReasonRule
	}
	return cl
}

// followsKeyLookup reports whether a server can send status only after it has looked up the
// idempotency key. Any other status says nothing about earlier attempts.
func followsKeyLookup(status int) bool {
	switch status {
	case http.StatusUnauthorized, http.StatusForbidden, http.StatusNotFound, http.StatusProxyAuthRequired,
		http.StatusConflict, http.StatusMisdirectedRequest, http.StatusTooEarly, http.StatusTooManyRequests:
		return false
	}
	return status/100 != 3 && !classify.IsServerFailure(status)
}

// peekResponse returns a copy of the response of a, whose body a rule may read and close. The original
// body still has every byte afterwards.
func (c *call) peekResponse(a *attempt) *http.Response {
	resp := new(*a.result.Response)
	resp.Body = http.NoBody
	if a.responseBody != nil {
		timeout, _ := c.settings.attemptTimeout()
		a.responseBody.SetTimeout(cmp.Or(c.settings.IdleTimeout, timeout))
		resp.Body = io.NopCloser(a.responseBody.Peek())
	}
	return resp
}
