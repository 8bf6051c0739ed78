package e2e_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

var sha256Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
	sum := sha256.New()
	if _, err := io.Copy(sum, r.Body); err != nil {
		panic(http.ErrAbortHandler)
	}
	fmt.Fprintf(w, "%x", sum.Sum(nil))
})

// measureAllocatedBytes returns the number of bytes that the process allocates while f runs.
func measureAllocatedBytes(f func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	f()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

func TestOneShotBodyIsBufferedUpToLimit(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		for size, isRetried := range map[int]bool{0: true, 7: true, 1 << 20: true, 1<<20 + 1: false} {
			data := generateBytes(1, size)
			body := &closeCountingBody{Reader: bytes.NewReader(data)}
			server := startServer(t, proto, injectFaults(serviceUnavailable))
			result := doRequest(server.newClient(keyed), newRequest(t.Context(), "POST", server.URL, body))
			if isRetried {
				result.requireBody(t, data)
			} else {
				result.requireStatus(t, 503, idem.Unknown)
			}
			assert.EqualValues(t, 1, body.closeCount.Load())
		}
	})
}

func TestLargeStreamIsSentOnce(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		size := map[protocol]int64{http1: 1 << 30, http2: 128 << 20}[proto]
		var receivedBytes atomic.Int64
		var peakHeap uint64
		server := startServer(t, proto, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			n, _ := io.Copy(io.Discard, r.Body)
			peakHeap = measureLiveHeap()
			receivedBytes.Add(n)
			w.WriteHeader(http.StatusServiceUnavailable)
		}))
		initialHeap := measureLiveHeap()
		doRequest(server.newClient(keyed), newRequest(t.Context(), "POST", server.URL, io.LimitReader(zeroReader{}, size))).requireStatus(t, 503, idem.Unknown)
		assert.Equal(t, size, receivedBytes.Load())
		assert.Less(t, peakHeap, initialHeap+8<<20)
	})
}

func measureLiveHeap() uint64 {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return stats.HeapAlloc
}

func TestFileIsReplayedFromInitialOffset(t *testing.T) {
	data := generateBytes(2, 32<<20)
	expected := fmt.Sprintf("%x", sha256.Sum256(data[100:]))
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		for _, length := range []int64{0, int64(len(data)) - 100} { // length 0 selects chunked encoding; a known length selects sendfile
			file := createTempFile(t, data)
			_, err := file.Seek(100, io.SeekStart)
			require.NoError(t, err)
			server := startServer(t, proto, idemtest.Script(idemtest.CutUpload(4<<20)).Handler(sha256Handler))
			req := newRequest(t.Context(), "PUT", server.URL, file)
			req.ContentLength = length
			var result callResult
			allocatedBytes := measureAllocatedBytes(func() { result = doRequest(server.newClient(unkeyed), req) })
			assert.Equal(t, expected, result.body)
			if proto == http1 { // with HTTP/2 the measurement would include the server's buffers
				assert.Less(t, allocatedBytes, uint64(8<<20))
			}
			require.Eventually(t, func() bool { _, err := file.Stat(); return err != nil }, 5*time.Second, time.Millisecond, "closed")
		}
	})
}

func TestSeekerWithoutCloseIsNotCopied(t *testing.T) {
	data := generateBytes(3, 100_000)
	server := startServer(t, http1, injectFaults(dropResponse))
	body := io.NewSectionReader(bytes.NewReader(data), 0, int64(len(data)))
	doRequest(server.newClient(keyed, idem.WithBodyLimit(0)), newRequest(t.Context(), "POST", server.URL, body)).requireBody(t, data)
}

func TestUnreplayableBodyReturnsOriginalFailure(t *testing.T) {
	file := createTempFile(t, []byte("before"))
	server := startServer(t, http1, injectAlways(serviceUnavailable))
	modifyFile := idem.WithObserver(func(idem.Attempt) { assert.NoError(t, os.WriteFile(file.Name(), []byte("afterwards"), 0o600)) })
	doRequest(server.newClient(keyed, modifyFile), newRequest(t.Context(), "POST", server.URL, file)).requireStatus(t, 503, idem.Unknown)

	req := newRequest(t.Context(), "POST", server.URL, strings.NewReader("payload"))
	req.GetBody = func() (io.ReadCloser, error) { return nil, assert.AnError }
	doRequest(server.newClient(keyed), req).requireBody(t, []byte("Service Unavailable"))
	assert.Equal(t, 2, server.requestCount())
}

// An overlapDetectingSeeker takes one second for each Read, and records a concurrent Seek in hasOverlap.
type overlapDetectingSeeker struct {
	*bytes.Reader
	closeCountingBody
	isReading, hasOverlap atomic.Bool
}

