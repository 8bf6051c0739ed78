package main

import (
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/idemtest"
)

type commandResult struct {
	exitCode       int
	stdout, stderr string
}

func runCommand(t *testing.T, stdin string, args ...string) commandResult {
	var stdout, stderr strings.Builder
	exitCode := run(t.Context(), args, strings.NewReader(stdin), &stdout, &stderr)
	return commandResult{exitCode, stdout.String(), stderr.String()}
}

// checkURL runs every check against url, without the confirmation prompt.
func checkURL(t *testing.T, url string, args ...string) commandResult {
	return runCommand(t, "", append([]string{"--yes", "-d", `{"amount":1}`, "--other-data", `{"amount":2}`, url}, args...)...)
}

func startServer(t *testing.T, h http.Handler) string {
	server := httptest.NewServer(h)
	t.Cleanup(server.Close)
	return server.URL
}

func writeTempFile(t *testing.T, content string) string {
	name := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(name, []byte(content), 0o600))
	return name
}

func newNonIdempotentHandler() http.HandlerFunc {
	var id atomic.Int32
	return func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintf(w, `{"id":%d}`, id.Add(1)) }
}

func TestPassPrintsTableAndContract(t *testing.T) {
	api := idemtest.NewAPI(nil)
	url := startServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Idempotency-Retention", "7200")
		r.Header.Set("Idempotency-Key", r.Header.Get("X-Key"))
		api.ServeHTTP(w, r)
	}))
	result := checkURL(t, url+"/charges", "--key-header", "X-Key", "-Xput")

	assert.Equal(t, 0, result.exitCode)
	assert.Contains(t, result.stderr, "PUT "+url+"/charges\nIf the API honors keys, 8 are applied. If not, up to 40 may be.")
	assert.Equal(t, 8, api.Effects())
	assert.Equal(t, 4, strings.Count(result.stdout, "  pass  "))
	assert.Contains(t, result.stdout, `Verdict: honored. Requests sent: 30.

client := idem.NewClient(keys.Custom(keys.API{
	Hosts:     []string{"`+url+`"},
	Methods:   []string{"PUT"},
	Paths:     []string{"/charges"},
	Header:    "X-Key",
	Retention: 2 * time.Hour, // as the API publishes it
}))
`)
}

func TestContractIsPrintedOnlyAfterPass(t *testing.T) {
	closedServer := httptest.NewServer(nil)
	closedServer.Close()
	for expected, c := range map[string]struct {
		result   commandResult
		exitCode int
	}{
		"Verdict: not honored":        {checkURL(t, startServer(t, newNonIdempotentHandler())), 1},
		"404 Not Found":               {checkURL(t, startServer(t, http.NotFoundHandler())), 2},
		"cannot connect":              {checkURL(t, closedServer.URL), 2},
		"no other body was specified": {runCommand(t, "", "-y", startServer(t, idemtest.NewAPI(nil))), 2},
	} {
		assert.Equal(t, c.exitCode, c.result.exitCode, expected)
		assert.Contains(t, c.result.stdout, expected)
		assert.NotContains(t, c.result.stdout, "keys.Custom", expected)
	}
}

func TestWritesRequireConfirmation(t *testing.T) {
	for input, confirmed := range map[string]bool{"": false, "\n": false, "n\n": false, "yes?\n": false, "y\n": true, "YES \r\n": true} {
		api := idemtest.NewAPI(nil)
		result := runCommand(t, input, "-d", "n=1", "--other-data", "n=2", startServer(t, api))
		assert.Contains(t, result.stderr, "Continue? [y/N]")
		assert.Equal(t, confirmed, api.Effects() > 0, "%q", input)
		assert.Equal(t, map[bool]int{true: 0, false: 2}[confirmed], result.exitCode, "%q", input)
	}
}

