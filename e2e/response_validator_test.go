package e2e_test

import (
	"bytes"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/idemhttp/idem"
)

// serveFileWithModTime serves data with the given Last-Modified time and ETag.

func serveFileWithModTime(modTime time.Time, data []byte, etag string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("ETag", etag)
		http.ServeContent(w, r, "data.bin", modTime, bytes.NewReader(data))
	})
}

func TestValidatorOfRecentlyModifiedFileIsNotTrusted(t *testing.T) {
	for _, size := range []int{4000, 18 << 20} {
		data, other, now := generateBytes(1, size), generateBytes(2, size), time.Now()
		const etag = `"time-size"`
		first := abortAfterBytes(int64(size)-100, serveFileWithModTime(now, data, etag))

		server := startServer(t, http1, serveInSequence(first, serveFileWithModTime(now, other, etag)))
		doGet(t.Context(), server.newClient(unkeyed), server.URL).requireTruncatedBody(t, data)

		server = startServer(t, http1, serveInSequence(first, serveFileWithModTime(now, data, etag)))
		doGet(t.Context(), server.newClient(unkeyed), server.URL).requireBody(t, data)
	}
}

func TestValidatorIsTrustedOnceLastModifiedIsOld(t *testing.T) {
	runWithFakeClock(t, "after the next 200 response", func(t *testing.T) {
		data := generateBytes(1, 4000)
		handler := serveFileWithModTime(time.Now(), data, `"v1"`)
		server := startInMemoryServer(t, serveInSequence(stallAfterBytes(1000, handler), abortAfterBytes(2000, handler), handler))
		doGet(t.Context(), server.newClient(unkeyed, idem.WithAttemptTimeout(time.Minute)), server.URL).requireBody(t, data)
		assert.Equal(t, []string{"", "", "bytes=2000-"}, server.headerValues("Range"))
	})
}

func TestResumeUsesAnyStrongValidator(t *testing.T) {
	data, modTime := generateBytes(3, 24<<20), time.Now().Add(-time.Hour).UTC()
	date := modTime.Format(http.TimeFormat)
	const offset, rangePrefix = 20 << 20, "bytes 20971520-25165823/"
	for name, tc := range map[string]struct {
		first, next http.Handler
		isComplete  bool
	}{
		"an unquoted ETag":                   {serveFileWithModTime(modTime, data, "0x8D"), serveFileWithModTime(modTime, data, "0x8D"), true},
		"an unquoted ETag that has changed":  {serveFileWithModTime(modTime, data, "0x8D"), serveFileWithModTime(modTime, data, "0x8E"), false},
		"206 without Last-Modified":          {serveBytes(200, data, "Last-Modified", date), serveBytes(206, data[offset:], "Content-Range", rangePrefix+"*"), true},
		"206 with a different Last-Modified": {serveBytes(200, data, "Last-Modified", date), serveBytes(206, data[offset:], "Content-Range", rangePrefix+"*", "Last-Modified", "Mon, 01 Jan 2001 00:00:00 GMT"), false},
		"206 without Content-Encoding":       {serveBytes(200, data, "ETag", `"v1"`, "Content-Encoding", "br"), serveBytes(206, data[offset:], "Content-Range", rangePrefix+"25165824", "ETag", `"v1"`), true},
	} {
		t.Run(name, func(t *testing.T) {
			server := startServer(t, http1, serveInSequence(abortAfterBytes(offset, tc.first), tc.next))
			result := doGet(t.Context(), server.newClient(unkeyed), server.URL)
			if tc.isComplete {
				result.requireBody(t, data)
				assert.Equal(t, []string{"", "bytes=20971520-"}, server.headerValues("Range"))
			} else {
				result.requireTruncatedBody(t, data)
			}
		})
	}
}

func TestSignedRange(t *testing.T) {
	data := generateBytes(4, 100_000)
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		for signedRange, expected := range map[string][]byte{"": data, "bytes=1000-": data[1000:]} {
			verifyRange := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if r.Header.Get("Range") != signedRange {
					w.WriteHeader(http.StatusForbidden)
					return
				}
				serveFile(data, `"v1"`).ServeHTTP(w, r)
			})
			server := startServer(t, proto, serveInSequence(abortAfterBytes(5000, verifyRange), verifyRange))
			doGet(t.Context(), server.newClient(unkeyed), server.URL, "Range", signedRange).requireBody(t, expected)
		}
	})
}

func TestExpiredSignedURL(t *testing.T) {
	data := generateBytes(5, 100_000)
	for name, tc := range map[string]struct {
		host, etag string // of the second signed URL
		isComplete bool
	}{"renewed": {"files.test", `"v1"`, true}, "renewed to another version": {"files.test", `"v2"`, false}, "renewed to another origin": {"other.test", `"v1"`, false}} {
		runWithFakeClock(t, name, func(t *testing.T) {
			mux, expiredLink := http.NewServeMux(), serveBytes(403, nil)
			mux.Handle("api.test/", injectFaults(newRedirectFault(302, "http://files.test/1"), newRedirectFault(302, "http://"+tc.host+"/2")))
			mux.Handle("/1", serveInSequence(abortAfterBytes(5000, serveFile(data, `"v1"`)), expiredLink))
			mux.Handle("/2", serveFile(data, tc.etag))
			server := startInMemoryServer(t, mux)
			result := doGet(t.Context(), server.newClient(unkeyed, newHookFromAttempt(1, func(r *http.Request) { r.Header.Set("X-Api-Key", "secret") })), server.URL, "Authorization", "secret")
			if tc.isComplete {
				result.requireBody(t, data)
				assert.Equal(t, "bytes=5000-", server.headerValues("Range")[4])
			} else {
				result.requireTruncatedBody(t, data)
			}
			for _, req := range server.requests {
				assert.Equal(t, map[string]int{"api.test": 2}[req.Host], strings.Count(fmt.Sprint(req.Header), "secret"), req.Host)
				assert.NotEqual(t, "other.test", req.Host)
			}
		})
	}
}
