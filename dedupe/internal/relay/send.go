package relay

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"strings"
	"sync/atomic"
	"time"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/classify"
)

// An unused response body is drained, within these limits, so that its connection can be reused.
const (
	maxDrainBytes = 64 << 10
	drainTimeout  = time.Second
)

// A sendResult is the response or the error of one attempt.
type sendResult struct {
	classification classify.Classification
	response       Response
	err            error
}

func (r sendResult) describe() string {
	if r.err != nil {
		return formatError(r.err)
	}
	return strings.TrimSpace(fmt.Sprintf("status %d %s", r.response.Status, http.StatusText(r.response.Status)))
}

// send makes one attempt, and records its effect in history.
func (s *sender) send(ctx context.Context, l *Lease, request Request, history *classify.History) (result sendResult) {
	var connections connectionCounter
	err := s.Store.RecoverPanic(ctx, func() (err error) {
		if l.route.destination.key.callKind() == topicCall {
			result = sendResult{classification: classify.Classification{Effect: classify.Succeeded}, response: Response{Status: http.StatusOK}}
			return l.Call.Publish(ctx)
		}
		result, err = s.sendHTTP(connections.attachTrace(ctx), l, request, history, &connections)
		return err
	})
	if err != nil {
		effect := connections.inferEffect()
		if isReportedNotApplied(l.ID, nil, err) {
			effect = classify.NoEffect
		}
		result = sendResult{classification: classify.Classification{IsRetryable: true, Effect: effect}, err: err}
	}
	history.Record(result.classification.Effect)
	return result
}

func (s *sender) sendHTTP(ctx context.Context, l *Lease, request Request, history *classify.History, connections *connectionCounter) (sendResult, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if !history.MayHaveApplied() {
		// No earlier attempt can have been applied, so an idem client may use any access token.
		ctx = idem.NewContext(ctx, idem.WithFirstRun())
	}
	req, err := request.Build(ctx)
	if err != nil {
		return sendResult{}, err
	}
	req.Header.Set("Idempotency-Key", l.ID)
	resp, err := s.Client.Do(req)
	if err != nil {
		return sendResult{}, err
	}
	defer resp.Body.Close()
	s.receiverRetentions.record(l, resp.Header)

	if resp.Request != nil && resp.Request.Response != nil { // the client's transport followed a redirect
		redirect := Response{Status: resp.Request.Response.StatusCode}
		classification := classify.Classification{Effect: classify.MaybeApplied, Reason: classify.ReasonRedirect}
		return s.applyRetryRule(sendResult{classification: classification, response: redirect}, resp.Request.Response.Header), nil
	}

	result := sendResult{response: Response{Status: resp.StatusCode, Header: resp.Header}}
	if l.hasResponseHandler() {
		result.response.Body, err = io.ReadAll(io.LimitReader(resp.Body, MaxBodyBytes+1))
		if err != nil {
			return sendResult{}, fmt.Errorf("read the response body: %w", err)
		}
	} else {
		defer time.AfterFunc(drainTimeout, cancel).Stop()
		_, _ = io.CopyN(io.Discard, resp.Body, maxDrainBytes)
	}

	if connections.acquiredCount.Load() > 1 && !isReportedNotApplied(l.ID, resp, nil) {
		// net/http resends a keyed request whose connection breaks, as do other transports.
		history.Record(classify.MaybeApplied)
	}
	result.classification = classify.Response(&classify.Request{
		Header: req.Header, IsKeyed: true, MayHaveApplied: history.Outcome() != classify.NotApplied, Declines: request.Declines,
	}, resp)
	if result.response.isSuccess() && classify.HasGRPCStatusOK(resp.Trailer) {
		result.classification.Effect = classify.Succeeded
	}
	return s.applyRetryRule(result, resp.Header), nil
}

// applyRetryRule makes a final non-2xx response retryable if the relay's retry rule selects it.
func (s *sender) applyRetryRule(result sendResult, header http.Header) sendResult {
	if s.RetryRule != nil && !result.response.isSuccess() && !result.classification.IsRetryable {
		result.classification.IsRetryable = s.RetryRule(result.response.Status, header)
	}
	return result
}

// isReportedNotApplied reports whether resp or err comes from an idem client that
// has proved that none of its requests with the key id was applied.
func isReportedNotApplied(id string, resp *http.Response, err error) bool {
	report := idem.Inspect(resp, err)
	// The key may be quoted. A report with another key is of a nested request, as for an access token.
	return report.Outcome == idem.NotApplied && strings.Contains(report.Key, id)
}

// A connectionCounter counts the connections that one attempt requested and acquired.
type connectionCounter struct{ requestedCount, acquiredCount atomic.Int32 }

func (c *connectionCounter) attachTrace(ctx context.Context) context.Context {
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		GetConn: func(string) { c.requestedCount.Add(1) },
		GotConn: func(httptrace.GotConnInfo) { c.acquiredCount.Add(1) },
	})
}

// inferEffect returns the effect of a failed attempt. Without trace events it is
// MaybeApplied, because not every transport supports httptrace.
func (c *connectionCounter) inferEffect() classify.Effect {
	if c.requestedCount.Load() > 0 && c.acquiredCount.Load() == 0 {
		return classify.NoEffect
	}
	return classify.MaybeApplied
}
