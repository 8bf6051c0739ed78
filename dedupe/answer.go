package dedupe

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net/http"
	"runtime/debug"
	"strings"

	"github.com/idemhttp/idem/dedupe/internal/backend"
)

// relayScope is the bulkhead scope that limits the connections of answer functions.
const relayScope = "\x00relay"

var (
	errLeaseLost  = errors.New("dedupe: the lease of the call is no longer valid")
	errNoResponse = errors.New("a request is waiting, and the function called neither Respond nor Await")
)

// ErrAskAgain is returned by an [AnswerFunc] to reject a response that is not the result
// of the operation, such as a gateway's error page or a 401 for an expired credential.
// The call is retried under its key, or dead-lettered once the retention has passed. Do not
// return it for a permanent rejection, such as a 400: the call would be retried until then.
var ErrAskAgain = errors.New("the response is not the final result of the call")

// An Answer is the final HTTP response to a call or a request.
type Answer struct {
	Status int
	Header http.Header // at most 16 KiB; cookies are omitted
	Body   []byte      // at most 1 MiB
}

// Applied reports whether the status is 2xx. If it is false for the Answer that an
// [AnswerFunc] receives, no attempt of the call was applied.
func (a Answer) Applied() bool { return a.Status/100 == 2 }

func (a Answer) encode() (storedResponse, error) {
	switch {
	case a.Status < 200 || a.Status > 599:
		return storedResponse{}, fmt.Errorf("%d is not the status of a final response (200 to 599)", a.Status)
	case len(a.Body) > maxCallBytes:
		return storedResponse{}, fmt.Errorf("the response body exceeds the limit of %d bytes", maxCallBytes)
	}
	header := make(http.Header, len(a.Header))
	for name, values := range selectReplayHeader(nil, a.Header) {
		header[http.CanonicalHeaderKey(name)] = values
	}
	encoded, err := encodeHeader(header)
	return storedResponse{a.Status, encoded, a.Body}, err
}

func (r storedResponse) decode() (Answer, error) {
	header, err := decodeHeader(r.header)
	return Answer{r.status, header, r.body}, err
}

// An AnswerFunc handles a call's final response, in the transaction that deletes
// the call. It may write, enqueue further calls and call [Tx.Respond]. It may run
// more than once, but commits once. It never runs for a call whose outcome is unknown.
//
// If it panics or returns an error other than [ErrAskAgain], the response is stored and
// the function is retried. After the retention, the call is dead-lettered until [Store.Requeue].
type AnswerFunc func(ctx context.Context, tx *Tx, call Call, answer Answer) error

// HandleAnswers registers fn for the calls whose OnAnswer is name. Names are
// stored, so keep name registered while any call refers to it. A relay skips the
// calls whose function is not registered in its store.
//
// HandleAnswers panics if name is empty, invalid or already registered, or if fn is nil.
func (s *Store) HandleAnswers(name string, fn AnswerFunc) {
	name = strings.TrimSpace(name)
	if name == "" || fn == nil {
		panic(errors.New("dedupe: HandleAnswers requires a non-empty name and a non-nil function"))
	}
	if err := checkName("the name", name); err != nil {
		panic(fmt.Errorf("dedupe: HandleAnswers: %w", err))
	}
	if _, isRegistered := s.answerFuncs.LoadOrStore(name, fn); isRegistered {
		panic(fmt.Errorf("dedupe: HandleAnswers: %q is already registered", name))
	}
}

// lookupAnswerFunc returns the function registered as name, or nil.
func (s *Store) lookupAnswerFunc(name string) AnswerFunc {
	stored, _ := s.answerFuncs.Load(name)
	fn, _ := stored.(AnswerFunc)
	return fn
}

// handleAnswer deletes leased and runs its AnswerFunc with response, in one transaction.
func (s *Store) handleAnswer(ctx context.Context, leased *backend.LeasedCall, response storedResponse) error {
	ctx, cancel := s.withDefaultTimeout(context.WithoutCancel(ctx))
	defer cancel()
	_, err := s.runOnce(ctx, txRequest{scope: relayScope, run: func(ctx context.Context, tx *Tx) error {
		call, decodeErr := decodeCall(&leased.Call)
		answer, err := response.decode()
		if err := cmp.Or(decodeErr, err); err != nil {
			return err
		}
		if err := tx.deleteLeasedCall(ctx, leased); err != nil {
			return err
		}
		return tx.runForWaiter(ctx, &leased.Call, func() error {
			return s.runWithRecover(ctx, func() error { return s.lookupAnswerFunc(call.OnAnswer)(ctx, tx, call, answer) })
		})
	}})
	if err == nil && leased.Waiter != nil {
		s.watchers.wake(digest(leased.Waiter))
	}
	return err
}

// deleteLeasedCall returns errLeaseLost unless leased is the call's latest lease. A later
// attempt may have been applied, regardless of the response to this one.
func (tx *Tx) deleteLeasedCall(ctx context.Context, leased *backend.LeasedCall) error {
	// The calls that the AnswerFunc enqueues inherit this call's caller, and derive their IDs from its ID.
	tx.callIDs = callIDSequence{seed: []byte(leased.ID)}
	db := tx.store.db
	if err := db.Planner.PreferIndexes(ctx, tx.guard); err != nil {
		return err
	}
	caller, err := db.Calls.DeleteLeased(ctx, tx.guard, leased.LeaseID())
	switch {
	case errors.Is(err, sql.ErrNoRows):
		return errLeaseLost
	case err != nil:
		return err
	}
	tx.caller = caller
	if err := tx.advanceSequence(ctx, &leased.Call, db.Sequences.Advance); err != nil {
		return err
	}
	return db.Planner.ResetPlanner(ctx, tx.guard) // the AnswerFunc shares the transaction
}

// runWithRecover converts a panic in the user's code into an error. The panic would
// otherwise crash the process, and recur after each restart.
func (s *Store) runWithRecover(ctx context.Context, fn func() error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("panic: %v", value)
			s.logger().ErrorContext(ctx, "dedupe: the relay recovered from a panic", "error", err, "stack", string(debug.Stack()))
		}
	}()
	return fn()
}
