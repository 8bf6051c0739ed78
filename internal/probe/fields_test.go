package probe

import (
	"fmt"
	"math"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestParseBody(t *testing.T) {
	for body, expected := range map[string]fields{
		``: {},
		`{"a": {"b": [12345678901234567891, "x"]}, "a.b": null, "c": {}}`: {"a.b.0": "12345678901234567891", "a.b.1": `"x"`, `a\.b`: "null", "c": "{}"},
		`id=7&ok`: {"word 1": "id", "word 2": "7", "word 3": "ok"},
	} {
		assert.Equal(t, expected, parseBody([]byte(body)), body)
	}
	deeplyNested := strings.Repeat("[", 5000) + strings.Repeat("]", 5000)
	assert.Len(t, parseBody([]byte(deeplyNested)), 1)
}

func TestMetadataAndRequestIDNamePatterns(t *testing.T) {
	for _, name := range []string{"request_id", "meta.requestId", "X-Request-ID", "RequestID", "traceid", "debug_id"} {
		assert.True(t, matchesFieldName(requestIDNamePattern, name), name)
	}
	for _, name := range []string{"created", "data.createdAt", "server_time", "took_ms", "Timestamp"} {
		assert.True(t, matchesFieldName(metadataNamePattern, name), name)
	}
	for _, name := range []string{"id", "charge_id", "format", "mandate", "items", "receipts", "request_id.count"} {
		assert.False(t, matchesFieldName(requestIDNamePattern, name) || matchesFieldName(metadataNamePattern, name), name)
	}
}

func TestFieldNamesThatMayBeCredentialsAreRedacted(t *testing.T) {
	u, err := url.Parse("https://someone:hunter@api.example.com/?token=inquery")
	require.NoError(t, err)
	c := &checker{
		URL:       u,
		Header:    http.Header{"X-Token": {"Token InHeader"}, "Authorization": {"Basic aW5iYXNpYzo="}},
		Body:      []byte(`{"password":"injson"}`),
		OtherBody: []byte("password=inform")}
	for _, name := range []string{"someone", "a.hunter", "inquery", "by.InHeader.id", "inbasic", "injson", "inform", "tok_4f9a8b7c", "\x1b[2J"} {
		assert.Equal(t, "a field with a redacted name", c.formatFieldNames([]string{name}), name)
	}
	assert.Equal(t, `"id", "data.0.id", "word 2" and 1 more`, c.formatFieldNames([]string{"id", "data.0.id", "word 2", "x"}))
}

func FuzzParseBody(f *testing.F) {
	for _, seed := range []string{``, `{"a":[1,{"":null}],"a.b":""}`, `<id>1</id>`, "[\n]", `{"a":`, "\u00a0{}"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		parsed := parseBody(body)
		assert.Equal(t, parsed, parseBody(body))
		c := &checker{URL: new(url.URL), Body: body}
		for name, value := range parsed {
			assert.NotEmpty(t, value)
			formatted := c.formatFieldNames([]string{name})
			assert.Equal(t, replaceNonPrintable(formatted), formatted)
		}
	})
}

func FuzzIsNextInSequence(f *testing.F) {
	f.Add("ch_", uint64(9))
	f.Add("", uint64(math.MaxUint64))
	f.Fuzz(func(t *testing.T, prefix string, n uint64) {
		formatID := func(n uint64) string { return fmt.Sprintf(`"%s-%d"`, prefix, n) }
		assert.Equal(t, n < math.MaxUint64, isNextInSequence(formatID(n), formatID(n+1)))
		assert.False(t, isNextInSequence(formatID(n), formatID(n+2)))
		assert.False(t, isNextInSequence(prefix, prefix))
	})
}
