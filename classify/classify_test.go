package classify_test

import (
	"compress/gzip"
	"fmt"
	"io"
	"math"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/classify"
)

// The decision table, and each error that is recognized by its text, are tested in e2e against real servers.

// now is Unix time 1893456000.
var now = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

// parseHeader parses header lines that are separated by "|".
func parseHeader(lines string) http.Header {
	h := http.Header{}
	for line := range strings.SplitSeq(lines, "|") {
		name, value, _ := strings.Cut(line, ":")
		h.Add(name, value)
	}
	return h
}

func classifyResponse(status int, lines string) classify.Classification {
	return classify.Response(&classify.Request{IsKeyed: true}, &http.Response{StatusCode: status, Header: parseHeader(lines)})
}

func TestRetryAfter(t *testing.T) {
	const s = time.Second
	for lines, expected := range map[string]time.Duration{
		"Retry-After: 7":                                                               7 * s,
		"retry-after:  1.5 ":                                                           1500 * time.Millisecond,
		"Retry-After: Tue, 01 Jan 2030 00:00:07 GMT":                                   7 * s,
		"Retry-After: Tuesday, 01-Jan-30 00:00:07 GMT":                                 7 * s,
		"Retry-After: Tue Jan  1 00:00:07 2030":                                        7 * s,
		"Retry-After: Mon, 01 Jan 2029 00:00:07 GMT":                                   0,
		"Retry-After: " + strings.Repeat("9", 400):                                     math.MaxInt64,
		"Retry-After: 7|Retry-After-Ms: 250":                                           250 * time.Millisecond,
		"Retry-After: 7|Retry-After-Ms: soon":                                          7 * s,
		"Retry-After: 7|RateLimit-Reset: 50":                                           7 * s,
		"Retry-After: 7|x-ms-retry-after-ms: 250":                                      250 * time.Millisecond,
		"Retry-After: -1":                                                              0,
		"Retry-After: NaN":                                                             0,
		"Retry-After: 1e9":                                                             0,
		"Retry-After: 1.2.3":                                                           0,
		"RateLimit-Reset: 50":                                                          50 * s,
		"RateLimit-Reset: 50|RateLimit-Remaining: 3":                                   50 * s,
		"RateLimit-Reset: Tue, 01 Jan 2030 00:00:07 UTC":                               7 * s,
		"RateLimit: limit=100, remaining=0, reset=5":                                   5 * s,
		"RateLimit: limit=100, remaining=1, reset=5":                                   5 * s,
		"X-Rate-Limit-Reset: 1893456009":                                               9 * s,
		"X-RateLimit-Reset: 3000|X-RateLimit-Remaining: 3":                             time.Minute,
		"RateLimit: a;a=1;w=5, b;a=40;w=90;c=41":                                       90 * s,
		"x-ratelimit-reset-project-tokens: 8s|x-ratelimit-remaining-project-tokens: 0": 8 * s,
		"x-ratelimit-reset-requests: 1s|x-ratelimit-remaining-requests: 50|x-ratelimit-limit-requests: 60|" +
			"x-ratelimit-reset-tokens: 9s|x-ratelimit-remaining-tokens: 900|x-ratelimit-limit-tokens: 90000": 9 * s,
		`RateLimit: "a,b;r=9";r=0;t=30, "day";r=5;t=900`: 30 * s,
		"RateLimit: a;a=0;w=30|RateLimit: b;a=0;w=40":    40 * s,
		"RateLimit-Policy: a;q=0;w=30":                   0,
		"X-RateLimit-Reset: 1893456009":                  9 * s,
		"X-RateLimit-Reset: 1893456009000":               9 * s,
		"X-GitHub-Request-Id: 1":                         time.Minute,

		"Anthropic-Ratelimit-Input-Tokens-Reset: 2030-01-01T00:00:04Z":                                    4 * s,
		"Anthropic-Ratelimit-Output-Tokens-Reset: 2030-01-01T00:00:05Z":                                   5 * s,
		"Anthropic-Ratelimit-Requests-Reset: 2030-01-01T00:00:03Z":                                        3 * s,
		"Retry-After: Tue, 01 Jan 2030 05:00:07 GMT|Date: Tue, 01 Jan 2030 05:00:00 GMT":                  7 * s,
		"x-ratelimit-reset-requests: 12ms|x-ratelimit-reset-tokens: 6m0s|x-ratelimit-remaining-tokens: 9": 12 * time.Millisecond,
	} {
		delay, _ := classify.RetryAfter(429, parseHeader(lines), now)
		assert.Equal(t, expected, delay, lines)
	}
}

func TestQuotaHeadersAloneRequestNoDelay(t *testing.T) {
	assert.Zero(t, classifyResponse(503, "X-RateLimit-Reset: 1893459999").RetryAfter)
	assert.Equal(t, classifyResponse(429, "X-RateLimit-Reset: 5"), classifyResponse(529, "X-RateLimit-Reset: 5"))
	assert.False(t, classifyResponse(403, "X-RateLimit-Reset: 1893459999|X-RateLimit-Remaining: 4999").IsRetryable)
	assert.False(t, classifyResponse(409, "X-RateLimit-Reset: 5|X-RateLimit-Remaining: 0").IsRetryable)
	assert.True(t, classifyResponse(403, "Retry-After: 5").IsRetryable)
}

func TestShouldRetryHeaders(t *testing.T) {
	assert.True(t, classifyResponse(400, "X-Should-Retry: TRUE").IsRetryable)
	assert.False(t, classifyResponse(200, "X-Should-Retry: true").IsRetryable)
	assert.False(t, classifyResponse(409, "X-Should-Retry: false|Retry-After: 1").ShouldPoll)
	assert.False(t, classifyResponse(500, "X-Should-Retry: true|Idempotent-Replayed: true").IsRetryable)
	assert.Equal(t, classify.MaybeApplied, classifyResponse(409, "Stripe-Should-Retry: true").Effect)
}

func TestCorruptBodyIsNotFetchedAgain(t *testing.T) {
	assert.False(t, classify.BodyError(fmt.Errorf("reading: %w", gzip.ErrChecksum)).IsRetryable)
	assert.True(t, classify.BodyError(io.ErrUnexpectedEOF).IsRetryable)
}

func FuzzResponse(f *testing.F) {
	f.Add("Retry-After: 7")
	f.Add(`RateLimit: "a\"";r=0;t=30, b;a=0;w=1|Date: Tue, 01 Jan 2030 05:00:00 GMT`)
	f.Add("X-RateLimit-Reset: 9223372036.9|Retry-After-Ms: .")
	f.Fuzz(func(t *testing.T, lines string) {
		c := classifyResponse(503, lines)
		require.GreaterOrEqual(t, c.RetryAfter, time.Duration(0))
		require.Equal(t, classify.MaybeApplied, c.Effect, "no header makes a 503 determinate")
		require.GreaterOrEqual(t, classifyResponse(429, lines).RetryAfter, time.Duration(0))
	})
}
