package transport

import (
	"context"
	"errors"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/idemhttp/idem/internal/operation"
	"github.com/idemhttp/idem/internal/roundtrip"
)

// NewContext returns a context whose calls have their Config changed by configure, after the changes
// of any outer context. An error from configure fails the call unsent.
//
// configure gets a shallow copy, so it must clip a slice before appending to it. It must not change
// Contract, ConfigureBase, Budget, Replicas, Fallbacks or Tokens, which apply to the whole Transport.
func NewContext(ctx context.Context, configure func(*Config) error) context.Context {
	outer, _ := ctx.Value(overrideKey{}).(*override)
	return context.WithValue(ctx, overrideKey{}, &override{outer: outer, configure: configure, scope: operation.ScopeOf(ctx)})
}

// An override is the change that one context makes to the settings of its calls.
type override struct {
	outer     *override // or nil
	configure func(*Config) error
	scope     operation.Scope
}

type overrideKey struct{}

// apply applies the outer overrides and then o, which may be nil.
func (o *override) apply(s *settings) error {
	if o == nil {
		return nil
	}
	outerErr := o.outer.apply(s)
	if o.scope.Name != s.operation.Name {
		// A name starts a new write, to which assertions about outer calls do not apply.
		s.ReadOnly, s.SafeToRepeat = false, false
	}
	s.operation.Scope = o.scope
	return errors.Join(outerErr, o.configure(&s.Config))
}

// resolveSettings returns the context and the settings of the call that sends req. The settings are
// usable even if there is an error.
func (t *Transport) resolveSettings(req *http.Request) (context.Context, *settings, error) {
	ctx := req.Context()
	overrides, _ := ctx.Value(overrideKey{}).(*override)
	outer, _ := ctx.Value(attemptKey{}).(*attemptContext)
	isInsideBase := outer != nil && outer.isSending.Load()
	if overrides == nil && !isInsideBase {
		return ctx, &t.settings, nil
	}

	s := new(t.settings)
	err := errors.Join(overrides.apply(s), s.validateLimits())
	s.operation.IsSafeToRepeat, s.operation.IsReadOnly = s.SafeToRepeat, s.ReadOnly
	if isInsideBase {
		s.FollowDefaultTransport = false // http.DefaultTransport may be the outer transport
		if outer.isAttemptRequest(req) {
			s.makeNested()
		} else {
			ctx = roundtrip.WithTraceOf(ctx, outer.Context) // its events would prove nothing about the outer attempt
		}
	}
	return ctx, s, err
}

// makeNested leaves all retries to an outer idem transport.
func (s *settings) makeNested() {
	s.MaxAttempts, s.operation.IsNested = 1, true
	if len(s.Hooks.BeforeAttempt) == 0 {
		s.BodyLimit = -1 // nothing will read the body twice
	}
}

// attemptMarker is set in Request.Pattern, which clients ignore and every copy of a request keeps. It
// distinguishes an attempt's request from others that are made under its context.
const attemptMarker = "idem attempt"

// An attemptContext is the context that hooks and the base transport get. A call that they make under
// it, such as for a token, inherits neither the settings nor the name of the attempt's call.
type attemptContext struct {
	context.Context
	number    int
	req       *http.Request // nil for a hook
	isSending atomic.Bool
}

type attemptKey struct{}

// newHookContext returns the context for the hooks of an attempt.
func newHookContext(ctx context.Context, attemptNumber int) context.Context {
	return &attemptContext{Context: ctx, number: attemptNumber}
}

func (c *attemptContext) Value(key any) any {
	switch key.(type) {
	case attemptKey:
		return c
	case overrideKey, operation.ScopeKey:
		return nil
	}
	return c.Context.Value(key)
}

// isAttemptRequest reports whether req is the attempt's own request, which a wrapper has forwarded or rebuilt.
func (c *attemptContext) isAttemptRequest(req *http.Request) bool {
	hasSameURL := req.URL != nil && req.URL.Host == c.req.URL.Host && req.URL.Path == c.req.URL.Path
	return req.Method == c.req.Method && (req.Pattern == attemptMarker || hasSameURL)
}

// AttemptNumber returns the number of the attempt that ctx belongs to, from 1, or 0 for any other context.
func AttemptNumber(ctx context.Context) int {
	if c, ok := ctx.Value(attemptKey{}).(*attemptContext); ok {
		return c.number
	}
	return 0
}

// withLegacyCancel makes ctx end with Request.Cancel, which http.Client.Timeout still uses. The
// CancelFunc is nil if req has no such channel.
func withLegacyCancel(ctx context.Context, req *http.Request) (context.Context, context.CancelFunc) {
	canceled := req.Cancel //nolint:staticcheck // see above
	if canceled == nil {
		return ctx, nil
	}
	cancelableCtx, cancel := context.WithCancel(ctx)
	go func() {
		select {
		case <-canceled:
			// At the deadline, the context is about to end with a more precise error.
			if deadline, ok := cancelableCtx.Deadline(); !ok || time.Now().Before(deadline) {
				cancel()
			}
		case <-cancelableCtx.Done():
		}
	}()
	return cancelableCtx, cancel
}
