// Package sdk is a client for examples/ledger, and a pattern for an SDK of your own.
//
// Calls are retried without creating duplicate charges. A failed call returns an [*Error], whose
// Outcome reports whether the charge was created.
package sdk

import (
	"bytes"
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/keys"
)

// A TokenSource returns a bearer token and its expiration time, or the zero time if it has none. It
// is called again when the token expires or the ledger rejects it.
type TokenSource func(context.Context) (token string, expires time.Time, err error)

// A Client calls one ledger. It is safe for concurrent use, and meant to be shared.
type Client struct {
	origin string
	http   *http.Client
}

// New returns a client for the ledger at origin, such as https://ledger.example.com. opts may add a
// logger or change the retry policy.
func New(origin string, tokens TokenSource, opts ...idem.Option) (*Client, error) {
	if tokens == nil {
		return nil, errors.New("ledger: the TokenSource is nil")
	}
	origin = strings.TrimSuffix(strings.TrimSpace(origin), "/")
	if !strings.Contains(origin, "://") {
		return nil, fmt.Errorf("ledger: origin %q must start with https:// or http://", origin)
	}
	// The ledger scopes keys by access token, so a retry with a new token would charge again.
	contract := keys.Custom(keys.API{Hosts: []string{origin}, MaxKeyLength: 255, PerCredential: true})
	bearer := idem.WithTokens(origin, func(ctx context.Context) (string, time.Time, error) {
		token, expires, err := tokens(ctx)
		return "Bearer " + token, expires, err
	})
	opts = append([]idem.Option{bearer}, opts...)
	if err := idem.Validate(contract, opts...); err != nil {
		return nil, fmt.Errorf("ledger: %w", err)
	}
	return &Client{origin, idem.NewClient(contract, opts...)}, nil
}

// sendRequest sends a request and decodes the JSON response. A non-nil error is an *Error.
func sendRequest[Result Charge | []Charge](ctx context.Context, c *Client, method, path string, body []byte) (result Result, err error) {
	req, err := http.NewRequestWithContext(ctx, method, c.origin+path, bytes.NewReader(body))
	if err != nil {
		return result, &Error{Outcome: idem.NotApplied, Err: err}
	}
	req.Header.Set("Content-Type", "application/json")
	resp, err := c.http.Do(req)
	if err != nil {
		return result, &Error{Report: idem.Inspect(nil, err), Err: err}
	}
	defer resp.Body.Close()
	if resp.StatusCode/100 != 2 {
		err = decodeProblem(resp)
	} else {
		err = json.UnmarshalRead(resp.Body, &result)
	}
	if err != nil {
		return result, &Error{Report: idem.Inspect(resp, err), Err: err}
	}
	return result, nil
}

func decodeProblem(resp *http.Response) *Problem {
	var p Problem
	_ = json.UnmarshalRead(io.LimitReader(resp.Body, 1<<16), &p) // a proxy's response may not be JSON
	p.Status = resp.StatusCode
	return &p
}
