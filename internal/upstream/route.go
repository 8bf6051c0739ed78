package upstream

import (
	"hash/maphash"
	"net/http"
	"strings"

	"github.com/idemhttp/idem/internal/origin"
)

// A Route identifies the requests that share a retry budget and a circuit breaker: those with the
// same origin, method, credentials and path, ignoring the ids in the path.
type Route struct {
	req      *http.Request // nil once the hashes are computed
	origin   origin.Origin
	hash     uint64
	pattern  uint64 // hash without the credentials
	resource uint64 // a hash of the whole path and the query
}

// RouteOf returns the route of req, which must not change until [Route.Resolve]. Hashing is
// deferred, since a healthy origin needs none.
func RouteOf(req *http.Request) Route { return Route{req: req, origin: origin.Of(req.URL)} }

// Origin returns the origin of the route.
func (r *Route) Origin() origin.Origin { return r.origin }

// Resolve computes the hashes, after which r no longer refers to its request.
func (r *Route) Resolve() {
	if req := r.req; req != nil {
		r.pattern = hashPathPattern(req)
		r.hash = r.pattern + hashCredentials(req)
		r.resource = maphash.Comparable(hashSeed, [2]string{req.URL.Path, req.URL.RawQuery})
		r.req = nil
	}
}

// hashSeed is random, so that a hash reveals nothing about a credential.
var hashSeed = maphash.MakeSeed()

// hashPathPattern hashes the method, and the path without its ids.
func hashPathPattern(req *http.Request) uint64 {
	var h maphash.Hash
	h.SetSeed(hashSeed)
	_, _ = h.WriteString(req.Method)
	for segment := range strings.SplitSeq(req.URL.Path, "/") {
		_ = h.WriteByte('/')
		if !isID(segment) {
			_, _ = h.WriteString(segment)
		}
	}
	return h.Sum64()
}

// hashCredentials hashes the headers and query parameters that usually identify a tenant.
func hashCredentials(req *http.Request) (sum uint64) {
	for name, values := range req.Header {
		if len(values) > 0 && isCredential(name) {
			identity, _, _ := strings.Cut(values[0], "Signature=") // AWS signs each request
			sum += maphash.String(hashSeed, identity)
		}
	}
	for pair := range strings.SplitSeq(req.URL.RawQuery, "&") {
		if name, value, _ := strings.Cut(pair, "="); name == "key" || isCredential(name) {
			sum += maphash.String(hashSeed, value)
		}
	}
	return sum
}

// isID tells 123, a UUID and cus_NffrFeUfNV2Hib from v1, oauth2 and payment_intents.
func isID(segment string) bool {
	var digitCount, capitalCount int
	for _, c := range []byte(segment) {
		switch {
		case '0' <= c && c <= '9':
			digitCount++
		case 'A' <= c && c <= 'Z':
			capitalCount++
		}
	}
	return digitCount == len(segment) || digitCount >= 3 || digitCount > 0 && len(segment) >= 8 ||
		capitalCount >= 3 && strings.Contains(segment, "_")
}

var credentialSuffixes = [...]string{
	"authorization", "cookie", "api-key", "api_key", "apikey", "subscription-key",
	"access-token", "access_token", "auth-token", "private-token", "-account", "-organization", "tenant", "tenant-id",
}

func isCredential(name string) bool {
	for _, suffix := range credentialSuffixes {
		if len(name) >= len(suffix) && strings.EqualFold(name[len(name)-len(suffix):], suffix) {
			return true
		}
	}
	return false
}
