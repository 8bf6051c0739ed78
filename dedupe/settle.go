package dedupe

import (
	"cmp"
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/idemhttp/idem/dedupe/internal/rpcstatus"
)

// maxClockSkew is how far in the future a key's first send may appear to be.
const maxClockSkew = time.Minute

// maxKeyAge exceeds the age of any key, and is far below the maximum [time.Duration].
const maxKeyAge = 200 * 365 * 24 * time.Hour

// problemBlocked is not a 4xx, which a client would take for proof that nothing was applied.
var problemBlocked = newProblem(http.StatusInternalServerError, "Idempotency-Key is blocked",
	"The key was settled, and this request had no effect. An earlier one may have been applied before the key expired.")

// A State is the outcome that is recorded for an idempotency key.
type State string

// The states of a key.
const (
	// Unused means that nothing is stored under the key. It proves nothing: a
	// request may be running or yet to arrive, or its key may have been purged.
	Unused State = "unused"

	// Pending means that a request's writes are committed, and its response
	// awaits the response to an outbox call; see [Tx.Await].
	Pending State = "pending"

	// Applied means that a request succeeded, and its writes are committed.
	Applied State = "applied"

	// Refused means that a request was rejected with a 4xx that is stored for replay; see [StoreRefusal].
	Refused State = "refused"

	// Void means that no request has taken effect under the key, and none will.
	Void State = "void"

	// Unknown means that no request will take effect under the key, but that one
	// may have done so before the key was purged.
	Unknown State = "unknown"

	// Erased means that a request committed, and its response has been deleted.
	Erased State = "erased"
)

// A Result describes a key. It includes the stored response if its State is [Applied] or [Refused].
type Result struct {
	State  State       `json:"state"`
	Status int         `json:"status,omitzero"`
	Header http.Header `json:"header,omitempty"`
	Body   []byte      `json:"body,omitempty"`
}

// Lookup returns what is stored under a caller's key, and changes nothing.
// scope is what the middleware's scope function returns for that caller.
func (s *Store) Lookup(ctx context.Context, scope, key string) (Result, error) {
	c, err := s.newKeyClaim(ctx, scope, key)
	if err != nil {
		return Result{}, fmt.Errorf("dedupe: Lookup: %w", err)
	}
	r, err := s.findRecordWithTimeout(ctx, c.id)
	if r == nil {
		if err != nil {
			return Result{}, err
		}
		return Result{State: Unused}, nil
	}
	return r.toResult()
}

// Settle is [Store.SettleSince] for a key whose first send time is not known.
// Once the store has purged any key, it reports [Unknown] in place of [Void].
func (s *Store) Settle(ctx context.Context, scope, key string) (Result, error) {
	return s.SettleSince(ctx, scope, key, time.Time{})
}

// SettleSince is [Store.Lookup], except that it blocks an unused key in the same
// step, so that no request can take effect under it. If a request is running or
// pending, it waits for the result. After an error it can be called again.
//
// firstSent is when the key was first sent, or any earlier time. The blocked key is
// [Void] if no key that was used since then has been purged, and its requests
// get 410. Otherwise it is [Unknown], and they get 500. Every result is final,
// except that a later call with a more precise firstSent can turn Unknown into Void.
func (s *Store) SettleSince(ctx context.Context, scope, key string, firstSent time.Time) (Result, error) {
	c, err := s.newKeyClaim(ctx, scope, key)
	err = cmp.Or(err, checkFirstSent(firstSent))
	if err != nil {
		return Result{}, fmt.Errorf("dedupe: Settle: %w", err)
	}
	ctx, cancel := s.withDefaultTimeout(ctx)
	defer cancel()

	// At read committed, the statement sees the watermark of a purge that the claim has waited for.
	settled := keyRecord{blocked: true}
	block := func(ctx context.Context, tx *Tx) (err error) {
		// time.Since saturates for the zero time, and adding the margin would overflow.
		age := min(max(time.Since(firstSent), 0), maxKeyAge)
		maxAge := age + age/10 // margin for the skew of the client's clock
		settled.voided, err = s.db.Purges.Block(ctx, tx.guard, c.id[:], maxAge)
		return err
	}
	existing, err := s.runOnceOrWait(ctx, txRequest{claim: c, run: block, isolation: sql.LevelReadCommitted})
	switch {
	case existing == nil:
		existing = &settled
	case existing.blocked:
		existing, err = &settled, s.runReadCommitted(ctx, block)
	case existing.awaitedCallID != "":
		existing, err = s.waitForResponse(ctx, c.id, nil)
	}
	if err != nil {
		return Result{}, err
	}
	return existing.toResult()
}

