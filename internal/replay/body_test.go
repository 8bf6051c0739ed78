package replay

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const payload = "payload"

// A closeCounter is a one-shot body that counts calls to Close.
type closeCounter struct {
	io.Reader
	closeCount atomic.Int64
}

func (c *closeCounter) Close() error {
	c.closeCount.Add(1)
	return nil
}

func newBody(t *testing.T, reader io.Reader, limit int64) *Body {
	req, err := http.NewRequest(http.MethodPost, "http://api.test", reader)
	require.NoError(t, err)
	body := new(Body)
	body.Init(t.Context(), req, limit)
	t.Cleanup(body.Release)
	return body
}

// startAttempt attaches body to a new request, and returns that request's body and upload.
func startAttempt(t *testing.T, body *Body) (io.ReadCloser, *Upload) {
	t.Helper()
	var req http.Request
	upload, err := body.Attach(t.Context(), &req)
	require.NoError(t, err)
	return req.Body, upload
}

func requireContent(t *testing.T, reader io.Reader, expected string) {
	t.Helper()
	actual, err := io.ReadAll(reader)
	require.NoError(t, err)
	require.Equal(t, expected, string(actual))
}

// requireUpload runs one attempt, and checks that it reads expected.
func requireUpload(t *testing.T, body *Body, expected string) {
	t.Helper()
	reader, upload := startAttempt(t, body)
	defer upload.Stop(false)
	requireContent(t, reader, expected)
}

func TestEveryReaderReturnsTheSameBytes(t *testing.T) {
	for seed := range uint64(300) {
		synctest.Test(t, func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 1))
			data := make([]byte, 1+random.IntN(200_000))
			_, _ = rand.NewChaCha8([32]byte{byte(seed)}).Read(data)
			reader := bytes.NewReader(data)
			counter := &closeCounter{Reader: reader}
			req := []*http.Request{
				{Body: io.NopCloser(reader)},
				{Body: counter},
				{Body: struct {
					*closeCounter
					io.Seeker
				}{counter, reader}},
				{Body: counter, GetBody: func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(data)), nil }},
			}[seed%4]

			var body Body
			body.Init(t.Context(), req, 1<<20)
			for range 5 {
				prefix := make([]byte, random.IntN(len(data)+1))
				if random.IntN(2) == 0 {
					preview := body.Preview(t.Context())
					_, err := io.ReadFull(preview.OpenLazily(), prefix)
					require.NoError(t, err)
					preview.Close()
				} else {
					attemptBody, upload := startAttempt(t, &body)
					_, err := io.ReadFull(attemptBody, prefix)
					require.NoError(t, err)
					upload.Stop(false)
				}
				require.True(t, bytes.HasPrefix(data, prefix), "seed %d", seed)
			}
			body.Release()
			synctest.Wait()
			assert.Equal(t, min(int64(seed%4), 1), counter.closeCount.Load(), "seed %d", seed)
		})
	}
}

func TestSmallMemoryBodyDoesNotAllocate(t *testing.T) {
	req, err := http.NewRequest(http.MethodPost, "http://api.test", bytes.NewReader([]byte(payload)))
	require.NoError(t, err)
	ctx, body, attempt := t.Context(), new(Body), new(http.Request)
	assert.Zero(t, testing.AllocsPerRun(100, func() {
		*body = Body{}
		body.Init(ctx, req, 0)
		_, err = body.Attach(ctx, attempt)
		body.Retain()
		body.Release()
	}))
	require.NoError(t, err)
	requireContent(t, attempt.Body, payload)
}

func TestRetainDetectsBufferReuse(t *testing.T) {
	data := []byte(payload)
	body := newBody(t, bytes.NewReader(data), 0)
	requireUpload(t, body, payload)
	require.True(t, body.Retain())
	requireUpload(t, body, payload)

	reader, _ := startAttempt(t, body)
	data[0] = 'P'
	_, err := io.ReadAll(reader)
	require.ErrorIs(t, err, errBodyChanged, "modified during an attempt")
	_, err = body.Attach(t.Context(), new(http.Request))
	require.ErrorIs(t, err, errBodyChanged, "modified before an attempt")
}

