package e2e_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

func TestKeyedWriteResponseIsRefetched(t *testing.T) {
	data := generateBytes(1, 4000)
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		for _, body := range []io.Reader{nil, strings.NewReader("payload"), &closeCountingBody{Reader: strings.NewReader("payload")}, createTempFile(t, data)} {
			api := idemtest.NewAPI(serveBytes(201, data))
			server := startServer(t, proto, serveInSequence(abortAfterBytes(1000, api), injectAlways(serviceUnavailable), api))
			result := doRequest(server.newClient(keyed), newRequest(t.Context(), "POST", server.URL, body))
			result.requireBody(t, data)
			assert.Equal(t, idem.Report{Key: server.requireSameKey(t, 3), Attempts: 3, Outcome: idem.Applied, Replayed: true}, summarizeReport(result.Report))
			assert.Equal(t, 1, api.Effects())
		}
	})
}

func TestResponsesThatAreNotRefetched(t *testing.T) {
	data := generateBytes(2, 4000)
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		for name, tc := range map[string]struct {
			status    int
			method    string
			header    []string
			newClient func(*testServer) *http.Client
			outcome   idem.Outcome
		}{
			"a rejection":      {402, "POST", nil, func(server *testServer) *http.Client { return server.newClient(keyed) }, idem.NotApplied},
			"no key":           {201, "POST", nil, func(server *testServer) *http.Client { return server.newClient(unkeyed) }, idem.Applied},
			"a PUT, no key":    {200, "PUT", nil, func(server *testServer) *http.Client { return server.newClient(unkeyed) }, idem.Applied},
			"retries disabled": {200, "GET", nil, func(server *testServer) *http.Client { return server.newClient(keyed, idem.WithMaxAttempts(1)) }, idem.Applied},
			"an event stream":  {200, "GET", []string{"Content-Type", "Text/Event-Stream; charset=utf-8"}, func(server *testServer) *http.Client { return server.newClient(keyed) }, idem.Applied},
		} {
			response := serveBytes(tc.status, data, tc.header...)
			server := startServer(t, proto, serveInSequence(abortAfterBytes(1000, response), response))
			result := doRequest(tc.newClient(server), newRequest(t.Context(), tc.method, server.URL, nil))
			result.requireStatus(t, tc.status, tc.outcome)
			result.requireTruncatedBody(t, data)
			assert.Equal(t, 1, server.requestCount(), name)
		}
	})
}

func TestDownloadResumesByRange(t *testing.T) {
	data := generateBytes(3, 8<<20)
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		server := startServer(t, proto, serveInSequence(abortAfterBytes(5<<20, serveFile(data, `"v1"`)), serveFile(data, `"v1"`)))
		result := doGet(t.Context(), server.newClient(unkeyed), server.URL)
		result.requireBody(t, data)
		assert.Equal(t, []string{"", "bytes=5242880-"}, server.headerValues("Range"))
		assert.Equal(t, []string{"", `"v1"`}, server.headerValues("If-Range"))
		assert.Equal(t, 2, result.Attempts)

		server = startServer(t, proto, serveInSequence(abortAfterBytes(100, serveFile(data, `"v1"`)), serveFile(data, `"v1"`)))
		doGet(t.Context(), server.newClient(unkeyed), server.URL, "Range", "bytes=-1000").requireBody(t, data[len(data)-1000:])
		assert.Equal(t, "bytes=8387708-8388607", server.headerValues("Range")[1])

		for age, usesRange := range map[time.Duration]bool{time.Hour: true, 0: false} {
			modTime := time.Now().Add(-age)
			lastModifiedHandler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				http.ServeContent(w, r, "data.bin", modTime, bytes.NewReader(data))
			})
			server = startServer(t, proto, serveInSequence(abortAfterBytes(100, lastModifiedHandler), lastModifiedHandler))
			doGet(t.Context(), server.newClient(unkeyed), server.URL).requireBody(t, data)
			assert.Equal(t, usesRange, server.headerValues("Range")[1] != "")
		}
	})
}

