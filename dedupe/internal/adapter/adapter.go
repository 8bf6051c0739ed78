// Package adapter defines the interface between dedupe's middleware and the modules that
// adapt it to a framework. A program can combine an adapter with a later version of dedupe,
// so the existing methods must not change.
package adapter

import "net/http"

// A Core is the part of the middleware that does not depend on a framework.
type Core interface {
	// IsSkipped reports whether r passes through without a key or a transaction. It does not read the body.
	IsSkipped(r *http.Request) bool

	// Serve deduplicates r for the caller scope, and writes the response to w. It reports whether that
	// is the response of handle's last run, as opposed to a stored one or an error of the middleware.
	Serve(w http.ResponseWriter, r *http.Request, scope string, handle Handler) (isHandlerResponse bool)

	// AllowsReruns reports whether Serve may call handle more than once.
	AllowsReruns() bool
}

// A Handler runs inside the transaction, which the context of r carries.
type Handler func(buffer Buffer, r *http.Request)

// A Buffer holds a handler's response until its transaction has ended.
type Buffer interface {
	http.ResponseWriter

	// Withhold rolls the transaction back, for an error that the framework renders after Serve
	// has returned. Serve then writes no status and no body, and sets the handler's header fields
	// only if its response had not started. expectedStatus is used for counters and logs.
	Withhold(expectedStatus int)

	// StoresRefusal reports whether the handler has called StoreRefusal or CommitRefusal.
	StoresRefusal() bool
}

// NewCore returns the core of the middleware that newMiddleware, which is Store.Middleware, builds from opts.
func NewCore[Option any](newMiddleware func(func(*http.Request) string, ...Option) func(http.Handler) http.Handler, opts []Option) Core {
	unusedScope := func(*http.Request) string { return "" }
	return newMiddleware(unusedScope, opts...)(nil).(Core)
}
