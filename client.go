package idem

import (
	"errors"
	"fmt"
	"net/http"

	"github.com/idemhttp/idem/keys"
	"github.com/idemhttp/idem/transport"
)

// NewClient returns a client that retries safely. The contract says which servers honor idempotency
// keys: see [KeysHonoredBy] and [NoKeys].
//
// An invalid contract or option fails every call unsent, with an error that names it. Create one
// client and share it, since it holds the connection pool and the retry budget. It needs no closing.
func NewClient(c keys.Contract, opts ...Option) *http.Client {
	t, _ := newTransport(transport.Config{Contract: c, FollowDefaultTransport: true}, opts)
	return &http.Client{Transport: t}
}

// NewTransport returns the transport of [NewClient], for a client of your own or to be
// http.DefaultTransport. It captures http.DefaultTransport as its default base when it is called,
// so it can replace that variable. NewClient follows later changes to the variable.
func NewTransport(c keys.Contract, opts ...Option) http.RoundTripper {
	t, _ := newTransport(transport.Config{Contract: c}, opts)
	return t
}

// Validate returns the error that would fail every call of a client with this contract and these
// options, so that a program can stop at startup.
func Validate(c keys.Contract, opts ...Option) error {
	if _, err := newTransport(transport.Config{Contract: c}, opts); err != nil {
		return fmt.Errorf("idem: %w", err)
	}
	return nil
}

// newTransport returns a usable transport even with an error. That one fails every call with the error.
func newTransport(config transport.Config, opts []Option) (http.RoundTripper, error) {
	optionErr := applyOptions(&config, opts, clientLevel)
	t, configErr := transport.New(config)
	err := errors.Join(configErr, optionErr)
	if err == nil {
		return t, nil
	}
	if configErr != nil {
		// Keep what is valid, so that hooks still run and the report still says whether a call is a rerun.
		config.Replicas, config.Fallbacks, config.ConfigureBase = nil, nil, nil
		if config.Contract.Err() != nil {
			config.Contract = keys.None()
		}
		t, _ = transport.New(config)
	}
	return invalidTransport{t, err}, err
}

// An invalidTransport fails every call unsent, with err and a report.
type invalidTransport struct {
	*transport.Transport
	err error
}

func (t invalidTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	ctx := transport.NewContext(req.Context(), func(*transport.Config) error { return t.err })
	return t.Transport.RoundTrip(req.WithContext(ctx))
}

// KeysHonoredBy returns the contract under which every write to these hosts gets an Idempotency-Key
// header, and so can be retried. List only servers that honor it for 24 hours, since any other would
// apply a retried write again.
//
// An entry is a host on any port (api.example.com), a host and port, subdomains (*.example.com), a
// base URL whose path limits the scope, or "*" for every server. For vendors' presets and other
// headers, see package keys.
func KeysHonoredBy(hosts ...string) keys.Contract {
	return keys.Custom(keys.API{Hosts: hosts})
}

// NoKeys returns the contract under which no server is sent a key. Reads, PUT and DELETE are still
// retried, and so are other writes that provably had no effect.
func NoKeys() keys.Contract { return keys.None() }