func TestDownloadProgressResetsAttemptLimit(t *testing.T) {
	data := generateBytes(4, 50_000)
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		server := startServer(t, proto, abortAfterBytes(1000, serveFile(data, `"v1"`)))
		result := doGet(t.Context(), server.newClient(unkeyed, idem.WithMaxAttempts(2)), server.URL)
		result.requireBody(t, data)
		assert.Equal(t, 50, result.Attempts)

		server = startServer(t, proto, abortAfterBytes(1000, serveFile(data, "")))
		result = doGet(t.Context(), server.newClient(unkeyed, idem.WithMaxAttempts(4)), server.URL)
		result.requireTruncatedBody(t, data)
		assert.Equal(t, 4, server.requestCount())
		assert.Equal(t, result.Report, idem.Inspect(nil, result.readErr))
	})
}

func compressGzip(data []byte) []byte {
	var buf bytes.Buffer
	w := gzip.NewWriter(&buf)
	_, _ = w.Write(data)
	_ = w.Close()
	return buf.Bytes()
}

func TestResumeResponseValidation(t *testing.T) {
	const v1 = `"v1"`
	data, otherData := generateBytes(5, 100_000), generateBytes(6, 100_000)
	tagged, untagged := serveFile(data, v1), serveFile(data, "")
	servePartial := func(body []byte, contentRange string, header ...string) http.Handler {
		return serveBytes(206, body, append([]string{"ETag", v1, "Content-Range", contentRange}, header...)...)
	}
	gzipHandler := serveBytes(200, compressGzip(data), "ETag", v1, "Content-Encoding", "gzip")
	chunked := serveBytes(200, data, "ETag", v1, "Content-Length", "")

	for name, tc := range map[string]struct {
		first      http.Handler
		next       []http.Handler
		isComplete bool
	}{
		"no validator, unchanged": {untagged, []http.Handler{untagged}, true},
		"no validator, changed":   {untagged, []http.Handler{serveFile(otherData, "")}, false},
		"no validator, longer":    {untagged, []http.Handler{serveFile(append(data[:len(data):len(data)], 'x'), "")}, false},
		"weak ETag, changed":      {serveFile(data, `W/"v1"`), []http.Handler{serveFile(otherData, `W/"v1"`)}, false},
		"new version":             {tagged, []http.Handler{serveFile(otherData, `"v2"`)}, false},
		"If-Range ignored":        {tagged, []http.Handler{servePartial(otherData[40_000:], "bytes 40000-99999/100000", "ETag", `"v2"`)}, false},
		"206 without an ETag":     {tagged, []http.Handler{servePartial(otherData[40_000:], "bytes 40000-99999/100000", "ETag", ""), tagged}, true},
		"range ignored":           {tagged, []http.Handler{serveBytes(200, data, "ETag", v1)}, true},
		"range ignored, same ETag for different content": {tagged, []http.Handler{serveBytes(200, otherData, "ETag", v1)}, false},
		"partial body with status 200":                   {tagged, []http.Handler{serveBytes(200, data[40_000:], "ETag", v1), tagged}, true},
		"range starts early":                             {tagged, []http.Handler{servePartial(data[30_000:], "bytes 30000-99999/100000")}, true},
		"range starts late":                              {tagged, []http.Handler{servePartial(data[50_000:], "bytes 50000-99999/100000"), tagged}, true},
		"range ends early":                               {tagged, []http.Handler{servePartial(data[40_000:50_000], "bytes 40000-49999/100000"), tagged}, true},
		"chunked body shorter than its range":            {tagged, []http.Handler{servePartial(data[40_000:50_000], "bytes 40000-99999/100000", "Content-Length", ""), tagged}, true},
		"full body with status 206":                      {tagged, []http.Handler{servePartial(data, "bytes 40000-99999/100000"), tagged}, true},
		"different complete length":                      {tagged, []http.Handler{servePartial(otherData[40_000:], "bytes 40000-99999/200000"), tagged}, true},
		"different Content-Encoding":                     {tagged, []http.Handler{servePartial(otherData[40_000:], "bytes 40000-99999/100000", "Content-Encoding", "br"), tagged}, true},
		"invalid Content-Range":                          {tagged, []http.Handler{servePartial(otherData[40_000:], "bytes */100000"), tagged}, true},
		"416":                                            {tagged, []http.Handler{serveBytes(416, nil), tagged}, true},
		"404":                                            {tagged, []http.Handler{serveBytes(404, data)}, false},
		"always 503":                                     {tagged, []http.Handler{injectAlways(serviceUnavailable)}, false},
		"unknown length":                                 {chunked, []http.Handler{abortAfterBytes(10_000, tagged), tagged}, true},
		"transparent gzip":                               {gzipHandler, []http.Handler{gzipHandler}, true},
		"transparent gzip, same ETag for different content": {gzipHandler, []http.Handler{serveBytes(200, compressGzip(otherData), "ETag", v1, "Content-Encoding", "gzip")}, false},
		"shorter, unknown length":                           {untagged, []http.Handler{serveBytes(200, data[:60_000], "Content-Length", "")}, false},
	} {
		t.Run(name, func(t *testing.T) {
			forEachProtocol(t, func(t *testing.T, proto protocol) {
				server := startServer(t, proto, serveInSequence(append([]http.Handler{abortAfterBytes(40_000, tc.first)}, tc.next...)...))
				result := doGet(t.Context(), server.newClient(unkeyed), server.URL)
				if tc.isComplete {
					result.requireBody(t, data)
				} else {
					result.requireTruncatedBody(t, data)
				}
				if strings.Contains(name, "gzip") {
					assert.Equal(t, []string{"", ""}, server.headerValues("Range"))
				}
			})
		})
	}
}

