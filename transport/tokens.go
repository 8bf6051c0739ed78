package transport

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/idemhttp/idem/internal/auth"
	"github.com/idemhttp/idem/internal/failover"
	"github.com/idemhttp/idem/internal/origin"
)

// A TokenSource supplies the Authorization header for an origin and its group, as for idem.WithTokens.
type TokenSource struct {
	Origin string
	Fetch  func(context.Context) (authorization string, expires time.Time, err error)
}

// originTokens is a TokenSource with its cache.
type originTokens struct {
	origin origin.Origin
	source *auth.Source
}

func (c *Config) parseTokens() (tokens []originTokens, errs error) {
	for i, t := range c.Tokens {
		o, err := origin.Parse(t.Origin)
		if t.Fetch == nil {
			err = errors.Join(err, errors.New("its Fetch is nil"))
		}
		if err != nil {
			errs = errors.Join(errs, fmt.Errorf("element %d of Tokens: %w", i, err))
		}
		tokens = append(tokens, originTokens{o, auth.NewSource(t.Fetch)})
	}
	return tokens, errs
}

// covers reports whether a token may be sent with req. Every earlier hop must be within the group too,
// since a server outside it could have chosen this request by its redirect.
func (t originTokens) covers(req *http.Request, groups failover.Groups) bool {
	for ; req != nil; req = req.Response.Request {
		if to := origin.Of(req.URL); groups.Between(t.origin, to) == failover.Unrelated || t.origin.IsDowngrade(to) {
			return false
		}
		if req.Response == nil {
			return true
		}
	}
	return false
}

// findTokenSource returns the source for req, or nil. An origin's own source takes precedence over its group's.
func (c *call) findTokenSource(req *http.Request) (source *auth.Source) {
	for _, t := range slices.Backward(c.transport.tokens) {
		if t.covers(req, c.settings.operation.Groups) {
			if t.origin == origin.Of(req.URL) {
				return t.source
			}
			source = t.source
		}
	}
	return source
}

// addToken sets the Authorization header of a, unless it has one or its origin has no token source.
func (c *call) addToken(ctx context.Context, a *attempt) error {
	source := c.findTokenSource(&a.req)
	if source == nil || a.req.Header.Get("Authorization") != "" {
		c.lastToken = nil
		return nil
	}
	token, err := source.Get(newHookContext(ctx, a.number), c.lastToken, c.op.NeedsSameCredential())
	if err != nil {
		return fmt.Errorf("fetching a token: %w", hookError{err})
	}
	if token != nil {
		a.req.Header.Set("Authorization", token.Authorization())
	}
	a.token, c.lastToken = token, token
	return nil
}

// reportStatusToToken tells the token cache whether the server accepted the token of a. It reports
// whether the request should be sent again. A replayed 401 says nothing about the token.
func (a *attempt) reportStatusToToken(isReplayed bool) (shouldResend bool) {
	if a.status() < 300 {
		a.token.Accept()
	}
	return a.status() == http.StatusUnauthorized && !isReplayed && a.token.Reject(a.req.Method+" "+a.req.URL.Host+a.req.URL.Path)
}
