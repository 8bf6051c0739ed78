package resume

import (
	"context"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const content, otherContent = "0123456789", "abcdefghij"

var (
	resumable        = Options{IsResumable: true}
	untaggedResponse = stubResponse{body: content}
	taggedResponse   = stubResponse{body: content, header: http.Header{"Etag": {`"v1"`}}}
)

func newPartialResponse(etag, contentRange, body string) stubResponse {
	return stubResponse{statusCode: http.StatusPartialContent, body: body, header: http.Header{"Etag": {etag}, "Content-Range": {contentRange}}}
}

func TestReaderResumesWithRangeRequests(t *testing.T) {
	source := newFakeSource(t,
		newPartialResponse(`"v1"`, "bytes 4-9/10", content[4:]).withFailureAfter(2),
		newPartialResponse(`"v1"`, "bytes 5-9/10", content[5:]))
	requireBody(t, source.openReader(taggedResponse.withFailureAfter(4), resumable), content)
	assert.Equal(t, []Request{
		{Cause: errConnectionReset, HasProgressed: true, Range: "bytes=4-", IfRange: `"v1"`, IsComparable: true},
		{Cause: errConnectionReset, HasProgressed: true, Range: "bytes=6-", IfRange: `"v1"`, IsComparable: true},
	}, source.requests)
	require.NotNil(t, source.completed)
	assert.Equal(t, http.StatusPartialContent, source.completed.StatusCode)
}

func TestReaderRejectsDifferentVersion(t *testing.T) {
	for name, testCase := range map[string]struct{ first, second stubResponse }{
		"different bytes":               {untaggedResponse, stubResponse{body: otherContent}},
		"different length":              {untaggedResponse, stubResponse{body: content + "x"}},
		"different status":              {untaggedResponse, stubResponse{body: content, statusCode: http.StatusCreated}},
		"shorter than delivered prefix": {untaggedResponse, stubResponse{body: content[:2], isChunked: true}},
		"different ETag on a 206":       {taggedResponse, newPartialResponse(`"v2"`, "bytes 4-9/10", otherContent[4:])},
		"same ETag and different bytes": {taggedResponse, stubResponse{body: otherContent, header: taggedResponse.header}},
	} {
		t.Run(name, func(t *testing.T) {
			source := newFakeSource(t, testCase.second, testCase.first)
			requireReadError(t, source.openReader(testCase.first.withFailureAfter(4), resumable), content[:4], errVersionMismatch)
			assert.Len(t, source.requests, 1)
			assert.ErrorIs(t, source.endErr, errConnectionReset)
		})
	}
}

func TestReaderFallsBackToFullRequest(t *testing.T) {
	otherBackendResponse := newPartialResponse(`"v1"`, "bytes 4-9/10", otherContent[4:])
	otherBackendResponse.isFromOtherBackend = true
	for name, second := range map[string]stubResponse{
		"range starts too late":  newPartialResponse(`"v1"`, "bytes 5-9/10", content[5:]),
		"different total size":   newPartialResponse(`"v1"`, "bytes 4-9/20", otherContent[4:]),
		"missing ETag":           newPartialResponse("", "bytes 4-9/10", otherContent[4:]),
		"range with status 200":  {body: content[4:], header: taggedResponse.header},
		"status 416":             {statusCode: http.StatusRequestedRangeNotSatisfiable},
		"status 403":             {statusCode: http.StatusForbidden},
		"206 from other backend": otherBackendResponse,
	} {
		t.Run(name, func(t *testing.T) {
			source := newFakeSource(t, second, taggedResponse)
			requireBody(t, source.openReader(taggedResponse.withFailureAfter(4), resumable), content)
			assert.Equal(t, []string{"bytes=4-", ""}, source.requestedRanges())
		})
	}
}

func TestReaderRequestsOriginalURLAfterRejection(t *testing.T) {
	source := newFakeSource(t, stubResponse{statusCode: http.StatusForbidden}, newPartialResponse(`"v1"`, "bytes 4-9/10", content[4:]))
	requireBody(t, source.openReader(taggedResponse.withFailureAfter(4), Options{IsResumable: true, WasRedirected: true}), content)
	assert.Equal(t, []string{"bytes=4-", "bytes=4-"}, source.requestedRanges())
	assert.False(t, source.requests[0].UseOriginalURL)
	assert.True(t, source.requests[1].UseOriginalURL)
}

func TestReaderRefetchesWriteResponseInFull(t *testing.T) {
	source := newFakeSource(t, taggedResponse)
	requireBody(t, source.openReader(taggedResponse.withFailureAfter(4), Options{IsResumable: true, IsWrite: true}), content)
	assert.Equal(t, []Request{{Cause: errConnectionReset, IsComparable: true}}, source.requests)
}

func TestReaderRejectsBytesPastContentRange(t *testing.T) {
	oversized := newPartialResponse(`"v1"`, "bytes 4-9/10", otherContent)
	oversized.isChunked = true
	reader := newFakeSource(t, oversized).openReader(taggedResponse.withFailureAfter(4), resumable)
	requireReadError(t, reader, content[:4], errVersionMismatch)
}

func TestReaderCopiesTrailerFromLastPart(t *testing.T) {
	source := newFakeSource(t, stubResponse{body: content, trailer: http.Header{"Checksum": {"42"}}})
	reader := source.openReader(untaggedResponse.withFailureAfter(4), resumable)
	requireBody(t, reader, content)
	assert.Equal(t, "42", reader.firstResponse.Trailer.Get("Checksum"))
}

func TestReaderDoesNotFetchUnlessResumable(t *testing.T) {
	for _, opts := range []Options{{}, {IsResumable: true, IsStream: true}} {
		source := newFakeSource(t, untaggedResponse)
		requireReadError(t, source.openReader(untaggedResponse.withFailureAfter(4), opts), content[:4], errConnectionReset)
		assert.Empty(t, source.requests)
	}
}

func TestReaderResumesUnhashedBodyOnlyByRange(t *testing.T) {
	body := strings.Repeat("x", 2<<20)
	header := http.Header{"Etag": {`"v1"`}, "Accept-Ranges": {"bytes"}}
	first := stubResponse{body: body, header: header, failAfter: 4}
	opts := Options{IsResumable: true, IsSingleBackend: true}

	source := newFakeSource(t, newPartialResponse(`"v1"`, "bytes 4-2097151/2097152", body[4:]))
	reader := source.openReader(first, opts)
	requireBody(t, reader, body)
	assert.Nil(t, reader.progress.hash)

	for name, second := range map[string]stubResponse{
		"range ignored":  {body: strings.ToUpper(body), header: header},
		"range rejected": {statusCode: http.StatusForbidden},
	} {
		t.Run(name, func(t *testing.T) {
			source := newFakeSource(t, second, second)
			requireReadError(t, source.openReader(first, opts), body[:4], errUnverifiable)
			assert.Len(t, source.requests, 1)
		})
	}
}

func TestReaderTimeout(t *testing.T) {
	for name, testCase := range map[string]struct {
		isChunked        bool
		idleTimeout      time.Duration
		expectedDuration time.Duration
	}{
		"source timeout for known length":  {false, 0, time.Second},
		"no timeout for unknown length":    {true, 0, time.Hour},
		"IdleTimeout overrides the source": {false, time.Minute, time.Minute},
		"IdleTimeout for unknown length":   {true, time.Minute, time.Minute},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				source := newFakeSource(t, untaggedResponse)
				source.timeout = time.Second
				first := stubResponse{body: content, delay: time.Hour, isChunked: testCase.isChunked}
				start := time.Now()
				requireBody(t, source.openReader(first, Options{IsResumable: true, IdleTimeout: testCase.idleTimeout}), content)
				assert.Equal(t, testCase.expectedDuration, time.Since(start))
			})
		})
	}
}

