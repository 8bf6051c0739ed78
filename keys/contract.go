package keys

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/idemhttp/idem/internal/origin"
)

// Default values of [API.Header] and [API.Retention].
const (
	DefaultHeader    = "Idempotency-Key"
	DefaultRetention = 24 * time.Hour
)

const uuidLength = 36

// reservedHeaders are dropped, overwritten or interpreted by net/http, proxies or servers.
var reservedHeaders = []string{
	"Accept-Encoding", "Authorization", "Connection", "Content-Encoding", "Content-Length", "Content-Type", "Cookie", "Expect",
	"Host", "Keep-Alive", "Proxy-Authorization", "Proxy-Connection", "Te", "Trailer", "Transfer-Encoding", "Upgrade",
}

// An API describes how a set of servers handles idempotency keys. It must cover only endpoints that
// honor keys, because any other endpoint applies a retried write again.
type API struct {
	// Hosts lists the covered servers, and is required. An entry is a host on any port
	// (api.example.com), a host and port, a subdomain wildcard (*.example.com), a base URL whose
	// scheme, port and path limit the scope, or "*" for every server.
	Hosts []string

	// Methods lists the HTTP methods that accept a key. The default is every unsafe method.
	Methods []string

	// Paths lists the absolute URL paths that accept a key. A path matches exactly, except that *
	// matches one segment and a trailing slash matches the subtree. The default is every path.
	Paths []string

	// Header is the name of the request header for the key. The default is [DefaultHeader]. A header
	// that HTTP reserves, such as Host or Connection, is an error.
	Header string

	// Quoted sends the key in double quotes, as the IETF draft specifies.
	Quoted bool

	// Retention is the minimum time for which the server stores a key. After it elapses, the client
	// sends no retry, and no rerun of an operation that has idem.WithFirstSent. The default is
	// [DefaultRetention].
	Retention time.Duration

	// PerCredential indicates that the server scopes keys to the exact Authorization header value, so
	// a retry with a refreshed access token would apply the write again. A write that may have been
	// applied is then not retried with a different value.
	PerCredential bool

	// RetryHeader names a response header whose value "true" requests a retry and whose value "false"
	// forbids one. X-Should-Retry and Stripe-Should-Retry are always read.
	RetryHeader string

	// RetryOnlyIfAsked treats a missing RetryHeader as the value "false".
	RetryOnlyIfAsked bool

	// Declines lists the 4xx status codes that the operation itself returns, such as 402 for a
	// declined card. They prove that no attempt was applied.
	Declines []int

	// ReplayHeader names a response header whose value "true" marks a replayed response.
	// Idempotent-Replayed is always read.
	ReplayHeader string

	// MaxKeyLength is the server's maximum key length in bytes, or 0 if it is unknown. A write with a
	// longer key fails before it is sent.
	MaxKeyLength int

	// Interpret, if not nil, classifies each response to a covered write before the client's retry
	// rules run. It may read the body; the caller still receives the complete body. It must be safe
	// for concurrent use.
	Interpret func(*http.Response) Meaning
}

// A Meaning is the API-specific classification of a response, returned by [API.Interpret].
type Meaning uint8

// Each Meaning corresponds to a decision of an idem.WithRetryRule function.
const (
	Usual    Meaning = iota // use the default classification, as idem.NoOpinion
	Applied                 // the write was applied, as idem.StopApplied
	Declined                // the write was declined, as idem.StopDeclined
	TryAgain                // the write was not applied and is retryable, as idem.RetryNotApplied
)

// A Contract specifies which servers honor idempotency keys, and how. It is immutable. The zero
// Contract is invalid, so that key support is always declared explicitly.
type Contract struct {
	rules         []rule             // sorted by descending specificity
	rulesByHost   map[string][]*rule // the rules with an exact host, indexed by host name
	wildcardRules []*rule            // the rules with a wildcard host
	valid         bool
	err           error
}

type rule struct {
	scope scope
	path  pathPattern // one entry of API.Paths
	api   *API
}

// None returns the contract under which no server honors keys.
func None() Contract { return Contract{valid: true} }

// Custom returns the contract that api describes. If api is invalid, [Contract.Err] returns the
// validation error, and each call fails before a request is sent.
func Custom(api API) Contract {
	rules, err := compileRules(api)
	if err != nil {
		return Contract{err: fmt.Errorf("key contract: %w", err)}
	}
	return Join(Contract{rules: rules, valid: true})
}

