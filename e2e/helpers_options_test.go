package e2e_test

import (
	"context"
	"net/http"

	"github.com/idemhttp/idem"
)

type roundTripperFunc func(*http.Request) (*http.Response, error)

func (f roundTripperFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

// wrapWithClone wraps base in a RoundTripper that clones each request, as tracing middleware does.
func wrapWithClone(base http.RoundTripper) http.RoundTripper {
	return roundTripperFunc(func(r *http.Request) (*http.Response, error) { return base.RoundTrip(r.Clone(r.Context())) })
}

func newRequestHook(modifyRequest func(*http.Request)) idem.Option {
	return newHookFromAttempt(1, modifyRequest)
}

// withStubBase sets a base transport that responds immediately with the status from getStatus.
func withStubBase(getStatus func(*http.Request) int) idem.Option {
	return idem.WithBase(roundTripperFunc(func(r *http.Request) (*http.Response, error) {
		return &http.Response{StatusCode: getStatus(r), Body: http.NoBody}, nil
	}))
}

// newHookFromAttempt returns a WithBeforeAttempt hook that calls modifyRequest on attempt
// firstAttempt and every later attempt.

// fromAttempt returns a hook that runs change on that attempt and all later ones.
func newHookFromAttempt(firstAttempt int, modifyRequest func(*http.Request)) idem.Option {
	return idem.WithBeforeAttempt(func(r *http.Request) error {
		if idem.AttemptNumber(r.Context()) >= firstAttempt {
			modifyRequest(r)
		}
		return nil
	})
}

func withOperationName(ctx context.Context, name ...string) context.Context {
	return idem.NewContext(ctx, idem.WithOperation(name...))
}
