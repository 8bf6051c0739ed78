package replay

import (
	"context"
	"io"
	"net/http"
	"sync"

	"github.com/idemhttp/idem/internal/roundtrip"
)

// The size of a recorder's next chunk is its buffered size, clamped to this range.
const (
	minChunkSize = 2 << 10
	maxChunkSize = 256 << 10
)

// A recorder replays a one-shot body. It streams the bytes as they arrive and buffers
// them. When a reader goes past limit bytes, it discards the buffer.
type recorder struct {
	ctx    context.Context
	closer refCountedCloser
	source io.ReadCloser
	limit  int64

	mu           sync.Mutex
	chunks       [][]byte      // the buffer, which grows without copying
	size         int64         // total length of chunks
	sourceErr    error         // returned by source after the buffered bytes
	fillDone     chan struct{} // non-nil while fillChunk runs, and closed when it ends
	isDiscarded  bool          // chunks is gone, and the reader reads source directly
	isReleased   bool
	readerCount  int
	canInterrupt bool // source may be closed during a Read
}

func newRecorder(ctx context.Context, body io.ReadCloser, limit int64) *recorder {
	return &recorder{ctx: ctx, closer: refCountedCloser{body: body}, source: body, limit: limit, canInterrupt: isInterruptible(body)}
}

func (r *recorder) wrapSource(wrap func(io.ReadCloser) io.ReadCloser) {
	r.source = wrap(r.source)
	r.closer.body = r.source
}

func (r *recorder) isReplayable() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return !r.isDiscarded
}

func (r *recorder) bufferedSize() int64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.size
}

// canBuffer reports whether contentLength is known and within the limit. The buffer is
// then never discarded, so readers can run concurrently.
func (r *recorder) canBuffer(contentLength int64) bool {
	return contentLength > 0 && contentLength <= r.limit
}

// isFullyBuffered reports whether the buffer holds the entire body. contentLength is 0
// or negative if it is unknown.
func (r *recorder) isFullyBuffered(contentLength int64) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return !r.isDiscarded && (roundtrip.IsEOF(r.sourceErr) || contentLength > 0 && r.size == contentLength)
}

func (r *recorder) open() (io.ReadCloser, error) {
	if !r.isReplayable() {
		return nil, ErrOverLimit
	}
	r.closer.addRef()
	r.updateState(func() { r.readerCount++ })
	return &recorderReader{recorder: r, closed: make(chan struct{})}, nil
}

// limitReader wraps reader, which must read from r, so that it cannot make r discard its buffer.
func (r *recorder) limitReader(reader io.ReadCloser) io.ReadCloser {
	return &limitedReader{ReadCloser: reader, remaining: r.limit, isOverLimit: r.limit == 0}
}

func (r *recorder) release() {
	r.updateState(func() { r.isReleased = true })
	r.closer.release()
}

// updateState calls mutate with r.mu held. If no current or future reader needs the source,
// and r.canInterrupt is set, it then closes the source to unblock a pending Read.
func (r *recorder) updateState(mutate func()) {
	r.mu.Lock()
	mutate()
	shouldInterrupt := r.canInterrupt && r.readerCount == 0 && (r.isReleased || r.isDiscarded)
	r.mu.Unlock()
	if shouldInterrupt {
		r.closer.forceClose()
	}
}

func (r *recorder) allowInterrupt() { r.updateState(func() { r.canInterrupt = true }) }

func (r *recorder) closeReader() error {
	r.updateState(func() { r.readerCount-- })
	r.closer.removeRef()
	if !r.isReplayable() {
		r.closer.release() // no other reader can be opened
	}
	// net/http fails a request if closing its body fails. A body that is the output of a
	// subprocess may report the exit status that way.
	return r.closer.closeError()
}

// A cursor is a reader's position in recorder.chunks.
type cursor struct{ chunkIndex, offset int }

