package transport

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/idemhttp/idem/classify"
)

// A callResult is the result of the retry loop: an error, or else the response of last.
type callResult struct {
	last   *attempt // nil if nothing was sent
	reason classify.Reason
	err    error
}

// A hookError comes from a user's hook, rule or token source. It fails the call, whatever it wraps.
type hookError struct{ error }

func (e hookError) Unwrap() error { return e.error }

// buildResult ends the loop after last. stopErr, if not nil, is why there is no further attempt.
// Reaching a limit leaves the last result as the call's. A hook's error or the end of ctx replaces it.
func buildResult(ctx context.Context, last *attempt, stopErr error) callResult {
	if stopErr == nil && last.result.Response != nil {
		return callResult{last: last, reason: last.classification.Reason}
	}
	reason, isLimit := errors.AsType[classify.Reason](stopErr)
	if _, isFromHook := errors.AsType[hookError](stopErr); isFromHook {
		reason, isLimit = classify.ReasonHookFailed, false
	}
	if ctxErr := contextError(ctx); ctxErr != nil && (last == nil || !last.isResponseOpen) {
		stopErr, reason, isLimit = ctxErr, classify.ReasonCallEnded, false
	}
	result := callResult{last: last, reason: cmp.Or(reason, classify.ReasonInvalid), err: stopErr}
	if last == nil {
		return result
	}

	switch resp, err := last.result.Response, last.result.Err; {
	case isLimit && resp != nil:
		result.err = nil
	case isLimit:
		result.err = fmt.Errorf("%w; %w", err, stopErr)
	case stopErr == nil:
		result.reason = last.classification.Reason
		result.err = fmt.Errorf("%w; %s", err, string(result.reason))
	case resp != nil:
		last.discard()
		result.err = fmt.Errorf("%w; last response: status %d", stopErr, resp.StatusCode)
	case !errors.Is(stopErr, err):
		result.err = fmt.Errorf("%w; last failure: %s", stopErr, err.Error())
	}
	return result
}

// contextError returns the error of ctx together with its cause, or nil.
func contextError(ctx context.Context) error {
	err := ctx.Err()
	if err == nil {
		return nil
	}
	if cause := context.Cause(ctx); !errors.Is(err, cause) {
		return fmt.Errorf("%w: %w", err, cause)
	}
	return err
}
