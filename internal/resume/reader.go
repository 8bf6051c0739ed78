// Package resume provides a response body that fetches its remainder after a read error or
// a timeout. It never concatenates two versions of a resource: if a later response cannot be
// verified to continue the first, Read returns an error.
package resume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idemhttp/idem/internal/roundtrip"
)

// Options configure a Reader.
type Options struct {
	// IdleTimeout limits each Read of any body, and overrides Source.Timeout. Zero disables it.
	IdleTimeout time.Duration
	// IsTimeoutExact applies Source.Timeout even when the body can no longer be resumed.
	IsTimeoutExact bool
	// IsResumable allows calls to Source.Fetch.
	IsResumable bool
	// IsStream allows resuming only until the first byte is delivered.
	IsStream bool
	// IsWrite marks the response to a write, which can only be fetched again in full.
	IsWrite bool
	// DisableRange disables range requests.
	DisableRange bool
	// WasRedirected allows a Request with UseOriginalURL.
	WasRedirected bool
	// IsSingleBackend is true if Source.Fetch cannot fail over to a server with different data.
	// A large body that can be resumed by a range request is then not hashed.
	IsSingleBackend bool
}

// A Reader is the response body that is returned to the caller. Close may be called
// concurrently with Read, and unblocks it.
type Reader struct {
	ctx           context.Context
	source        Source
	opts          Options
	firstResponse *http.Response

	isAtEOF atomic.Bool // Read has reached io.EOF and called source.End

	mu          sync.Mutex // guards writes to part, which only Read makes, and the next two fields
	part        verifiedPart
	isClosed    bool
	cancelFetch context.CancelFunc // of the most recent fetch, or nil

	// The remaining fields are used only by Read.
	progress progress
	partErr  error // ended the current part, and triggers a resume before the next read
	err      error // returned by every later Read
}

// A verifiedPart is a part whose body is positioned at the first undelivered byte.
type verifiedPart struct {
	Part
	endOffset int64              // offset in the assembled body at which the part ends, or 0 if unknown
	cancel    context.CancelFunc // nil for the first part
}

func (p *verifiedPart) close() (err error) {
	if p.Body != nil {
		err = p.Body.Close()
	}
	if p.cancel != nil {
		p.cancel()
	}
	return err
}

// Init prepares a zero Reader to read first.Body, and to fetch the remainder from source
// after a read error. ctx is the parent context of those fetches. Init must be called
// once, and r must not be copied afterward.
func (r *Reader) Init(ctx context.Context, source Source, first Part, opts Options) {
	r.ctx, r.source, r.opts = ctx, source, opts
	r.firstResponse, r.part.Part = first.Response, first
	if opts.IsResumable {
		r.progress.init(first.Response, opts)
	}
	r.setReadTimeout()
}

// IsEventStream reports whether resp is a stream of server-sent events.
func IsEventStream(resp *http.Response) bool { return hasMediaType(resp, "text/event-stream") }

// setReadTimeout sets the timeout of each Read of the current part. The source's timeout
// applies only to a finite body that can be resumed.
func (r *Reader) setReadTimeout() {
	timeout := r.opts.IdleTimeout
	if timeout <= 0 && r.opts.IsResumable && !r.opts.IsStream && r.progress.isFinite() {
		timeout = r.source.Timeout()
	}
	r.part.Body.SetTimeout(timeout)
}

func (r *Reader) Read(p []byte) (int, error) {
	for r.err == nil {
		if r.partErr != nil {
			r.replaceFailedPart()
			continue
		}
		n, err := r.part.readBody(p)
		if r.opts.IsStream && n > 0 {
			r.opts.IsResumable = false
		}
		if !r.opts.IsResumable {
			if err != nil {
				r.finishReading(err)
			}
			return n, r.err
		}
		if r.isResumed() && r.progress.exceedsOffset(r.part.endOffset, n) {
			r.finishReading(r.source.WrapError(errVersionMismatch))
			break
		}
		r.recordRead(p[:n], err)
		if roundtrip.IsEOF(r.err) {
			return n, io.EOF
		}
		if n > 0 || err == nil {
			return n, nil // the next Read handles any error
		}
	}
	return 0, r.err
}

// isResumed reports whether the current part is from a later response than the first.
func (r *Reader) isResumed() bool { return r.part.Response != r.firstResponse }

