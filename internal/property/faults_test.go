package property_test

import (
	"fmt"
	"net/http"
	"time"

	"github.com/idemhttp/idem/idemtest"
)

// A fault is what happens to one request, at whichever host receives it. The zero value is no fault.
type fault struct {
	name string

	injected           idemtest.Fault
	redirect           redirect
	workDuration       time.Duration // before a write takes effect
	revokesTokens      bool
	hasConcurrentWrite bool // another writer changes the document first
}

var loseResponse = fault{name: "LoseReply", injected: idemtest.LoseReply()}

func (f fault) String() string { return f.name }

// A redirect with status 0 is none.
type redirect struct {
	status        int
	target        redirectTarget
	changesPath   bool
	isAfterEffect bool
}

type redirectTarget string

const (
	relativeURL redirectTarget = "relative"
	sameOrigin  redirectTarget = "sameOrigin"
	peerOrigin  redirectTarget = "peer"      // between primary and secondary
	otherOrigin redirectTarget = "unrelated" // to external, or from there to primary
)

func (r redirect) preservesMethod() bool {
	return r.status == http.StatusTemporaryRedirect || r.status == http.StatusPermanentRedirect
}

func (r redirect) redirectsWriteToOtherStore(servers *serverConfig) bool {
	return r.preservesMethod() && (r.target == otherOrigin || r.target == peerOrigin && servers.Group != replicas)
}

func (r redirect) buildLocation(servers *serverConfig, req *http.Request) string {
	host, path := req.Host, req.URL.Path
	if r.changesPath {
		path += "/moved"
	}
	switch r.target {
	case relativeURL:
		return path
	case peerOrigin:
		host = map[string]string{primary: secondary, secondary: primary, external: external}[host]
	case otherOrigin:
		host = map[string]string{primary: external, secondary: external, external: primary}[host]
	case sameOrigin:
	}
	return servers.originOf(host) + path
}

func (g generator) drawFault() fault {
	switch n := g.IntN(20); {
	case n < 7:
		return g.drawRedirect()
	case n < 10:
		duration := g.pick(500*time.Millisecond, 5*time.Second, 100*time.Second)
		return g.pick(
			fault{name: fmt.Sprintf("SlowWork(%v)", duration), workDuration: duration},
			fault{name: "RevokeTokens", revokesTokens: true},
			fault{name: "ConcurrentWrite", hasConcurrentWrite: true},
			fault{name: "Pass"},
		)
	default:
		return g.drawInjectedFault()
	}
}

func (g generator) drawRedirect() fault {
	r := redirect{
		status:      g.pick(301, 302, 303, 307, 307, 307, 308),
		target:      g.pick(relativeURL, sameOrigin, peerOrigin, peerOrigin, otherOrigin, otherOrigin),
		changesPath: g.oneIn(2),
	}
	// 301, 302 and 303 are sent either after the write is applied or by a gateway that did not forward it.
	r.isAfterEffect = !r.preservesMethod() && g.oneIn(2)
	name := "Redirect"
	if r.isAfterEffect {
		name = "RedirectAfterEffect"
	}
	return fault{name: fmt.Sprintf("%s(%d,%s)", name, r.status, r.target), redirect: r}
}

func (g generator) drawInjectedFault() fault {
	return g.pick(
		loseResponse, loseResponse,
		fault{name: "LoseRequest", injected: idemtest.LoseRequest()},
		fault{name: "Status(429)", injected: idemtest.Status(429).WithHeader("Retry-After", "2")},
		newFault("Status", idemtest.Status, 503),
		newFault("Status", idemtest.Status, g.pick(400, 404, 421, 503)),
		newFault("StatusAfterEffect", idemtest.StatusAfterEffect, g.pick(502, 502, 408, 499)),
		newFault("Stall", idemtest.Stall, g.pick(45*time.Second, 200*time.Second)),
		newFault("CutUpload", idemtest.CutUpload, g.Int64N(6000)),
		newFault("StallUpload", func(n int64) idemtest.Fault { return idemtest.StallUpload(n, 45*time.Second) }, g.Int64N(6000)),
		newFault("RefuseUpload", idemtest.RefuseUpload, g.pick(403, 429, 503)),
		newFault("CutBody", idemtest.CutBody, g.pick(g.Int64N(20), g.Int64N(3000), g.Int64N(90_000))),
		newFault("StallBody", idemtest.StallBody, g.pick(g.Int64N(20), g.Int64N(3000))),
	)
}

func newFault[T int | int64 | time.Duration](name string, construct func(T) idemtest.Fault, argument T) fault {
	return fault{name: fmt.Sprintf("%s(%v)", name, argument), injected: construct(argument)}
}