func TestJSONFlagSelectsBodyOrReportFormat(t *testing.T) {
	url := startServer(t, idemtest.NewAPI(nil))
	result := runCommand(t, "", "-y", "--json", `{"n":1}`, "--other-data", `{"n":2}`, url)
	assert.Contains(t, result.stdout, "Verdict: honored")

	result = runCommand(t, "", "-y", "--json", `{"n":1}`, "--other-data", `{"n":2}`, "--json", url)
	var r report
	require.NoError(t, json.Unmarshal([]byte(result.stdout), &r))
	assert.Equal(t, "honoured", r.Verdict)
	assert.Contains(t, r.Contract, "keys.Custom")
	require.Len(t, r.Checks, 4)
	assert.Equal(t, []string{"cut", "pass"}, []string{r.Checks[2].Name, r.Checks[2].Result})
}

func TestRequestMatchesCurl(t *testing.T) {
	file := writeTempFile(t, "a=1\r\n&b=2\n")
	for name, c := range map[string]struct{ args, expected, forbidden []string }{
		"form":                  {args: []string{"-d", "a=1", "--data=b=2"}, expected: []string{"POST /", "x-www-form-urlencoded", "\r\n\r\na=1&b=2"}},
		"JSON by -d":            {args: []string{`-d{"a":1}`}, expected: []string{"Content-Type: application/json"}},
		"--json":                {args: []string{"--json", "@" + file}, expected: []string{"Accept: application/json", "Content-Type: application/json", "a=1\r\n&b=2\n"}},
		"file":                  {args: []string{"-d", "@" + file}, expected: []string{"Content-Length: 7\r\n", "a=1&b=2"}},
		"binary file":           {args: []string{"--data-binary", "@" + file}, expected: []string{"a=1\r\n&b=2\n"}},
		"raw":                   {args: []string{"--data-raw", "@x"}, expected: []string{"\r\n\r\n@x"}},
		"stdin":                 {args: []string{"-d", "@-"}, expected: []string{"\r\n\r\ntyped"}},
		"no body":               {args: []string{"-sSLX", " delete"}, expected: []string{"DELETE /"}, forbidden: []string{"Content-Type"}},
		"user":                  {args: []string{"-uname:"}, expected: []string{"Authorization: Basic bmFtZTo="}},
		"explicit Content-Type": {args: []string{"-H", "content-type:text/plain", "-d", "{}"}, expected: []string{"Content-Type: text/plain"}, forbidden: []string{"json"}},
		"header file":           {args: []string{"-H", "@" + writeTempFile(t, "A: 1\r\n\r\nHost: b.test\n")}, expected: []string{"A: 1\r\n", "Host: b.test\r\n"}},
		"empty header":          {args: []string{"-H", "A;", "-H", "User-Agent:"}, expected: []string{"A: \r\n"}, forbidden: []string{"User-Agent"}},
		"overridden headers":    {args: []string{"-H", "idempotency-key: old", "-H", "Accept-Encoding: br", "--compressed"}, forbidden: []string{": old", "Accept-Encoding"}},
		"quoted key":            {args: []string{"-quote-key"}, expected: []string{`Idempotency-Key: "`}},
	} {
		t.Run(name, func(t *testing.T) {
			requests := make(chan string, 1)
			url := startServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				dump, _ := httputil.DumpRequest(r, true)
				requests <- string(dump)
				w.WriteHeader(http.StatusForbidden)
			}))
			result := runCommand(t, "typed\n", append([]string{strings.TrimPrefix(url, "http://"), "-y"}, c.args...)...)
			require.Len(t, requests, 1, result.stderr)
			request := <-requests
			for _, expected := range c.expected {
				assert.Contains(t, request, expected)
			}
			for _, forbidden := range c.forbidden {
				assert.NotContains(t, request, forbidden)
			}
		})
	}
}

