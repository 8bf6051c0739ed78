package dedupe

import (
	"fmt"
	"strings"
	"time"

	"github.com/idemhttp/idem/dedupe/internal/backend"
)

// A CallStatus distinguishes pending calls from dead letters.
type CallStatus string

// The statuses of a call in the outbox. A delivered call is deleted.
const (
	CallPending CallStatus = "pending" // waiting for an attempt, or in flight
	CallDead    CallStatus = "dead"    // a dead letter, which only an operator can requeue
)

// A CallFilter selects the calls that match all of its non-zero fields.
type CallFilter struct {
	Status      CallStatus
	Queues      []string // any of these; "" is the default queue
	Topic       string
	OrderingKey string
	Scope       string // of the request that enqueued the call

	// These two ignore the case of ASCII letters.
	URLPrefix     string
	ErrorContains string // a substring of LastError

	EnqueuedSince  time.Time // inclusive
	EnqueuedBefore time.Time // exclusive
}

// normalize returns f with its values in their stored form.
func (f CallFilter) normalize() (backend.CallFilter, error) {
	filter := backend.CallFilter{
		URLPrefix: strings.TrimSpace(f.URLPrefix), ErrorContains: f.ErrorContains,
		CreatedSince: f.EnqueuedSince, CreatedBefore: f.EnqueuedBefore,
	}
	switch f.Status {
	case "":
	case CallPending, CallDead:
		filter.IsDeadLetter = new(f.Status == CallDead)
	default:
		return filter, fmt.Errorf("the filter's Status is %q, and must be %q, %q or empty", f.Status, CallPending, CallDead)
	}
	for _, queue := range f.Queues {
		filter.Queues = append(filter.Queues, normalizeQueue(queue))
	}
	if f.Topic != "" {
		filter.Topic = new(strings.TrimSpace(f.Topic))
	}
	if f.OrderingKey != "" {
		filter.OrderingKey = new(strings.TrimSpace(f.OrderingKey))
	}
	if f.Scope != "" {
		filter.Caller = callerID(f.Scope)
	}
	return filter, nil
}
