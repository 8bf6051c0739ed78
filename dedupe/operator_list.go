package dedupe

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/idemhttp/idem/dedupe/internal/backend"
	"github.com/idemhttp/idem/dedupe/internal/relay"
)

const (
	// callPageSize is how many calls, with their bodies, a listing loads at once.
	callPageSize = 100

	// heartbeatTimeout is how long after its last heartbeat a relay counts as running.
	heartbeatTimeout = 3 * relay.HeartbeatInterval
)

// ErrNotFound means that the outbox has no call with the given ID. The call may
// have been delivered, since a delivered call is deleted.
var ErrNotFound = errors.New("no such call in the outbox (a delivered call is deleted)")

// An OutboxCall is a pending call or a dead letter.
type OutboxCall struct {
	Call
	ID        string // also its Idempotency-Key
	Status    CallStatus
	Enqueued  time.Time
	Attempts  int
	LastError string

	// NextAttempt is when the call is due or, during an attempt, when its lease
	// expires. It is zero for a dead letter, and for a pending call that is
	// blocked by an earlier one with the same OrderingKey.
	NextAttempt time.Time

	// MayHaveApplied is true if an attempt is in flight, succeeded, or has an unknown outcome.
	MayHaveApplied bool

	// Expired is true if the call may have been applied and its retry window, 90% of the receiver's retention, has passed.
	Expired bool
}

// An UndeliveredCall is a dead letter: a call that the relay no longer retries.
// The receiver may still have applied it, if a response was lost.
type UndeliveredCall struct {
	Call
	ID        string // also its Idempotency-Key
	Enqueued  time.Time
	Attempts  int
	LastError string

	// Expired is true if the receiver may have purged the key. Check with the
	// receiver whether the call was applied before requeuing it.
	Expired bool
}

// Calls lists the calls that match filter, oldest first. The loop body may
// change or delete them. Calls that are enqueued meanwhile are not listed.
func (s *Store) Calls(ctx context.Context, filter CallFilter) iter.Seq2[OutboxCall, error] {
	return func(yield func(OutboxCall, error) bool) {
		// No index orders pending calls by age, so sort the IDs once and load the calls by primary key.
		ids, err := s.selectCallIDs(ctx, filter)
		for pageIDs := range slices.Chunk(ids, callPageSize) {
			var page []OutboxCall
			page, err = s.selectCalls(ctx, pageIDs, filter)
			if err != nil {
				break
			}
			for _, call := range page {
				if !yield(call, nil) {
					return
				}
			}
		}
		if err != nil {
			yield(OutboxCall{}, fmt.Errorf("dedupe: list calls: %w", err))
		}
	}
}

// Undelivered lists the dead letters, oldest first. They stay until they are
// requeued, resolved or discarded, which the loop body may do.
func (s *Store) Undelivered(ctx context.Context) iter.Seq2[UndeliveredCall, error] {
	return func(yield func(UndeliveredCall, error) bool) {
		for call, err := range s.Calls(ctx, CallFilter{Status: CallDead}) {
			deadLetter := UndeliveredCall{
				Call: call.Call, ID: call.ID, Enqueued: call.Enqueued, Attempts: call.Attempts, LastError: call.LastError, Expired: call.Expired,
			}
			if !yield(deadLetter, err) {
				return
			}
		}
	}
}

// LookupCall returns the pending call or dead letter with the given id, or [ErrNotFound].
func (s *Store) LookupCall(ctx context.Context, id string) (OutboxCall, error) {
	calls, err := s.selectCalls(ctx, []string{normalizeCallID(id)}, CallFilter{})
	if err == nil && len(calls) == 0 {
		err = ErrNotFound
	}
	if err != nil {
		return OutboxCall{}, fmt.Errorf("dedupe: look up call %q: %w", id, err)
	}
	return calls[0], nil
}

func normalizeCallID(id string) string { return strings.ToLower(strings.TrimSpace(id)) }

func (s *Store) selectCallIDs(ctx context.Context, filter CallFilter) ([]string, error) {
	normalized, err := filter.normalize()
	if err != nil {
		return nil, err
	}
	return s.db.Inspector.ListCallIDs(ctx, normalized)
}

// selectCalls loads those of the calls with ids that still match filter.
func (s *Store) selectCalls(ctx context.Context, ids []string, filter CallFilter) (calls []OutboxCall, err error) {
	normalized, err := filter.normalize()
	if err != nil {
		return nil, err
	}
	rows, err := s.db.Inspector.ListCalls(ctx, ids, normalized)
	for _, row := range rows {
		calls = append(calls, convertCallState(row))
	}
	return calls, err
}

func convertCallState(row *backend.CallState) OutboxCall {
	call := OutboxCall{
		ID: row.ID, Status: CallPending, Enqueued: time.UnixMilli(row.CreatedAt), Attempts: row.AttemptCount, LastError: row.LastError,
		MayHaveApplied: row.MayHaveApplied, Expired: row.IsExpired,
	}
	call.Call, _ = decodeCall(&row.Call) // the relay reports a corrupt header in LastError, and it must not abort a listing
	switch {
	case row.IsDeadLetter():
		call.Status = CallDead
	case !row.IsBlocked():
		call.NextAttempt = time.UnixMilli(row.DueAt.V)
	}
	return call
}

// A QueueBacklog is the [Backlog] of one queue.
type QueueBacklog struct {
	Backlog
	Queue string

	// Lag is how long the most overdue call has been due. It excludes backoff and
	// NotBefore, so it grows only while no relay takes the call.
	Lag time.Duration

	// HasRelay is true if a relay of any process has served the queue in the last 30 seconds.
	HasRelay bool
}

// QueueBacklogs measures each queue that has calls or a relay, sorted by name.
// It scans the whole outbox, so call it every few seconds at most.
func (s *Store) QueueBacklogs(ctx context.Context) ([]QueueBacklog, error) {
	rows, err := s.db.Inspector.ListQueueBacklogs(ctx, heartbeatTimeout)
	if err != nil {
		return nil, fmt.Errorf("dedupe: QueueBacklogs: %w", err)
	}
	var backlogs []QueueBacklog
	for _, row := range rows {
		backlogs = append(backlogs, QueueBacklog{Backlog: convertBacklog(row.Backlog), Queue: row.Queue, Lag: row.Lag, HasRelay: row.HasRelay})
	}
	return backlogs, nil
}
