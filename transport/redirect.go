package transport

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"github.com/idemhttp/idem/classify"
	"github.com/idemhttp/idem/internal/origin"
)

// http.Client follows redirects, and gives the transport each hop as a new request. Its Response field
// leads back to the previous call, so that all hops share one operation.

// continueRedirect initializes c as the hop for req, to which c.previous was redirected.
func (c *call) continueRedirect(req *http.Request) {
	from := &c.previous.target
	c.op.Init(req, &c.previous.op, &c.settings.operation)
	c.target.init(req, from.isCrossOrigin || !isSameServer(from.request.URL, req.URL) && !isSameServer(from.sentURL, req.URL))
	c.inheritReport()

	location, err := url.Parse(req.Response.Header.Get("Location"))
	switch {
	case err == nil && location.Host == "":
		// http.Client resolves a relative Location against the named origin, not the one that responded.
		c.enableFailover(&c.target, from.sentURL, !c.op.State().IsRead)
	case req.URL.RequestURI() != from.request.URL.RequestURI() || from.selector.CandidateAt(req.URL) == nil:
		c.enableFailover(&c.target, req.URL, false)
	case c.op.MaySendTo(req.URL):
		// The group has chosen one of its own for this request, so try that one whatever its health.
		c.enableFailover(&c.target, req.URL, false)
		c.target.selector.MarkLeader()
	}
}

// isRedirect reports whether http.Client follows a response with this status.
func isRedirect(status int) bool {
	switch status {
	case http.StatusMovedPermanently, http.StatusFound, http.StatusSeeOther, http.StatusTemporaryRedirect, http.StatusPermanentRedirect:
		return true
	}
	return false
}

// parseLocation returns the URL to which resp redirects req. It returns nil if there is none, or it is invalid.
func parseLocation(req *http.Request, resp *http.Response) *url.URL {
	location := resp.Header.Get("Location")
	if resp.StatusCode/100 != 3 || location == "" {
		return nil
	}
	u, _ := req.URL.Parse(location)
	return u
}

// checkLocation returns an error if resp redirects req to an invalid URL. http.Client would fail
// too, but without the report. A request with a RequestURI is a proxy's, which follows no redirect.
func checkLocation(req *http.Request, resp *http.Response) error {
	if !isRedirect(resp.StatusCode) || req.RequestURI != "" {
		return nil
	}
	if _, err := req.URL.Parse(resp.Header.Get("Location")); err != nil {
		return fmt.Errorf("invalid Location header in a %d response: %w", resp.StatusCode, errors.Unwrap(err)) // without the URL's query
	}
	return nil
}

// repeatRedirect ends the call unsent with a 307 to location, as a cached redirect would. The
// http.Client then applies its own rules for credentials and CheckRedirect.
func (c *call) repeatRedirect(location *url.URL) *http.Response {
	resp := &http.Response{
		Status: "307 Temporary Redirect", StatusCode: http.StatusTemporaryRedirect, Proto: "HTTP/1.1", ProtoMajor: 1, ProtoMinor: 1,
		Header: http.Header{"Location": {location.String()}}, Body: http.NoBody, Request: c.target.request,
	}
	c.linkResponse(resp)
	c.recordFinalAttempt(callResult{reason: classify.ReasonRedirect})
	c.end("", nil)
	return resp
}

// rejectRedirectToFailedOrigin turns the response of a into an error if it redirects to an origin of
// its group at which the call has failed, as a follower does until a new leader is elected. Following
// such redirects would exhaust http.Client's limit of 10 without any backoff.
func (a *attempt) rejectRedirectToFailedOrigin() (wasRejected bool) {
	if a.candidate == nil {
		return false
	}
	location := parseLocation(a.reportedRequest, a.result.Response)
	if location == nil || location.RequestURI() != a.req.URL.RequestURI() || !a.candidate.RedirectsToFailed(location) {
		return false
	}
	a.discard()
	a.result.Response, a.result.Err = nil, fmt.Errorf("%s redirects to %s, which has failed", a.req.URL.Host, location.Host)
	return true
}

// makeLocationRelative rewrites a redirect within an origin to which t has failed over. http.Client
// would otherwise see another host, and drop the Authorization header.
func (t *target) makeLocationRelative(resp *http.Response) {
	if resp.StatusCode/100 != 3 || t.selector.CandidateAt(t.sentURL) == t.selector.CandidateAt(t.request.URL) {
		return
	}
	location, err := url.Parse(resp.Header.Get("Location"))
	if err == nil && origin.Of(location) == origin.Of(t.sentURL) && location.User == nil && !strings.HasPrefix(location.Path, "//") {
		location.Scheme, location.Host, location.Path = "", "", cmp.Or(location.Path, "/")
		resp.Header.Set("Location", location.String())
	}
}
