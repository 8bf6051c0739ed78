package transport

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/idemhttp/idem/internal/failover"
	"github.com/idemhttp/idem/keys"
	"github.com/idemhttp/idem/retry"
)

// Config holds the settings of a Transport. Only Contract is required, and the zero value of every
// other field selects its default. The option of package idem that a field names documents it in full.
type Config struct {
	// Contract says which servers honor idempotency keys.
	Contract keys.Contract
	// Base sends each attempt (WithBase). The default is based on http.DefaultTransport, which is
	// read on each call if FollowDefaultTransport is set, and otherwise once.
	Base                   http.RoundTripper
	FollowDefaultTransport bool
	// ConfigureBase edits the default base once, in New (WithTransportConfig). Base must then be nil.
	ConfigureBase func(*http.Transport)

	// MaxAttempts includes the first attempt (WithMaxAttempts).
	MaxAttempts int
	// MaxWait limits the sum of a call's waits (WithMaxWait). A negative value allows none.
	MaxWait time.Duration
	// Backoff gives the delays between attempts (WithBackoff), unless Delay does (WithDelay).
	Backoff *retry.Policy
	Delay   func(Attempt) time.Duration
	// Random replaces math/rand/v2 as the source of all jitter.
	Random retry.Random

	// AttemptTimeout cancels an attempt that makes no progress (WithAttemptTimeout). A negative value
	// disables the default timeouts.
	AttemptTimeout time.Duration
	// IdleTimeout limits one Read of a response body (WithIdleTimeout).
	IdleTimeout time.Duration
	// HedgeDelay starts a second attempt at a slow read (WithHedging).
	HedgeDelay time.Duration
	// BodyLimit is the number of bytes kept of a one-shot request body (WithBodyLimit). A negative
	// value keeps none.
	BodyLimit int64

	// Budget gives each origin a fixed retry budget (WithBudget).
	Budget *retry.BudgetConfig
	// Unthrottled is WithoutBudget, FailFast is WithFailFast, and ThrottleKey is WithThrottleKey.
	Unthrottled, FailFast bool
	ThrottleKey           string

	// SafeToRepeat is WithSafeToRepeat, and ReadOnly is WithReadOnly.
	SafeToRepeat, ReadOnly bool

	// Replicas and Fallbacks list groups of origins (WithReplicas, WithFallbacks).
	Replicas, Fallbacks [][]string
	// Tokens supply the Authorization header (WithTokens).
	Tokens []TokenSource
	Hooks  Hooks
}

const defaultBodyLimit = 1 << 20

func (c *Config) validateLimits() (errs error) {
	requireNonNegative := func(field string, value int64) {
		if value < 0 {
			errs = errors.Join(errs, fmt.Errorf("%s must not be negative", field))
		}
	}
	requireNonNegative("MaxAttempts", int64(c.MaxAttempts))
	requireNonNegative("IdleTimeout", int64(c.IdleTimeout))
	requireNonNegative("HedgeDelay", int64(c.HedgeDelay))
	if p := c.Backoff; p != nil {
		requireNonNegative("a delay of Backoff", int64(min(p.InitialDelay, p.MaxDelay, p.MaxThrottledDelay)))
	}
	if b := c.Budget; b != nil && (b.MaxTokens < 1 || b.InitialTokens < 0 || b.RefillInterval <= 0) {
		errs = errors.Join(errs, fmt.Errorf("Budget is %+v, but needs MaxTokens of at least 1 and a positive RefillInterval", *b)) //nolint:staticcheck // it starts with a field name
	}
	return errs
}

func (c *Config) validateBase() error {
	if c.Base != nil && c.ConfigureBase != nil {
		return errors.New("WithTransportConfig edits the default base, which WithBase replaces; use only one of them")
	}
	return nil
}

func (c *Config) parseGroups() (failover.Groups, error) {
	var groups []failover.Group
	var errs error
	parse := func(field string, relation failover.Relation, lists [][]string) {
		for _, list := range lists {
			group, err := failover.ParseGroup(relation, list)
			if err != nil {
				errs = errors.Join(errs, fmt.Errorf("%s: %w", field, err))
			}
			groups = append(groups, group)
		}
	}
	parse("Replicas", failover.Replicas, c.Replicas)
	parse("Fallbacks", failover.Fallbacks, c.Fallbacks)
	if errs != nil {
		return nil, errs
	}
	return failover.NewGroups(groups)
}

func (c *Config) maxAttempts() int { return cmp.Or(c.MaxAttempts, defaultMaxAttempts) }

func (c *Config) bodyLimit() int64 { return max(cmp.Or(c.BodyLimit, defaultBodyLimit), 0) }

// attemptTimeout returns the user's timeout, where 0 is none, and whether the user has set one.
func (c *Config) attemptTimeout() (timeout time.Duration, isSet bool) {
	return max(c.AttemptTimeout, 0), c.AttemptTimeout != 0
}

func (c *Config) hasCustomBackoff() bool { return c.Backoff != nil || c.Delay != nil }

// hasDefaultPolicy reports whether the user has left the number and the timing of retries to idem.
func (c *Config) hasDefaultPolicy() bool {
	return c.MaxAttempts == 0 && c.MaxWait == 0 && !c.hasCustomBackoff() && c.Budget == nil
}

// backoffPolicy returns the zero policy if Delay is set, so that a retry waits only for that delay.
func (c *Config) backoffPolicy() (policy retry.Policy) {
	switch {
	case c.Delay != nil:
	case c.Backoff != nil:
		policy = *c.Backoff
	default:
		policy = retry.DefaultPolicy()
	}
	if c.Random != nil {
		policy.Random = c.Random
	}
	return policy
}

// scheduleProbeInterval limits the probe interval for a user's schedule, whose delays are unknown
// before the first failure.
const scheduleProbeInterval = 50 * time.Millisecond

// maxProbeInterval keeps an open circuit breaker from delaying a call by more than its own backoff would.
func (c *Config) maxProbeInterval() time.Duration {
	policy := c.backoffPolicy()
	if c.Delay != nil || policy.NewSchedule != nil {
		return scheduleProbeInterval
	}
	return policy.MaxDelay
}