// recordRead updates the state of a resumable body after its current part has returned
// data and err.
func (r *Reader) recordRead(data []byte, err error) {
	isEOF, wasHashed := roundtrip.IsEOF(err), r.progress.isHashed()
	r.progress.recordBytes(data, isEOF && !r.isResumed())
	switch {
	case isEOF && r.isResumed() && r.progress.isTruncated():
		r.partErr = io.ErrUnexpectedEOF
	case isEOF:
		if resp := r.part.Response; r.isResumed() && resp.Trailer != nil && resp.StatusCode == r.firstResponse.StatusCode {
			r.firstResponse.Trailer = resp.Trailer
		}
		r.finishReading(err)
	case r.progress.isComplete():
		// No bytes remain to be fetched, so an error here, such as a checksum mismatch, is final.
		r.part.Body.SetTimeout(r.opts.IdleTimeout)
		if err != nil {
			r.finishReading(err)
		}
	default:
		r.partErr = err
		// A body can stop being resumable only when it exceeds the hash limit. From then on,
		// the default timeout would fail a body that is merely slow.
		if wasHashed && !r.opts.IsTimeoutExact && !r.progress.canResume() {
			r.part.Body.SetTimeout(r.opts.IdleTimeout)
		}
	}
}

// finishReading makes err the result of every later Read, and reports it to the source.
func (r *Reader) finishReading(err error) {
	r.err = err
	if roundtrip.IsEOF(err) {
		r.source.End(r.part.Response, nil)
		r.isAtEOF.Store(true)
		return
	}
	_ = r.part.close()
	// The context's cause may be the error of another call, as in an errgroup. Wrapping it
	// keeps that call's report from being mistaken for this one's.
	if cause := context.Cause(r.ctx); !errors.Is(r.ctx.Err(), cause) && errors.Is(err, cause) {
		r.err = r.source.WrapError(err)
	}
	r.mu.Lock()
	if r.isClosed {
		err = nil // Close caused the error, so the call has not failed
	}
	r.mu.Unlock()
	r.source.End(nil, err)
}

// replaceFailedPart fetches a part that continues the body after r.partErr, or sets r.err.
func (r *Reader) replaceFailedPart() {
	cause := r.partErr
	r.partErr = nil
	ctx, cancel := context.WithCancel(r.ctx)
	r.mu.Lock()
	isClosed := r.isClosed
	r.cancelFetch = cancel
	r.mu.Unlock()
	if isClosed || r.ctx.Err() != nil {
		// The caller caused this error and may compare it with ==, so it is not wrapped.
		cancel()
		r.finishReading(cause)
		return
	}

	next, err := r.fetchVerifiedPart(ctx, cause)
	next.cancel = cancel
	r.mu.Lock()
	previous, isClosed := r.part, r.isClosed
	shouldReplace := err == nil && !isClosed
	if shouldReplace {
		r.part = next
	}
	r.mu.Unlock()
	if shouldReplace {
		_ = previous.close()
		r.setReadTimeout()
		return
	}

	_ = next.close()
	switch {
	case isClosed:
		r.finishReading(http.ErrBodyReadAfterClose)
	case errors.Is(err, cause):
		r.finishReading(r.source.WrapError(err))
	default:
		r.finishReading(r.source.WrapError(fmt.Errorf("%w; resuming: %w", cause, err)))
	}
}

// fetchVerifiedPart calls Source.Fetch until a response continues the delivered bytes, the
// source fails, or no other request could succeed. cause is the error of the previous part.
func (r *Reader) fetchVerifiedPart(ctx context.Context, cause error) (verifiedPart, error) {
	for {
		request, err := r.progress.buildRequest(cause)
		if err != nil {
			return verifiedPart{}, err
		}
		part, err := r.source.Fetch(ctx, request)
		if err != nil {
			return verifiedPart{}, err
		}
		if part.Body != nil && (r.progress.isFinite() || r.opts.IdleTimeout > 0) {
			part.Body.SetTimeout(cmp.Or(r.opts.IdleTimeout, r.source.Timeout()))
		}
		endOffset, err := r.progress.verifyPart(part)
		if err == nil {
			return verifiedPart{Part: part, endOffset: endOffset}, nil
		}
		if part.Body != nil {
			_ = part.Body.Close()
		}
		canRetry := r.progress.adjustStrategy(err, r.opts.WasRedirected)
		if !canRetry {
			return verifiedPart{}, err
		}
		cause = err
	}
}

// Close implements io.Closer.
func (r *Reader) Close() error {
	if r.isAtEOF.Load() {
		return r.part.close()
	}
	r.mu.Lock()
	r.isClosed = true
	part, cancelFetch := r.part, r.cancelFetch
	r.mu.Unlock()
	if cancelFetch != nil {
		cancelFetch()
	}
	defer r.source.End(nil, nil)
	return part.close()
}
