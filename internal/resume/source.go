package resume

import (
	"context"
	"net/http"
	"time"

	"github.com/idemhttp/idem/internal/roundtrip"
)

// A Source is the call that produced a response body, and can repeat its request. Only
// End is called concurrently with other methods.
type Source interface {
	// Fetch repeats the request as the Request describes. It returns an error when the
	// retry policy allows no more attempts.
	Fetch(context.Context, Request) (Part, error)
	// Timeout returns the maximum duration of one Read of a resumable body, or 0 for no limit.
	Timeout() time.Duration
	// WrapError returns the error that Read reports when the body could not be resumed.
	WrapError(error) error
	// End is called when Read reaches io.EOF or fails, and when the Reader is closed before
	// io.EOF, so it may be called more than once. completed is the response that reached
	// io.EOF, and err is the error of Read. Both are nil after Close.
	End(completed *http.Response, err error)
}

// A Request describes one attempt to fetch the remainder of a body.
type Request struct {
	// Cause is the error that ended or disqualified the previous part.
	Cause error
	// HasProgressed is true if bytes were delivered since the previous Request. It is always
	// false for the response to a write.
	HasProgressed bool
	// Range and IfRange replace the headers of those names, unless they are empty.
	Range, IfRange string
	// UseOriginalURL selects the call's original URL, whose redirects are then followed again.
	UseOriginalURL bool
	// IsComparable is true if the delivered bytes were hashed, so that a response from a
	// different backend can be verified against them.
	IsComparable bool
}

// A Part is one of the responses from which a body is assembled.
type Part struct {
	Response *http.Response
	// Body reads the response body. It is nil if the response has none.
	Body *roundtrip.Body
	// IsFromOtherBackend is true if the server does not share data with the server of the
	// first part, so that equal validators do not imply equal bytes.
	IsFromOtherBackend bool

	prefetchDone chan struct{} // non-nil if Prefetch started a read, and closed when that returns
}

const (
	// maxPrefetchLength is the largest Content-Length for which Prefetch starts a read.
	maxPrefetchLength = 64 << 10
	// prefetchTimeout is long enough to read a body that arrived with its header.
	prefetchTimeout = time.Millisecond
)

// Prefetch reports whether the entire body has already arrived, in which case it will never
// need resuming. It starts one read of a short body of known length, and waits for it for at
// most prefetchTimeout. That read may continue on its own goroutine, so afterward p.Body
// must be read only by passing p to [Reader.Init]. Prefetch may be called once.
func (p *Part) Prefetch() (isComplete bool) {
	length := p.Response.ContentLength
	if length <= 0 || length > maxPrefetchLength || len(p.Response.Trailer) > 0 {
		return false
	}
	reader, done := p.Body.Peek(), make(chan struct{})
	p.prefetchDone = done
	var bytesRead int
	go func() {
		defer close(done)
		bytesRead, _ = reader.Read(make([]byte, length)) // p.Body keeps the data and the error
	}()
	timer := time.NewTimer(prefetchTimeout)
	defer timer.Stop()
	select {
	case <-done:
		return int64(bytesRead) == length
	case <-timer.C:
		return false
	}
}

// readBody reads p.Body, after any read that Prefetch started has returned.
func (p *Part) readBody(buffer []byte) (int, error) {
	if p.prefetchDone != nil {
		<-p.prefetchDone
	}
	return p.Body.Read(buffer)
}