func (s *overlapDetectingSeeker) Read(p []byte) (int, error) {
	s.isReading.Store(true)
	defer s.isReading.Store(false)
	time.Sleep(time.Second)
	return s.Reader.Read(p)
}

func (s *overlapDetectingSeeker) Seek(offset int64, whence int) (int64, error) {
	if s.isReading.Load() {
		s.hasOverlap.Store(true)
	}
	return s.Reader.Seek(offset, whence)
}

func TestSeekWaitsForTheEarlierAttempt(t *testing.T) {
	respondEarly := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Connection", "close")
		w.WriteHeader(http.StatusServiceUnavailable)
		w.(http.Flusher).Flush()
	})
	data := generateBytes(4, 100_000)
	runWithFakeClock(t, "by idem", func(t *testing.T) {
		body := &overlapDetectingSeeker{Reader: bytes.NewReader(data)}
		server := startInMemoryServer(t, serveInSequence(respondEarly, echoHandler))
		doRequest(server.newClient(keyed), newRequest(t.Context(), "POST", server.URL, body)).requireBody(t, data)
		assert.False(t, body.hasOverlap.Load())
		assert.EqualValues(t, 1, body.closeCount.Load())
	})
	runWithFakeClock(t, "by GetBody", func(t *testing.T) {
		body := &overlapDetectingSeeker{Reader: bytes.NewReader(data)}
		server := startInMemoryServer(t, serveInSequence(respondEarly, echoHandler))
		doRequest(server.newClient(keyed), newSharedReaderRequest(t.Context(), server.URL, struct{ io.ReadSeeker }{body})).requireBody(t, data)
		assert.False(t, body.hasOverlap.Load())
	})
}

func TestEarlyResponseDoesNotRewindUpload(t *testing.T) {
	runWithFakeClock(t, "slow full-duplex upload", func(t *testing.T) {
		data := generateBytes(5, 4<<20)
		server := startInMemoryServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_ = http.NewResponseController(w).EnableFullDuplex()
			w.Header().Set("Content-Type", "application/json")
			w.(http.Flusher).Flush()
			sum := sha256.New()
			r.Body = io.NopCloser(io.TeeReader(r.Body, sum))
			readBodySlowly(time.Second).ServeHTTP(w, r)
			fmt.Fprintf(w, "%x", sum.Sum(nil))
		}))
		doRequest(server.newClientWithDefaults(keyed), newRequest(t.Context(), "POST", server.URL, createTempFile(t, data))).requireBody(t, fmt.Appendf(nil, "%x", sha256.Sum256(data)))
		assert.Equal(t, 1, server.requestCount())
	})
}

func TestModifiedRequestBodyIsNeverSent(t *testing.T) {
	const payload = "payload"
	for name, buildRequest := range map[string]func() (req *http.Request, mutateBody func()){
		"reused buffer": func() (*http.Request, func()) {
			data := []byte(payload)
			return newRequest(t.Context(), "POST", "", bytes.NewReader(data)), func() { copy(data, "PAY") }
		},
		"seeker over a reused buffer": func() (*http.Request, func()) {
			data := []byte(payload)
			return newRequest(t.Context(), "POST", "", io.NewSectionReader(bytes.NewReader(data), 0, 7)), func() { copy(data, "PAY") }
		},
		"GetBody returns no bytes":        newChangingRequestFactory(t, ""),
		"GetBody returns fewer bytes":     newChangingRequestFactory(t, "pay"),
		"GetBody returns more bytes":      newChangingRequestFactory(t, "payloads"),
		"GetBody returns different bytes": newChangingRequestFactory(t, "PAYLOAD"),
	} {
		t.Run(name, func(t *testing.T) {
			forEachProtocol(t, func(t *testing.T, proto protocol) {
				server := startServer(t, proto, abortAfterBytes(3, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					if body, err := io.ReadAll(r.Body); err == nil {
						assert.Equal(t, payload, string(body))
						_, _ = w.Write(body)
					}
				})))
				req, mutateBody := buildRequest()
				req.URL, _ = url.Parse(server.URL)
				resp, err := server.newClient(keyed).Do(req)
				require.NoError(t, err)
				defer resp.Body.Close()
				mutateBody()
				_, err = io.ReadAll(resp.Body)
				require.ErrorContains(t, err, "request body has changed")
			})
		})
	}
}

// newChangingRequestFactory returns a function that builds a request and a mutator. After the
// mutator is called, the request's GetBody returns newContent.
func newChangingRequestFactory(t *testing.T, newContent string) func() (*http.Request, func()) {
	return func() (*http.Request, func()) {
		text := "payload"
		getBody := func() (io.ReadCloser, error) { return &closeCountingBody{Reader: strings.NewReader(text)}, nil }
		body, _ := getBody()
		req := newRequest(t.Context(), "POST", "", body)
		req.GetBody = getBody
		return req, func() { text = newContent }
	}
}

