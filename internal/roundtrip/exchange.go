// Package roundtrip sends one request through a base transport, applies its timeout, and reports
// how far the request got.
//
// All of idem's reliance on undocumented behavior of net/http is here: the order of its trace hooks,
// and the texts of errors that have no type. Only that evidence can show that a request was not sent,
// so if the behavior changes, the result is "maybe sent".
package roundtrip

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"time"

	"github.com/idemhttp/idem/classify"
)

// Options say how to send a request.
type Options struct {
	Base http.RoundTripper
	// Health is that of the request's origin.
	Health *ConnectionHealth
	// IsRepeatable says that a second copy of the request could not apply a write twice.
	IsRepeatable bool
	// Stalled is an earlier exchange that got no response in time, if any. The whole pool may be
	// affected, so this exchange gets a new connection if the base allows it.
	Stalled *Exchange
	// Upload, if set, reports the progress of the request body.
	Upload Upload
	// CheckAuthorization, if set, receives the Authorization header as it is written, which a wrapper
	// around the base may have changed. host is empty unless it differs from the request's. An error
	// stops the request.
	CheckAuthorization func(host, value string) error
}

// An Upload is a request body that is being sent.
type Upload interface {
	// LastProgress returns when the server last accepted some of the body.
	LastProgress() time.Time
}

// A Result is how an exchange ended. Exactly one of Response and Err is set.
type Result struct {
	Response *http.Response
	Err      error
	Latency  time.Duration
	// Failure is what the trace and the error's text show about Err.
	Failure classify.Failure
	// MalformedDetail describes a response that is not valid HTTP. The same fault gives the same text.
	MalformedDetail string
	// ErrResponse is a response that a wrapper has put in Err, such as a token endpoint's. Without one,
	// IsOpaque says that nothing shows whether a wrapper's error is transient.
	ErrResponse *http.Response
	IsOpaque    bool
	// IsIndirect says that a wrapper followed a redirect or sent the request again, so Response
	// says nothing about the first send. WasRedirected says that it was a redirect.
	IsIndirect, WasRedirected bool
}

// An Exchange is one request and its response. Once prepared, it must be finished.
type Exchange struct {
	req  *http.Request
	opts Options

	ctx       context.Context
	cancel    context.CancelCauseFunc
	startTime time.Time
	// isUnpooled says that the request gets a connection of its own.
	isUnpooled bool

	trace     trace
	idleTimer idleTimer
	body      Body
}

// Prepare makes e the exchange that will send req under ctx. It takes ownership of req and its
// header, which must be copies, and changes them only before the base has them.
func (e *Exchange) Prepare(ctx context.Context, req *http.Request, opts Options) {
	e.req, e.opts, e.startTime = req, opts, time.Now()
	e.ctx, e.cancel = context.WithCancelCause(ctx)
	e.trace.init(e)
	e.idleTimer.exchange = e
	*req = *req.WithContext(httptrace.WithClientTrace(e.ctx, &e.trace.hooks))
	req.Cancel = nil //nolint:staticcheck // ctx replaces it
	if opts.Stalled != nil || opts.Health.hasFailures.Load() {
		e.avoidFailingConnection()
	}
	e.trace.resendProvesUnsent = e.disableResends()
}

func (e *Exchange) avoidFailingConnection() {
	if IsUpgrade(e.req) {
		return
	}
	if stalled := e.opts.Stalled; stalled != nil && stalled.opts.Health == e.opts.Health {
		conn := stalled.trace.getConnection()
		e.isUnpooled = conn.isNetHTTP && IsPlainTransport(e.opts.Base)
		if conn.protocol == http2 {
			e.opts.Health.recordFailures(conn, evictionThreshold)
		}
	}
	e.req.Close = e.req.Close || !e.isUnpooled && e.opts.Health.evictConn()
}

var errNoResult = errors.New("the base transport returned neither a response nor an error")

