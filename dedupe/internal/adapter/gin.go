package adapter

import (
	"net/http"
	"time"
)

// A GinWriter is gin's ResponseWriter. gin's handlers take their writer from their context, so they
// bypass the response buffer if an adapter does not replace it, or if Engine.HandleContext resets it.
type GinWriter interface {
	http.ResponseWriter
	Written() bool
	WriteHeaderNow()
}

// invalidLengthHeader is not in canonical form, so a handler's Content-Length does not replace it.
const invalidLengthHeader = "content-length"

// DetectBypass calls run, and reports whether it started a response on w. It corrupts that response,
// because the transaction rolls back and the client must not receive a success. An HTTP/1 client or proxy
// must discard a response with a non-numeric Content-Length (RFC 9112, section 6.3), even a flushed one.
func DetectBypass(w GinWriter, run func()) (isBypassed bool) {
	if w.Written() {
		run()
		return false
	}
	// nginx 1.22 uses the last value, and then detects a truncated body.
	w.Header()[invalidLengthHeader] = []string{"invalid: the handler bypassed the dedupe middleware", "999999999999999"}
	defer func() {
		if w.Written() {
			_ = http.NewResponseController(w).SetWriteDeadline(time.Unix(0, 1)) // aborts the connection, if w supports it
		} else {
			delete(w.Header(), invalidLengthHeader)
		}
	}()
	run()
	return w.Written()
}
