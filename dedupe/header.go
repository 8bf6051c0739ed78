package dedupe

import (
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

const (
	// maxHeaderBytes limits a stored header, once encoded. It also keeps the
	// number of values below what url.ParseQuery accepts.
	maxHeaderBytes = 16 << 10

	// nilValueMarker encodes a header name without values, which stops net/http from adding
	// that header itself. No valid header value is equal to it.
	nilValueMarker = "\x00"
)

// encodeHeader returns the stored form of h. Unlike JSON, the URL query
// encoding keeps every byte.
func encodeHeader(h http.Header) (string, error) {
	values := make(url.Values, len(h))
	for name, v := range h {
		if len(v) == 0 {
			v = []string{nilValueMarker}
		}
		values[name] = v
	}
	encoded := values.Encode()
	if len(encoded) > maxHeaderBytes {
		return "", fmt.Errorf("the header is over the limit of %d bytes", maxHeaderBytes)
	}
	return encoded, nil
}

func decodeHeader(encoded string) (http.Header, error) {
	values, err := url.ParseQuery(encoded)
	if err != nil {
		return nil, fmt.Errorf("dedupe: a stored header is corrupt: %w", err)
	}
	for name, v := range values {
		if slices.Equal(v, []string{nilValueMarker}) {
			values[name] = nil
		}
	}
	return http.Header(values), nil
}

// selectReplayHeader returns the header fields to store for replay: those in which final
// differs from outer. Outer middleware sets its own fields on every request.
func selectReplayHeader(outer, final http.Header) http.Header {
	changes := make(http.Header)
	for name := range outer {
		if _, isPresent := final[name]; !isPresent && isReplayable(name) {
			changes[name] = nil
		}
	}
	for name, values := range final {
		if before, ok := outer[name]; (!ok || !slices.Equal(before, values)) && isReplayable(name) {
			changes[name] = values
		}
	}
	return changes
}

// isReplayable reports false for headers that carry credentials, and for those that are
// specific to one transmission, such as hop-by-hop headers.
func isReplayable(name string) bool {
	switch http.CanonicalHeaderKey(strings.TrimPrefix(name, http.TrailerPrefix)) {
	case "Set-Cookie", "Set-Cookie2", "Authorization", "Authentication-Info", "Proxy-Authentication-Info",
		"Connection", "Keep-Alive", "Transfer-Encoding", "Upgrade", "Date", "Content-Length":
		return false
	}
	return true
}
