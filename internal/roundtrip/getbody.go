package roundtrip

import (
	"fmt"
	"io"
	"net/http"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
)

var errAlreadyWritten = fmt.Errorf("%w; GetBody fails once a write that is not repeatable has been sent", errLostConnection)

// limitGetBody lets a wrapper call req.GetBody, for example to sign, only until req is written. Later calls are
// for a resend. A request that the wrapper makes first, such as for a nonce, reads none of the body.
//
// The trace shows nothing if a wrapper has dropped the request's context, so the stack is checked too.
func limitGetBody(req *http.Request, t *trace) {
	usage, getBody := new(bodyUsage), req.GetBody
	req.Body = trackedBody{req.Body, usage}
	req.GetBody = func() (io.ReadCloser, error) {
		callers := listCallers()
		isResend := usage.wasSent.Load() || usage.wasRead.Load() && t.hasWritten() || slices.ContainsFunc(callers, isTransportMethod)
		// An http.Client in a wrapper calls GetBody only to follow a redirect, as the outer one would.
		if isResend && callers[0] != "net/http.(*Client).do" {
			return nil, errAlreadyWritten
		}
		body, err := getBody()
		if err != nil {
			return nil, err
		}
		return trackedBody{body, usage}, nil
	}
}

// listCallers returns the names of the functions that have called its caller, from the innermost.
func listCallers() (names []string) {
	var programCounters [32]uintptr
	frames := runtime.CallersFrames(programCounters[:runtime.Callers(3, programCounters[:])])
	for hasMore := true; hasMore; {
		var frame runtime.Frame
		frame, hasMore = frames.Next()
		names = append(names, frame.Function)
	}
	return names
}

// isTransportMethod matches the HTTP/1 and HTTP/2 transports, which call GetBody only to resend.
func isTransportMethod(name string) bool {
	return strings.HasPrefix(name, "net/http.(*Transport).") || strings.Contains(name, "/http2.(*Transport).")
}

// isRequestWriter matches the functions with which those transports write a request.
func isRequestWriter(name string) bool {
	return name == "net/http.(*persistConn).writeLoop" || strings.Contains(name, "/http2.(*clientStream).")
}

// A bodyUsage says whether any copy of a request body was read, and whether by a transport of net/http.
type bodyUsage struct{ wasRead, wasSent atomic.Bool }

// A trackedBody records the usage of a request body.
type trackedBody struct {
	io.ReadCloser
	usage *bodyUsage
}

func (b trackedBody) Read(p []byte) (int, error) {
	b.usage.wasRead.Store(true)
	if !b.usage.wasSent.Load() && slices.ContainsFunc(listCallers(), isRequestWriter) {
		b.usage.wasSent.Store(true)
	}
	return b.ReadCloser.Read(p)
}
