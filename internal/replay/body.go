// Package replay gives each attempt of a call a reader of the request body from its
// first byte. Every reader returns the same bytes or fails before the end of the body.
package replay

import (
	"context"
	"errors"
	"io"
	"net/http"
	"reflect"

	"github.com/idemhttp/idem/internal/roundtrip"
)

var (
	// ErrOverLimit is returned when a one-shot body would have to be buffered beyond
	// the limit given to [Body.Init].
	ErrOverLimit = errors.New("request body exceeds the limit set by WithBodyLimit")

	errBodyChanged = errors.New("request body has changed since it was first sent")
)

// A source is a strategy for reading a request body more than once.
type source interface {
	// open returns a reader positioned at the start of the body. The previous reader
	// must be closed first.
	open() (io.ReadCloser, error)
	// release closes the caller's body as soon as no reader is using it.
	release()
}

// A Body owns the request body of one call. Only Release and ResetProgress are safe for
// concurrent use. A Body must not be copied after Init.
type Body struct {
	req     *http.Request
	trailer http.Header  // copy of req.Trailer from before the caller sets its values
	source  source       // nil if req has no body
	memory  memorySource // storage for source if the body is in memory, to save an allocation

	lastUpload  *Upload // the most recent reader of source
	wasAttached bool    // Attach has succeeded at least once

	progress *progress // nil without observers
}

// Init takes ownership of req.Body, which may be nil. A one-shot body, which has neither
// GetBody nor Seek, is buffered up to limit bytes, and ctx cancels waits for its data.
func (b *Body) Init(ctx context.Context, req *http.Request, limit int64) {
	b.req = req
	if roundtrip.HasBody(req) {
		b.trailer = req.Trailer.Clone()
		b.source = b.selectSource(ctx, limit)
	}
}

// selectSource returns the cheapest strategy that can replay b.req.Body.
func (b *Body) selectSource(ctx context.Context, limit int64) source {
	reader := unwrapNopCloser(b.req.Body)
	if memory, ok := newMemorySource(reader); ok {
		b.memory = memory
		return &b.memory
	}
	if b.req.GetBody != nil {
		return &getBodySource{req: b.req}
	}
	if seekable := newSeekSource(reader, b.req.Body); seekable != nil {
		return seekable
	}
	return newRecorder(ctx, b.req.Body, limit)
}

// Attach sets req.Body to a reader of the entire body. req must be an attempt's copy of
// the request. The caller must stop the returned Upload, which is nil if the body is
// absent, or small, in memory and unobserved. If the source supports only one reader at a
// time, Attach blocks until the previous upload has ended or ctx is done.
func (b *Body) Attach(ctx context.Context, req *http.Request) (upload *Upload, err error) {
	if b.source == nil {
		return nil, nil
	}
	// The first attempt drains the caller's own in-memory reader, as net/http would.
	reader := b.req.Body
	if b.wasAttached || !b.isInMemory() {
		reader, err = b.openReader(ctx)
		if err != nil {
			return nil, err
		}
	}
	b.wasAttached = true
	if b.isInMemory() && b.memory.size() <= maxUntrackedSize && b.progress == nil {
		// net/http sends the header and the body in one write only if it recognizes the
		// reader's type, so the reader is not wrapped.
		req.Body = reader
		return nil, nil
	}
	req.Trailer = b.trailer.Clone()
	upload = b.trackUpload(newUpload(reader, b.req.Trailer, req.Trailer))
	if b.progress != nil {
		total, isKnown := b.Size()
		if !isKnown {
			total = -1
		}
		upload.onRead = b.progress.newReadObserver(total)
	}
	req.Body = upload.asRequestBody()
	return upload, nil
}

func (b *Body) isInMemory() bool { return b.source == &b.memory }

// openReader returns a reader from the start of the body. It runs concurrently with
// b.lastUpload if the source allows that, and otherwise waits for that upload to end.
func (b *Body) openReader(ctx context.Context) (io.ReadCloser, error) {
	switch s := b.source.(type) {
	case *memorySource:
		return b.openMemoryReader()
	case *seekSource:
		if s.isFile() && b.lastUpload.isActive() {
			return s.openConcurrentReader()
		}
	case *recorder:
		if s.canBuffer(b.req.ContentLength) && b.lastUpload.isActive() {
			return s.open()
		}
	}
	if b.lastUpload != nil && b.IsReplayable() {
		// This also applies to GetBody, which may rewind the reader that the upload is using.
		if err := b.lastUpload.waitUntilInactive(ctx); err != nil {
			return nil, err
		}
	}
	return b.source.open()
}

// openMemoryReader calls GetBody only so that its error can prevent a retry. It skips
// that call during an upload, because GetBody may rewind the reader in use.
func (b *Body) openMemoryReader() (io.ReadCloser, error) {
	if b.req.GetBody != nil && !b.lastUpload.isActive() {
		reader, err := b.req.GetBody()
		if err != nil {
			return nil, err
		}
		reader.Close()
	}
	return b.memory.open()
}

