// Package relay leases calls from a transactional outbox and sends them. It
// contains no SQL, and reaches the database through [Store], [Tx] and [Call].
package relay

import (
	"context"
	"log/slog"
	"net/http"
	"time"
)

// Config holds the validated settings and the dependencies of [Run].
type Config struct {
	Store    Store
	Notifier *Notifier
	Logger   func() *slog.Logger

	Queue        string
	Client       *http.Client // nil if the relay only publishes; it must not follow redirects
	HasPublisher bool

	Retention   time.Duration
	SendTimeout time.Duration // for one attempt
	GracePeriod time.Duration // for the attempts in flight at shutdown
	Concurrency int           // for each destination

	// IsConcurrencyExact forbids attempts beyond Concurrency while stalled ones exhaust it.
	IsConcurrencyExact bool

	InitialBackoff, MaxBackoff time.Duration

	// ComputeBackoff returns the delay after failure number failureCount.
	ComputeBackoff func(failureCount int, initial, limit time.Duration) time.Duration

	// RetryRule, if not nil, selects additional non-2xx responses to retry.
	RetryRule func(status int, header http.Header) bool

	AttemptHooks, DeadLetterHooks []func(context.Context, Attempt)
}

// pollInterval is the minimum interval between polls for retries and for the calls of other processes.
func (c *Config) pollInterval() time.Duration { return min(c.InitialBackoff, time.Second) }

// LeaseDuration is how long the calls of a crashed relay are unavailable to other relays.
func (c *Config) LeaseDuration() time.Duration {
	return min(max(c.SendTimeout, time.Second), 5*time.Second)
}

// An Attempt is the argument of a hook. dedupe.Attempt documents the fields.
type Attempt struct {
	ID, Queue, Destination string
	Number, Status         int
	Duration               time.Duration
	Err                    error
}

// A Store is the database that contains the outbox.
type Store interface {
	// RunTransaction commits run's changes if it returns nil. It may call run more than once.
	RunTransaction(ctx context.Context, run func(context.Context, Tx) error) error

	// HasResponseHandler reports whether this process has registered the handler name.
	HasResponseHandler(name string) bool

	// RecoverPanic calls run, and logs a panic and returns it as an error.
	RecoverPanic(ctx context.Context, run func() error) error
}

// A Tx is a transaction on the outbox.
type Tx interface {
	// ListDueRoutes returns the routes, of all queues, that have a due call.
	ListDueRoutes(ctx context.Context) ([]Route, error)

	// AcquireLeases leases up to limit due calls of route, and limits their retry windows to retryWindow.
	AcquireLeases(ctx context.Context, route Route, limit int, retryWindow time.Duration) ([]*Lease, error)

	// RenewLeases extends those of leases that are still current.
	RenewLeases(ctx context.Context, leases []*Lease) error

	// RecordResults stores results. It returns those that must be passed again in a
	// later transaction, and those that dead-lettered their call.
	RecordResults(ctx context.Context, results []Result) (deferred, deadLetters []Result, err error)

	// ReadMinRetention returns the shortest unexpired retention among the queue's relays for kind.
	ReadMinRetention(ctx context.Context, kind CallKind) (time.Duration, error)

	// RenewRetention stores this relay's retention for kind. The row expires after that
	// duration, so it persists across a restart, and a stopped relay eventually has no effect.
	RenewRetention(ctx context.Context, kind CallKind) error
}

// A Call gives access to the stored content of a leased call.
type Call interface {
	// DecodeRequest returns an error if the stored header or declines are corrupt.
	DecodeRequest() (Request, error)

	// Publish passes a call that has a topic to the publisher.
	Publish(ctx context.Context) error

	// EncodeResponse returns an error if response exceeds a storage limit.
	EncodeResponse(response Response) (StoredResponse, error)

	// HandleResponse runs the response handler in the transaction that deletes the call. It
	// returns nil if the lease was lost. shouldResend means that the handler rejected response as not final.
	HandleResponse(ctx context.Context, response StoredResponse) (shouldResend bool, err error)
}

// A Response is a receiver's HTTP response.
type Response struct {
	Status int
	Header http.Header
	Body   []byte
}

func (r Response) isSuccess() bool { return r.Status/100 == 2 }

// A StoredResponse is a final response that the response handler has yet to accept.
type StoredResponse struct {
	Status int // 0 if there is none
	Header string
	Body   []byte
}
