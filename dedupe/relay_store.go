package dedupe

import (
	"context"
	"errors"
	"time"

	"github.com/idemhttp/idem/dedupe/internal/backend"
	"github.com/idemhttp/idem/dedupe/internal/relay"
)

// relayStore implements [relay.Store] for one run of [Store.Relay].
type relayStore struct {
	store  *Store
	config *relayConfig
}

func (s relayStore) RunTransaction(ctx context.Context, run func(context.Context, relay.Tx) error) error {
	return s.store.runReadCommitted(ctx, func(ctx context.Context, tx *Tx) error {
		if err := s.store.db.Planner.PreferIndexes(ctx, tx.guard); err != nil {
			return err
		}
		return run(ctx, relayTx{s, tx, s.store.db})
	})
}

func (s relayStore) HasResponseHandler(name string) bool {
	return s.store.lookupAnswerFunc(name) != nil
}

func (s relayStore) RecoverPanic(ctx context.Context, run func() error) error {
	return s.store.runWithRecover(ctx, run)
}

// relayTx implements [relay.Tx].
type relayTx struct {
	relayStore
	tx *Tx
	db *backend.Backend
}

func (t relayTx) ListDueRoutes(ctx context.Context) (routes []relay.Route, err error) {
	names, err := t.db.Leases.ListDueRoutes(ctx, t.tx.guard)
	for _, name := range names {
		routes = append(routes, relay.Route(name))
	}
	return routes, err
}

func (t relayTx) AcquireLeases(ctx context.Context, route relay.Route, limit int, retryWindow time.Duration) (leases []*relay.Lease, err error) {
	// Measuring from before the query can only end the retry window early.
	start := time.Now()
	calls, err := t.db.Leases.Acquire(ctx, t.tx.guard, string(route), limit, t.config.LeaseDuration(), retryWindow)
	for _, c := range calls {
		leases = append(leases, &relay.Lease{
			Call: &lease{c, t.relayStore}, ID: c.ID, Method: c.Method, URL: c.URL, BodySize: len(c.Body),
			AttemptCount: c.AttemptCount, LastError: c.LastError, Response: relay.StoredResponse(c.Response), MayHaveApplied: c.MayHaveApplied,
			RetryWindow: c.RetryWindow, RetryUntil: start.Add(c.Remaining),
		})
	}
	return leases, err
}

// RenewLeases runs one statement for each distinct lease number.
func (t relayTx) RenewLeases(ctx context.Context, leases []*relay.Lease) error {
	idsByNumber := make(map[int64][]string)
	for _, l := range leases {
		number := l.Call.(*lease).LeaseNumber
		idsByNumber[number] = append(idsByNumber[number], l.ID)
	}
	for number, ids := range idsByNumber {
		if err := t.db.Leases.RenewAll(ctx, t.tx.guard, ids, number, t.config.LeaseDuration()); err != nil {
			return err
		}
	}
	return nil
}

func (t relayTx) RecordResults(ctx context.Context, results []relay.Result) (deferred, deadLetters []relay.Result, err error) {
	var deliveredIDs []string
	for _, result := range results {
		isRecorded, err := t.recordResult(ctx, result)
		switch {
		case errors.Is(err, backend.ErrRowLocked):
			deferred = append(deferred, result)
		case err != nil:
			return nil, nil, err
		case isRecorded && result.Disposition == relay.Delivered:
			deliveredIDs = append(deliveredIDs, result.Lease.ID)
		case isRecorded && result.Disposition == relay.DeadLettered:
			deadLetters = append(deadLetters, result)
		}
	}
	if len(deliveredIDs) > 0 {
		err = t.db.Leases.DeleteDelivered(ctx, t.tx.guard, deliveredIDs)
	}
	return deferred, deadLetters, err
}

// recordResult stores result, but leaves the deletion of a delivered call to
// its caller. isRecorded is false if that needed the lease, and it was lost.
func (t relayTx) recordResult(ctx context.Context, result relay.Result) (isRecorded bool, err error) {
	l := result.Lease.Call.(*lease)
	switch {
	case result.Disposition == relay.Unsent:
		return t.db.Leases.Release(ctx, t.tx.guard, l.LeaseID())
	case result.Disposition != relay.Delivered:
		return t.db.Leases.RecordFailure(ctx, t.tx.guard, l.LeaseID(), backend.Failure{
			IsDeadLetter: result.Disposition == relay.DeadLettered, RetryDelay: result.RetryDelay, RetryWindow: result.Lease.RetryWindow,
			AttemptCount: result.AttemptCount, MayHaveApplied: result.MayHaveApplied, LastError: result.LastError,
			Response: backend.Response(result.Response),
		})
	case l.Position == 0:
		return true, nil
	}
	// Only the lease holder may advance the sequence.
	if isCurrent, err := t.db.Leases.Renew(ctx, t.tx.guard, l.LeaseID(), t.config.LeaseDuration()); !isCurrent {
		return false, err
	}
	return true, t.tx.advanceSequence(ctx, &l.Call, t.db.Sequences.TryAdvance)
}

func (t relayTx) ReadMinRetention(ctx context.Context, kind relay.CallKind) (time.Duration, error) {
	return t.db.Retentions.ReadMinRetention(ctx, t.tx.guard, t.buildRetention(kind))
}

func (t relayTx) RenewRetention(ctx context.Context, kind relay.CallKind) error {
	return t.db.Retentions.RenewRetention(ctx, t.tx.guard, t.buildRetention(kind))
}

func (t relayTx) buildRetention(kind relay.CallKind) backend.Retention {
	return backend.Retention{Queue: t.config.Queue, CallKind: string(kind), Duration: t.config.Retention}
}

// A lease is a leased row of the outbox. It implements [relay.Call].
type lease struct {
	*backend.LeasedCall
	owner relayStore
}

func (l *lease) DecodeRequest() (relay.Request, error) {
	call, err := decodeCall(&l.Call)
	return call.toRequest(), err
}

func (l *lease) Publish(ctx context.Context) error {
	call, err := decodeCall(&l.Call)
	if err != nil {
		return err
	}
	return l.owner.config.publish(ctx, l.ID, call)
}

func (*lease) EncodeResponse(response relay.Response) (relay.StoredResponse, error) {
	stored, err := Answer(response).encode()
	return relay.StoredResponse(stored.toBackend()), err
}

func (l *lease) HandleResponse(ctx context.Context, response relay.StoredResponse) (shouldResend bool, err error) {
	header, _ := decodeHeader(l.Header) // handleAnswer reports a corrupt header
	err = l.owner.store.handleAnswer(withTraceparent(ctx, header), l.LeasedCall, storedResponse{response.Status, response.Header, response.Body})
	if errors.Is(err, errLeaseLost) {
		return false, nil
	}
	return errors.Is(err, ErrAskAgain), err
}
