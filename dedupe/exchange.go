package dedupe

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"

	"github.com/idemhttp/idem/dedupe/internal/adapter"
	"github.com/idemhttp/idem/dedupe/internal/backend"
	"github.com/idemhttp/idem/dedupe/internal/guard"
	"github.com/idemhttp/idem/dedupe/internal/rpcstatus"
)

var (
	// errUnsuccessfulStatus rolls back the writes of a handler that returned no success status.
	errUnsuccessfulStatus = errors.New("dedupe: the handler returned an unsuccessful status")

	errHandlerTimeout = errors.New("dedupe: the handler was still running at its timeout")
)

// An exchange holds the state of one request with an unsafe method, and of its response.
type exchange struct {
	*middleware
	handle adapter.Handler
	w      http.ResponseWriter
	req    *request

	// These fields describe the handler's latest run.
	resp            *responseBuffer
	rejectionPolicy rejectionPolicy
	failure         error   // the statement error, if any
	pending         *waiter // nil unless an outbox call supplies the response
}

func (x *exchange) serve() {
	r := x.req.Request
	if TxFrom(r.Context()).isActiveIn(x.store) {
		// The inner middleware would deadlock on the key that the outer one holds.
		x.sendProblem(r, problemRolledBack.withDetail("The server applies its idempotency middleware twice."))
		return
	}
	defer x.req.body.close()
	if rejection := x.prepareRequest(x.w, x.req); rejection != nil {
		x.sendProblem(r, rejection)
		return
	}

	// Ignore a client disconnect: the client will retry, and should get the committed response.
	ctx, cancel := context.WithTimeout(withTraceparent(context.WithoutCancel(r.Context()), r.Header), x.timeout)
	defer cancel()
	existing, err := x.execute(ctx)
	switch {
	case existing != nil:
		x.replay(existing)
	case err == nil && x.pending != nil:
		x.sendAwaitedResponse(ctx)
	case err == nil, errors.Is(err, errUnsuccessfulStatus):
		if x.resp.effectiveStatus >= http.StatusInternalServerError {
			x.store.counters.failures.Add(1)
			if x.failure != nil {
				x.store.logFailure(r, x.resp.effectiveStatus, x.failure)
			}
		}
		x.resp.send(x.w)
	default:
		x.sendProblem(r, mapErrorToProblem(err, ctx.Err() != nil))
	}
}

func (x *exchange) execute(ctx context.Context) (existing *keyRecord, err error) {
	txReq := txRequest{run: x.runInTx, claim: x.req.claim, isolation: x.isolation, scope: x.req.scope, disableRerun: !x.allowReruns}
	existing, err = x.store.runOnce(ctx, txReq)
	if errors.Is(err, errUnsuccessfulStatus) && x.rejectionPolicy == storeRejection && x.resp.isClientError() && txReq.claim != nil {
		// Storing the 4xx in a second transaction avoids a savepoint in every request. If a
		// duplicate claims the key between the two, its result is returned instead.
		txReq.run, txReq.disableRerun = x.saveResponse, false
		return x.store.runOnce(ctx, txReq)
	}
	return existing, err
}

// runInTx runs the handler, and returns nil if its writes should commit.
func (x *exchange) runInTx(ctx context.Context, tx *Tx) error {
	tx.waiter, x.pending = x.newWaiter(), nil
	x.runHandler(ctx, tx)
	failure := tx.seal()
	x.failure = cmp.Or(tx.firstFailure(), tx.guard.Violation(), tx.guard.LatestError())
	x.rejectionPolicy = tx.getRejectionPolicy()

	if ctx.Err() != nil {
		return errors.Join(errHandlerTimeout, x.failure)
	}
	if err := x.resp.finalize(); err != nil {
		return err
	}
	if !x.resp.isSuccess() && (x.rejectionPolicy != commitRejection || !x.resp.isClientError()) {
		return errUnsuccessfulStatus
	}
	if failure != nil {
		return failure
	}
	isDeferred, err := tx.isAwaitingCall(ctx)
	if isDeferred {
		x.pending = tx.waiter
	}
	if isDeferred || err != nil || x.req.claim == nil {
		return err
	}
	return x.saveResponse(ctx, tx)
}

