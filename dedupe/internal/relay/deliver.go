package relay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/idemhttp/idem/classify"
)

const (
	// permitTimeout is how long a prefetched call waits for a semaphore permit before it is released.
	permitTimeout = time.Second

	// maxHandledCallBackoff limits the backoff of a call with a response handler,
	// because a request may be waiting for it.
	maxHandledCallBackoff = 8 * time.Second

	maxErrorRunes = 500
)

// A sender makes the attempts of one relay. It is safe for concurrent use.
type sender struct {
	*Config
	shutdown           <-chan struct{} // no attempt starts once it is closed
	receiverRetentions retentionCache
}

// deliver makes at most one attempt for l, and runs its response handler if the response is final.
func (s *sender) deliver(ctx context.Context, l *Lease) Result {
	if l.pool.isWithinLimit() {
		semaphore := l.route.destination.semaphore
		select {
		case semaphore <- struct{}{}:
			defer func() { <-semaphore }()
		case <-time.After(permitTimeout):
			return Result{Lease: l, Disposition: Unsent}
		}
	}
	select {
	case <-s.shutdown:
		return Result{Lease: l, Disposition: Unsent}
	default:
	}

	result := Result{Lease: l, AttemptCount: l.AttemptCount, MayHaveApplied: l.MayHaveApplied, Response: l.Response}
	if l.Response.Status == 0 {
		s.runAttempt(ctx, &result)
	}
	if result.Response.Status != 0 {
		s.handleResponse(ctx, &result)
	}

	switch {
	case result.Disposition == DeadLettered:
		s.Logger().ErrorContext(ctx, "dedupe: dead-lettered a call", "id", l.ID, "queue", s.Queue, "attempts", result.AttemptCount, "error", result.LastError)
	case result.Disposition == Rescheduled && ctx.Err() == nil: // cancellation at shutdown is not a failure
		s.Logger().WarnContext(ctx, "dedupe: a call failed", "id", l.ID, "queue", s.Queue, "attempts", result.AttemptCount, "error", result.LastError)
		maxBackoff := s.MaxBackoff
		if l.hasResponseHandler() && result.Response.Status == 0 {
			maxBackoff = min(maxBackoff, max(maxHandledCallBackoff, s.InitialBackoff))
		}
		result.RetryDelay = max(result.RetryDelay, s.ComputeBackoff(result.AttemptCount, s.InitialBackoff, maxBackoff))
	}
	return result
}

func (l *Lease) hasResponseHandler() bool { return l.route.destination.key.handler != "" }

// runAttempt sends the call. It sets result's disposition, and its Response if that is for the handler.
func (s *sender) runAttempt(ctx context.Context, result *Result) {
	l := result.Lease
	request, err := l.Call.DecodeRequest()
	s.applyReceiverRetention(result)
	remaining := time.Until(l.RetryUntil)
	switch {
	case err != nil:
		result.Disposition, result.LastError = DeadLettered, formatError(err)
		return
	case remaining <= 0:
		result.Disposition, result.LastError = DeadLettered, cmp.Or(l.LastError, "no attempt finished within the receiver's retention")
		return
	}
	attemptCtx, cancel := context.WithTimeout(ctx, min(s.SendTimeout, remaining))
	defer cancel()

	var history classify.History
	if l.MayHaveApplied {
		history.Record(classify.MaybeApplied)
	}
	start := time.Now()
	sent := s.send(attemptCtx, l, request, &history)
	result.AttemptCount++
	result.status, result.duration = sent.response.Status, time.Since(start)
	result.MayHaveApplied, result.RetryDelay = history.MayHaveApplied(), sent.classification.RetryAfter
	result.isRateLimited = sent.classification.Health == classify.HealthRateLimited
	result.Disposition = decideDisposition(sent.classification, history.Outcome(), l.hasResponseHandler())
	s.runHooks(ctx, s.AttemptHooks, result.buildAttempt(s.Queue, sent.buildError()))
	if result.Disposition == Delivered {
		return
	}

	s.applyReceiverRetention(result)
	result.LastError = sent.describe()
	switch {
	case result.Disposition == Rescheduled && result.RetryDelay > max(time.Until(l.RetryUntil), 0):
		result.Disposition = DeadLettered
		result.LastError += ", with a Retry-After beyond the retention"
	case result.Disposition == Handled:
		result.Response, err = l.Call.EncodeResponse(sent.response)
		if err != nil {
			result.Disposition, result.Response = DeadLettered, StoredResponse{}
			result.LastError += ", but " + err.Error()
		}
	}
}

func (s *sender) runHooks(ctx context.Context, hooks []func(context.Context, Attempt), attempt Attempt) {
	for _, hook := range hooks {
		_ = s.Store.RecoverPanic(ctx, func() error { // a panic is logged, and does not affect the call
			hook(context.WithoutCancel(ctx), attempt)
			return nil
		})
	}
}

// applyReceiverRetention limits the retry window of a call that may have been
// applied to the retention that its receiver has published, if any.
func (s *sender) applyReceiverRetention(result *Result) {
	if !result.MayHaveApplied {
		return
	}
	if retention, isCached := s.receiverRetentions.get(result.Lease); isCached {
		result.Lease.limitRetryWindow(computeRetryWindow(retention))
	}
}

// decideDisposition returns the disposition after the latest attempt. outcome covers all attempts.
func decideDisposition(latest classify.Classification, outcome classify.Outcome, hasResponseHandler bool) Disposition {
	switch {
	case latest.IsRetryable:
		return Rescheduled
	case !hasResponseHandler && outcome == classify.Applied:
		return Delivered
	case !hasResponseHandler:
		return DeadLettered
	case outcome != classify.Unknown && latest.Reason != classify.ReasonRedirect:
		return Handled
	case latest.IsReplayed || latest.Reason == classify.ReasonRetryHeader:
		return DeadLettered
	}
	// The response may come from a proxy, so the outcome is unknown. A retry is
	// safe within the retention, and may get the receiver's own response.
	return Rescheduled
}

// handleResponse passes result.Response to the call's response handler, and sets the disposition.
func (s *sender) handleResponse(ctx context.Context, result *Result) {
	l := result.Lease
	shouldResend, err := l.Call.HandleResponse(ctx, result.Response)
	if err == nil {
		result.Disposition = Handled
		return
	}
	result.AttemptCount = l.AttemptCount + 1
	result.Disposition, result.LastError = Rescheduled, "the function "+l.route.destination.key.handler+" failed: "+formatError(err)
	if shouldResend {
		// Authentication precedes processing, so a 401 had no effect. With any
		// other response that the handler rejects, the attempt may have been applied.
		result.MayHaveApplied = result.MayHaveApplied || result.Response.Status != http.StatusUnauthorized
		result.Response = StoredResponse{}
	}
	if time.Now().After(l.RetryUntil) {
		result.Disposition = DeadLettered
	}
}

// formatError returns err's text without its URL, truncated and valid for a text column.
func formatError(err error) string {
	text := strings.ReplaceAll(StripURL(err).Error(), "\x00", "")
	return strings.ToValidUTF8(fmt.Sprintf("%.*s", maxErrorRunes, text), "\uFFFD")
}

// buildError returns nil if the attempt succeeded, and otherwise the cause of its failure.
func (r sendResult) buildError() error {
	switch {
	case r.err != nil:
		return StripURL(r.err)
	case r.classification.Effect != classify.Succeeded:
		return errors.New(r.describe())
	}
	return nil
}
