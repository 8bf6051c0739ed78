package transfer

import (
	"fmt"
	"io"
	"net/http"
	"runtime"
	"runtime/metrics"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

const (
	truncationCount = 5
	heapLimit       = 16 << 20
)

func TestTransferResumesAfterFiveTruncations(t *testing.T) {
	f := newTestFile(t)
	for _, p := range protocols {
		t.Run(p.String()+"/download", func(t *testing.T) { testTruncatedDownload(t, p, f) })
		t.Run(p.String()+"/upload-with-length", func(t *testing.T) { testTruncatedUpload(t, p, f, true) })
		t.Run(p.String()+"/upload-without-length", func(t *testing.T) { testTruncatedUpload(t, p, f, false) })
	}
}

// testTruncatedDownload truncates each of the first truncationCount responses after a sixth of the
// file.
func testTruncatedDownload(t *testing.T, p protocol, f testFile) {
	faults := idemtest.Script(slices.Repeat([]idemtest.Fault{idemtest.CutBody(f.size / (truncationCount + 1))}, truncationCount)...)
	var rangeRequestCount atomic.Int64
	s := p.startServer(t, faults.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Range") != "" {
			rangeRequestCount.Add(1)
		}
		f.ServeHTTP(w, r)
	})))
	enforceHeapLimit(t)

	resp, err := s.idemClient.Get(s.url)
	require.NoError(t, err)
	defer resp.Body.Close()
	actual, err := computeChecksum(resp.Body)
	require.NoError(t, err)

	assert.Equal(t, f.checksum, actual)
	assert.EqualValues(t, p, resp.ProtoMajor)
	assert.EqualValues(t, truncationCount, rangeRequestCount.Load())
	assert.Equal(t, truncationCount+1, idem.Inspect(resp, nil).Attempts)
}

// testTruncatedUpload aborts attempt n after reading n sixths of the file.
func testTruncatedUpload(t *testing.T, p protocol, f testFile, withLength bool) {
	var requestCount atomic.Int64
	s := p.startServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if n := requestCount.Add(1); n <= truncationCount {
			_, err := io.CopyN(io.Discard, r.Body, f.size*n/(truncationCount+1))
			assert.NoError(t, err)
			panic(http.ErrAbortHandler)
		}
		actual, err := computeChecksum(r.Body)
		assert.NoError(t, err)
		fmt.Fprint(w, actual)
	}))
	enforceHeapLimit(t)

	resp := f.upload(t, s.idemClient, s.url, withLength)
	defer resp.Body.Close()
	actual, err := io.ReadAll(resp.Body)
	require.NoError(t, err)

	assert.Equal(t, f.checksum, string(actual))
	assert.EqualValues(t, p, resp.ProtoMajor)
	assert.EqualValues(t, truncationCount+1, requestCount.Load())
	assert.Equal(t, idem.Applied, idem.Inspect(resp, nil).Outcome)
}

// enforceHeapLimit samples the heap until the test ends, and fails the test if the peak reaches
// heapLimit. The samples include the server's objects and uncollected garbage.
func enforceHeapLimit(t *testing.T) {
	runtime.GC()
	peak := make(chan uint64)
	go func() {
		sample := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
		var maxBytes uint64
		for done := false; !done; time.Sleep(time.Millisecond) {
			done = t.Context().Err() != nil
			metrics.Read(sample)
			maxBytes = max(maxBytes, sample[0].Value.Uint64())
		}
		peak <- maxBytes
	}()
	t.Cleanup(func() {
		maxBytes := <-peak
		t.Logf("peak heap %.1f MiB", float64(maxBytes)/(1<<20))
		assert.Less(t, maxBytes, uint64(heapLimit))
	})
}
