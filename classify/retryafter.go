package classify

import (
	"math"
	"net/http"
	"strconv"
	"strings"
	"time"
)

// RetryAfter returns how long a response with this status and header asks the client to wait, and
// whether it asks at all. It reads Retry-After and the rate limit headers of the IETF draft and of
// common vendors. Malformed values are ignored and huge ones saturate.
func RetryAfter(status int, h http.Header, now time.Time) (time.Duration, bool) {
	// Dates are on the server's clock, which may differ from the local one.
	if date, err := http.ParseTime(getHeader(h, "Date")); err == nil {
		now = date
	}
	for _, name := range [...]string{"Retry-After-Ms", "X-Ms-Retry-After-Ms"} {
		if ms, ok := parseNumber(getHeader(h, name)); ok {
			return secondsToDuration(ms / 1000), true
		}
	}
	retryAfter := getHeader(h, "Retry-After")
	if s, ok := parseNumber(retryAfter); ok {
		return secondsToDuration(s), true
	}
	if wait, ok := parseDate(retryAfter, now); ok {
		return wait, true
	}
	if status == http.StatusConflict {
		return 0, false // a spent quota does not mean that the key is in use
	}
	quotas := parseQuotas(h, now)
	if wait, ok := untilSpentQuotasReset(quotas, isRateLimit(status)); ok || !isRateLimit(status) {
		return wait, ok
	}
	if getHeader(h, "X-Github-Request-Id") != "" {
		return time.Minute, true // GitHub's rule for a limit that names no time
	}
	return untilLowestQuotaResets(quotas)
}

func splitUnquoted(s string, separator rune) []string {
	var isQuoted, isEscaped bool
	return strings.FieldsFunc(s, func(r rune) bool {
		switch {
		case isEscaped:
			isEscaped = false
		case isQuoted && r == '\\':
			isEscaped = true
		case r == '"':
			isQuoted = !isQuoted
		}
		return !isQuoted && r == separator
	})
}

// parseReset returns the time until a reset, given in any of the forms that vendors use.
func parseReset(value string, now time.Time) (time.Duration, bool) {
	if n, ok := parseNumber(value); ok {
		// No quota lasts for 30 years, so larger numbers are Unix times.
		switch {
		case n >= 1e12:
			n = n/1000 - float64(now.Unix())
		case n >= 9e8:
			n -= float64(now.Unix())
		}
		return secondsToDuration(n), true
	}
	if d, err := time.ParseDuration(value); err == nil && d >= 0 {
		return d, true
	}
	return parseDate(value, now)
}

func parseDate(value string, now time.Time) (time.Duration, bool) {
	if value == "" {
		return 0, false
	}
	for _, layout := range [...]string{time.RFC1123, time.RFC850, time.ANSIC, time.RFC1123Z, time.RFC3339} {
		if t, err := time.Parse(layout, value); err == nil {
			return max(t.Sub(now), 0), true
		}
	}
	return 0, false
}

// parseNumber parses digits with an optional fraction: no sign, exponent or "Inf".
func parseNumber(s string) (float64, bool) {
	if s == "" || strings.Trim(s, "0123456789.") != "" {
		return 0, false
	}
	n, err := strconv.ParseFloat(s, 64)
	return n, err == nil || math.IsInf(n, 1)
}

func secondsToDuration(s float64) time.Duration {
	if s >= math.MaxInt64/1e9 {
		return math.MaxInt64
	}
	return time.Duration(max(s, 0) * float64(time.Second))
}
