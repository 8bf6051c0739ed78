// Package transport is idem's http.RoundTripper, configured by a struct. Most programs use package
// idem instead, which builds one from options and can also name operations.
//
// To read the code, start at call.go. A call makes attempts in a loop: prepare.go builds each one,
// classify.go says what its result means, and decideRetry in decide.go says whether another follows.
package transport

import (
	"errors"
	"net/http"
	"net/url"

	"github.com/idemhttp/idem/internal/operation"
	"github.com/idemhttp/idem/internal/roundtrip"
	"github.com/idemhttp/idem/internal/upstream"
)

// A Transport retries requests without applying a write twice. It is safe for concurrent use, never
// modifies a request, and closes the request's body on every path.
type Transport struct {
	settings    settings // of a call whose context changes none
	tokens      []originTokens
	defaultBase *roundtrip.DefaultBase
	table       *upstream.Table
	jitter      sharedJitter
}

// settings are the parameters of one call.
type settings struct {
	Config
	operation operation.Settings
}

// New returns a Transport, or an error that names each invalid field of config.
func New(config Config) (*Transport, error) {
	groups, groupErr := config.parseGroups()
	tokens, tokenErr := config.parseTokens()
	if err := errors.Join(config.Contract.Err(), config.validateLimits(), config.validateBase(), groupErr, tokenErr); err != nil {
		return nil, err
	}
	if config.ConfigureBase != nil {
		config.Base = roundtrip.NewConfiguredBase(config.ConfigureBase)
	}
	return &Transport{
		settings: settings{config, operation.Settings{
			Contract: config.Contract, Groups: groups, Journal: new(operation.Journal),
			IsSafeToRepeat: config.SafeToRepeat, IsReadOnly: config.ReadOnly,
		}},
		tokens:      tokens,
		defaultBase: roundtrip.NewDefaultBase(),
		table:       upstream.NewTable(upstream.Config{FixedBudget: config.Budget, Random: config.Random}),
	}, nil
}

// RoundTrip implements http.RoundTripper. Its errors have the type [*Error].
func (t *Transport) RoundTrip(req *http.Request) (*http.Response, error) {
	ctx, s, invalidErr := t.resolveSettings(req)
	if req.URL == nil {
		req, invalidErr = new(*req), errors.Join(errors.New("nil Request.URL"), invalidErr)
		req.URL = &url.URL{}
	}
	// An invalid call still needs its report, since earlier hops and runs may have applied the write.
	return t.newCall(ctx, req, s).do(invalidErr)
}

// isTransport identifies a Transport even when it is embedded, as package idem does for invalid options.
func (*Transport) isTransport() {}

// CloseIdleConnections closes the idle connections of the base transport.
func (t *Transport) CloseIdleConnections() {
	if t.settings.Base != nil {
		roundtrip.CloseIdle(t.settings.Base)
	} else {
		t.defaultBase.CloseIdle(t.settings.FollowDefaultTransport)
	}
}

// A HostState is a Transport's view of one host. Its fields are those of idem.HostState.
type HostState struct {
	Down, Limited bool
	Pace          float64
	Waiting       int
}

// Snapshot returns the state of each host that is in a group, has failed recently, or has waiting calls.
func (t *Transport) Snapshot() map[string]HostState {
	states := map[string]HostState{}
	for o := range t.settings.operation.Groups {
		states[o.Host] = HostState{}
	}
	for host, state := range t.table.Snapshot() {
		states[host] = HostState(state)
	}
	return states
}