// openPreviewReader is like openReader, but its reader fails with ErrOverLimit before a
// one-shot body would become unreplayable.
func (b *Body) openPreviewReader(ctx context.Context) (io.ReadCloser, error) {
	if b.source == nil {
		return http.NoBody, nil
	}
	reader, err := b.openReader(ctx)
	if err != nil {
		return nil, err
	}
	reader = b.trackUpload(newUpload(reader, nil, nil))
	if r, ok := b.source.(*recorder); ok {
		return r.limitReader(reader), nil
	}
	return reader, nil
}

// trackUpload makes upload b.lastUpload, unless that one is still active, and returns upload.
func (b *Body) trackUpload(upload *Upload) *Upload {
	if !b.lastUpload.isActive() {
		b.lastUpload = upload
	}
	return upload
}

// IsReplayable reports whether the body can be sent again. It becomes false when a
// one-shot body is read past the buffer limit.
func (b *Body) IsReplayable() bool {
	r, isOneShot := b.source.(*recorder)
	return !isOneShot || r.isReplayable()
}

// IsShareable reports whether a second attempt can read the body without buffering it.
func (b *Body) IsShareable() bool {
	_, isOneShot := b.source.(*recorder)
	return !isOneShot
}

// Size returns the length of the body in bytes. If isKnown is false, size is a lower bound.
func (b *Body) Size() (size int64, isKnown bool) {
	if b.source == nil || b.req.ContentLength > 0 {
		return max(b.req.ContentLength, 0), true
	}
	switch s := b.source.(type) {
	case *memorySource:
		return s.size(), true
	case *recorder:
		return s.bufferedSize(), s.isFullyBuffered(0)
	case *seekSource:
		if s.isFile() {
			return s.fileInfo.Size() - s.startOffset, true
		}
	}
	return 0, false
}

// maxMemoryEstimate caps the memory attributed to a reader of unknown type. A longer
// body is probably on disk.
const maxMemoryEstimate = 32 << 20

// EstimateMemory returns about how many bytes of memory the body occupies.
func (b *Body) EstimateMemory() int64 {
	switch s := b.source.(type) {
	case *memorySource:
		return s.size()
	case *recorder:
		return max(s.bufferedSize(), min(b.req.ContentLength, maxMemoryEstimate))
	case *seekSource:
		if s.isFile() {
			return 0
		}
	}
	return min(max(b.req.ContentLength, 0), maxMemoryEstimate)
}

// Retain prepares the body for attempts made after RoundTrip has returned, when the caller
// may have reused its buffer. It reports whether such attempts are possible.
func (b *Body) Retain() bool {
	switch s := b.source.(type) {
	case *memorySource:
		s.saveChecksum()
	case *recorder:
		return s.isFullyBuffered(b.req.ContentLength)
	}
	return true
}

// maxCheapChecksumSize is the largest byte slice whose checksum costs about as little as
// checking whether the response has already arrived.
const maxCheapChecksumSize = 256 << 10

// IsExpensiveToRetain reports whether Retain would checksum a large byte slice, so that it
// is worth checking first whether the response is complete. It is false until the upload
// has read the entire body, because reading a response to its end stops an HTTP/1 upload.
func (b *Body) IsExpensiveToRetain() bool {
	size := int64(b.memory.bytesReader.Len())
	return size > maxCheapChecksumSize && b.lastUpload.hasRead(size)
}

// WrapOneShot replaces a one-shot body with wrap(body) and returns true. For any other
// body it returns false without calling wrap. It must be called before the first read.
func (b *Body) WrapOneShot(wrap func(io.ReadCloser) io.ReadCloser) bool {
	r, isOneShot := b.source.(*recorder)
	if isOneShot {
		r.wrapSource(wrap)
	}
	return isOneShot
}

// Release declares that there will be no more attempts. The caller's body is closed as
// soon as no reader is using it. Release is idempotent.
func (b *Body) Release() {
	if b.source != nil {
		b.source.release()
	}
}

// io.NopCloser returns one type for readers that implement io.WriterTo, and another for the rest.
var (
	nopCloserType         = reflect.TypeOf(io.NopCloser(nil))
	nopCloserWriterToType = reflect.TypeOf(io.NopCloser(http.NoBody))
)

// unwrapNopCloser returns the reader inside an io.NopCloser, which http.NewRequest puts
// around a body without Close. It returns any other body unchanged.
func unwrapNopCloser(body io.Reader) io.Reader {
	if t := reflect.TypeOf(body); t == nopCloserWriterToType || t == nopCloserType {
		body, _ = reflect.TypeAssert[io.Reader](reflect.ValueOf(body).Field(0))
	}
	return body
}
