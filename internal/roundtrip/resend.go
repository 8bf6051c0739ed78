package roundtrip

import (
	"maps"
	"net/http"
	"strings"

	"github.com/idemhttp/idem/classify"
)

// net/http resends some requests by itself. On HTTP/1 it resends a read, or anything with an
// idempotency key header, after a reused connection dies. On HTTP/2 it resends anything after GOAWAY or
// REFUSED_STREAM, although the latter may follow the write. idem must count and check every send, so
// disableResends removes what those resends need, and the trace stops the rest.

// IsKeyHeader reports whether name is one of the two headers that net/http treats as an idempotency key.
func IsKeyHeader(name string) bool {
	return hasName(name, "Idempotency-Key") || hasName(name, "X-Idempotency-Key")
}

func hasName(name, expected string) bool {
	return len(name) == len(expected) && strings.EqualFold(name, expected)
}

// disableResends changes the request so that net/http returns an error instead of resending it. It
// reports whether an attempted resend on HTTP/1 then proves that no byte was written.
func (e *Exchange) disableResends() (resendProvesUnsent bool) {
	req, isPlain := e.req, IsPlainTransport(e.opts.Base)
	if e.opts.IsRepeatable {
		if isPlain { // a wrapper may need GetBody, for example to sign
			req.GetBody = nil
		}
		return isPlain && !HasBody(req) && !classify.IsSafe(req.Method) && !hasKeyHeader(req.Header)
	}

	isKeyed := hasKeyHeader(req.Header)
	if isKeyed && !HasBody(req) {
		// There is no GetBody to remove, but net/http recognizes only the canonical spelling.
		for name, values := range maps.Clone(req.Header) {
			if IsKeyHeader(name) {
				delete(req.Header, name)
				req.Header[strings.ToLower(name)] = values
			}
		}
		isKeyed = false
	}
	// With GetBody, HTTP/1 reveals that it wrote nothing, but HTTP/2 hides its error.
	resendProvesUnsent = isPlain && !isKeyed
	switch {
	case !isPlain && req.GetBody != nil && HasBody(req):
		limitGetBody(req, &e.trace)
	case !resendProvesUnsent || !e.opts.Health.speaksHTTP1.Load():
		req.GetBody = nil
	}
	return resendProvesUnsent
}

func hasKeyHeader(h http.Header) bool {
	for name := range h {
		if IsKeyHeader(name) {
			return true
		}
	}
	return false
}
