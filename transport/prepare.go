package transport

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/idemhttp/idem/classify"
	"github.com/idemhttp/idem/internal/roundtrip"
	"github.com/idemhttp/idem/internal/upstream"
)

// prepareAttempt returns an attempt at to that is ready to send under ctx. Its waits end with waitCtx.
func (c *call) prepareAttempt(ctx, waitCtx context.Context, to *target, p *plan) (*attempt, error) {
	if err := waitCtx.Err(); err != nil {
		return nil, err
	}
	a := &c.firstAttempt
	if a.call != nil {
		a = new(attempt)
	}
	a.call, a.ctx, a.target, a.number = c, ctx, to, c.op.AttemptCount()+1

	err := c.buildRequest(waitCtx, a, p)
	for errors.Is(err, upstream.ErrFailOver) {
		err = c.buildRequest(waitCtx, a, p)
	}
	if err != nil {
		return nil, err
	}
	if err := c.addToken(waitCtx, a); err != nil {
		return nil, err
	}
	a.params, err = c.op.Admit(&a.req, a.token != nil)
	if err != nil {
		return nil, err
	}
	if !p.isHedge() {
		c.body.ResetProgress()
	}
	a.upload, err = c.body.Attach(waitCtx, &a.req)
	if err != nil {
		c.op.Withdraw()
		return nil, fmt.Errorf("%w: %w", classify.ReasonNotReplayable, err)
	}

	c.prepareExchange(a, p)
	a.traceHooks = c.settings.Hooks.runSend(&a.req)
	c.op.RecordSend(&a.params, a.exchange.StartTime())
	if a.candidate != nil {
		a.candidate.RecordSend()
		a.permit.RecordGroupSend()
	}
	return a, nil
}

// buildRequest chooses the origin of a, waits for its permit, and runs the BeforeAttempt hooks.
func (c *call) buildRequest(ctx context.Context, a *attempt, p *plan) error {
	p.isProbe = c.chooseOrigin(a.target)
	if len(c.settings.Hooks.BeforeAttempt) > 0 {
		return c.buildRequestWithHooks(ctx, a, p)
	}
	// A plain read can share the caller's header: net/http only reads it, and is done before the call returns.
	sharesHeader := c.op.IsRead() && !p.isHedge() && roundtrip.IsPlainTransport(c.base) &&
		len(c.transport.tokens) == 0 && len(c.settings.Hooks.Send) == 0
	a.target.copyRequest(&a.req, !sharesHeader)
	return c.acquirePermit(ctx, a, p)
}

// maxHookAge is the wait after which hooks run again, since a signature may have expired.
const maxHookAge = time.Second

// buildRequestWithHooks runs the hooks as late as it can. Only they can determine the route, so a first
// attempt, or a retry that they move to another origin, gets its permit after them.
func (c *call) buildRequestWithHooks(ctx context.Context, a *attempt, p *plan) error {
	isRetry := p.kind != upstream.FirstAttempt
	if isRetry {
		if err := c.acquirePermit(ctx, a, p); err != nil {
			return err
		}
	}
	hasMoved, err := c.runBeforeAttempt(ctx, a)
	if err != nil || isRetry && !hasMoved {
		return err
	}
	if err := c.acquirePermit(ctx, a, p); err != nil || a.permit.Waited <= maxHookAge {
		return err
	}
	_, err = c.runBeforeAttempt(ctx, a)
	return err
}

// runBeforeAttempt builds the request of a and passes it to the hooks, with its idempotency key. It
// reports whether they have moved it to another origin.
func (c *call) runBeforeAttempt(ctx context.Context, a *attempt) (hasMoved bool, err error) {
	a.target.copyRequest(&a.req, true)
	keyHeader := c.op.SetKeyForHooks(&a.req)
	hookErr := c.settings.Hooks.runBeforeAttempt(newHookContext(ctx, a.number), &a.req, &c.body, a.target.isCrossOrigin)
	keyErr := c.op.CheckKeyAfterHooks(&a.req, keyHeader)
	if hookErr != nil {
		return false, fmt.Errorf("before attempt %d: %w", a.number, hookErr)
	}
	if keyErr != nil {
		return false, keyErr
	}
	return a.target.updateRoute(&a.req), nil
}

func (c *call) prepareExchange(a *attempt, p *plan) {
	opts := roundtrip.Options{Base: c.base, Health: a.permit.Connections(), IsRepeatable: a.params.IsRepeatable, Stalled: p.stalled}
	if a.upload != nil {
		opts.Upload = a.upload
	}
	if api := a.params.API; api != nil && api.PerCredential {
		opts.CheckAuthorization = c.op.CheckAuthorization
	}
	a.reportedRequest, a.candidate = a.target.requestWithURL(a.req.URL), a.target.selector.CandidateAt(a.req.URL)
	a.req.Pattern = attemptMarker
	a.sendContext.Context, a.sendContext.number, a.sendContext.req = a.ctx, a.number, &a.req
	a.exchange.Prepare(&a.sendContext, &a.req, opts)
}