// SettleHandler lets callers settle their own keys. It responds to a POST that has
// the parameter "key", in its query or form, with the [Result] as JSON. The
// optional parameter "first_sent" is the time for [Store.SettleSince], in RFC 3339.
// scope is the middleware's. Put the handler behind authentication, and outside
// the middleware. SettleHandler panics if scope is nil.
func (s *Store) SettleHandler(scope func(*http.Request) string) http.Handler {
	if scope == nil {
		panic(errors.New("dedupe: SettleHandler: the scope function is nil"))
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		result, rejection := s.settleRequest(r, scope(r))
		if rejection != nil {
			if rejection.Status == http.StatusMethodNotAllowed {
				w.Header().Set("Allow", http.MethodPost)
			}
			s.sendProblem(w, r, rejection)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("Cache-Control", "no-store")
		_ = json.NewEncoder(w).Encode(result) // fails only if the client has disconnected
	})
}

func (s *Store) settleRequest(r *http.Request, scope string) (Result, *problem) {
	switch {
	case r.Method != http.MethodPost:
		return Result{}, newProblem(http.StatusMethodNotAllowed, "The method is not allowed", "Settling can void a key, so send a POST.")
	case scope == "":
		return Result{}, problemNoCaller
	}
	key := r.FormValue("key")
	if _, err := parseKey([]string{key}); err != nil {
		return Result{}, newProblem(http.StatusBadRequest, `The parameter "key" is missing or malformed`, err.Error())
	}
	firstSent, err := parseFirstSent(r.FormValue("first_sent"))
	if err != nil {
		return Result{}, newProblem(http.StatusBadRequest, `The parameter "first_sent" is invalid`, err.Error())
	}
	result, err := s.SettleSince(r.Context(), scope, key, firstSent)
	if errors.Is(err, errInsideTx) {
		return Result{}, problemRolledBack.withCause(err)
	}
	if err != nil {
		return Result{}, mapErrorToProblem(err, errors.Is(err, context.DeadlineExceeded))
	}
	return result, nil
}

// parseFirstSent returns the zero time for an empty value. Its errors never echo the input.
func parseFirstSent(value string) (time.Time, error) {
	value = strings.TrimSpace(value)
	if value == "" {
		return time.Time{}, nil
	}
	// In a form, the unescaped plus sign of a UTC offset arrives as a space.
	firstSent, err := time.Parse(time.RFC3339, strings.ToUpper(strings.ReplaceAll(value, " ", "+")))
	if err != nil {
		return time.Time{}, errors.New("the value is not an RFC 3339 timestamp, such as 2006-01-02T15:04:05Z")
	}
	return firstSent, checkFirstSent(firstSent)
}

func checkFirstSent(firstSent time.Time) error {
	if time.Until(firstSent) > maxClockSkew {
		return fmt.Errorf("the time of the first send is more than %v in the future", maxClockSkew)
	}
	return nil
}

// errInsideTx rejects a call that would deadlock on the connection that its caller holds.
var errInsideTx = errors.New("the method cannot be called inside the middleware, Once or an AnswerFunc")

// newKeyClaim returns a claim on a caller's key that never expires.
func (s *Store) newKeyClaim(ctx context.Context, scope, key string) (*claim, error) {
	if err := s.validateScope(ctx, scope); err != nil {
		return nil, err
	}
	key, err := parseKey([]string{key})
	if err != nil {
		return nil, err
	}
	return &claim{id: requestID(scope, key), caller: callerID(scope)}, nil
}

func (s *Store) validateScope(ctx context.Context, scope string) error {
	switch {
	case scope == "":
		return errors.New("the scope is empty")
	case TxFrom(ctx).isActiveIn(s):
		return errInsideTx
	}
	return nil
}

func (r *keyRecord) toResult() (Result, error) {
	switch {
	case r.voided:
		return Result{State: Void}, nil
	case r.blocked:
		return Result{State: Unknown}, nil
	case r.awaitedCallID != "":
		return Result{State: Pending}, nil
	case r.status == 0:
		return Result{State: Erased}, nil
	}
	header, err := decodeHeader(r.header)
	if err != nil {
		return Result{}, err
	}
	result := Result{State: Refused, Status: r.status, Header: header, Body: r.body}
	if isSuccess(r.status) && !rpcstatus.IsClientError(r.status, header, r.body) {
		result.State = Applied
	}
	return result, nil
}
