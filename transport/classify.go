package transport

import (
	"errors"
	"fmt"
	"time"

	"github.com/idemhttp/idem/classify"
	"github.com/idemhttp/idem/internal/upstream"
)

// classifyAttempt sets the classification of a, which has its result.
func (c *call) classifyAttempt(a *attempt) {
	var cl classify.Classification
	if a.result.Response != nil {
		c.cookies.record(a)
		cl = c.classifyResponse(a)
	} else {
		cl = c.classifyError(a)
	}
	if len(c.settings.Hooks.Rules) > 0 {
		cl = c.applyRules(a, cl, c.op.StateAfter(cl.Effect))
	}
	a.classification = cl
	if cl.RetryAfter > 0 {
		c.retries.recordRetryAfter(cl.RetryAfter)
	}
}

func (c *call) classifyResponse(a *attempt) classify.Classification {
	resp, api := a.result.Response, a.params.API
	req := classify.Request{Header: a.req.Header, IsKeyed: api != nil}
	if resp.StatusCode >= 400 {
		req.MayHaveApplied = c.op.HistoryOfOthers().Outcome() != classify.NotApplied
	}
	if api != nil {
		req.Declines, req.ReplayHeader, req.RetryHeader, req.RetryOnlyIfAsked = api.Declines, api.ReplayHeader, api.RetryHeader, api.RetryOnlyIfAsked
	}
	cl := classify.Response(&req, resp)

	if a.result.IsIndirect && !c.op.IsRead() && (cl.Effect == classify.NoEffect || a.result.WasRedirected) {
		cl.Effect = classify.MaybeApplied // a wrapper's earlier send may have applied it
	}

	if a.token != nil && a.reportStatusToToken(cl.IsReplayed) {
		cl.IsRetryable, cl.Reason = true, classify.ReasonTokenRejected
	}
	if api != nil && api.Interpret != nil {
		cl = c.applyDecision(a, cl, decisionsByMeaning[api.Interpret(c.peekResponse(a))])
	}
	if cl.Reason == classify.ReasonRedirect && (c.op.IsRead() || cl.Effect == classify.NoEffect) && a.rejectRedirectToFailedOrigin() {
		return classify.Classification{Reason: classify.ReasonRedirect, Effect: classify.NoEffect, IsRetryable: true}
	}
	return cl
}

func (c *call) classifyError(a *attempt) classify.Classification {
	failure := a.result.Failure
	failure.ContextErr = a.ctx.Err()
	// An inner idem transport knows if it rejected the request unsent.
	_, isBaseIdem := c.base.(interface{ isTransport() })
	if inner, ok := errors.AsType[*Error](a.result.Err); ok && isBaseIdem && inner.Report.Attempts == 0 {
		failure.SendState = classify.Invalid
	}
	var retryAfter time.Duration
	if resp := a.result.ErrResponse; resp != nil {
		// That response may be to another request, so it says only whether and when to retry.
		req := classify.Request{IsKeyed: a.params.API != nil, MayHaveApplied: c.op.HistoryOfOthers().Outcome() != classify.NotApplied}
		inner := classify.Response(&req, resp)
		failure.IsPermanent, retryAfter = failure.IsPermanent || !inner.IsRetryable, inner.RetryAfter
	}
	cl := classify.Error(a.result.Err, failure)
	cl.RetryAfter = retryAfter
	if uploadErr := a.upload.Err(); uploadErr != nil && failure.ContextErr == nil {
		a.result.Err = uploadErr // net/http reports the caller's own error as a network error
		return classify.Classification{Reason: classify.ReasonNotReplayable, Effect: cl.Effect}
	}
	return cl
}

// recordAttempt reports the classification of a to the operation, the upstream table, the failover
// selector and the trace hooks.
func (c *call) recordAttempt(a *attempt) {
	cl := &a.classification
	c.op.RecordResult(cl.Effect, cl.IsReplayed)

	result := upstream.Result{Health: cl.Health, Latency: a.result.Latency, RetryAfter: cl.RetryAfter, Err: a.result.Err}
	switch {
	case cl.Health == classify.HealthOK && cl.IsRetryable:
		result.Health = classify.HealthUnknown // a response that is retried deposits no token
	case cl.Reason == classify.ReasonCallEnded:
		result.MayBeLongPoll = c.op.IsRead()
	case cl.Health == classify.HealthUnavailable && result.Err == nil:
		result.Err = fmt.Errorf("status %d", a.status())
	}
	a.permit.Record(result)
	if a.candidate != nil {
		a.candidate.RecordResult(hasFailed(result.Health), cl.RetryAfter)
	}
	for _, hook := range a.traceHooks {
		hook(a.describe(cl, c.op.State()))
	}
}

// hasFailed reports whether health is a reason to prefer another origin.
func hasFailed(health classify.Health) bool {
	return health != classify.HealthUnknown && health != classify.HealthOK
}
