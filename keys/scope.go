package keys

import (
	"cmp"
	"errors"
	"net/netip"
	"net/url"
	"path"
	"strconv"
	"strings"
	"unicode"

	"github.com/idemhttp/idem/internal/origin"
)

const alphanumeric = "abcdefghijklmnopqrstuvwxyz0123456789"

// A scope is a parsed entry of API.Hosts. An empty field matches any value.
type scope struct {
	scheme   string
	host     string // the required host name suffix if wildcard is true
	wildcard bool
	port     string
	path     pathPattern
}

func parseScope(text string) (scope, error) {
	text = strings.TrimSpace(text)
	if text == "" {
		return scope{}, errors.New("is empty")
	}
	if strings.ContainsAny(text, "@?#") {
		return scope{}, errors.New("must not contain credentials, a query or a fragment")
	}
	if ip, err := netip.ParseAddr(text); err == nil {
		return scope{host: ip.String(), path: matchAllPaths}, nil
	}
	if !strings.Contains(text, "://") {
		text = "//" + text
	}
	u, err := url.Parse(text)
	if err != nil {
		return scope{}, errors.New("is neither a host nor a URL")
	}
	if u.Scheme != "" && u.Scheme != "http" && u.Scheme != "https" {
		return scope{}, errors.New("must start with http:// or https://, or have no scheme")
	}
	s := scope{scheme: u.Scheme, port: origin.Of(u).Port()}
	if n, err := strconv.ParseUint(s.port, 10, 16); strings.HasSuffix(u.Host, ":") || s.port != "" && (err != nil || n == 0) {
		return scope{}, errors.New("has an invalid port")
	}
	s.host, s.wildcard = strings.CutPrefix(origin.Of(u).Hostname(), "*")
	if !s.hasValidHost() {
		return scope{}, errors.New("has an invalid host name")
	}
	s.path, err = parsePath(strings.TrimSuffix(u.EscapedPath(), "/*") + "/")
	s.path.includesRoot = true
	return s, err
}

func (s *scope) hasValidHost() bool {
	name := s.host
	if s.wildcard {
		if name == "" {
			return true
		}
		// "*example.com" would match the unrelated domain "notexample.com".
		if name[0] != '.' && name[0] != '-' {
			return false
		}
		name = name[1:]
	} else if _, err := netip.ParseAddr(name); err == nil {
		return true
	}
	for label := range strings.SplitSeq(name, ".") {
		if label == "" || strings.ContainsFunc(label, func(r rune) bool {
			return r != '-' && r != '_' && !unicode.In(r, unicode.Letter, unicode.Digit, unicode.Mark)
		}) {
			return false
		}
	}
	return true
}

// matchesExceptHost reports whether the scheme, port and path of u match s.
func (s *scope) matchesExceptHost(u *url.URL) bool {
	if s.scheme != "" && s.scheme != u.Scheme || s.port != "" && s.port != origin.Of(u).Port() {
		return false
	}
	return s.path.matches(u)
}

// redactSecrets removes the userinfo, query and fragment from a malformed API.Hosts entry, because
// they may contain credentials.
func redactSecrets(text string) string {
	if i := strings.LastIndexByte(text, '@'); i >= 0 {
		text = "..." + text[i:]
	}
	if i := strings.IndexAny(text, "?#"); i >= 0 {
		text = text[:i+1] + "..."
	}
	return text
}

// A pathPattern is a parsed entry of API.Paths, or the path of a base URL.
type pathPattern struct {
	segments     []string
	subtree      bool // match the descendants of the path in segments
	includesRoot bool // with subtree, also match that path itself
}

var matchAllPaths = pathPattern{subtree: true, includesRoot: true}

func parsePath(text string) (pathPattern, error) {
	text, err := url.PathUnescape(strings.TrimSpace(text))
	if err != nil || text == "" || strings.ContainsAny(text, "?#{}") {
		return pathPattern{}, errors.New("must be a path without a query, fragment or braces, such as /orders/*/capture")
	}
	p := pathPattern{subtree: strings.HasSuffix(text, "/")}
	p.segments = strings.FieldsFunc(path.Clean("/"+text), func(r rune) bool { return r == '/' })
	p.includesRoot = len(p.segments) == 0
	for _, segment := range p.segments {
		if segment != "*" && strings.Contains(segment, "*") {
			return pathPattern{}, errors.New("may use * only as a complete path segment")
		}
	}
	return p, nil
}

func (p pathPattern) matches(u *url.URL) bool {
	if p.subtree && len(p.segments) == 0 {
		return true
	}
	// path.Clean prevents /v1/../other from matching the pattern /v1/.
	remainingPath := strings.TrimPrefix(path.Clean(cmp.Or(u.Path, "/")), "/")
	for _, patternSegment := range p.segments {
		var pathSegment string
		pathSegment, remainingPath, _ = strings.Cut(remainingPath, "/")
		if pathSegment == "" || patternSegment != "*" && pathSegment != patternSegment {
			return false
		}
	}
	if remainingPath != "" {
		return p.subtree
	}
	return !p.subtree || p.includesRoot || strings.HasSuffix(u.Path, "/")
}
