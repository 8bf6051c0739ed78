// Package origin normalizes the scheme, host and port of a URL, so that origins can be compared.
package origin

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
)

// An Origin is a scheme and a normalized host: in lower case, without a trailing dot or a default
// port, and with an IPv6 address in its canonical form.
type Origin struct{ Scheme, Host string }

// Of returns the origin of u.
func Of(u *url.URL) Origin {
	host, port := strings.ToLower(u.Host), ""
	if i := strings.LastIndexByte(host, ':'); i > strings.LastIndexByte(host, ']') {
		host, port = host[:i], host[i+1:]
	}
	name := strings.TrimSuffix(host, ".")
	if strings.HasPrefix(name, "[") {
		if ip, err := netip.ParseAddr(strings.Trim(name, "[]")); err == nil {
			name = "[" + ip.String() + "]"
		}
	}
	switch {
	case port == "" || port == defaultPort(u.Scheme):
		return Origin{u.Scheme, name}
	case name == host:
		return Origin{u.Scheme, strings.ToLower(u.Host)} // without allocating, for most URLs
	}
	return Origin{u.Scheme, name + ":" + port}
}

func defaultPort(scheme string) string {
	switch scheme {
	case "http":
		return "80"
	case "https":
		return "443"
	}
	return ""
}

// Hostname returns the host without its port or brackets.
func (o Origin) Hostname() string { return (&url.URL{Host: o.Host}).Hostname() }

// Port returns the port, which may be the scheme's default.
func (o Origin) Port() string { return cmp.Or((&url.URL{Host: o.Host}).Port(), defaultPort(o.Scheme)) }

// IsSameServer reports whether other is o, or its upgrade from http to https on the default ports.
func (o Origin) IsSameServer(other Origin) bool {
	return o == other || o.Scheme == "http" && other.Scheme == "https" && o.Host == other.Host && o.Port() == "80"
}

// Parse reads an origin as people type it. Without a scheme it is https.
func Parse(text string) (Origin, error) {
	text = strings.TrimSpace(text)
	if strings.ContainsAny(text, "@?#") { // the error does not quote text, which may contain a secret
		return Origin{}, errors.New("an origin must contain no credentials, query or fragment")
	}
	full := text
	if !strings.Contains(text, "://") {
		full = "https://" + text
	}
	u, err := url.Parse(full)
	switch {
	case err != nil, u.Scheme != "http" && u.Scheme != "https", !hasValidAddress(u):
		return Origin{}, fmt.Errorf("%q is not an origin such as https://api.example.com", text)
	case strings.Trim(u.Path, "/") != "":
		return Origin{}, fmt.Errorf("origin %q has a path; give only its scheme and host", text)
	}
	return Of(u), nil
}

func hasValidAddress(u *url.URL) bool {
	port, err := strconv.ParseUint(cmp.Or(u.Port(), "1"), 10, 16)
	return err == nil && port > 0 && u.Hostname() != "" && !strings.ContainsAny(u.Host, "*,") && !strings.HasSuffix(u.Host, ":")
}

func (o Origin) String() string {
	if o.Host == "" {
		return ""
	}
	return o.Scheme + "://" + o.Host
}

// IsDowngrade reports whether sending a request for o to other would move it from https to http.
func (o Origin) IsDowngrade(other Origin) bool { return o.Scheme == "https" && other.Scheme != "https" }
