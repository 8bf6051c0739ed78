package main

import (
	"net/http"
	"strings"
	"testing"
	"unicode"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFlagSyntaxesAreEquivalent(t *testing.T) {
	expected := options{urls: []string{"u"}, method: "PUT", data: []dataArg{{"data", "-a=b"}}, insecure: true, skipConfirmation: true, jsonReport: true}
	for _, line := range []string{
		"-X PUT -d -a=b -k -y --json u",
		"u -XPUT -d-a=b -ky --json",
		"--json --request=PUT --data=-a=b --insecure --yes --url u",
		"-json -request PUT -data -a=b -sky -YES -- u",
	} {
		actual, err := parseArgs(strings.Fields(line))
		require.NoError(t, err, line)
		assert.Equal(t, expected, actual, line)
	}
}

func TestSchemeDefaultsToHTTPSExceptForLoopback(t *testing.T) {
	for text, expected := range map[string]string{
		"api.example.com/a":            "https://api.example.com/a",
		"api.example.com?to=http://b":  "https://api.example.com",
		"name:pass@api.example.com:81": "https://api.example.com:81",
		"HTTP://api.example.com":       "http://api.example.com",
		"LocalHost:8080/a":             "http://LocalHost:8080/a",
		"[::1]:8080":                   "http://[::1]:8080",
	} {
		u, err := parseURL(" " + text + "\n")
		require.NoError(t, err, text)
		assert.Equal(t, expected, redactURL(u))
	}
}

func FuzzParseArgs(f *testing.F) {
	for _, seed := range []string{"-XPOST\x00u", "--json\x00{}\x00--json\x00u", "-skH\x00a: b\x00--\x00-", "---=\x00-\x1b"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, line string) {
		opts, err := parseArgs(strings.Split(line, "\x00"))
		if err != nil {
			assert.False(t, strings.ContainsFunc(err.Error(), unicode.IsControl))
		} else if !opts.help {
			assert.Len(t, opts.urls, 1)
		}
	})
}

func FuzzAddHeader(f *testing.F) {
	for _, seed := range []string{"A: b", "a;", "a:", "a;:", ":"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, line string) {
		header := make(http.Header)
		err := addHeader(header, line)
		assert.Equal(t, err == nil, len(header) == 1)
	})
}

func FuzzParseMaxTime(f *testing.F) {
	for _, seed := range []string{"1.5", "2m", "-1", ".", " "} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		d, err := parseMaxTime(text)
		assert.Equal(t, err == nil && strings.TrimSpace(text) != "", d > 0)
	})
}
