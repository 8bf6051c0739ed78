package dedupe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/idemhttp/idem/dedupe/internal/relay"
)

// Relay sends the calls of one queue through client until ctx is canceled, and
// then returns nil after at most the grace period of [WithGracePeriod]. It
// retries after database errors, and may run in several processes at once.
// Delivery is at least once. Every attempt of a call has the same
// Idempotency-Key, so a receiver that honors keys applies it once.
//
// retention is how long the queue's receivers store a key; pass the shortest.
// Attempts stop when 90% of it has passed since a call's first attempt. A
// shorter retention overrides it: that of the queue's relay in another process,
// or the Idempotency-Retention in a receiver's responses.
//
// A relay may send any call of its queue, so client must add a credential only
// for the origin that it belongs to. Relay returns an error if the Store already runs
// a relay for the queue with a different client or retention, or if both relays have
// a publisher.
//
// A 2xx delivers a call. A failure that the idem client would retry is retried,
// no sooner than its Retry-After. A rejection goes to the call's [AnswerFunc] if
// it proves that no attempt was applied. Any other result dead-letters the call;
// see [Store.Undelivered]. A redirect is not followed, and is not a delivery.
//
// client may be nil for a relay that has only [WithPublisher].
func (s *Store) Relay(ctx context.Context, client *http.Client, retention time.Duration, opts ...RelayOption) error {
	config := &relayConfig{
		Notifier:       &s.notifier,
		Logger:         s.logger,
		Retention:      retention,
		SendTimeout:    30 * time.Second,
		GracePeriod:    10 * time.Second,
		Concurrency:    16,
		InitialBackoff: time.Second,
		MaxBackoff:     10 * time.Minute,
		ComputeBackoff: backoff,
	}
	config.Store = relayStore{s, config}
	if client != nil {
		config.Client = new(*client)
		config.Client.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	}
	err := checkMinimum("Relay's retention", retention, time.Second)
	for _, opt := range opts {
		err = cmp.Or(err, opt(config))
	}
	switch {
	case err != nil:
		return err
	case client == nil && !config.HasPublisher:
		return errors.New("dedupe: Relay: the client is nil")
	}

	s.relayLock.RLock()
	defer s.relayLock.RUnlock()
	runCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.lifetime, cancel)()
	if err := s.registry.register(relayRegistration{runCtx, config.Queue, client, retention, config.HasPublisher}); err != nil {
		// Relay usually runs in its own goroutine, where its result is easily ignored.
		s.logger().ErrorContext(ctx, "dedupe: a relay was not started", "error", err)
		return fmt.Errorf("dedupe: Relay: %w", err)
	}
	if s.lifetime.Err() == nil {
		relay.Run(runCtx, &config.Config)
	}
	if ctx.Err() == nil {
		return errors.New("dedupe: Relay: the store is closed")
	}
	return nil
}

// relayConfig holds the settings of one run of [Store.Relay].
type relayConfig struct {
	relay.Config
	publish PublishFunc
}

// A RelayOption changes a setting of [Store.Relay].
type RelayOption func(*relayConfig) error

// WithQueue makes the relay send the calls whose [Call.Queue] is name, and no
// others. Each queue has its own client, retention and options. Without this
// option a relay serves the default queue, "".
func WithQueue(name string) RelayOption {
	return func(c *relayConfig) error {
		c.Queue = normalizeQueue(name)
		return checkName("dedupe: WithQueue: the name", c.Queue)
	}
}

// WithRetryRule also retries the responses for which shouldRetry returns true.
// It is called, concurrently, for each non-2xx response that would otherwise be
// final. Retries still end with the retention.
func WithRetryRule(shouldRetry func(status int, header http.Header) bool) RelayOption {
	return func(c *relayConfig) error {
		if shouldRetry == nil {
			return errors.New("dedupe: WithRetryRule: the function is nil")
		}
		c.RetryRule = shouldRetry
		return nil
	}
}

// WithSendTimeout limits one attempt of a call, including any retries that the
// client makes itself. The default is 30 seconds.
func WithSendTimeout(d time.Duration) RelayOption {
	return func(c *relayConfig) error {
		c.SendTimeout = d
		return checkMinimum("WithSendTimeout", d, time.Millisecond)
	}
}

// WithGracePeriod sets how long the attempts in flight may continue once the
// relay's context is canceled or its store is closed. They are then canceled, and
// a relay repeats them later. The default is 10 seconds, and 0 cancels them at once.
func WithGracePeriod(d time.Duration) RelayOption {
	return func(c *relayConfig) error {
		c.GracePeriod = d
		return checkMinimum("WithGracePeriod", d, 0)
	}
}

// WithBackoff sets the delay after a call's first failure, which doubles up to
// limit. Jitter reduces each delay by up to half. The defaults are 1 second
// and 10 minutes.
func WithBackoff(first, limit time.Duration) RelayOption {
	return func(c *relayConfig) error {
		c.InitialBackoff, c.MaxBackoff = first, limit
		return cmp.Or(checkMinimum("WithBackoff", first, time.Millisecond), checkMinimum("WithBackoff's limit", limit, first))
	}
}

// WithConcurrency limits how many calls a relay sends at once to one destination:
// a topic, or a scheme, host and port. Calls with different answer functions
// are counted separately. The limit is exact, so a URL that starts to stall can block its
// host for one send timeout. URLs that have timed out then share three quarters of the limit.
//
// Without this option the limit is 16, and a host can exceed it: if attempts that have run for
// 2 seconds occupy the whole limit, the relay probes the host's other URLs and serves those that respond.
func WithConcurrency(n int) RelayOption {
	return func(c *relayConfig) error {
		c.Concurrency, c.IsConcurrencyExact = n, true
		return checkMinimum("WithConcurrency", n, 1)
	}
}

// A PublishFunc sends a call to a message broker. It returns nil once the broker has
// the message, which counts as a response of 200. After an error it is retried
// with the same id, which consumers can use to deduplicate.
// It is called concurrently, and must return when ctx is canceled.
type PublishFunc func(ctx context.Context, id string, call Call) error

// WithPublisher passes the calls that have a Topic to publish. A relay without
// a publisher does not lease them.
func WithPublisher(publish PublishFunc) RelayOption {
	return func(c *relayConfig) error {
		if publish == nil {
			return errors.New("dedupe: WithPublisher: the function is nil")
		}
		c.publish, c.HasPublisher = publish, true
		return nil
	}
}
