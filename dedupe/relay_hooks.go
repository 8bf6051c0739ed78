package dedupe

import (
	"context"
	"errors"
	"time"

	"github.com/idemhttp/idem/dedupe/internal/relay"
)

// An Attempt describes one attempt to send a call, for [WithAttemptHook] and [WithDeadLetterHook].
type Attempt struct {
	ID    string // of the call, and its Idempotency-Key
	Queue string

	// Destination is "scheme://host[:port]" or "topic:name". It omits the URL's
	// path and query, which may contain a secret.
	Destination string

	Number   int // from 1
	Status   int // 0 if there was no response, and 200 for a published message
	Duration time.Duration
	Err      error // nil only if the attempt succeeded
}

// WithAttemptHook calls hook after each attempt. It is called concurrently, and
// must not block. Several hooks run in the order of their options.
func WithAttemptHook(hook func(context.Context, Attempt)) RelayOption {
	return func(c *relayConfig) error {
		if hook == nil {
			return errors.New("dedupe: WithAttemptHook: the function is nil")
		}
		c.AttemptHooks = append(c.AttemptHooks, adaptHook(hook))
		return nil
	}
}

// WithDeadLetterHook calls hook after the relay has committed a call as a dead
// letter, and Err gives the cause. Status and Duration are 0 if the call expired
// while it waited for a retry. hook must not block. Several hooks run in the
// order of their options.
func WithDeadLetterHook(hook func(context.Context, Attempt)) RelayOption {
	return func(c *relayConfig) error {
		if hook == nil {
			return errors.New("dedupe: WithDeadLetterHook: the function is nil")
		}
		c.DeadLetterHooks = append(c.DeadLetterHooks, adaptHook(hook))
		return nil
	}
}

func adaptHook(hook func(context.Context, Attempt)) func(context.Context, relay.Attempt) {
	return func(ctx context.Context, attempt relay.Attempt) { hook(ctx, Attempt(attempt)) }
}