func TestTLS(t *testing.T) {
	server := httptest.NewUnstartedServer(idemtest.NewAPI(nil))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	certificate := writeTempFile(t, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))

	assert.Contains(t, checkURL(t, server.URL).stdout, "failed to verify certificate")
	assert.Equal(t, 0, checkURL(t, server.URL, "-k").exitCode)
	assert.Contains(t, checkURL(t, server.URL, "--cacert", certificate).stdout, "the result of the disconnected request")
}

func TestUsageErrorsNameCauseAndOmitCredentials(t *testing.T) {
	api := idemtest.NewAPI(nil)
	url := startServer(t, api)
	for expected, args := range map[string][]string{
		"no URL specified":              {"-y"},
		"positional arguments":          {"-y", "-H", "Authorization:", "Bearer", "SECRET", url},
		"unknown flag --token":          {"-y", "--token=SECRET", url},
		`unknown flag "-b"`:             {"-y", "-bSECRET", url},
		"is not a flag":                 {"-y", "--header X: SECRET", url},
		"--header requires a value":     {"-y", url, "-H"},
		"--yes takes no value":          {"--yes=SECRET", url},
		"'Name: value'":                 {"-y", "-H", "Bearer SECRET", url},
		"a header name is empty":        {"-y", "-H", "Bearer SECRET: x", url},
		"a line break":                  {"-y", "-H", "A: SECRET\r\nB: c", url},
		"a header name without a value": {"-y", "--key-header", "X-Key: SECRET", url},
		"an HTTP token":                 {"-y", "-X", "A: SECRET", url},
		"GET is not a write method":     {"-y", "-XGET", url},
		"NAME:PASSWORD":                 {"-y", "-u", "SECRET", url},
		"URL is malformed":              {"-y", "http://a:SECRET@127.0.0.1:x/"},
		"http:// or https://":           {"-y", "ftp://127.0.0.1/?SECRET"},
		"has no host":                   {"-y", "/charges"},
		"query contains a space":        {"-y", url + "?a=SECRET b"},
		"has the same content":          {"-y", "-d", "SECRET", "--other-data", "SECRET", url},
		"specify it once":               {"-y", "--other-data", "a", "--other-data", "b", url},
		"absent.json":                   {"-y", "-d", "@absent.json", url},
		"limit of 10 MiB":               {"-y", "-d", "@" + writeTempFile(t, strings.Repeat("x", maxFileBytes+1)), url},
		"add --yes":                     {"-d", "@-", url},
		"only once":                     {"-y", "-d", "@-", "--other-data", "@-", url},
		"no PEM certificate":            {"-y", "--cacert", writeTempFile(t, "SECRET"), url},
		"--max-time must":               {"-y", "-m0", url},
	} {
		result := runCommand(t, "", args...)
		assert.Equal(t, 2, result.exitCode, expected)
		assert.Contains(t, result.stderr, expected)
		assert.NotContains(t, strings.ToUpper(result.stderr), "SECRET", expected)
		assert.Empty(t, result.stdout, expected)
	}
	assert.Zero(t, api.Effects())
}