func (x *exchange) newWaiter() *waiter {
	if x.req.claim != nil {
		return &waiter{id: x.req.claim.id, isRequestTx: true}
	}
	// The response needs a row to be stored in, so generate a key that no client can send.
	c := &claim{id: requestID(x.req.scope, "\x00"+rand.Text()), retention: x.retention, caller: callerID(x.req.scope)}
	return &waiter{id: c.id, isRequestTx: true, syntheticClaim: c}
}

// sendAwaitedResponse waits for the response that an [AnswerFunc] stores, and sends it.
func (x *exchange) sendAwaitedResponse(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(x.req.Context(), cancel)() // a disconnect ends the wait, but not the outbox call

	r, err := x.store.waitForResponse(ctx, x.pending.id, nil)
	if err != nil && x.req.claim == nil {
		x.resp.send(x.w) // without a key, an error would cause a retry that repeats the writes
		return
	}
	if err != nil {
		x.sendProblem(x.req.Request, problemPending.withCause(err))
		return
	}
	response, err := r.decode()
	if r.status == 0 || err != nil {
		x.sendProblem(x.req.Request, problemNoResponse.withCause(err))
		return
	}
	writeResponse(x.w, response.Status, response.Header, response.Body)
}

func (x *exchange) runHandler(ctx context.Context, tx *Tx) {
	x.store.counters.runs.Add(1)
	panicked := true
	defer func() {
		if panicked {
			x.store.counters.failures.Add(1)
		}
	}()
	x.resp = newResponseBuffer(x.w, tx, x.maxResponseBytes)
	x.req.withClone(ctx, func(r *http.Request) {
		rpcstatus.RestrictCompression(r.Header)
		x.handle(x.resp, r)
	})
	panicked = false
}

func (x *exchange) saveResponse(_ context.Context, tx *Tx) error {
	header, err := encodeHeader(selectReplayHeader(x.resp.outerHeader, x.resp.header))
	if err != nil {
		return fmt.Errorf("%w: %w", errResponseTooLarge, err)
	}
	tx.finalStatement = x.store.db.Keys.BuildSaveStatement(x.req.claim.toKey(), backend.Response{Status: x.resp.status, Header: header, Body: x.resp.body})
	return nil
}

func (x *exchange) replay(existing *keyRecord) {
	header, err := decodeHeader(existing.header)
	switch {
	case existing.voided:
		x.sendProblem(x.req.Request, problemVoid)
	case existing.blocked:
		x.w.Header().Set(replayedHeader, "true") // the error is final, so clients must not retry
		x.sendProblem(x.req.Request, problemBlocked)
	case (existing.status != 0 || existing.awaitedCallID != "") && !existing.fingerprints.Matches(x.req.claim.fingerprints):
		x.sendProblem(x.req.Request, problemKeyReused)
	case existing.awaitedCallID != "":
		x.sendProblem(x.req.Request, problemInFlight)
	case existing.status == 0 || err != nil:
		x.w.Header().Set(replayedHeader, "true") // the error is final, so clients must not retry
		x.sendProblem(x.req.Request, problemNoResponse.withCause(err))
	default:
		x.store.counters.replays.Add(1)
		header.Set(replayedHeader, "true")
		writeResponse(x.w, existing.status, header, existing.body)
	}
}

func (x *exchange) sendProblem(r *http.Request, p *problem) {
	switch counts := &x.store.counters; {
	case p.Status >= http.StatusInternalServerError:
		counts.failures.Add(1)
	case p.Status == http.StatusConflict:
		counts.conflicts.Add(1)
	case p.Status == http.StatusUnprocessableEntity, p.Status == http.StatusGone:
		counts.mismatches.Add(1)
	}
	x.store.sendProblem(x.w, r, p)
}

// mapErrorToProblem returns the error response for a transaction that failed with err.
func mapErrorToProblem(err error, timedOut bool) *problem {
	p := problemUnavailable
	switch {
	case errors.Is(err, errInFlight):
		p = problemInFlight
	case errors.Is(err, guard.ErrUnknown):
		p = problemUnknownOutcome
	case errors.Is(err, errHandlerTimeout):
		p = problemHandlerTimeout
	case guard.IsSerializationFailure(err):
		p = problemSerializationFailure
	case timedOut:
	case errors.Is(err, errResponseTooLarge), errors.Is(err, rpcstatus.ErrUnreadable):
		p = problemRolledBack.withDetail(err.Error())
	case errors.Is(err, errNoStatus), errors.Is(err, errIgnoredFailure), errors.Is(err, guard.ErrRejected):
		p = problemRolledBack
	}
	return p.withCause(err)
}