// An overlapDetectingBody records in hasOverlap a Close that is concurrent with a Read.
// The streaming signer of minio-go panics in that case.
type overlapDetectingBody struct {
	closeCountingBody
	isReading, hasOverlap atomic.Bool
}

func (b *overlapDetectingBody) Read(p []byte) (int, error) {
	b.isReading.Store(true)
	defer b.isReading.Store(false)
	time.Sleep(time.Second)
	return len(p), nil
}

func (b *overlapDetectingBody) Close() error {
	b.hasOverlap.Store(b.isReading.Load())
	return b.closeCountingBody.Close()
}

func TestBodyIsNotClosedDuringRead(t *testing.T) {
	rejectDuringUpload := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		go func() { _, _ = io.Copy(io.Discard, r.Body) }()
		time.Sleep(1500 * time.Millisecond)
		_ = http.NewResponseController(w).EnableFullDuplex()
		w.Header().Set("Content-Length", "0")
		w.WriteHeader(http.StatusForbidden)
		w.(http.Flusher).Flush()
	})
	for name, configure := range map[string]func(*http.Request) idem.Option{
		"buffered":   func(*http.Request) idem.Option { return idem.Option{} },
		"unbuffered": func(*http.Request) idem.Option { return idem.WithBodyLimit(0) },
		"GetBody": func(r *http.Request) idem.Option {
			r.GetBody = func() (io.ReadCloser, error) { return nil, assert.AnError }
			return idem.Option{}
		},
	} {
		runWithFakeClock(t, name, func(t *testing.T) {
			server, body := startInMemoryServer(t, rejectDuringUpload), new(overlapDetectingBody)
			req := newRequest(t.Context(), "PUT", server.URL, body)
			doRequest(server.newClient(unkeyed, configure(req)), req).requireStatus(t, 403, idem.NotApplied)
			time.Sleep(time.Minute)
			assert.EqualValues(t, 1, body.closeCount.Load())
			assert.False(t, body.hasOverlap.Load())
		})
	}
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		server := startServer(t, proto, injectAlways(idemtest.RefuseUpload(403)))
		reader, writer := io.Pipe()
		req := newRequest(t.Context(), "PUT", server.URL, reader)
		req.ContentLength = 10
		doRequest(server.newClient(unkeyed), req).requireStatus(t, 403, idem.NotApplied)
		require.Eventually(t, func() bool { _, err := writer.Write(nil); return err != nil }, 5*time.Second, time.Millisecond, "a pipe is unblocked")
	})
}

// newSharedReaderRequest returns a request whose GetBody rewinds and returns the same reader,
// as go-retryablehttp's does.
func newSharedReaderRequest(ctx context.Context, url string, body io.ReadSeeker) *http.Request {
	req := newRequest(ctx, "POST", url, io.NopCloser(body))
	req.GetBody = func() (io.ReadCloser, error) {
		_, err := body.Seek(0, io.SeekStart)
		return io.NopCloser(body), err
	}
	return req
}

func TestReadingBodyBeforeSendDoesNotConsumeIt(t *testing.T) {
	sign := idem.WithBeforeAttempt(func(r *http.Request) error {
		body, err := io.ReadAll(r.Body)
		r.Header.Set("Signature", string(body))
		return err
	})
	for _, opt := range []idem.Option{sign, idem.WithOperation("batch")} {
		for _, buildRequest := range []func(context.Context, string) *http.Request{
			func(ctx context.Context, url string) *http.Request {
				return newSharedReaderRequest(ctx, url, strings.NewReader("payload"))
			},
			func(ctx context.Context, url string) *http.Request {
				return newRequest(ctx, "POST", url, createTempFile(t, []byte("payload")))
			},
			func(ctx context.Context, url string) *http.Request {
				return newRequest(ctx, "POST", url, &closeCountingBody{Reader: strings.NewReader("payload")})
			},
		} {
			for _, handler := range []http.Handler{echoHandler, injectFaults(serviceUnavailable)} {
				server := startServer(t, http1, handler)
				doRequest(server.newClient(keyed), buildRequest(idem.NewContext(t.Context(), opt), server.URL)).requireBody(t, []byte("payload"))
			}
		}
	}
	server := startServer(t, http1, echoHandler)
	result := doRequest(server.newClient(keyed, sign, idem.WithBodyLimit(3)), newRequest(t.Context(), "POST", server.URL, &closeCountingBody{Reader: strings.NewReader("payload")}))
	result.requireError(t, idem.NotApplied)
	require.ErrorContains(t, result.err, "WithBodyLimit")
}
