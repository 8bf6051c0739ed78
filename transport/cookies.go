package transport

import (
	"cmp"
	"net/http"
	"net/url"
	"strings"

	"github.com/idemhttp/idem/internal/failover"
	"github.com/idemhttp/idem/internal/origin"
)

// A cookieLog holds the cookies that a call's responses have set. http.Client sees only the last
// response, and stores its cookies under the URL that the caller named, so that response must
// carry the cookies which are valid for that URL, and no others. The zero value is empty.
type cookieLog struct {
	entries []cookieEntry
}

type cookieEntry struct {
	attemptNumber int
	cookie        *http.Cookie
}

// cookieURL returns the URL under which http.Client looks up and stores the cookies of req.
func cookieURL(req *http.Request) *url.URL {
	u := *req.URL
	u.Host = cmp.Or(req.Host, u.Host)
	return &u
}

// sharesCookies reports whether a went to the server of the caller's request, or to a replica.
func sharesCookies(a *attempt) bool {
	callerRequest := a.call.target.request
	switch a.call.settings.operation.Groups.Between(origin.Of(callerRequest.URL), origin.Of(a.req.URL)) {
	case failover.Replicas:
		return true
	case failover.Fallbacks:
		return false
	default: // a hook has moved it
		return strings.EqualFold(cookieURL(callerRequest).Host, cookieURL(&a.req).Host)
	}
}

// record keeps the cookies of a's response that are valid for the caller's request: all of them
// from its own server, and from another those whose Domain attribute is a parent of that one.
func (l *cookieLog) record(a *attempt) {
	resp := a.result.Response
	if len(resp.Header["Set-Cookie"]) == 0 {
		return
	}
	isShared, host := sharesCookies(a), strings.ToLower(a.req.URL.Hostname())
	for _, cookie := range resp.Cookies() {
		domain := "." + strings.TrimPrefix(strings.ToLower(cookie.Domain), ".")
		if isShared || cookie.Domain != "" && strings.HasSuffix("."+host, domain) {
			l.entries = append(l.entries, cookieEntry{a.number, cookie})
		}
	}
}

// deliver sets the Set-Cookie header of last, the attempt whose response the caller gets.
func (l *cookieLog) deliver(last *attempt) {
	header := last.result.Response.Header
	if len(l.entries) == 0 && len(header["Set-Cookie"]) == 0 {
		return
	}
	isShared := sharesCookies(last)
	var lines []string
	for _, entry := range l.entries {
		if !isShared || entry.attemptNumber != last.number {
			lines = append(lines, entry.cookie.Raw)
		}
	}
	if isShared {
		lines = append(lines, header["Set-Cookie"]...) // with any that do not parse
	}
	header.Del("Set-Cookie")
	if len(lines) > 0 {
		header["Set-Cookie"] = lines
	}
}
