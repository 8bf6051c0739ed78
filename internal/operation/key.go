package operation

import (
	"cmp"
	"net/http"
	"strconv"
	"strings"

	"github.com/idemhttp/idem/internal/roundtrip"
	"github.com/idemhttp/idem/keys"
)

// A key is the idempotency key of one operation.
type key struct {
	value  string
	source keySource
}

// A keySource is where a key comes from, in increasing order of precedence.
type keySource uint8

const (
	noSource keySource = iota
	fromRandom
	fromCaller
	fromName
)

// A KeyHeader is a key as it was set on a request. The zero value means that none was.
type KeyHeader struct {
	name, value string
	isRandom    bool
}

// isStable reports whether the program chose the key, so that another run may use it too.
func (k *key) isStable() bool { return k.source > fromRandom }

// setHeader sets the key in h for a server that api covers. A server outside the contract gets a key
// only if the caller has set one, and that does not make the write repeatable.
func (k *key) setHeader(h http.Header, api *keys.API) KeyHeader {
	name, callerValue, matchCount := findKeyHeader(h, api)
	if matchCount > 0 {
		RemoveHeader(h, name)
	}
	if api == nil && callerValue == "" {
		return KeyHeader{}
	}
	header := KeyHeader{name: name, value: callerValue}
	if k.source == fromName || callerValue == "" {
		if k.source == noSource {
			k.value, k.source = keys.Random(), fromRandom
		}
		header.value, header.isRandom = k.format(api), k.source == fromRandom
	}
	h[header.name] = []string{header.value}
	return header
}

// format returns the key in the form that a server under api expects.
func (k *key) format(api *keys.API) string {
	if api != nil && api.Quoted && unquote(k.value) == k.value {
		return strconv.Quote(k.value) // for printable ASCII, the same as a structured field's string
	}
	return k.value
}

// isKeyHeader reports whether the header name carries the key under api. Outside the contract, that is
// either of the two headers that net/http recognizes.
func isKeyHeader(name string, api *keys.API) bool {
	if api == nil {
		return roundtrip.IsKeyHeader(name)
	}
	return isSameHeader(name, api.Header)
}

// findKeyHeader returns the header that carries the key under api, and its value in h. matchCount
// counts the spellings of it in h, with or without a value.
func findKeyHeader(h http.Header, api *keys.API) (name, value string, matchCount int) {
	for candidate, values := range h {
		if !isKeyHeader(candidate, api) {
			continue
		}
		matchCount++
		if len(values) > 0 && strings.TrimSpace(values[0]) != "" && (value == "" || candidate < name) {
			name, value = candidate, values[0]
		}
	}
	if value == "" && api != nil {
		name = api.Header
	}
	return name, value, matchCount
}

// findCallerKey returns a key that the caller has set, or "". The contract's header takes precedence,
// because that is the one which the server reads.
func findCallerKey(h http.Header, api *keys.API) string {
	for name := range h { // most requests have none, and need only this pass
		if isKeyHeader(name, api) || isKeyHeader(name, nil) {
			_, contractValue, _ := findKeyHeader(h, api)
			_, standardValue, _ := findKeyHeader(h, nil)
			return cmp.Or(contractValue, standardValue)
		}
	}
	return ""
}

func unquote(key string) string {
	if !strings.HasPrefix(key, `"`) {
		return key
	}
	if text, err := strconv.Unquote(key); err == nil {
		return text
	}
	return key
}

func isSameHeader(a, b string) bool { return len(a) == len(b) && strings.EqualFold(a, b) }

// RemoveHeader deletes a header in every spelling.
func RemoveHeader(h http.Header, name string) {
	for spelling := range h {
		if isSameHeader(spelling, name) {
			delete(h, spelling)
		}
	}
}
