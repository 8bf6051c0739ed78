package origin

import (
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func parseOrigin(t *testing.T, text string) Origin {
	t.Helper()
	u, err := url.Parse(text)
	require.NoError(t, err)
	return Of(u)
}

func TestOfNormalizes(t *testing.T) {
	for text, expected := range map[string]string{
		"HTTPS://API.test:443/path": "https://api.test",
		"http://api.test:443":       "http://api.test:443",
		"http://api.test.:8080":     "http://api.test:8080",
		"http://api.test:":          "http://api.test",
		"http://[0:0::1]:80":        "http://[::1]",
		"http://[0:0::1]:81":        "http://[::1]:81",
		"s3://Bucket":               "s3://bucket",
	} {
		assert.Equal(t, expected, parseOrigin(t, text).String())
	}
	o := parseOrigin(t, "https://[::1]")
	assert.Equal(t, []string{"::1", "443"}, []string{o.Hostname(), o.Port()})
}

func TestIsSameServer(t *testing.T) {
	for pair, expected := range map[[2]string]bool{
		{"http://a.test", "https://a.test"}:       true,
		{"https://a.test", "http://a.test"}:       false,
		{"http://a.test:81", "https://a.test:81"}: false,
		{"https://a.test", "https://b.a.test"}:    false,
	} {
		assert.Equal(t, expected, parseOrigin(t, pair[0]).IsSameServer(parseOrigin(t, pair[1])), pair)
	}
}

func TestParseRejectsWithoutQuotingSecrets(t *testing.T) {
	for _, text := range []string{"", "ftp://a.test", "a.test/path", "a.test:0", "*.a.test", "https://user:secret@a.test"} {
		_, err := Parse(text)
		require.Error(t, err, text)
		assert.NotContains(t, err.Error(), "secret")
	}
}
