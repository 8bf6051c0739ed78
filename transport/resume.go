package transport

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"time"

	"github.com/idemhttp/idem/classify"
	"github.com/idemhttp/idem/internal/failover"
	"github.com/idemhttp/idem/internal/operation"
	"github.com/idemhttp/idem/internal/origin"
	"github.com/idemhttp/idem/internal/resume"
	"github.com/idemhttp/idem/internal/roundtrip"
)

var errOtherServer = errors.New("the request now leads to another server")

// A bodySource is a call as the resume.Source of its response body.
type bodySource struct{ *call }

// Fetch runs the retry loop again, for the rest of a body that has failed.
func (c bodySource) Fetch(ctx context.Context, req resume.Request) (resume.Part, error) {
	if req.HasProgressed {
		c.retries = retryState{} // a read that has got further starts with fresh limits
	}
	previousURL := c.response.latest.reportedRequest.URL
	last, d := c.decideResume(ctx, req.Cause)
	if !d.shouldRetry {
		return resume.Part{}, buildResult(ctx, last, d.stopErr).err
	}

	hops := c.listHopsToRepeat(req.UseOriginalURL)
	next, location := d.next, hops[0].request.URL
	for i, hop := range hops {
		isFinalHop := i == len(hops)-1
		to, err := hop.cloneForResume(location)
		if err != nil {
			return resume.Part{}, err
		}
		if isFinalHop && req.Range != "" {
			replaceHeader(to.request.Header, "Range", req.Range)
			replaceHeader(to.request.Header, "If-Range", req.IfRange)
		}
		c.enableFailover(to, previousURL, !req.IsComparable || c.settings.operation.NeedsOneBackend)
		result := c.run(ctx, to, next, last)
		if result.err != nil {
			return resume.Part{}, result.err
		}
		c.response.latest, location = result.last, parseLocation(to.request, result.last.result.Response)
		if isFinalHop || location == nil {
			break
		}
		result.last.discard()
		next, last = plan{}, nil
	}
	return c.newPart(previousURL)
}

// decideResume treats the failure of the response body as the result of an attempt, which it returns.
func (c *call) decideResume(ctx context.Context, cause error) (*attempt, retryDecision) {
	latest := c.response.latest
	failed := latest.cloneWithError(cause)
	_, failed.result.Failure.HasTimedOut = cause.(roundtrip.TimeoutError) //nolint:errorlint // a wrapped one is another call's
	failed.classification = c.applyRules(failed, classify.BodyError(cause), c.op.State())
	d := c.decideRetry(ctx, failed)
	c.notifyObservers(failed, &d)
	if d.next.stalled != nil {
		d.next.stalled = &latest.exchange
	}
	return failed, d
}

// followsPlainRead reports whether a read without a body was redirected to c.
func (c *call) followsPlainRead() bool {
	return c.previous != nil && classify.IsSafe(c.previous.target.request.Method) && !roundtrip.HasBody(c.previous.target.request)
}

// listHopsToRepeat returns the target of c, preceded with useOriginalURL by those of the reads that led to it.
func (c *call) listHopsToRepeat(useOriginalURL bool) []*target {
	hops := []*target{&c.target}
	for hop := c; useOriginalURL && hop.followsPlainRead(); hop = hop.previous {
		hops = slices.Insert(hops, 0, &hop.previous.target)
	}
	return hops
}

// cloneForResume returns a target that repeats the request of t at u. It fails if u is on another server
// outside the group, which neither the caller's credentials nor its CheckRedirect have approved.
func (t *target) cloneForResume(u *url.URL) (*target, error) {
	if !isSameServer(t.request.URL, u) && t.selector.CandidateAt(u) == nil {
		return nil, errOtherServer
	}
	req, clone := new(http.Request), new(target)
	t.copyRequest(req, true)
	req.URL, req.Host = u, t.request.Host
	clone.init(req, t.isCrossOrigin)
	if t.selectedURL == t.request.URL {
		clone.sentURL, clone.route = t.sentURL, t.route // the hooks will send it there again
	}
	return clone, nil
}

func replaceHeader(h http.Header, name, value string) {
	operation.RemoveHeader(h, name)
	h.Set(name, value)
}

// newPart returns the latest response, which follows one from previousURL.
func (c *call) newPart(previousURL *url.URL) (resume.Part, error) {
	r := &c.response
	a, body := r.latest, r.latest.responseBody
	relation := c.settings.operation.Groups.Between(origin.Of(previousURL), origin.Of(a.reportedRequest.URL))
	r.hasMixedBackends = r.hasMixedBackends || relation != failover.Replicas
	if r.hasMixedBackends && c.settings.operation.NeedsOneBackend {
		a.discard()
		return resume.Part{}, errOtherServer
	}
	if body == nil {
		a.discard()
	}
	return resume.Part{Response: a.result.Response, Body: body, IsFromOtherBackend: r.hasMixedBackends}, nil
}

func (c bodySource) Timeout() time.Duration { return c.bodyTimeout() }

func (c bodySource) WrapError(err error) error {
	c.stopClock(c.bodyFailureReason())
	return &Error{Report: c.buildReport(), Err: fmt.Errorf("reading the response body: %w", err)}
}

func (c bodySource) End(completed *http.Response, err error) {
	if completed != nil && completed.StatusCode == http.StatusOK && classify.HasGRPCStatusOK(completed.Trailer) {
		c.op.RecordTrailerSuccess()
	}
	if completed == nil && err == nil {
		err = contextError(c.ctx) // which the Done hooks also get if ctx ends first
	}
	if err != nil {
		c.end(c.bodyFailureReason(), err)
	} else {
		c.end("", nil)
	}
}

func (c *call) bodyFailureReason() classify.Reason {
	if c.ctx.Err() != nil {
		return classify.ReasonCallEnded
	}
	return classify.ReasonBodyFailed
}