// readAt reads into p from position, and advances position. If no data is available yet, it
// returns a non-nil channel, and must be called again when that is closed.
func (r *recorder) readAt(p []byte, position *cursor) (n int, ready <-chan struct{}, err error) {
	r.mu.Lock()
	buffered := r.seekUnreadBytes(position)
	switch {
	case len(buffered) > 0:
		n = copy(p, buffered)
		position.offset += n
	case r.sourceErr != nil:
		err = r.sourceErr
	case r.fillDone != nil:
		ready = r.fillDone
	case r.readerCount == 0:
		err = http.ErrBodyReadAfterClose
	case r.isDiscarded || r.isReleased || r.limit == 0 || r.size > r.limit:
		// No later attempt can use the buffer, so the source is read directly.
		r.isDiscarded, r.chunks = true, nil
		r.closer.addRef()
		r.mu.Unlock()
		defer r.closer.removeRef()
		n, err = r.source.Read(p)
		return n, nil, err
	default:
		r.fillDone = make(chan struct{})
		ready = r.fillDone
		r.closer.addRef()
		go r.fillChunk(r.reserveCapacity())
	}
	r.mu.Unlock()
	return n, ready, err
}

// seekUnreadBytes advances position past exhausted chunks, except the last, which may still
// grow. It returns the unread bytes of the chunk at position.
func (r *recorder) seekUnreadBytes(position *cursor) []byte {
	for position.chunkIndex < len(r.chunks) {
		unread := r.chunks[position.chunkIndex][position.offset:]
		if len(unread) > 0 || position.chunkIndex == len(r.chunks)-1 {
			return unread
		}
		*position = cursor{chunkIndex: position.chunkIndex + 1}
	}
	return nil
}

// reserveCapacity returns the unused capacity of the last chunk. If there is none, it
// appends a chunk first.
func (r *recorder) reserveCapacity() []byte {
	if len(r.chunks) > 0 {
		if last := r.chunks[len(r.chunks)-1]; len(last) < cap(last) {
			return last[len(last):cap(last)]
		}
	}
	// The extra byte distinguishes a body of exactly r.limit bytes from a longer one.
	chunk := make([]byte, min(max(r.size, minChunkSize), maxChunkSize, r.limit-r.size)+1)
	r.chunks = append(r.chunks, chunk[:0])
	return chunk
}

// fillChunk reads the source once into buffer, the unused capacity of the last chunk. It runs
// on its own goroutine because the Read may block, and a failed attempt can neither wait for
// it nor close the source, which the next attempt needs.
func (r *recorder) fillChunk(buffer []byte) {
	n, err := r.source.Read(buffer)
	r.closer.removeRef()
	if err != nil {
		r.closer.forceClose()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	last := &r.chunks[len(r.chunks)-1]
	*last = (*last)[:len(*last)+n]
	r.size += int64(n)
	r.sourceErr = err
	close(r.fillDone)
	r.fillDone = nil
}

// A recorderReader reads a recorder's buffer and then continues with its source.
type recorderReader struct {
	recorder *recorder
	position cursor
	closed   chan struct{}
}

func (r *recorderReader) Read(p []byte) (int, error) {
	for {
		n, ready, err := r.recorder.readAt(p, &r.position)
		if ready == nil {
			return n, err
		}
		select {
		case <-ready:
		case <-r.closed:
			return 0, http.ErrBodyReadAfterClose
		case <-r.recorder.ctx.Done():
			return 0, r.recorder.ctx.Err()
		}
	}
}

// Close may be called during a Read, because the recorder defers closing its source.
func (r *recorderReader) Close() error {
	close(r.closed)
	return r.recorder.closeReader()
}

// A limitedReader returns ErrOverLimit from the first Read after the limit is exceeded,
// which is the Read that would make a recorder discard its buffer.
type limitedReader struct {
	io.ReadCloser
	remaining   int64
	isOverLimit bool
}

func (r *limitedReader) Read(p []byte) (int, error) {
	if r.isOverLimit {
		return 0, ErrOverLimit
	}
	n, err := r.ReadCloser.Read(p)
	r.remaining -= int64(n)
	r.isOverLimit = r.remaining < 0
	return n, err
}
