package transport

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/idemhttp/idem/classify"
	"github.com/idemhttp/idem/internal/auth"
	"github.com/idemhttp/idem/internal/operation"
	"github.com/idemhttp/idem/internal/replay"
	"github.com/idemhttp/idem/internal/roundtrip"
)

var errPanicked = errors.New("a hook or the base transport has panicked")

// A call is one RoundTrip, from its first attempt until its response body has ended. Each redirect hop
// is a call of its own. One goroutine at a time drives it, and only its report is read concurrently.
type call struct {
	ctx       context.Context
	cancel    context.CancelFunc // nil unless the request has a Cancel channel
	transport *Transport
	settings  *settings
	base      http.RoundTripper
	previous  *call // the redirect hop that led here, or nil

	target target
	op     operation.Operation
	body   replay.Body

	// firstAttempt is part of the call, since most calls make no other.
	firstAttempt attempt
	retries      retryState
	// timeoutCount is how often a timeout has expired. Each time doubles the default timeouts.
	timeoutCount int
	cookies      cookieLog
	lastToken    *auth.Use // of the latest attempt, or nil

	response deliveredResponse
	report   reportState
}

func (t *Transport) newCall(ctx context.Context, req *http.Request, s *settings) *call {
	c := &call{transport: t, settings: s, base: s.Base, previous: findCall(req.Response)}
	if c.base == nil {
		c.base = t.defaultBase.Select(req.URL, s.FollowDefaultTransport)
	}
	c.ctx, c.cancel = withLegacyCancel(ctx, req)
	c.body.Init(c.ctx, req, s.bodyLimit())
	c.body.ObserveProgress(s.Hooks.UploadProgress)
	if c.previous != nil {
		c.continueRedirect(req)
		return c
	}
	c.op.Init(req, nil, &s.operation)
	c.target.init(req, req.Response != nil)
	c.enableFailover(&c.target, req.URL, false)
	c.report.startTime, c.report.url = time.Now(), req.URL
	return c
}

// do makes the call, or fails it unsent if invalidErr is not nil.
func (c *call) do(invalidErr error) (resp *http.Response, err error) {
	defer func() {
		if resp == nil && err == nil {
			c.end(classify.ReasonHookFailed, errPanicked)
		}
	}()
	if invalidErr == nil {
		invalidErr = c.claimName()
	}
	if invalidErr != nil {
		return nil, c.fail(callResult{reason: classify.ReasonInvalid, err: invalidErr})
	}
	if location := c.op.EarlierRedirect(); location != nil {
		return c.repeatRedirect(location), nil
	}

	result := c.run(c.ctx, &c.target, plan{}, nil)
	if result.err == nil {
		result.err = checkLocation(c.target.request, result.last.result.Response)
	}
	if result.err != nil {
		return nil, c.fail(result)
	}
	c.recordFinalAttempt(result)
	return c.deliver(result.last), nil
}

// claimName returns an error if the write has a name that another write has used.
func (c *call) claimName() error {
	name, req := c.settings.operation.Name, c.target.request
	if name == nil || c.op.IsRead() || req.Response != nil {
		return nil
	}
	return name.Claim(c.ctx, req, &c.body)
}

// run is the retry loop. It makes attempts at to, starting with next, until one has the response to
// return or the call fails. last is the attempt before next, or nil.
func (c *call) run(ctx context.Context, to *target, next plan, last *attempt) callResult {
	for {
		a, err := c.prepareAttempt(ctx, ctx, to, &next)
		if err != nil {
			return buildResult(ctx, last, err)
		}
		last = c.send(a)

		d := c.decideRetry(ctx, last)
		c.notifyObservers(last, &d)
		if !d.shouldRetry {
			return buildResult(ctx, last, d.stopErr)
		}
		next = d.next
		next.heldBytes = last.bufferResponse(timeUntilDeadline(ctx))
	}
}

// send sends a, and returns it or a hedged attempt that did better, classified and recorded.
func (c *call) send(a *attempt) *attempt {
	timeout, supervisionDelay := c.responseTimeout(a), c.supervisionDelay(a)
	var onStall roundtrip.StallHandler
	if supervisionDelay > 0 && (timeout == 0 || supervisionDelay < timeout) {
		timeout, onStall = supervisionDelay, a
	}
	a.roundTrip(timeout, onStall)
	if a.hedgeGroup != nil {
		return a.hedgeGroup.awaitWinner()
	}
	c.classifyAttempt(a)
	c.recordAttempt(a)
	return a
}

// fail ends the call, and returns its error.
func (c *call) fail(result callResult) error {
	if result.last != nil {
		result.last.discard()
	}
	c.recordFinalAttempt(result)
	c.end(result.reason, result.err)
	return c.newError(result.err)
}

// end releases what the call holds, and runs the Done hooks. A reason says that the call has failed,
// with err. It may be called again, and from any goroutine.
func (c *call) end(reason classify.Reason, err error) {
	c.body.Release()
	c.body.ResetProgress()
	c.stopClock(reason)
	if c.cancel != nil {
		defer c.cancel()
	}
	if stop := c.report.stopContextWatch; stop != nil {
		stop()
	}
	c.runDoneHooks(err)
}
