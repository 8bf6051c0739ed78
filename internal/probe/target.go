package probe

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/idemhttp/idem/keys"
)

// A Target describes the write request to check. The API must accept it any number of times.
type Target struct {
	Method string // default POST
	URL    *url.URL
	Header http.Header
	Body   []byte

	// OtherBody is a second valid body. If it is nil, the check that needs it
	// is inconclusive.
	OtherBody []byte

	KeyHeader string // default keys.DefaultHeader
	QuoteKey  bool

	// Ignore lists response fields, including their nested fields, that may differ in a replay.
	Ignore []string

	// Effects, if not nil, returns the number of writes applied so far.
	Effects func() int

	TLS          *tls.Config
	Timeout      time.Duration // for one request; default 30 s
	RetryTimeout time.Duration // for retrying rate-limited and in-progress responses; default 10 s
}

var httpTokenPattern = regexp.MustCompile("^[-!#$%&'*+.^_`|~0-9A-Za-z]+$")

// framingHeaders are removed from Target.Header, because they change the framing or encoding of the
// request or response.
var framingHeaders = []string{"Accept-Encoding", "Connection", "Content-Length", "Expect", "Transfer-Encoding"}

// withDefaults returns a copy of t with defaults applied and headers normalized.
func (t Target) withDefaults() Target {
	t.Method = cmp.Or(strings.ToUpper(strings.TrimSpace(t.Method)), http.MethodPost)
	t.KeyHeader = cmp.Or(strings.TrimSpace(t.KeyHeader), keys.DefaultHeader)
	t.Timeout = cmp.Or(t.Timeout, 30*time.Second)
	t.RetryTimeout = cmp.Or(t.RetryTimeout, 10*time.Second)

	header := make(http.Header)
	for name, values := range t.Header {
		name = http.CanonicalHeaderKey(name)
		if !slices.Contains(framingHeaders, name) {
			header[name] = append(header[name], values...)
		}
	}
	if _, hasContentType := header["Content-Type"]; !hasContentType && len(t.Body)+len(t.OtherBody) > 0 {
		header.Set("Content-Type", "application/x-www-form-urlencoded")
		if isJSON(t.Body) || len(t.Body) == 0 && isJSON(t.OtherBody) {
			header.Set("Content-Type", "application/json")
		}
	}
	t.Header = header
	return t
}

// validate returns an error if t is invalid. Errors omit field values, which may contain credentials.
func (t Target) validate() error {
	switch {
	case t.URL == nil || t.URL.Hostname() == "":
		return errors.New("the URL has no host")
	case t.URL.Scheme != "http" && t.URL.Scheme != "https":
		return errors.New("the URL must start with http:// or https://")
	case !hasValidPort(t.URL):
		return errors.New("the URL's port must be between 1 and 65535")
	case !isValidHostHeader(t.Header.Get("Host")):
		return errors.New("the Host header must be a host name or address, with an optional port")
	case strings.Contains(t.URL.RawQuery, " "):
		return errors.New("the URL's query contains a space: encode it as %20")
	case !httpTokenPattern.MatchString(t.Method):
		return errors.New("the method must be an HTTP token, such as POST")
	case slices.Contains([]string{"GET", "HEAD", "OPTIONS", "TRACE", "QUERY", "CONNECT"}, t.Method):
		return fmt.Errorf("%s is not a write method and needs no key: use a method such as POST", t.Method)
	case !httpTokenPattern.MatchString(t.KeyHeader):
		return errors.New("the key header must be a header name without a value, such as X-Idempotency-Key")
	case t.OtherBody != nil && hasSameContent(t.Body, t.OtherBody):
		return errors.New("the other body has the same content as the first: change a value in it")
	}
	if err := keys.Custom(keys.API{Hosts: []string{"*"}, Header: t.KeyHeader}).Err(); err != nil {
		return err // quotes only the name of a reserved header
	}
	for name, values := range t.Header {
		if !httpTokenPattern.MatchString(name) {
			return errors.New("a header name is empty or contains a space or separator")
		}
		if strings.ContainsFunc(strings.Join(values, ""), func(r rune) bool { return r != '\t' && unicode.IsControl(r) }) {
			return fmt.Errorf("the value of header %s contains a line break or another control character", name)
		}
	}
	return nil
}

// hasValidPort accepts a URL without a port, but not one with a colon and no number.
func hasValidPort(u *url.URL) bool {
	if u.Port() == "" {
		return !strings.HasSuffix(u.Host, ":")
	}
	port, err := strconv.ParseUint(u.Port(), 10, 16)
	return err == nil && port > 0
}

// isValidHostHeader accepts "", for which the URL's host is sent.
func isValidHostHeader(host string) bool {
	u, err := url.Parse("//" + host)
	return err == nil && u.Host == host && hasValidPort(u)
}

// hasSameContent reports whether two bodies are equal, ignoring JSON whitespace and member order.
func hasSameContent(left, right []byte) bool {
	if isJSON(left) && isJSON(right) {
		return maps.Equal(parseBody(left), parseBody(right))
	}
	return slices.Equal(left, right)
}
