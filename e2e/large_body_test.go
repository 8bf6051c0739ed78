package e2e_test

import (
	"bytes"
	"io"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

// These tests use bodies above the sizes at which idem starts to skip checksums.

func TestLargeRequestBodyIsResentOnlyIfUnmodified(t *testing.T) {
	const responseBody = "charge created"
	for name, testCase := range map[string]struct {
		isResponseTruncated, isBufferReused bool
		expectedError                       string
		expectedRequestCount                int64
	}{
		"complete response, buffer reused":  {false, true, "", 1},
		"truncated response":                {true, false, "", 2},
		"truncated response, buffer reused": {true, true, "request body has changed", 1},
	} {
		for protocol, isHTTP2 := range map[string]bool{"HTTP1": false, "HTTP2": true} {
			t.Run(name+"/"+protocol, func(t *testing.T) {
				var requestCount atomic.Int64
				var handler http.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					requestCount.Add(1)
					_, _ = io.Copy(io.Discard, r.Body)
					w.Header().Set("Content-Length", "14")
					_, _ = io.WriteString(w, responseBody)
				})
				if testCase.isResponseTruncated {
					handler = idemtest.Script(idemtest.CutBody(3)).Handler(handler)
				}
				server := httptest.NewUnstartedServer(handler)
				server.EnableHTTP2 = isHTTP2
				server.StartTLS()
				defer server.Close()
				client := idem.NewClient(idem.KeysHonoredBy("127.0.0.1"), idem.WithBase(server.Client().Transport), idem.WithBackoff(0, 0))

				buffer := make([]byte, 2<<20)
				resp, err := client.Post(server.URL, "", bytes.NewReader(buffer))
				require.NoError(t, err)
				defer resp.Body.Close()
				if testCase.isBufferReused {
					buffer[0]++
				}
				actual, err := io.ReadAll(resp.Body)
				if testCase.expectedError == "" {
					require.NoError(t, err)
					assert.Equal(t, responseBody, string(actual))
				} else {
					require.ErrorContains(t, err, testCase.expectedError)
				}
				assert.Equal(t, testCase.expectedRequestCount, requestCount.Load())
			})
		}
	}
}

func TestLargeDownloadResumesAtFallback(t *testing.T) {
	expected := bytes.Repeat([]byte("0123456789"), 300_000)
	fileHandler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("ETag", `"v1"`)
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(expected))
	})
	truncatingHandler := idemtest.Always(idemtest.CutBody(2_000_000)).Handler(fileHandler)
	var requestCount atomic.Int64
	primary := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if requestCount.Add(1) == 1 {
			truncatingHandler.ServeHTTP(w, r)
		} else {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}))
	defer primary.Close()
	fallback := httptest.NewServer(fileHandler)
	defer fallback.Close()

	client := idem.NewClient(idem.NoKeys(), idem.WithFallbacks(primary.URL, fallback.URL), idem.WithBackoff(0, 0))
	resp, err := client.Get(primary.URL)
	require.NoError(t, err)
	defer resp.Body.Close()
	actual, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(expected, actual), "the response body differs from the file")
}
