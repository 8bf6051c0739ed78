package resume

import (
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A version holds the metadata that identifies the bytes of a response body. It is a copy,
// because the caller may modify the response's header.
type version struct {
	statusCode int
	length     int64 // 0 if unknown

	etag, lastModified, date, contentEncoding, contentRange string

	isDecompressed bool // by net/http, so offsets in the body differ from the server's
	hasTrailers    bool
	acceptsRanges  bool // the response has "Accept-Ranges: bytes"
	isJSON         bool // set only if the length is unknown
}

func parseVersion(resp *http.Response) version {
	v := version{
		statusCode:      resp.StatusCode,
		length:          max(resp.ContentLength, 0),
		etag:            getHeader(resp, "Etag"),
		lastModified:    getHeader(resp, "Last-Modified"),
		contentEncoding: getHeader(resp, "Content-Encoding"),
		isDecompressed:  resp.Uncompressed,
		hasTrailers:     len(resp.Trailer) > 0,
		acceptsRanges:   strings.EqualFold(getHeader(resp, "Accept-Ranges"), "bytes"),
		isJSON:          resp.ContentLength < 0 && hasMediaType(resp, "application/json"),
	}
	if v.lastModified != "" {
		v.date = getHeader(resp, "Date")
		if v.date == "" {
			v.date = time.Now().UTC().Format(http.TimeFormat)
		}
	}
	if v.statusCode == http.StatusPartialContent {
		v.contentRange = getHeader(resp, "Content-Range")
		if r, ok := parseContentRange(v.contentRange); ok && v.length == 0 && !v.isDecompressed {
			v.length = r.length()
		}
	}
	return v
}

// getHeader is resp.Header.Get without the cost of canonicalizing the name.
func getHeader(resp *http.Response, canonicalName string) string {
	if values := resp.Header[canonicalName]; len(values) > 0 {
		return values[0]
	}
	return ""
}

func hasMediaType(resp *http.Response, expected string) bool {
	mediaType, _, _ := strings.Cut(getHeader(resp, "Content-Type"), ";")
	return strings.EqualFold(strings.TrimSpace(mediaType), expected)
}

// minValidatorAge is how long a resource must be unmodified for its validators to be strong.
// Last-Modified has a resolution of one second and is subject to clock skew (RFC 9110,
// section 8.8.2.2), and servers such as nginx derive the ETag from it and the size.
const minValidatorAge = time.Minute

// strongValidator returns an ETag or a Last-Modified value that changes whenever the bytes
// change, or "" if there is none.
func (v *version) strongValidator() string {
	age, hasAge := v.age()
	switch {
	case hasAge && age < minValidatorAge:
		return ""
	case len(v.etag) >= 2 && v.etag[0] == '"' && v.etag[len(v.etag)-1] == '"':
		return v.etag
	case hasAge:
		return v.lastModified
	}
	return ""
}

// age returns Date minus Last-Modified, and false if Last-Modified is missing or invalid.
func (v *version) age() (time.Duration, bool) {
	if v.lastModified == "" {
		return 0, false
	}
	lastModified, err := http.ParseTime(v.lastModified)
	date, _ := http.ParseTime(v.date)
	return date.Sub(lastModified), err == nil
}

// isRangeable reports whether a range request can continue the body. That requires a strong
// validator, and offsets that match the server's. It excludes a body with trailers, because
// the trailers of a 206 would describe only its range.
func (v *version) isRangeable() bool {
	_, hasRange := v.byteRange()
	return hasRange && v.strongValidator() != "" && !v.isDecompressed && !v.hasTrailers && (v.contentEncoding == "" || v.length > 0)
}

// isConsistentWith reports whether other could describe the same bytes as v. A missing
// length or validator is allowed, because a replayed response need not repeat every header.
func (v *version) isConsistentWith(other *version) bool {
	return v.contentEncoding == other.contentEncoding && v.contentRange == other.contentRange &&
		!v.hasConflictingLength(other) && !v.hasConflictingValidator(other)
}

// hasConflictingLength reports whether both lengths are known and differ.
func (v *version) hasConflictingLength(other *version) bool {
	return isConflicting(v.length, other.length)
}

// hasConflictingValidator reports whether ETag or Last-Modified is present in both and differs.
func (v *version) hasConflictingValidator(other *version) bool {
	return isConflicting(v.etag, other.etag) || isConflicting(v.lastModified, other.lastModified)
}

// isConflicting reports whether a and b differ and neither is the zero value.
func isConflicting[T comparable](a, b T) bool {
	var zero T
	return a != b && a != zero && b != zero
}

// isCloseDelimited reports whether resp's body ends when the connection closes, so that
// truncation cannot be detected.
func isCloseDelimited(resp *http.Response) bool {
	return resp.ProtoMajor == 1 && resp.Close && resp.ContentLength < 0 && !resp.Uncompressed && !slices.Contains(resp.TransferEncoding, "chunked")
}

// A byteRange is the bytes from first to last, inclusive, of a resource of size bytes.
// last and size are -1 if unknown.
type byteRange struct{ first, last, size int64 }

func (r byteRange) length() int64 { return r.last - r.first + 1 }

// byteRange returns the range of the resource that the body contains. It returns false
// unless the response is a 200, or a 206 with a valid Content-Range.
func (v *version) byteRange() (byteRange, bool) {
	switch {
	case v.statusCode == http.StatusPartialContent:
		return parseContentRange(v.contentRange)
	case v.length > 0:
		return byteRange{0, v.length - 1, v.length}, v.statusCode == http.StatusOK
	}
	return byteRange{0, -1, -1}, v.statusCode == http.StatusOK
}

// parseContentRange parses a value such as "bytes 5-9/10" or "bytes 5-9/*".
func parseContentRange(value string) (byteRange, bool) {
	unit, rest, _ := strings.Cut(strings.TrimSpace(value), " ")
	first, rest, _ := strings.Cut(rest, "-")
	last, size, _ := strings.Cut(rest, "/")

	isValid := strings.EqualFold(unit, "bytes")
	parseNumber := func(digits string) int64 {
		n, err := strconv.ParseUint(digits, 10, 62) // leaves headroom for arithmetic in int64
		isValid = isValid && err == nil
		return int64(n)
	}
	r := byteRange{parseNumber(first), parseNumber(last), -1}
	if size != "*" {
		r.size = parseNumber(size)
	}
	return r, isValid && r.first <= r.last && (r.size < 0 || r.last < r.size)
}
