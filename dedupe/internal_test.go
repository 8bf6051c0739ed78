package dedupe

import (
	"context"
	"math"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestParseKey(t *testing.T) {
	for value, expected := range map[string]string{
		`8e03978e`: `8e03978e`, ` "8e03978e"` + "\t": `8e03978e`, `"a\"b\\c"`: `a"b\c`, `a"b\c`: `a"b\c`, `order 7`: `order 7`,
	} {
		key, err := parseKey([]string{value})
		require.NoError(t, err, value)
		assert.Equal(t, expected, key)
	}
	for value, expectedText := range map[string]string{
		``: "empty", `""`: "empty", `" "`: "empty", `"`: "missing", `"a\"`: "missing", `"a"b`: "after the closing",
		`"a\n"`: "backslash", `"a\`: "backslash", "é": "ASCII", "a\x7f": "ASCII", "a\tb": "ASCII",
	} {
		_, err := parseKey([]string{value})
		assert.ErrorContains(t, err, expectedText, value)
	}
}

func FuzzParseKey(f *testing.F) {
	for _, seed := range []string{`k`, `"k"`, `"\"\\"`, `"`, ` a b `, "\xff"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, value string) {
		key, err := parseKey([]string{value})
		if err != nil {
			return
		}
		require.Regexp(t, `^[ -~]{1,255}$`, key)
		reparsed, err := parseKey([]string{`"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(key) + `"`})
		require.NoError(t, err)
		require.Equal(t, key, reparsed)
	})
}

func FuzzStoredHeader(f *testing.F) {
	f.Add("Link", "</a>; rel=x", "\xff&=%")
	f.Fuzz(func(t *testing.T, name, first, second string) {
		_, _ = decodeHeader(first) // a corrupt row must not panic
		h := http.Header{"Suppressed": nil, name: {first, second}}
		if encoded, err := encodeHeader(h); err == nil {
			require.Regexp(t, `^[!-~]*$`, encoded)
			decoded, err := decodeHeader(encoded)
			require.NoError(t, err)
			require.Equal(t, h, decoded)
		}
	})
}

func TestLargestHeaderCanBeReadBack(t *testing.T) {
	h := http.Header{"": make([]string, maxHeaderBytes/2)}
	encoded, err := encodeHeader(h)
	require.NoError(t, err)
	decoded, err := decodeHeader(encoded)
	require.NoError(t, err)
	assert.Equal(t, h, decoded)
}

func TestBackoffStaysInRange(t *testing.T) {
	for n, longest := range map[int]time.Duration{1: time.Second, 2: 2 * time.Second, 6: 32 * time.Second, 7: time.Minute, math.MaxInt32: time.Minute} {
		for range 100 {
			assert.InDelta(t, longest*3/4, backoff(n, time.Second, time.Minute), float64(longest/4))
		}
	}
}

func TestInFlightDuplicateGetsRecordOrConflict(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var keys inFlightKeys
		holder, first := keys.acquire(t.Context(), digest{})
		require.True(t, first)
		duplicate, first := keys.acquire(t.Context(), digest{})
		require.False(t, first)

		_, err := duplicate.waitForRecord(context.Background())
		require.ErrorIs(t, err, errInFlight, "the first is still waiting for the database")

		stored := &keyRecord{status: http.StatusOK}
		time.AfterFunc(lookupTimeout/2, func() { keys.release(digest{}, holder, stored) })
		actual, err := duplicate.waitForRecord(context.Background())
		require.NoError(t, err)
		assert.Same(t, stored, actual)

		synctest.Wait()
		_, first = keys.acquire(t.Context(), digest{})
		assert.True(t, first)
	})
}

func TestExpiredHolderDoesNotReleaseItsSuccessor(t *testing.T) {
	var keys inFlightKeys
	ctx, cancel := context.WithCancel(t.Context())
	expired, _ := keys.acquire(ctx, digest{})
	cancel()
	_, first := keys.acquire(t.Context(), digest{})
	require.True(t, first)

	keys.release(digest{}, expired, nil)
	_, first = keys.acquire(t.Context(), digest{})
	assert.False(t, first)
}