func TestPartialContentLongerThanRangeIsAnError(t *testing.T) {
	data := generateBytes(5, 1000)
	tooLong := serveWithPause(bytes.Repeat(data, 5), 0, "ETag", `"v1"`, "Content-Range", "bytes 400-999/1000")
	server := startServer(t, http1, serveInSequence(abortAfterBytes(400, serveFile(data, `"v1"`)), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		tooLong.ServeHTTP(partialContentWriter{w}, r)
	})))
	resp, err := server.newClient(unkeyed).Get(server.URL)
	require.NoError(t, err)
	defer resp.Body.Close()
	_, err = io.ReadAll(iotest.OneByteReader(resp.Body))
	require.Error(t, err)
}

// A partialContentWriter writes status 206 instead of 200.
type partialContentWriter struct{ http.ResponseWriter }

func (w partialContentWriter) Write(p []byte) (int, error) {
	w.WriteHeader(http.StatusPartialContent)
	return w.ResponseWriter.Write(p)
}

func (w partialContentWriter) Flush() {}

func TestLargeResponseRequiresValidatorToResume(t *testing.T) {
	data := generateBytes(7, 18<<20)
	for etag, isComplete := range map[string]bool{"": false, `"v1"`: true} {
		response := serveBytes(200, data, "ETag", etag)
		server := startServer(t, http1, serveInSequence(abortAfterBytes(17<<20, response), response))
		result := doGet(t.Context(), server.newClient(unkeyed), server.URL)
		if isComplete {
			result.requireBody(t, data)
		} else {
			result.requireTruncatedBody(t, data)
			assert.Equal(t, 1, server.requestCount())
		}
	}
}

func TestTrailersOfAResumedResponse(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		handler := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Trailer", "Sum")
			_, _ = w.Write(generateBytes(8, 10_000))
			w.Header().Set("Sum", "42")
		})
		server := startServer(t, proto, serveInSequence(abortAfterBytes(100, handler), handler))
		resp, err := server.newClient(unkeyed).Get(server.URL)
		require.NoError(t, err)
		defer resp.Body.Close()
		_, err = io.Copy(io.Discard, resp.Body)
		require.NoError(t, err)
		assert.Equal(t, "42", resp.Trailer.Get("Sum"))
	})
}

// serveWithPause sends the first half of data immediately and the second half after delay.
func serveWithPause(data []byte, delay time.Duration, header ...string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for i := 0; i < len(header); i += 2 {
			w.Header().Set(header[i], header[i+1])
		}
		_, _ = w.Write(data[:len(data)/2])
		w.(http.Flusher).Flush()
		select {
		case <-time.After(delay):
			_, _ = w.Write(data[len(data)/2:])
		case <-r.Context().Done():
		}
	})
}

