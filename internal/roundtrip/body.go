package roundtrip

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

// The body of a response that is retried is buffered within these limits, in case no later attempt is made.
const (
	maxBufferedBytes = 64 << 10
	maxBufferTime    = 500 * time.Millisecond
)

var errTruncated = errors.New("idem: the rest of this response was dropped before a retry")

// A Body reads a response body under its exchange's timeout. Close and Abort may be called during a Read.
type Body struct {
	exchange *Exchange
	source   io.ReadCloser
	owner    Owner

	hasEnded  atomic.Bool
	closeOnce sync.Once
	closeErr  error

	peeked  []byte // returned by Read before source
	peekErr error  // what source returned after peeked
}

// An Owner holds an exchange, and is responsible for finishing it.
type Owner interface {
	// OnResponseEnd is called once, when the body has ended, failed or been closed.
	OnResponseEnd()
}

// WrapBody returns a reader of source, which is the body of the exchange's response.
func (e *Exchange) WrapBody(source io.ReadCloser, owner Owner) *Body {
	e.body.exchange, e.body.source, e.body.owner = e, source, owner
	return &e.body
}

// SetTimeout limits how long one Read may wait. Zero is no limit.
func (b *Body) SetTimeout(timeout time.Duration) { b.exchange.SetTimeout(timeout) }

// Abort makes cause the error of a blocked Read, and of all later ones.
func (b *Body) Abort(cause error) { b.exchange.Abort(cause) }

func (b *Body) Read(p []byte) (int, error) {
	if len(b.peeked) > 0 {
		n := copy(p, b.peeked)
		b.peeked = b.peeked[n:]
		return n, nil
	}
	return b.readSource(p)
}

func (b *Body) readSource(p []byte) (int, error) {
	if b.peekErr != nil {
		return 0, b.peekErr
	}
	n, err := b.exchange.readBody(b.source, p)
	if err != nil {
		b.notifyOwner()
	}
	return n, err
}

func (b *Body) notifyOwner() {
	if !b.hasEnded.Swap(true) {
		b.owner.OnResponseEnd()
	}
}

// Close ends a blocked Read. It may be called more than once.
func (b *Body) Close() error {
	b.closeOnce.Do(func() {
		if !b.hasEnded.Load() && b.exchange.idleTimer.isBlocked() {
			// net/http would otherwise wait for that Read, in order to drain the body.
			b.Abort(http.ErrBodyReadAfterClose)
		}
		b.closeErr = b.source.Close()
		b.notifyOwner()
	})
	return b.closeErr
}

// Peek returns a reader from the start of the body that leaves every byte for Read. It must not be
// used after the first Read.
func (b *Body) Peek() io.Reader { return &peekReader{body: b} }

type peekReader struct {
	body   *Body
	offset int
}

func (r *peekReader) Read(p []byte) (n int, err error) {
	b := r.body
	if r.offset < len(b.peeked) {
		n = copy(p, b.peeked[r.offset:])
	} else {
		n, err = b.readSource(p)
		b.peeked, b.peekErr = append(b.peeked, p[:n]...), err
	}
	r.offset += n
	return n, err
}

// Buffer closes the body, which frees its connection, and returns a copy of its start and the size of
// that. It reads for at most timeout. If the body was longer, the copy ends in an error.
func (b *Body) Buffer(timeout time.Duration) (body io.ReadCloser, size int64) {
	timer := time.AfterFunc(min(maxBufferTime, timeout), func() {
		b.Abort(errTruncated)
		b.Close()
	})
	data, err := io.ReadAll(io.LimitReader(b, maxBufferedBytes+1))
	hasTimedOut := !timer.Stop()
	if hasTimedOut && err != nil || len(data) > maxBufferedBytes {
		data, err = data[:min(len(data), maxBufferedBytes)], errTruncated
	}
	b.Close()
	if err == nil {
		err = io.EOF
	}
	return io.NopCloser(io.MultiReader(bytes.NewReader(data), failingReader{err})), int64(len(data))
}

type failingReader struct{ err error }

func (r failingReader) Read([]byte) (int, error) { return 0, r.err }

// IsEOF reports whether err is a clean end. An error that wraps io.EOF means a broken connection.
func IsEOF(err error) bool {
	return err == io.EOF //nolint:errorlint // io.Reader requires the identical value
}
