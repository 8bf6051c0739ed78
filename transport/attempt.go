package transport

import (
	"context"
	"net/http"
	"time"

	"github.com/idemhttp/idem/classify"
	"github.com/idemhttp/idem/internal/auth"
	"github.com/idemhttp/idem/internal/failover"
	"github.com/idemhttp/idem/internal/operation"
	"github.com/idemhttp/idem/internal/replay"
	"github.com/idemhttp/idem/internal/roundtrip"
	"github.com/idemhttp/idem/internal/upstream"
)

// An attempt is one request to the base transport, with the resources that it must release.
type attempt struct {
	call   *call
	ctx    context.Context // of the loop that makes the attempt
	target *target
	number int

	// prepareAttempt sets these.
	req http.Request // as it is sent
	// reportedRequest is the caller's request, with the URL that the attempt is sent to.
	reportedRequest *http.Request
	candidate       *failover.Candidate // nil outside a group
	permit          upstream.Permit
	token           *auth.Use // nil without WithTokens
	params          operation.SendParams
	upload          *replay.Upload // nil unless the request body needs tracking
	sendContext     attemptContext
	exchange        roundtrip.Exchange
	traceHooks      []func(Attempt) // to call when the attempt is recorded

	// roundTrip sets these.
	result       roundtrip.Result
	responseBody *roundtrip.Body // nil if there is none to read
	// isResponseOpen says that the response has been neither discarded nor buffered.
	isResponseOpen bool
	hedgeGroup     *hedgeGroup // nil unless the attempt has stalled

	// classifyAttempt sets these, once.
	classification classify.Classification
	ruleDecision   Decision
	ruleErr        error
}

// roundTrip sends the request, as [roundtrip.Exchange.Send] does.
func (a *attempt) roundTrip(timeout time.Duration, onStall roundtrip.StallHandler) {
	a.sendContext.isSending.Store(true)
	a.result = a.exchange.Send(timeout, onStall)
	a.sendContext.isSending.Store(false)

	resp := a.result.Response
	if resp == nil {
		a.finish()
		return
	}
	a.isResponseOpen = true
	// The body of a 101 is the connection, which must stay writable and outlive the request's context.
	if resp.Body != http.NoBody && resp.StatusCode != http.StatusSwitchingProtocols {
		a.responseBody = a.exchange.WrapBody(resp.Body, a)
		resp.Body = a.responseBody
	}
}

// status returns that of the response, or 0.
func (a *attempt) status() int {
	if a.result.Response == nil {
		return 0
	}
	return a.result.Response.StatusCode
}

// bufferResponse frees the connection of an attempt that is to be retried. It buffers the start of the
// response for at most timeout, in case no later attempt is made, and returns the bytes that it holds.
func (a *attempt) bufferResponse(timeout time.Duration) (heldBytes int64) {
	resp := a.result.Response
	if a.responseBody != nil {
		resp.Body, heldBytes = a.responseBody.Buffer(timeout)
	}
	if resp != nil {
		heldBytes += headerSize(resp.Header)
	}
	a.discard()
	return heldBytes
}

// discard releases an attempt whose response will not be read from its connection.
func (a *attempt) discard() {
	if a.isResponseOpen {
		a.result.Response.Body.Close()
	}
	a.isResponseOpen, a.responseBody = false, nil
	a.finish()
}

// OnResponseEnd implements roundtrip.Owner. As in net/http, an HTTP/2 upload may outlast its response.
func (a *attempt) OnResponseEnd() {
	if a.upload != nil && a.exchange.IsMultiplexed() {
		a.upload.AfterClose(a.finish)
	} else {
		a.finish()
	}
}

func (a *attempt) finish() {
	a.exchange.Finish()
	if a.upload != nil {
		a.upload.Stop(a.exchange.IsMultiplexed())
	}
}

// cloneWithError returns an attempt that describes a as if it had failed with err. It holds no
// resources, and reads nothing that changes while a is in flight.
func (a *attempt) cloneWithError(err error) *attempt {
	return &attempt{
		call: a.call, ctx: a.ctx, target: a.target, number: a.number, reportedRequest: a.reportedRequest,
		candidate: a.candidate, permit: a.permit, result: roundtrip.Result{Err: err},
	}
}
