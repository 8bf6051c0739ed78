package operation

import (
	"context"
	"time"

	"github.com/idemhttp/idem/internal/origin"
)

// A Scope is what a context says about the identity of the writes made with it.
type Scope struct {
	Name      *Name
	FirstRun  *FirstRun
	FirstSent time.Time
	// ETagOrigin, unless zero, is the origin that issued the entity tag in the write's If-Match.
	ETagOrigin origin.Origin
	// NeedsOneBackend keeps a response body from being resumed at an origin with other data.
	NeedsOneBackend bool
}

// ScopeKey is the context key of a *Scope. A context can hide the scope by returning nil for it.
type ScopeKey struct{}

// ScopeOf returns the scope of ctx, or the zero value.
func ScopeOf(ctx context.Context) Scope {
	if s, ok := ctx.Value(ScopeKey{}).(*Scope); ok {
		return *s
	}
	return Scope{}
}

// WithScope returns a context whose scope is s. It takes effect at the next transport.NewContext.
func WithScope(ctx context.Context, s Scope) context.Context {
	return context.WithValue(ctx, ScopeKey{}, &s)
}
