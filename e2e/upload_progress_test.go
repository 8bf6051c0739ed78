package e2e_test

import (
	"bytes"
	"io"
	"net/http"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

// A progressLog records the arguments of a WithUploadProgress function.
type progressLog struct {
	mu           sync.Mutex
	sent, totals []int64
}

func (l *progressLog) record(sent, total int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.sent, l.totals = append(l.sent, sent), append(l.totals, total)
}

// listPeaks returns the last value of each strictly increasing run of sent.
func (l *progressLog) listPeaks() (peaks []int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i, sent := range l.sent {
		if i == len(l.sent)-1 || l.sent[i+1] <= sent {
			peaks = append(peaks, sent)
		}
	}
	return peaks
}

func TestUploadProgressRestartsWithEachAttempt(t *testing.T) {
	large, small := generateBytes(1, 2<<20), generateBytes(2, 100)
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		for name, test := range map[string]struct {
			data          []byte
			body          io.Reader
			expectedTotal int64
		}{
			"file over the body limit":   {large, createTempFile(t, large), 2 << 20},
			"memory over the body limit": {large, bytes.NewReader(large), 2 << 20},
			"small":                      {small, bytes.NewReader(small), 100},
			"unknown size":               {large, io.NewSectionReader(bytes.NewReader(large), 0, 2<<20), -1},
		} {
			var log progressLog
			server := startServer(t, proto, serveInSequence(serveBytes(503, nil), echoHandler))
			ctx := idem.NewContext(t.Context(), idem.WithUploadProgress(log.record))

			doRequest(server.newClient(keyed), newRequest(ctx, "POST", server.URL, test.body)).requireBody(t, test.data)

			size := int64(len(test.data))
			assert.Equal(t, []int64{size, size}, log.listPeaks(), name)
			assert.Equal(t, []int64{test.expectedTotal}, slices.Compact(log.totals), name)
		}
	})
}

func TestUploadProgressOfFileWithContentLengthIsIncremental(t *testing.T) {
	var log progressLog
	server := startServer(t, http1, serveBytes(200, nil))
	req := newRequest(t.Context(), "PUT", server.URL, createTempFile(t, make([]byte, 1<<20)))
	req.ContentLength = 1 << 20 // net/http would use sendfile

	doRequest(server.newClient(keyed, idem.WithUploadProgress(log.record)), req).requireStatus(t, 200, idem.Applied)

	assert.Equal(t, []int64{1 << 20}, log.listPeaks())
	assert.Greater(t, len(log.sent), 10)
}

func TestUploadProgressIgnoresHooksAndRequestsWithoutBody(t *testing.T) {
	var clientLog, callLog progressLog
	server := startServer(t, http1, echoHandler)
	client := server.newClient(keyed, idem.WithUploadProgress(clientLog.record), idem.WithBeforeAttempt(func(r *http.Request) (err error) {
		if r.Body != nil {
			_, err = io.ReadAll(r.Body)
		}
		return err
	}))
	ctx := idem.NewContext(t.Context(), idem.WithUploadProgress(callLog.record))

	doGet(ctx, client, server.URL).requireStatus(t, 200, idem.Applied)
	doPost(ctx, client, server.URL).requireBody(t, []byte("payload"))

	assert.Equal(t, []int64{7}, clientLog.sent)
	assert.Equal(t, []int64{7}, callLog.sent)
}

func TestUploadProgressDoesNotRestartForHedgedAttempt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log progressLog
		server := startInMemoryServer(t, injectFaults(stallForever))
		req := newRequest(t.Context(), "POST", server.URL, bytes.NewReader(make([]byte, 100<<10)))

		doRequest(server.newClient(keyed, idem.WithUploadProgress(log.record)), req).requireStatus(t, 200, idem.Applied)

		assert.Equal(t, 2, server.requestCount())
		assert.Equal(t, []int64{100 << 10}, log.listPeaks())
	})
}

func TestSlowProgressFunctionDoesNotExpireAttemptTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := startInMemoryServer(t, echoHandler)
		client := server.newClient(keyed, idem.WithAttemptTimeout(time.Second), idem.WithUploadProgress(func(_, _ int64) { time.Sleep(time.Minute) }))

		result := doPost(t.Context(), client, server.URL)

		assert.Equal(t, 1, result.Attempts)
		result.requireBody(t, []byte("payload"))
	})
}

func TestUploadProgressIsNotReportedAfterTheCallEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log progressLog
		release := make(chan struct{})
		base := roundTripperFunc(func(r *http.Request) (*http.Response, error) {
			go func() { _, _ = io.Copy(io.Discard, r.Body) }()
			synctest.Wait() // until that goroutine is in Read
			return &http.Response{StatusCode: http.StatusForbidden, Body: http.NoBody}, nil
		})
		req := newRequest(t.Context(), "PUT", apiURL, gatedReader{release, zeroReader{}})
		req.GetBody = func() (io.ReadCloser, error) { return nil, assert.AnError }

		doRequest(idem.NewClient(keyed, idem.WithBase(base), idem.WithUploadProgress(log.record)), req).requireStatus(t, 403, idem.NotApplied)
		close(release)
		synctest.Wait()

		assert.Empty(t, log.listPeaks())
	})
}

// A gatedReader blocks each Read until release is closed.
type gatedReader struct {
	release <-chan struct{}
	reader  io.Reader
}

func (r gatedReader) Read(p []byte) (int, error) {
	<-r.release
	return r.reader.Read(p)
}

func TestUploadProgressContinuesAfterInterruptedUpload(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log progressLog
		data := generateBytes(3, 2<<20)
		server := startInMemoryServer(t, injectFaults(idemtest.CutUpload(1<<20)))

		doRequest(server.newClient(keyed, idem.WithUploadProgress(log.record)), newRequest(t.Context(), "PUT", server.URL, bytes.NewReader(data))).requireBody(t, data)

		peaks := log.listPeaks()
		require.Len(t, peaks, 2)
		assert.InDelta(t, 1<<20, peaks[0], 128<<10)
		assert.EqualValues(t, 2<<20, peaks[1])
	})
}