func TestIsExpensiveToRetain(t *testing.T) {
	data := make([]byte, maxCheapChecksumSize+1)
	for name, testCase := range map[string]struct {
		reader   io.Reader
		expected bool
	}{
		"large byte slice": {bytes.NewReader(data), true},
		"small byte slice": {bytes.NewReader(data[1:]), false},
		"large string":     {strings.NewReader(string(data)), false},
		"one-shot reader":  {&closeCounter{Reader: bytes.NewReader(data)}, false},
	} {
		body := newBody(t, testCase.reader, 1<<20)
		reader, _ := startAttempt(t, body)
		_, err := io.CopyN(io.Discard, reader, 100)
		require.NoError(t, err)
		assert.False(t, body.IsExpensiveToRetain(), "%s, during the upload", name)
		_, err = io.Copy(io.Discard, reader)
		require.NoError(t, err)
		assert.Equal(t, testCase.expected, body.IsExpensiveToRetain(), name)
	}
}

func TestOneShotBodyIsReplayableUpToLimit(t *testing.T) {
	const size = int64(len(payload))
	body := newBody(t, &closeCounter{Reader: strings.NewReader(payload)}, size)
	assert.False(t, body.Retain(), "before the body is buffered")
	requireUpload(t, body, payload)
	assert.True(t, body.Retain())
	requireUpload(t, body, payload)

	body = newBody(t, &closeCounter{Reader: strings.NewReader(payload)}, size-1)
	requireUpload(t, body, payload)
	assert.False(t, body.IsReplayable())
	_, err := body.Attach(t.Context(), new(http.Request))
	require.ErrorIs(t, err, ErrOverLimit)
}

func TestPreviewOverLimitPreservesBody(t *testing.T) {
	body := newBody(t, &closeCounter{Reader: strings.NewReader(payload)}, 3)
	preview := body.Preview(t.Context())
	_, err := io.ReadAll(preview.OpenLazily())
	require.ErrorIs(t, err, ErrOverLimit)
	preview.Close()
	requireUpload(t, body, payload)
}

func TestFileIsReplayedFromInitialOffsetUntilModified(t *testing.T) {
	path := filepath.Join(t.TempDir(), "body")
	require.NoError(t, os.WriteFile(path, []byte("xx"+payload), 0o600))
	file, err := os.Open(path)
	require.NoError(t, err)
	_, err = file.Seek(2, io.SeekStart)
	require.NoError(t, err)
	body := newBody(t, file, 0)

	reader, upload := startAttempt(t, body)
	requireUpload(t, body, payload) // concurrent with the first attempt
	requireContent(t, reader, payload)
	upload.Stop(false)
	requireUpload(t, body, payload)

	require.NoError(t, os.WriteFile(path, []byte("modified content"), 0o600))
	_, err = body.Attach(t.Context(), new(http.Request))
	require.ErrorIs(t, err, errBodyChanged)
}

func TestAttachWaitsForActiveUploadOfSeeker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		body := newBody(t, io.NewSectionReader(strings.NewReader(payload), 0, int64(len(payload))), 0)
		_, upload := startAttempt(t, body)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := body.Attach(ctx, new(http.Request))
		require.ErrorIs(t, err, context.DeadlineExceeded)

		time.AfterFunc(time.Second, func() { upload.Stop(false) })
		requireUpload(t, body, payload)
	})
}

func TestUploadRecordsReaderError(t *testing.T) {
	expectedErr := errors.New("disk failure")
	reader, upload := startAttempt(t, newBody(t, iotest.ErrReader(expectedErr), 100))
	require.NoError(t, upload.Err())
	_, err := io.ReadAll(reader)
	require.ErrorIs(t, err, expectedErr)
	require.ErrorIs(t, upload.Err(), expectedErr)
}

func TestUploadCopiesTrailerAtEOF(t *testing.T) {
	req := &http.Request{Body: &closeCounter{Reader: strings.NewReader(payload)}, Trailer: http.Header{"Checksum": nil}}
	var body Body
	body.Init(t.Context(), req, 100)
	var attempt http.Request
	_, err := body.Attach(t.Context(), &attempt)
	require.NoError(t, err)

	req.Trailer.Set("Checksum", "42")
	assert.Empty(t, attempt.Trailer.Get("Checksum"))
	requireContent(t, attempt.Body, payload)
	assert.Equal(t, "42", attempt.Trailer.Get("Checksum"))
}
