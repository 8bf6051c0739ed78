package transport

import (
	"cmp"
	"context"
	"net/http"
	"net/url"

	"github.com/idemhttp/idem/classify"
	"github.com/idemhttp/idem/internal/failover"
	"github.com/idemhttp/idem/internal/origin"
	"github.com/idemhttp/idem/internal/resume"
)

// A deliveredResponse is the state of a call whose caller has the response.
type deliveredResponse struct {
	// context and request become Response.Request, which leads from the response back to the call.
	context responseContext
	request http.Request
	url     *url.URL // of request, which the caller could replace

	reader resume.Reader
	// latest is the attempt whose body is being read.
	latest *attempt
	// hasMixedBackends says that origins with different data have supplied parts of the body.
	hasMixedBackends bool
}

// deliver returns the response of a to the caller. The call ends when the response body does.
func (c *call) deliver(a *attempt) *http.Response {
	resp := a.result.Response
	c.cookies.deliver(a)
	c.linkResponse(resp)
	c.target.sentURL = a.reportedRequest.URL
	c.target.makeLocationRelative(resp)
	if a.responseBody == nil {
		a.OnResponseEnd()
		c.end("", nil)
		return resp
	}

	opts, first := c.resumeOptions(a), resume.Part{Response: resp, Body: a.responseBody}
	if opts.IsResumable && c.body.IsExpensiveToRetain() {
		opts.IsResumable = !first.Prefetch() // a body that has arrived whole needs no resume
	}
	opts.IsResumable = opts.IsResumable && c.body.Retain()
	if !opts.IsResumable {
		c.body.Release()
	}
	c.runDoneHooksAtContextEnd()
	c.response.latest = a
	c.response.reader.Init(c.ctx, bodySource{c}, first, opts)
	resp.Body = &c.response.reader
	return resp
}

// resumeOptions says what may be done if the response body of a fails.
func (c *call) resumeOptions(a *attempt) resume.Options {
	resp := a.result.Response
	// The server would run an unkeyed write again, so none of its first response could be kept.
	isUnkeyedWrite := !c.op.IsRead() && a.params.API == nil
	hasSucceeded := a.classification.Effect == classify.Succeeded && resp.StatusCode < 300 && a.upload.Err() == nil
	_, hasAttemptTimeout := c.settings.attemptTimeout()
	group := c.settings.operation.Groups[origin.Of(a.reportedRequest.URL)]
	return resume.Options{
		IsSingleBackend: group == nil || group.Relation == failover.Replicas,
		IsResumable:     hasSucceeded && a.params.IsRepeatable && c.settings.maxAttempts() > 1 && (!isUnkeyedWrite || resp.ContentLength < 0),
		IsStream:        isUnkeyedWrite || resume.IsEventStream(resp),
		IsWrite:         !c.op.IsRead(),
		DisableRange:    cmp.Or(a.req.Method, http.MethodGet) != http.MethodGet,
		WasRedirected:   c.followsPlainRead(),
		IdleTimeout:     c.settings.IdleTimeout,
		IsTimeoutExact:  hasAttemptTimeout,
	}
}

// A responseContext is the caller's context, with the call as a value.
type responseContext struct {
	context.Context
	call *call
}

type callKey struct{}

func (c *responseContext) Value(key any) any {
	if key == (callKey{}) {
		return c.call
	}
	return c.Context.Value(key)
}

// linkResponse sets resp.Request to the request that was sent, with the caller's body and a context
// that leads to c and does not end with the response body.
func (c *call) linkResponse(resp *http.Response) {
	r, original := &c.response, c.target.request
	r.context = responseContext{original.Context(), c}
	r.request = *resp.Request.WithContext(&r.context)
	r.request.Body, r.request.GetBody, r.request.Pattern = original.Body, original.GetBody, original.Pattern
	resp.Request, r.url = &r.request, r.request.URL
}

// findCall returns the call that resp, which may be nil, came from, or nil.
func findCall(resp *http.Response) *call {
	if resp == nil || resp.Request == nil {
		return nil
	}
	c, _ := resp.Request.Context().Value(callKey{}).(*call)
	return c
}