// Join returns the union of contracts. Where they overlap, the more specific one takes precedence,
// regardless of argument order. The criteria are, in order: the host, a port other than 80 and 443,
// the path, any port or scheme, and the methods. Of two equally specific contracts, the earlier takes
// precedence.
//
// A path in a base URL is compared like one in [API.Paths]. The path with more segments is more
// specific, then the one with fewer wildcards, then an exact path before a subtree.
func Join(contracts ...Contract) Contract {
	if len(contracts) == 0 {
		return Contract{err: errors.New("key contract: Join needs at least one contract")}
	}
	joined := None()
	for _, c := range contracts {
		if err := c.Err(); err != nil {
			return Contract{err: err}
		}
		joined.rules = append(joined.rules, c.rules...)
	}
	slices.SortStableFunc(joined.rules, compareRules)
	joined.rulesByHost = map[string][]*rule{}
	for i := range joined.rules {
		r := &joined.rules[i]
		if r.scope.wildcard {
			joined.wildcardRules = append(joined.wildcardRules, r)
		} else {
			joined.rulesByHost[r.scope.host] = append(joined.rulesByHost[r.scope.host], r)
		}
	}
	return joined
}

// Err returns the validation error of c, or nil if c is valid.
func (c Contract) Err() error {
	if c.err == nil && !c.valid {
		return errors.New("key contract: none given; use idem.KeysHonoredBy or NoKeys, or a contract of package keys")
	}
	return c.err
}

// Lookup returns the API that covers a write with method and URL u, with defaults applied, or nil if
// there is none. The result must not be modified.
func (c Contract) Lookup(method string, u *url.URL) *API {
	host := origin.Of(u).Hostname()
	for _, rules := range [...][]*rule{c.rulesByHost[host], c.wildcardRules} {
		for _, r := range rules {
			if strings.HasSuffix(host, r.scope.host) && r.matchesExceptHost(method, u) {
				return r.api
			}
		}
	}
	return nil
}

// matchesExceptHost reports whether method and u match r. The caller compares the host.
func (r *rule) matchesExceptHost(method string, u *url.URL) bool {
	if len(r.api.Methods) > 0 && !slices.Contains(r.api.Methods, method) {
		return false
	}
	return r.scope.matchesExceptHost(u) && r.path.matches(u)
}

func compileRules(api API) ([]rule, error) {
	if len(api.Hosts) == 0 {
		return nil, errors.New("no hosts listed; use NoKeys if no server honors keys")
	}
	if err := api.normalize(); err != nil {
		return nil, err
	}
	var paths []pathPattern
	for _, text := range api.Paths {
		p, err := parsePath(text)
		if err != nil {
			return nil, fmt.Errorf("path %q: %w", text, err)
		}
		paths = append(paths, p)
	}
	if len(paths) == 0 {
		paths = []pathPattern{matchAllPaths}
	}
	var rules []rule
	for i, text := range api.Hosts {
		s, err := parseScope(text)
		if err != nil {
			return nil, fmt.Errorf("host %d, %q: %w", i+1, redactSecrets(text), err)
		}
		for _, p := range paths {
			rules = append(rules, rule{scope: s, path: p, api: &api})
		}
	}
	return rules, nil
}

// normalize applies defaults, validates api, and clones the slices that Lookup's callers read.
func (api *API) normalize() error {
	api.Header = cmp.Or(api.Header, DefaultHeader)
	api.Retention = cmp.Or(api.Retention, DefaultRetention)
	api.Methods, api.Declines = slices.Clone(api.Methods), slices.Clone(api.Declines)

	if err := normalizeName("Header", &api.Header, http.CanonicalHeaderKey); err != nil {
		return err
	}
	if slices.Contains(reservedHeaders, api.Header) {
		return fmt.Errorf("header %s is reserved by HTTP and cannot carry an idempotency key", api.Header)
	}
	if api.RetryHeader != "" || api.RetryOnlyIfAsked {
		if err := normalizeName("RetryHeader", &api.RetryHeader, http.CanonicalHeaderKey); err != nil {
			return err
		}
	}
	if api.ReplayHeader != "" {
		if err := normalizeName("ReplayHeader", &api.ReplayHeader, http.CanonicalHeaderKey); err != nil {
			return err
		}
	}
	for i := range api.Methods {
		if err := normalizeName("Methods", &api.Methods[i], strings.ToUpper); err != nil {
			return err
		}
	}
	if api.Retention < 0 {
		return fmt.Errorf("negative Retention %v", api.Retention)
	}
	if api.MaxKeyLength != 0 && api.MaxKeyLength < uuidLength {
		return fmt.Errorf("MaxKeyLength %d is less than the %d bytes of a UUID", api.MaxKeyLength, uuidLength)
	}
	for _, status := range api.Declines {
		if status/100 != 4 {
			return fmt.Errorf("status %d in Declines is not a 4xx", status)
		}
	}
	return nil
}

// normalizeName validates *name as an HTTP token and replaces it with its canonical form. field is the
// API field to name in the error.
func normalizeName(field string, name *string, canonicalize func(string) string) error {
	text := strings.TrimSpace(*name)
	if text == "" || strings.Trim(strings.ToLower(text), alphanumeric+"!#$%&'*+-.^_`|~") != "" {
		return fmt.Errorf("%q is not a valid name in %s", *name, field)
	}
	*name = canonicalize(text)
	return nil
}