// Send sends the request and waits for the response header. If the server makes no progress for
// timeout, it notifies onStall, or fails with a [TimeoutError] if that is nil. A timeout of 0 is none.
func (e *Exchange) Send(timeout time.Duration, onStall StallHandler) Result {
	base := e.opts.Base
	if e.isUnpooled {
		base = unpooledTransport{base.(*http.Transport)}
	}
	e.idleTimer.startHeaderWait(timeout, onStall)
	resp, err := base.RoundTrip(e.req)
	e.idleTimer.endHeaderWait()
	latency := time.Since(e.startTime)
	if err != nil || resp == nil {
		if resp != nil && resp.Body != nil {
			resp.Body.Close()
		}
		return e.fail(cmp.Or(err, errNoResult), latency)
	}

	conn, wasResent := e.trace.recordSuccess()
	e.opts.Health.recordResponse(conn, resp)
	if resp.Body == nil {
		resp.Body = http.NoBody
	}
	resp.Request = cmp.Or(resp.Request, e.req)
	wasRedirected := resp.Request.Response != nil && resp.Request.Response != e.req.Response
	return Result{Response: resp, Latency: latency, WasRedirected: wasRedirected, IsIndirect: wasResent || wasRedirected}
}

func (e *Exchange) fail(err error, latency time.Duration) Result {
	// The cause of an ended context may be any error, such as another request's.
	err = e.restoreAbortCause(cmp.Or(e.ctx.Err(), err))
	summary := e.trace.recordFailure(e.ctx.Err() != nil || errors.Is(err, context.Canceled) || isTimeout(err))
	failure, malformedDetail := describeFailure(err, summary)
	if summary.progress == untraced && isProxyFuncError(e.opts.Base, e.req, err) {
		failure.SendState = classify.Invalid
	}
	_, failure.HasTimedOut = err.(TimeoutError) //nolint:errorlint // a wrapped one is another exchange's
	failure.WasHostReached = e.opts.Health.WasReached()
	if summary.conn != nil && e.opts.Health.recordError(summary.connection, err) {
		CloseIdle(e.opts.Base)
	}
	e.Finish()
	result := Result{Err: removeGetBodyAdvice(wrapSchemeMismatch(err)), Failure: failure, MalformedDetail: malformedDetail, Latency: latency}
	if !IsPlainTransport(e.opts.Base) {
		result.ErrResponse = findResponse(err)
		result.IsOpaque = result.ErrResponse == nil && isOpaque(err, summary)
	}
	return result
}

// readBody makes one Read of the response body under the timeout.
func (e *Exchange) readBody(body io.Reader, p []byte) (int, error) {
	e.idleTimer.startRead()
	n, err := body.Read(p)
	e.idleTimer.endRead()
	if err == nil || IsEOF(err) {
		return n, err
	}
	if errors.Is(err, net.ErrClosed) { // net/http closes the connection when the context ends
		err = cmp.Or(context.Cause(e.ctx), err)
	}
	return n, e.restoreAbortCause(err)
}

// An abortCause is the cause with which an exchange cancels its own context.
type abortCause struct{ error }

func (a abortCause) Unwrap() error { return a.error }

// Abort ends the exchange, and makes cause its error.
func (e *Exchange) Abort(cause error) { e.cancel(abortCause{cause}) }

// restoreAbortCause replaces the error of an aborted exchange, since HTTP/2 drops the context's cause.
func (e *Exchange) restoreAbortCause(err error) error {
	if cause, ok := context.Cause(e.ctx).(abortCause); ok { //nolint:errorlint // a wrapped one is another exchange's
		return cause.error
	}
	return err
}

// Finish releases the timer and the context. It may be called more than once.
func (e *Exchange) Finish() {
	if e.cancel != nil {
		e.idleTimer.stop()
		e.cancel(nil)
	}
}

// SetTimeout replaces the timeout and the stall handler of Send with a timeout that aborts. It also
// limits each Read of the response body. Zero is no limit.
func (e *Exchange) SetTimeout(timeout time.Duration) { e.idleTimer.setTimeout(timeout) }

// IdleTime returns how long the exchange has waited for the server without progress.
func (e *Exchange) IdleTime() time.Duration { return e.idleTimer.idleTime() }

// IsConnecting reports whether the exchange has requested a connection and has not had one.
func (e *Exchange) IsConnecting() bool { return e.trace.isConnecting() }

// StartTime returns when the exchange was prepared.
func (e *Exchange) StartTime() time.Time { return e.startTime }

// IsMultiplexed reports whether the request was written as HTTP/2 or later.
func (e *Exchange) IsMultiplexed() bool { return e.trace.getConnection().protocol == http2 }