func TestCloseUnblocksRead(t *testing.T) {
	stalled := stubResponse{body: content, delay: time.Hour}
	for name, first := range map[string]stubResponse{"first part": stalled, "during resume": untaggedResponse.withFailureAfter(4)} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				source := newFakeSource(t, stalled)
				reader := source.openReader(first, resumable)
				time.AfterFunc(time.Second, func() { reader.Close() })
				start := time.Now()
				_, err := io.ReadAll(reader)
				require.ErrorIs(t, err, http.ErrBodyReadAfterClose)
				assert.Equal(t, time.Second, time.Since(start))
				synctest.Wait()
				assert.NoError(t, source.endErr)
			})
		})
	}
}

func TestCanceledContextPreventsResume(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	source := newFakeSource(t, untaggedResponse)
	var reader Reader
	reader.Init(ctx, source, stubResponse{body: content, delay: time.Hour}.toPart(ctx, t), resumable)
	cancel()
	_, err := io.ReadAll(&reader)
	assert.Equal(t, context.Canceled, err)
	assert.Empty(t, source.requests)
}

func TestPrefetch(t *testing.T) {
	largeContent := strings.Repeat("x", maxPrefetchLength+1)
	for name, testCase := range map[string]struct {
		first            stubResponse
		isComplete       bool
		expectedDuration time.Duration
	}{
		"complete body":    {first: untaggedResponse, isComplete: true},
		"truncated body":   {first: untaggedResponse.withFailureAfter(4)},
		"delayed body":     {first: stubResponse{body: content, delay: time.Second}, expectedDuration: prefetchTimeout},
		"stalled body":     {first: stubResponse{body: content, delay: time.Hour}, expectedDuration: prefetchTimeout},
		"unknown length":   {first: stubResponse{body: content, isChunked: true}},
		"declared trailer": {first: stubResponse{body: content, trailer: http.Header{"Checksum": nil}}},
		"large body":       {first: stubResponse{body: largeContent}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				part, start := testCase.first.toPart(t.Context(), t), time.Now()
				isComplete := part.Prefetch()
				assert.Equal(t, testCase.isComplete, isComplete)
				assert.Equal(t, testCase.expectedDuration, time.Since(start))

				source := newFakeSource(t, untaggedResponse)
				source.timeout = time.Minute
				var reader Reader
				reader.Init(t.Context(), source, part, Options{IsResumable: !isComplete, IsWrite: true})
				requireBody(t, &reader, testCase.first.body)
				assert.Less(t, time.Since(start), time.Hour)
			})
		})
	}
}
