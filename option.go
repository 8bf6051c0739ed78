package idem

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/idemhttp/idem/internal/operation"
	"github.com/idemhttp/idem/transport"
)

// An Option is a setting for a client or, through [NewContext], for one call. An invalid value fails
// the call unsent, with an error that names the option. The zero Option changes nothing.
type Option struct {
	configure func(*transport.Config)
	details   *optionDetails // nil for most options, which keeps those of one call cheap
}

type optionDetails struct {
	name      string
	err       error
	level     optionLevel // 0 for any
	editScope func(*operation.Scope)
}

// An optionLevel is where an option is given.
type optionLevel uint8

const (
	clientLevel optionLevel = iota + 1
	callLevel
)

// newOption returns the Option that runs configure, or fails with err if that is not nil.
func newOption(name string, err error, configure func(*transport.Config)) Option {
	if err != nil {
		return Option{details: &optionDetails{name: name, err: err}}
	}
	return Option{configure: configure}
}

// newClientOption is newOption for a setting that holds state for all calls.
func newClientOption(name string, err error, configure func(*transport.Config)) Option {
	return Option{configure: configure, details: &optionDetails{name: name, err: err, level: clientLevel}}
}

// newScopeOption is newOption for a setting that identifies the write of one call.
func newScopeOption(name string, err error, editScope func(*operation.Scope)) Option {
	return Option{details: &optionDetails{name: name, err: err, level: callLevel, editScope: editScope}}
}

// NewContext returns a context whose calls have these options, in addition to the client's and to any
// that ctx already has.
func NewContext(ctx context.Context, opts ...Option) context.Context {
	ownOpts := slices.Clone(opts)
	for _, o := range ownOpts {
		if d := o.details; d != nil && d.editScope != nil && d.err == nil {
			scope := operation.ScopeOf(ctx)
			d.editScope(&scope)
			ctx = operation.WithScope(ctx, scope)
		}
	}
	return transport.NewContext(ctx, func(config *transport.Config) error { return applyOptions(config, ownOpts, callLevel) })
}

// applyOptions applies every valid option, so that even a call that fails unsent runs its hooks. It
// returns the errors of the rest.
func applyOptions(config *transport.Config, opts []Option, level optionLevel) (errs error) {
	for _, o := range opts {
		if err := o.details.validate(level); err != nil {
			errs = errors.Join(errs, fmt.Errorf("%s: %w", o.details.name, err))
		} else if o.configure != nil {
			o.configure(config)
		}
	}
	return errs
}

func (d *optionDetails) validate(level optionLevel) error {
	switch {
	case d == nil:
		return nil
	case d.level == callLevel && level == clientLevel:
		return errors.New("is for one call, not a client; give it to NewContext")
	case d.level == clientLevel && level == callLevel:
		return errors.New("is for a client, not one call; give it to NewClient")
	}
	return d.err
}

func requireAtLeast[N ~int | ~int64](value, minValue N) error {
	if value < minValue {
		return fmt.Errorf("got %v, need at least %v", value, minValue)
	}
	return nil
}

func requireNonNil(isNil bool) error {
	if isNil {
		return errors.New("got nil")
	}
	return nil
}

// WithOperation names a write, so that it has the same key whenever and wherever it is made: after a
// crash, or from an SDK's own retry loop. The key is keys.Derive(name...), and replaces any that is on
// the request. It is for [NewContext] only.
//
// Names nest: WithOperation("pay") under WithOperation("order", id) is the name ("order", id, "pay").
// A write fails unsent if its name is inside another with the same first part. That happens in a loop
// that assigns each new context to ctx.
//
// One name means one write. Under one context, a second write with another method, URL or body fails
// unsent with [ErrOperationReused]. A write that can get no key and is not otherwise repeatable also
// fails unsent. Reads are unaffected.
//
// The context records when the write was first sent, and at which origin and under which credential it
// may have been applied. A later call with that context must match the origin and the credential, and
// be within the retention. Since an earlier run may have used the key, a failure is [Unknown] unless
// the server shows otherwise.
func WithOperation(name ...string) Option {
	parts := slices.Clone(name)
	var err error
	// An id that was never filled in would give every order the same key.
	if i := slices.IndexFunc(parts, func(part string) bool { return strings.TrimSpace(part) == "" }); i >= 0 {
		err = fmt.Errorf("part %d of the name is blank", i+1)
	} else if len(parts) == 0 {
		err = errors.New("got no name")
	}
	return newScopeOption("WithOperation", err, func(s *operation.Scope) { s.Name = s.Name.Add(parts...) })
}

// WithKey gives a write the key that its caller chose, in the header that the contract names. In all
// else it is like [WithOperation], and the innermost of the two gives the key. WithOperation("pay")
// inside WithKey(k) is the name (k, "pay"). It is for [NewContext] only.
//
// Spaces around the key are dropped. A key that is blank, is not printable ASCII, or is longer than
// the contract allows fails the call unsent.
func WithKey(key string) Option {
	trimmed := strings.TrimSpace(key)
	var err error
	if i := strings.IndexFunc(trimmed, func(r rune) bool { return r < ' ' || r > '~' }); i >= 0 {
		err = fmt.Errorf("byte %d of the key is not printable ASCII", i+1)
	} else if trimmed == "" {
		err = errors.New("the key is blank")
	}
	return newScopeOption("WithKey", err, func(s *operation.Scope) { s.Name = s.Name.WithKey(trimmed) })
}

// WithFirstRun asserts that the key or the name of a write has never been sent before. A rejection is
// then [NotApplied] instead of [Unknown]. That holds for the first call with each key under the
// context, since a second call is a rerun. It is for [NewContext] only.
//
// A new key or name needs it if the contract has PerCredential and the token is from [WithTokens].
func WithFirstRun() Option {
	return newScopeOption("WithFirstRun", nil, func(s *operation.Scope) { s.FirstRun = new(operation.FirstRun) })
}

// WithFirstSent says when a named operation was first sent, or gives any earlier time. Once the
// contract's retention has passed since then, the server may no longer have the key, and the write
// fails unsent with a [*KeyExpiredError]. It is for [NewContext] only.
func WithFirstSent(t time.Time) Option {
	var err error
	if year := t.Year(); year < 1970 || year > 2200 {
		err = fmt.Errorf("got the year %d; is the time unset?", year)
	}
	return newScopeOption("WithFirstSent", err, func(s *operation.Scope) { s.FirstSent = t })
}

// WithSafeToRepeat asserts that a write has the same effect however often it is applied: it has an id
// that the client chose, has a key in its body, or only sets absolute values. It is then retried as a
// PUT would be. [WithOperation] and [WithKey] cancel this option if the client or an outer context set it.
func WithSafeToRepeat() Option {
	return Option{configure: func(c *transport.Config) { c.SafeToRepeat = true }}
}

// WithReadOnly asserts that a POST only reads, as a search or a GraphQL query does. It then gets no
// key, does not use the operation's name, and is retried, hedged, resumed and failed over as a GET
// would be. Other methods are unaffected. [WithOperation] and [WithKey] cancel this option if the
// client or an outer context set it.
func WithReadOnly() Option {
	return Option{configure: func(c *transport.Config) { c.ReadOnly = true }}
}
