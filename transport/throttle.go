package transport

import (
	"cmp"
	"context"
	"net/http"
	"time"

	"github.com/idemhttp/idem/classify"
	"github.com/idemhttp/idem/internal/upstream"
)

// acquirePermit waits for the backoff of p, and then until the upstream table allows a.
func (c *call) acquirePermit(ctx context.Context, a *attempt, p *plan) (err error) {
	to := a.target
	if p.kind == upstream.FirstAttempt {
		var isHealthy bool
		a.permit, isHealthy = c.transport.table.TryAcquire(&to.route, c.settings.ThrottleKey)
		if isHealthy {
			return nil
		}
		c.retries.wasReached = c.retries.wasReached || a.permit.Connections().WasReached()
		p.plannedAt, p.maxWait = time.Time{}, c.remainingWait(ctx, failureWait)
		if !c.retries.wasReached {
			p.maxWait = min(p.maxWait, c.remainingWindow())
		}
	}
	p.advance()
	req := c.newUpstreamRequest(ctx, to, p)
	// Only a hook can have brought the call back to an origin whose Retry-After has not passed.
	if delay := to.selector.CandidateAt(to.sentURL).RemainingDelay(); delay > req.Delay {
		if delay > c.remainingWait(ctx, p.waitKind) {
			return classify.ReasonNoTime
		}
		req.Delay = delay
	}
	a.permit, err = c.transport.table.Acquire(ctx, &req)
	if !p.isHedge() { // a hedge waits while another attempt runs
		c.recordWait(p, &a.permit)
	}
	return err
}

// advance makes the durations of p count from now.
func (p *plan) advance() {
	now := time.Now()
	if !p.plannedAt.IsZero() {
		elapsed := now.Sub(p.plannedAt)
		p.delay, p.throttledDelay, p.maxWait = max(p.delay-elapsed, 0), max(p.throttledDelay-elapsed, 0), max(p.maxWait-elapsed, 0)
	}
	p.plannedAt = now
}

func (c *call) newUpstreamRequest(ctx context.Context, to *target, p *plan) upstream.Request {
	s, untilDeadline := c.settings, timeUntilDeadline(ctx)
	req := upstream.Request{
		Route: to.route, ThrottleKey: s.ThrottleKey, Kind: p.kind, Priority: max(c.retries.retryCount, 1),
		Delay: p.delay, IsServerDelay: p.isServerDelay || p.waitKind == rateLimitWait, ThrottledDelay: p.throttledDelay,
		MaxWait: p.maxWait, MaxLimiterWait: c.remainingWait(ctx, rateLimitWait),
		MaxProbeInterval: max(min(untilDeadline/10, s.maxProbeInterval()), 1),
		HeldBytes:        p.heldBytes + c.body.EstimateMemory() + requestHeaderSize(to.request),
		IsUnthrottled:    s.Unthrottled || s.maxAttempts() == 1 || p.kind == upstream.FirstAttempt && s.MaxWait < 0,
		IsFailFast:       s.FailFast,
	}
	attemptTimeout, _ := s.attemptTimeout()
	if timeout := min(untilDeadline, cmp.Or(attemptTimeout, unlimited)); timeout != unlimited {
		req.Timeout = max(timeout, 1)
	}
	// A probe has passed its breaker already, and after a redirect "not sent" would be false.
	if p.isProbe || p.kind == upstream.FirstAttempt && c.op.AttemptCount() > 0 {
		req.IsUnthrottled, req.IsFailFast = true, false
	}
	if to.selector != nil {
		req.ShouldFailOver = to.selector.ShouldFailOver
	}
	if p.kind == upstream.Retry && to.selector.CandidateAt(to.sentURL).IsUntried() {
		req.Kind = upstream.FreeRetry
	}
	if len(s.Hooks.Queue) > 0 {
		req.OnQueue = func() func() { return s.Hooks.runQueue(to.requestWithURL(to.sentURL)) }
	}
	return req
}

// recordWait charges the wait for permit to the call's limits.
func (c *call) recordWait(p *plan, permit *upstream.Permit) {
	s, ownWait := &c.retries, permit.Waited-permit.LimiterWaited
	c.addWaitTime(permit.Waited)
	s.waited[p.waitKind] += ownWait
	s.waited[rateLimitWait] += permit.LimiterWaited
	if permit.IsThrottled {
		s.backoff.RecordThrottled()
	}
	if p.waitKind == failureWait && permit.LimiterWaited == 0 {
		s.isExhausted = permit.IsLastChance
		if p.kind != upstream.FirstAttempt || !s.wasReached {
			s.windowSpent += ownWait
		}
	}
}

// headerEntryOverhead approximates the map entry and the slice of one header value.
const headerEntryOverhead = 80

// requestHeaderSize returns about how much memory the URL and the header of req take.
func requestHeaderSize(req *http.Request) int64 {
	u := req.URL
	return int64(len(u.Host)+len(u.Path)+len(u.RawPath)+len(u.RawQuery)+len(u.Opaque)+len(u.Fragment)) + headerSize(req.Header)
}

func headerSize(h http.Header) (size int64) {
	for name, values := range h {
		for _, value := range values {
			size += int64(len(name) + len(value) + headerEntryOverhead)
		}
	}
	return size
}