func TestStalledBody(t *testing.T) {
	data := generateBytes(9, 4000)
	timeout := idem.WithAttemptTimeout(300 * time.Millisecond)
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		server := startServer(t, proto, serveInSequence(stallAfterBytes(1000, serveFile(data, `"v1"`)), serveFile(data, `"v1"`)))
		doGet(t.Context(), server.newClient(unkeyed, timeout), server.URL).requireBody(t, data)
	})
	runWithFakeClock(t, "with default options", func(t *testing.T) {
		server := startInMemoryServer(t, serveInSequence(stallAfterBytes(1000, serveBytes(201, data)), stallAfterBytes(500, serveBytes(201, data)), serveBytes(201, data)))
		result := doPost(t.Context(), server.newClientWithDefaults(keyed), server.URL)
		result.requireBody(t, data)
		server.requireSameKey(t, 3)
	})
	runWithFakeClock(t, "on every attempt", func(t *testing.T) {
		server := startInMemoryServer(t, stallAfterBytes(1000, serveBytes(200, data)))
		result := doGet(t.Context(), server.newClient(unkeyed, timeout, idem.WithMaxAttempts(3)), server.URL)
		result.requireTruncatedBody(t, data)
		require.ErrorIs(t, result.readErr, context.DeadlineExceeded)
		assert.Equal(t, 3, server.requestCount())
	})
	runWithFakeClock(t, "the default timeout cancels, and doubles", func(t *testing.T) {
		server := startInMemoryServer(t, serveWithPause(data, 100*time.Second, "Content-Length", "4000"))
		doGet(t.Context(), server.newClientWithDefaults(unkeyed), server.URL).requireBody(t, data)
		require.Len(t, server.requestIntervals(), 2)
		assertBetween(t, server.requestIntervals()[0], 30*time.Second, 33*time.Second)
		assertBetween(t, server.requestIntervals()[1], 60*time.Second, 65*time.Second)
	})
	runWithFakeClock(t, "no default timeout with a deadline or with retries disabled", func(t *testing.T) {
		server := startInMemoryServer(t, serveWithPause(data, 5*time.Minute, "Content-Length", "4000"))
		doGet(newTimeoutContext(t, time.Hour), server.newClientWithDefaults(unkeyed), server.URL).requireBody(t, data)
		doGet(t.Context(), server.newClientWithDefaults(unkeyed, idem.WithMaxAttempts(1)), server.URL).requireBody(t, data)
		assert.Equal(t, 2, server.requestCount())
	})
	runWithFakeClock(t, "a slow reader does not trigger the timeout", func(t *testing.T) {
		server := startInMemoryServer(t, serveFile(data, `"v1"`))
		resp, err := server.newClient(unkeyed, timeout).Get(server.URL)
		require.NoError(t, err)
		defer resp.Body.Close()
		for err == nil {
			time.Sleep(time.Minute)
			_, err = resp.Body.Read(make([]byte, 1000))
		}
		assert.Equal(t, io.EOF, err)
		assert.Equal(t, 1, server.requestCount())
	})
}

func TestCloseOrCancelEndsAResume(t *testing.T) {
	data := generateBytes(11, 4000)
	for name, first := range map[string]http.Handler{"aborted": abortAfterBytes(1000, serveBytes(200, data)), "stalled": stallAfterBytes(1000, serveBytes(200, data))} {
		for _, closesBody := range []bool{true, false} {
			runWithFakeClock(t, fmt.Sprint(name, closesBody), func(t *testing.T) {
				server := startInMemoryServer(t, serveInSequence(first, injectAlways(stallForever)))
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				resp, err := server.newClientWithDefaults(unkeyed).Do(newRequest(ctx, "GET", server.URL, nil))
				require.NoError(t, err)
				time.AfterFunc(45*time.Second, map[bool]func(){true: func() { resp.Body.Close() }, false: cancel}[closesBody])
				start := time.Now()
				_, err = io.ReadAll(resp.Body)
				require.Error(t, err)
				assert.Equal(t, 45*time.Second, time.Since(start))
				synctest.Wait()
				requestCount := server.requestCount()
				time.Sleep(time.Hour)
				assert.Equal(t, requestCount, server.requestCount())
			})
		}
	}
}
