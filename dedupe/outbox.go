package dedupe

import (
	"cmp"
	"context"
	"encoding/json/v2"
	"fmt"
	"time"

	"github.com/idemhttp/idem/dedupe/internal/backend"
)

// Enqueue stores a call that [Store.Relay] sends if and when the transaction
// commits. It returns the call's id, which is also its Idempotency-Key.
// The call inherits the request's traceparent, unless its Header has one.
// An invalid call fails the transaction, as a failed statement does.
func (tx *Tx) Enqueue(ctx context.Context, call Call) (id string, err error) {
	if err := tx.checkUsable(); err != nil {
		return "", err
	}
	call = call.normalize()
	id, err = tx.nextCallID(ctx, call)
	if err == nil {
		err = tx.enqueue(ctx, id, call, nil)
	}
	if err != nil {
		return "", tx.recordFailure(fmt.Errorf("dedupe: Enqueue: %w", err))
	}
	return id, nil
}

// enqueue stores a normalized call under id. waiter is the id of the key that awaits it, or nil.
func (tx *Tx) enqueue(ctx context.Context, id string, call Call, waiter []byte) error {
	route, validationErr := call.validate(ctx)
	header, err := encodeCallHeader(ctx, call.Header)
	if err := cmp.Or(validationErr, err); err != nil {
		return err
	}
	if call.OnAnswer != "" && tx.store.lookupAnswerFunc(call.OnAnswer) == nil {
		return fmt.Errorf("no function is named %q: call HandleAnswers first", call.OnAnswer)
	}
	var declines []byte
	if len(call.Declines) > 0 {
		declines, _ = json.Marshal(call.Declines) // marshaling integers cannot fail
	}
	position, err := tx.appendToSequence(ctx, call.OrderingKey)
	if err != nil {
		return err
	}

	err = tx.store.db.Calls.Enqueue(ctx, tx.guard, &backend.Call{
		ID: id, Method: call.Method, URL: call.URL, Header: header, Body: call.Body, Topic: call.Topic, Queue: call.Queue,
		OrderingKey: call.OrderingKey, Position: position, OnAnswer: call.OnAnswer, State: call.State, Declines: string(declines),
		Waiter: waiter, NotBefore: max(call.NotBefore.Add(time.Millisecond-1).UnixMilli(), 0), // rounded up
	}, string(route), tx.caller)
	if position <= 1 {
		tx.notifyOnCommit(route)
	}
	return err
}

// decodeCall returns the call that row stores. After an error, only its Header and Declines are incomplete.
func decodeCall(row *backend.Call) (call Call, err error) {
	call = Call{
		Method: row.Method, URL: row.URL, Body: row.Body, Topic: row.Topic, Queue: row.Queue,
		OrderingKey: row.OrderingKey, OnAnswer: row.OnAnswer, State: row.State,
	}
	if row.NotBefore > 0 {
		call.NotBefore = time.UnixMilli(row.NotBefore)
	}
	call.Header, err = decodeHeader(row.Header)
	if err == nil && row.Declines != "" {
		err = json.Unmarshal([]byte(row.Declines), &call.Declines)
	}
	return call, err
}

// A Backlog summarizes the outbox, for all processes.
type Backlog struct {
	Calls       int64         // pending calls
	Age         time.Duration // of the oldest pending call
	Undelivered int64         // dead letters; see [Store.Undelivered]
}

// Backlog measures the outbox. It reads every call, so call it every few seconds at most.
func (s *Store) Backlog(ctx context.Context) (Backlog, error) {
	backlog, err := s.db.Inspector.ReadBacklog(ctx)
	if err != nil {
		return Backlog{}, fmt.Errorf("dedupe: Backlog: %w", err)
	}
	return convertBacklog(backlog), nil
}

func convertBacklog(b backend.Backlog) Backlog {
	return Backlog{Calls: b.PendingCount, Age: b.Age, Undelivered: b.DeadLetterCount}
}
