package resume

import (
	"math"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func newProgress(resp http.Response, opts Options) *progress {
	resp.StatusCode = max(resp.StatusCode, http.StatusOK)
	p := new(progress)
	p.init(&resp, opts)
	return p
}

func TestComputeHashLimit(t *testing.T) {
	const unlimited, disabled = math.MaxInt64, -1
	etagHeader := http.Header{"Etag": {`"v1"`}}
	rangeHeader := http.Header{"Etag": {`"v1"`}, "Accept-Ranges": {"bytes"}, "Content-Range": {"bytes 0-2097151/2097152"}}
	recentHeader := http.Header{"Etag": {`"v1"`}, "Accept-Ranges": {"bytes"}, "Last-Modified": {time.Now().UTC().Format(http.TimeFormat)}}
	rangeable := http.Response{ContentLength: 2 << 20, Header: rangeHeader}
	singleBackend := Options{IsSingleBackend: true}

	for name, testCase := range map[string]struct {
		resp     http.Response
		opts     Options
		expected int64
	}{
		"no validator":                {http.Response{ContentLength: 2 << 20}, singleBackend, maxHashedLength},
		"rangeable":                   {rangeable, singleBackend, disabled},
		"rangeable with fallbacks":    {rangeable, Options{}, unlimited},
		"rangeable with DisableRange": {rangeable, Options{IsSingleBackend: true, DisableRange: true}, unlimited},
		"write":                       {rangeable, Options{IsSingleBackend: true, IsWrite: true}, unlimited},
		"rangeable at 1 MiB":          {http.Response{ContentLength: 1 << 20, Header: rangeHeader}, singleBackend, unlimited},
		"status 206":                  {http.Response{StatusCode: http.StatusPartialContent, ContentLength: 2 << 20, Header: rangeHeader}, singleBackend, unlimited},
		"recently modified":           {http.Response{ContentLength: 32 << 20, Header: recentHeader}, singleBackend, unlimited},
		"no Accept-Ranges":            {http.Response{ContentLength: 16 << 20, Header: etagHeader}, singleBackend, unlimited},
		"validator above 16 MiB":      {http.Response{ContentLength: 16<<20 + 1, Header: etagHeader}, Options{}, disabled},
		"validator, unknown length":   {http.Response{ContentLength: -1, Header: rangeHeader}, singleBackend, unlimited},
	} {
		assert.Equal(t, testCase.expected, newProgress(testCase.resp, testCase.opts).computeHashLimit(), name)
	}
}

func TestBodyDeliveredByOneReadAllocatesNoHash(t *testing.T) {
	knownLength := newProgress(http.Response{ContentLength: 10}, Options{})
	knownLength.recordBytes([]byte(content), false)
	assert.Nil(t, knownLength.hash)

	unknownLength := newProgress(http.Response{ContentLength: -1}, Options{})
	unknownLength.recordBytes([]byte(content), true)
	assert.Nil(t, unknownLength.hash)
}

func TestBodyWithoutValidatorIsResumableUpToHashLimit(t *testing.T) {
	p := newProgress(http.Response{ContentLength: -1}, Options{})
	p.recordBytes(make([]byte, maxHashedLength), false)
	_, err := p.buildRequest(errConnectionReset)
	require.NoError(t, err)

	p.recordBytes([]byte{0}, false)
	_, err = p.buildRequest(errConnectionReset)
	require.ErrorIs(t, err, errUnverifiable)
}

func TestRangeRequestStaysWithinOriginalRange(t *testing.T) {
	header := http.Header{"Etag": {`"v1"`}, "Content-Range": {"bytes 100-199/1000"}}
	p := newProgress(http.Response{StatusCode: http.StatusPartialContent, ContentLength: 100, Header: header}, Options{})
	p.recordBytes([]byte(content), false)
	for _, expectedProgress := range []bool{true, false} {
		request, err := p.buildRequest(errConnectionReset)
		require.NoError(t, err)
		assert.Equal(t, "bytes=110-199", request.Range)
		assert.Equal(t, expectedProgress, request.HasProgressed)
	}
}
