// Package idemtest provides fault injection for testing code that retries HTTP requests.
//
// [Script] and [Random] inject faults around any handler or transport. [API] is a server that honors
// idempotency keys and counts applied writes. [InMemory] connects a client to a handler without a
// socket, so that a test can use the fake clock of testing/synctest. [Check] tests whether your own
// handler honors keys.
package idemtest

import (
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"
	"time"
)

// A Fault is the failure injected into one request. The zero Fault injects none.
type Fault struct {
	kind        faultKind
	skipHandler bool // the request does not reach the wrapped handler or transport
	status      int
	header      http.Header
	byteLimit   int64
	delay       time.Duration
}

type faultKind uint8

const (
	faultNone faultKind = iota
	faultRefuseConnection
	faultDropConnection
	faultStatus
	faultStallResponse
	faultTruncateBody
	faultStallBody
	faultTruncateUpload
	faultRejectUpload
)

// Pass forwards a request without a fault.
func Pass() Fault { return Fault{} }

// Refuse fails a request with ECONNREFUSED before it is sent. In [Faults.Handler] the request was
// already sent, so Refuse is equivalent to [LoseRequest].
func Refuse() Fault { return Fault{kind: faultRefuseConnection, skipHandler: true} }

// LoseRequest closes the connection after the request is sent. The handler is not called.
func LoseRequest() Fault { return Fault{kind: faultDropConnection, skipHandler: true} }

// LoseReply calls the handler, then closes the connection without sending the response.
func LoseReply() Fault { return Fault{kind: faultDropConnection} }

// Stall calls the handler, then delays the response for d or until the request is canceled.
func Stall(d time.Duration) Fault { return Fault{kind: faultStallResponse, delay: d} }

// CutUpload closes the connection after n bytes of the request body, or at the end of a shorter body.
// The handler is not called.
func CutUpload(n int64) Fault {
	return Fault{kind: faultTruncateUpload, skipHandler: true, byteLimit: n}
}

// StallUpload reads n bytes of the request body, waits for d, and then closes the connection. The
// handler is not called.
func StallUpload(n int64, d time.Duration) Fault {
	return Fault{kind: faultTruncateUpload, skipHandler: true, byteLimit: n, delay: d}
}

// RefuseUpload responds with status code before reading the request body, as S3 does for an invalid
// signature. The handler is not called.
func RefuseUpload(code int) Fault {
	return Fault{kind: faultRejectUpload, skipHandler: true, status: code}
}

// CutBody closes the connection after n bytes of the response body. A body of at most n bytes is not
// truncated.
func CutBody(n int64) Fault { return Fault{kind: faultTruncateBody, byteLimit: n} }

// StallBody blocks after n bytes of the response body, until the request is canceled. A body of at
// most n bytes is not affected.
func StallBody(n int64) Fault { return Fault{kind: faultStallBody, byteLimit: n} }

// Status responds with status code, and http.StatusText(code) as the body. The handler is not called.
func Status(code int) Fault { return Fault{kind: faultStatus, skipHandler: true, status: code} }

// StatusAfterEffect calls the handler, then replaces its response with status code, as a gateway does
// after an upstream timeout.
func StatusAfterEffect(code int) Fault { return Fault{kind: faultStatus, status: code} }

// WithHeader returns a copy of f that adds a header to the response of [Status], [StatusAfterEffect]
// or [RefuseUpload].
func (f Fault) WithHeader(name, value string) Fault {
	f.header = f.header.Clone()
	if f.header == nil {
		f.header = http.Header{}
	}
	f.header.Add(name, value)
	return f
}

// Faults selects a [Fault] for each request. It is safe for concurrent use.
type Faults struct {
	mu           sync.Mutex
	requestCount int
	selectFault  func(requestIndex int) Fault
}

// Script injects faults in order, one per request, and forwards all later requests unchanged.
func Script(faults ...Fault) *Faults {
	faults = slices.Clone(faults)
	return &Faults{selectFault: func(requestIndex int) Fault {
		if requestIndex < len(faults) {
			return faults[requestIndex]
		}
		return Pass()
	}}
}

// Random injects a randomly selected element of faults into each request with probability rate. The
// sequence is deterministic for a given seed. It panics if faults is empty or rate is not between 0
// and 1.
func Random(seed uint64, rate float64, faults ...Fault) *Faults {
	if len(faults) == 0 || !(rate >= 0 && rate <= 1) {
		panic("idemtest: Random requires at least one fault and a rate between 0 and 1")
	}
	faults = slices.Clone(faults)
	random := rand.New(rand.NewPCG(seed, 0))
	return &Faults{selectFault: func(int) Fault {
		if random.Float64() < rate {
			return faults[random.IntN(len(faults))]
		}
		return Pass()
	}}
}

// Always injects fault into every request.
func Always(fault Fault) *Faults { return Random(0, 1, fault) }

// Requests returns the number of requests received.
func (f *Faults) Requests() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.requestCount
}

func (f *Faults) nextFault() Fault {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.requestCount++
	return f.selectFault(f.requestCount - 1)
}

// readPartialUpload discards up to f.byteLimit bytes of r.Body, then waits for f.delay.
func (f Fault) readPartialUpload(r *http.Request) {
	if r.Body != nil {
		_, _ = io.CopyN(io.Discard, r.Body, f.byteLimit)
	}
	f.waitForDelay(r)
}

// waitForDelay blocks for f.delay. It returns false if r is canceled first.
func (f Fault) waitForDelay(r *http.Request) bool {
	select {
	case <-time.After(f.delay):
		return true
	case <-r.Context().Done():
		return false
	}
}
