package resume

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/internal/roundtrip"
)

var (
	errConnectionReset   = errors.New("connection reset")
	errAttemptsExhausted = errors.New("no attempts remain")
)

// A stubResponse describes one response of a fakeSource.
type stubResponse struct {
	statusCode         int // 0 means 200
	header, trailer    http.Header
	body               string
	isChunked          bool
	isFromOtherBackend bool

	delay     time.Duration // before the first byte of the body
	failAfter int           // if positive, the body fails with errConnectionReset after this many bytes
}

func (s stubResponse) withFailureAfter(byteCount int) stubResponse {
	s.failAfter = byteCount
	return s
}

// RoundTrip returns the response. Its body fails when the request's context is canceled.
func (s stubResponse) RoundTrip(req *http.Request) (*http.Response, error) {
	body := &stubBody{ctx: req.Context(), delay: s.delay, data: strings.NewReader(s.body), finalErr: io.EOF}
	if s.failAfter > 0 {
		body.data, body.finalErr = strings.NewReader(s.body[:s.failAfter]), errConnectionReset
	}
	resp := &http.Response{
		StatusCode: max(s.statusCode, http.StatusOK), Header: s.header, Trailer: s.trailer,
		ContentLength: int64(len(s.body)), Body: io.NopCloser(body),
	}
	if s.isChunked {
		resp.ContentLength = -1
	}
	return resp, nil
}

// toPart sends a request through package roundtrip, so that the part has a working timeout.
func (s stubResponse) toPart(ctx context.Context, t *testing.T) Part {
	req, err := http.NewRequest(http.MethodGet, "http://api.test", nil)
	require.NoError(t, err)
	exchange := new(roundtrip.Exchange)
	exchange.Prepare(ctx, req, roundtrip.Options{Base: s, Health: new(roundtrip.ConnectionHealth)})
	t.Cleanup(exchange.Finish)
	resp := exchange.Send(0, nil).Response
	return Part{Response: resp, Body: exchange.WrapBody(resp.Body, noopOwner{}), IsFromOtherBackend: s.isFromOtherBackend}
}

type noopOwner struct{}

func (noopOwner) OnResponseEnd() {}

type stubBody struct {
	ctx      context.Context
	delay    time.Duration
	data     *strings.Reader
	finalErr error
}

func (b *stubBody) Read(p []byte) (int, error) {
	if b.delay > 0 {
		select {
		case <-time.After(b.delay):
			b.delay = 0
		case <-b.ctx.Done():
			return 0, b.ctx.Err()
		}
	}
	if b.data.Len() == 0 {
		return 0, b.finalErr
	}
	return b.data.Read(p)
}

// A fakeSource returns its responses in order, and records the calls that it receives.
type fakeSource struct {
	t         *testing.T
	responses []stubResponse
	timeout   time.Duration
	requests  []Request

	mu        sync.Mutex
	completed *http.Response
	endErr    error
}

func newFakeSource(t *testing.T, responses ...stubResponse) *fakeSource {
	return &fakeSource{t: t, responses: responses}
}

// openReader returns a Reader whose first part is first.
func (s *fakeSource) openReader(first stubResponse, opts Options) *Reader {
	reader := new(Reader)
	reader.Init(s.t.Context(), s, first.toPart(s.t.Context(), s.t), opts)
	return reader
}

// requestedRanges returns the Range of each request so far.
func (s *fakeSource) requestedRanges() (ranges []string) {
	for _, request := range s.requests {
		ranges = append(ranges, request.Range)
	}
	return ranges
}

func (s *fakeSource) Fetch(ctx context.Context, request Request) (Part, error) {
	index := len(s.requests)
	s.requests = append(s.requests, request)
	if index >= len(s.responses) {
		return Part{}, errAttemptsExhausted
	}
	return s.responses[index].toPart(ctx, s.t), nil
}

func (s *fakeSource) Timeout() time.Duration { return s.timeout }

func (s *fakeSource) WrapError(err error) error { return err }

func (s *fakeSource) End(completed *http.Response, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.completed, s.endErr = completed, err
}

func requireBody(t *testing.T, reader io.Reader, expected string) {
	t.Helper()
	actual, err := io.ReadAll(reader)
	require.NoError(t, err)
	require.Len(t, actual, len(expected))
	require.Equal(t, expected, string(actual))
}

// requireReadError checks that reader returns exactly expectedPrefix and then expectedErr.
func requireReadError(t *testing.T, reader io.Reader, expectedPrefix string, expectedErr error) {
	t.Helper()
	actual, err := io.ReadAll(reader)
	require.ErrorIs(t, err, expectedErr)
	require.Equal(t, expectedPrefix, string(actual))
}