// The confirmation is declined, so no case can send a request.
func TestInvalidTargetIsRejectedWithoutPrintingCredentials(t *testing.T) {
	const validURL = "http://127.0.0.1/charges"
	for expected, argumentLists := range map[string][][]string{
		"http:// or https://": {
			{"http:/127.0.0.1"}, {"HTTPS:/user:SECRET@127.0.0.1"}, {"http//user:SECRET@127.0.0.1"}, {"http:127.0.0.1/SECRET"},
		},
		"between 1 and 65535": {
			{"http://127.0.0.1:99999"}, {"user:SECRET@127.0.0.1:0"}, {"127.0.0.1:/charges"}, {"http://http://127.0.0.1/SECRET"},
		},
		"percent-encode": {
			{"http://user:4242/SECRET@127.0.0.1/charges"}, {"user:/SECRET@127.0.0.1"}, {"http://user:SECRET/x@127.0.0.1"},
			{"http://first.last:4242?SECRET@127.0.0.1"}, {"http://user:4242#SECRET@127.0.0.1"},
			{"http://user:x@SECRET.test/x@127.0.0.1"}, {"http://SECRET/x@127.0.0.1"},
		},
		"cannot carry an idempotency key": {
			{"--key-header", "Host", validURL}, {"--key-header", " content-length", validURL}, {"--key-header", "Authorization", validURL},
		},
		"the Host header": {
			{"-H", "Host: user:SECRET@api.test", validURL}, {"-H", "Host: api.test/SECRET", validURL}, {"-H", "Host: api SECRET", validURL},
		},
	} {
		for _, args := range argumentLists {
			result := runCommand(t, "no\n", args...)
			assert.Equal(t, 2, result.exitCode, args)
			assert.Contains(t, result.stderr, expected, args)
			assert.NotRegexp(t, `(?i)secret|4242|Continue`, result.stderr+result.stdout, args)
		}
	}
}

func TestUnambiguousAtSignInURLIsAccepted(t *testing.T) {
	for _, url := range []string{
		"https://api.test/users/@me", "api.test/invitations?email=a@b.test", "localhost:8080/users/@me",
		"http://user:password@127.0.0.1:8080/users/@me", "https://user:pass%2Fword@api.test:8443/users/%40me",
	} {
		assert.Contains(t, runCommand(t, "no\n", url).stderr, "Continue?", url)
	}
}

func TestCredentialsAreNeverPrinted(t *testing.T) {
	var n atomic.Int32
	newEchoHandler := func(statusCode int) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Location", r.URL.String())
			w.WriteHeader(statusCode)
			fmt.Fprintf(w, `{"id":"SECRET%d",%q:%[1]d}`, n.Add(1), r.Header.Get("X-Token"))
		}
	}
	malformedResponseHandler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if conn, _, err := http.NewResponseController(w).Hijack(); assert.NoError(t, err) {
			fmt.Fprintln(conn, r.Header.Get("X-Token"))
			conn.Close()
		}
	})
	for _, h := range []http.Handler{idemtest.NewAPI(newEchoHandler(201)), newEchoHandler(201), newEchoHandler(401), newEchoHandler(307), malformedResponseHandler} {
		url := strings.Replace(startServer(t, h), "//", "//SECRET:SECRET@", 1) + "/charges?key=SECRET#SECRET"
		for _, format := range []string{"-s", "--json"} {
			result := checkURL(t, url, "-H", "X-Token: SECRET", format)
			assert.Contains(t, result.stdout, "a retry returns")
			assert.NotContains(t, result.stdout+result.stderr, "SECRET")
		}
	}
}

func TestHelpListsValueFlags(t *testing.T) {
	result := runCommand(t, "", "-h")
	assert.Equal(t, 0, result.exitCode)
	for flag := range newParser(nil).valueFlags {
		if flag != "url" {
			assert.Contains(t, result.stdout, "--"+flag+" ")
		}
	}
}

func TestDiagnosisDistinguishesIgnoredBodiesFromIgnoredKeys(t *testing.T) {
	api := idemtest.NewAPI(nil)
	bodyIgnoringHandler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r.Body = http.NoBody
		api.ServeHTTP(w, r)
	})
	for diagnosis, h := range map[string]http.Handler{
		"ignores keys": newNonIdempotentHandler(), "deduplicates, but does not compare bodies": bodyIgnoringHandler,
	} {
		url := startServer(t, h)
		result := checkURL(t, url)
		assert.Equal(t, 1, result.exitCode)
		assert.Contains(t, result.stdout, "Verdict: not honored: the API "+diagnosis+".")
		jsonReport := checkURL(t, url, "--json").stdout
		assert.Contains(t, jsonReport, `"diagnosis": "`+diagnosis+`"`)
		assert.Contains(t, jsonReport, `"verdict": "not honoured"`)
	}
}
