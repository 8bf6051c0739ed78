package transport

import (
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/idemhttp/idem/internal/failover"
	"github.com/idemhttp/idem/internal/origin"
	"github.com/idemhttp/idem/internal/upstream"
)

// A target is a request, and where its attempts go: to the URL that it names, or to where failover and
// hooks send them.
type target struct {
	request *http.Request
	// isCrossOrigin says that a redirect has left the server that the caller named.
	isCrossOrigin bool

	selector    *failover.Selector // nil unless the request names an origin of a group
	selectedURL *url.URL           // chosen by selector, before any hook
	sentURL     *url.URL           // as the hooks last left it, and finally that of the response
	route       upstream.Route     // of sentURL
}

func (t *target) init(req *http.Request, isCrossOrigin bool) {
	*t = target{request: req, isCrossOrigin: isCrossOrigin, selectedURL: req.URL, sentURL: req.URL, route: upstream.RouteOf(req)}
}

// enableFailover lets to use the group of the origin that it names, if there is one. The other
// parameters are those of [failover.Selector.Prefer].
func (c *call) enableFailover(to *target, preferred *url.URL, needsSameData bool) {
	if groups := c.settings.operation.Groups; groups != nil {
		to.selector = groups.NewSelector(to.request.URL, c.transport.table, c.op.MaySendTo)
		to.selector.Prefer(preferred, needsSameData)
	}
}

// chooseOrigin selects the origin for the next attempt at to, and reports whether that attempt is a probe.
func (c *call) chooseOrigin(to *target) (isProbe bool) {
	if to.selector == nil {
		return false
	}
	u, isProbe := to.selector.Next(c.settings.maxAttempts() > 1 && c.op.CanFailOverIfIndeterminate(to.selector.Relation()))
	if u != to.selectedURL {
		to.selectedURL = u
		var req http.Request
		to.copyRequest(&req, false)
		to.updateRoute(&req)
	}
	return isProbe
}

// copyRequest makes req a copy of the request, for the selected origin. With ownsHeader, its header
// may be changed.
func (t *target) copyRequest(req *http.Request, ownsHeader bool) {
	*req = *t.request
	req.URL = t.selectedURL
	if req.URL != t.request.URL && strings.EqualFold(req.Host, t.request.URL.Host) {
		req.Host = "" // any other Host is the caller's choice, for all origins
	}
	if ownsHeader || req.Header == nil {
		req.Header = make(http.Header, len(t.request.Header)+1)
		for name, values := range t.request.Header {
			req.Header[name] = slices.Clip(values)
		}
	}
}

// updateRoute records that req is what will be sent, and reports whether its origin has changed.
func (t *target) updateRoute(req *http.Request) (hasMoved bool) {
	previous := t.route.Origin()
	t.route, t.sentURL = upstream.RouteOf(req), req.URL
	t.route.Resolve()
	return t.route.Origin() != previous
}

// requestWithURL returns the caller's request, with u as its URL.
func (t *target) requestWithURL(u *url.URL) *http.Request {
	if u == t.request.URL || *u == *t.request.URL {
		return t.request
	}
	req := new(*t.request)
	req.URL = u
	return req
}

func isSameServer(from, to *url.URL) bool { return origin.Of(from).IsSameServer(origin.Of(to)) }
