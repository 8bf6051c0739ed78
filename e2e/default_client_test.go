package e2e_test

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
)

// reflectRequest summarizes the request in the Seen response header. The URL path selects the
// status or the kind of response body.
func reflectRequest(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	r.Header.Del(keyHeader)
	summary := fmt.Sprintf("%s %s %s %s %v length=%d %v close=%v body=%x err=%v trailer=%v",
		r.Proto, r.Method, r.Host, r.RequestURI, r.Header, r.ContentLength, r.TransferEncoding, r.Close, sha256.Sum256(body), err, r.Trailer)
	w.Header().Set("Seen", summary)
	w.Header()["Date"] = nil

	switch responseKind := strings.TrimPrefix(r.URL.Path, "/"); responseKind {
	case "gzip":
		w.Header().Set("Content-Encoding", "gzip")
		_, _ = w.Write(compressGzip(body))
	case "chunks":
		w.Header().Set("Trailer", "Sum")
		_, _ = w.Write(body)
		w.(http.Flusher).Flush()
		w.Header().Set("Sum", "42")
	case "file":
		serveFile(generateBytes(1, 50_000), `"v1"`).ServeHTTP(w, r)
	case "hints":
		w.WriteHeader(http.StatusEarlyHints)
		_, _ = w.Write(body)
	default:
		status, _ := strconv.Atoi(responseKind)
		w.Header().Set("Location", "/200?redirected")
		w.WriteHeader(status)
		_, _ = w.Write(body)
	}
}

func TestSameAsDefaultClient(t *testing.T) {
	small, large := generateBytes(2, 100), generateBytes(3, 70_000)
	bodies := map[string]func() io.Reader{
		"none":           func() io.Reader { return nil },
		"empty":          func() io.Reader { return strings.NewReader("") },
		"small":          func() io.Reader { return bytes.NewBuffer(small) },
		"large":          func() io.Reader { return bytes.NewReader(large) },
		"one-shot":       func() io.Reader { return &closeCountingBody{Reader: bytes.NewReader(large)} },
		"empty one-shot": func() io.Reader { return &closeCountingBody{Reader: http.NoBody} },
		"seeker":         func() io.Reader { return io.NewSectionReader(bytes.NewReader(large), 5, 500) },
		"file":           func() io.Reader { return createTempFile(t, large) },
	}
	variants := []func(*http.Request){
		func(*http.Request) {},
		func(r *http.Request) { r.Header.Set("Expect", "100-continue") },
		func(r *http.Request) { r.Header.Set("Range", "bytes=10-19") },
		func(r *http.Request) { r.Header.Set("Accept-Encoding", "gzip") },
		func(r *http.Request) { r.Header["X-Many"], r.Header["User-Agent"] = []string{"a", "b"}, nil },
		func(r *http.Request) { r.Host, r.URL.RawQuery = "other.test", "q=a%20b" },
		func(r *http.Request) { r.Close = true },
		func(r *http.Request) { r.Header = nil },
		func(r *http.Request) { r.ContentLength, r.Trailer = -1, http.Header{"Sum": {"42"}} },
	}
	responseKinds := []string{"200", "204", "301", "303", "304", "307", "404", "gzip", "chunks", "file", "hints"}

	forEachProtocol(t, func(t *testing.T, proto protocol) {
		server := startServer(t, proto, http.HandlerFunc(reflectRequest))
		setDefaultTransport(t, server.base)
		clients := []*http.Client{http.DefaultClient, idem.NewClient(keyed), idem.NewClient(unkeyed)}

		caseIndex := 0
		for _, method := range []string{"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY"} {
			for name, body := range bodies {
				for _, responseKind := range responseKinds {
					caseIndex++ // 9 variants and 11 response kinds are coprime, so every combination occurs
					var results []string
					for _, client := range clients {
						req := newRequest(t.Context(), method, server.URL+"/"+responseKind, body())
						variants[caseIndex%len(variants)](req)
						if req.Body == nil || req.Body == http.NoBody {
							req.ContentLength, req.Trailer = 0, nil
						}
						results = append(results, describeResponse(t, client, req))
					}
					require.Equal(t, results[0], results[1], "%s, body %s", method, name)
					require.Equal(t, results[0], results[2], "%s, body %s, no key", method, name)
				}
			}
		}
	})
}

func describeResponse(t *testing.T, client *http.Client, req *http.Request) string {
	t.Helper()
	resp, err := client.Do(req)
	require.NoError(t, err)
	body, err := io.ReadAll(resp.Body)
	require.NoError(t, resp.Body.Close())
	return fmt.Sprintf("%s %v length=%d gzip=%v body=%x err=%v trailer=%v url=%v",
		resp.Status, resp.Header, resp.ContentLength, resp.Uncompressed, sha256.Sum256(body), err, resp.Trailer, resp.Request.URL)
}
