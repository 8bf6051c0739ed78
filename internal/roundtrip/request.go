package roundtrip

import (
	"context"
	"net/http"
	"net/http/httptrace"
)

// IsPlainTransport reports whether rt is net/http's transport, with no wrapper around it.
func IsPlainTransport(rt http.RoundTripper) bool {
	_, ok := rt.(*http.Transport)
	return ok
}

// HasBody reports whether req has a body.
func HasBody(req *http.Request) bool { return req.Body != nil && req.Body != http.NoBody }

// IsUpgrade reports whether req asks to switch protocols.
func IsUpgrade(req *http.Request) bool { return len(req.Header["Upgrade"]) > 0 }

// WithTraceOf returns ctx with the client trace of outer in place of its own. It keeps an unrelated
// request that a wrapper makes out of an exchange's trace.
func WithTraceOf(ctx, outer context.Context) context.Context { return outerTraceContext{ctx, outer} }

type outerTraceContext struct {
	context.Context
	outer context.Context
}

func (c outerTraceContext) Value(key any) any {
	value := c.Context.Value(key)
	if _, ok := value.(*httptrace.ClientTrace); ok {
		return c.outer.Value(key)
	}
	return value
}
