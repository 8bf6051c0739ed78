package resume

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestStrongValidator(t *testing.T) {
	now := time.Now().UTC()
	date, hourAgo := now.Format(http.TimeFormat), now.Add(-time.Hour).Format(http.TimeFormat)
	secondAgo := now.Add(-time.Second).Format(http.TimeFormat)
	for name, testCase := range map[string]struct{ etag, lastModified, expected string }{
		"no headers":                      {},
		"strong ETag":                     {`"a"`, "", `"a"`},
		"weak ETag":                       {`W/"a"`, "", ""},
		"unquoted ETag":                   {"a", "", ""},
		"weak ETag with old date":         {`W/"a"`, hourAgo, hourAgo},
		"strong ETag with old date":       {`"a"`, hourAgo, `"a"`},
		"strong ETag with recent date":    {`"a"`, secondAgo, ""},
		"malformed date without any ETag": {"", "yesterday", ""},
	} {
		v := version{etag: testCase.etag, lastModified: testCase.lastModified, date: date}
		assert.Equal(t, testCase.expected, v.strongValidator(), name)
	}
}

func TestParseContentRange(t *testing.T) {
	for value, expected := range map[string]byteRange{"bytes 5-9/10": {5, 9, 10}, " Bytes 0-0/* ": {0, 0, -1}} {
		actual, isValid := parseContentRange(value)
		assert.True(t, isValid, value)
		assert.Equal(t, expected, actual)
	}
	for _, value := range []string{"", "bytes */10", "bytes 9-5/10", "bytes 5-10/10", "items 5-9/10", "bytes 5-9"} {
		_, isValid := parseContentRange(value)
		assert.False(t, isValid, value)
	}
}

func FuzzContentRange(f *testing.F) {
	for _, seed := range []string{"bytes 5-9/10", "Bytes 0-0/*", "bytes */10", "bytes 9-5/10", "bytes -1-5/9", "bytes 0-9223372036854775807/*"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, value string) {
		r, isValid := parseContentRange(value)
		if !isValid {
			return
		}
		require.True(t, r.first >= 0 && r.length() > 0 && (r.size == -1 || r.last < r.size), "%+v", r)
		reparsed, isValid := parseContentRange(fmt.Sprintf("bytes %d-%d/*", r.first, r.last))
		require.True(t, isValid)
		require.Equal(t, byteRange{r.first, r.last, -1}, reparsed)
	})
}

func FuzzValidator(f *testing.F) {
	f.Add(`W/"a"`, "Tue, 01 Jan 2030 00:00:00 GMT", "Tue, 01 Jan 2030 05:00:00 GMT")
	f.Add(`"`, "", "")
	f.Fuzz(func(t *testing.T, etag, lastModified, date string) {
		v := version{etag: etag, lastModified: lastModified, date: date}
		if validator := v.strongValidator(); validator != "" && validator != lastModified {
			require.Equal(t, etag, validator)
			require.Equal(t, byte('"'), validator[0])
		}
	})
}
