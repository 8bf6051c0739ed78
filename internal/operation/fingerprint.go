package operation

import (
	"hash/maphash"
	"io"
	"net/http"
	"sync"

	"github.com/idemhttp/idem/internal/roundtrip"
)

// A fingerprint identifies a write by its method, URL and body. That of a one-shot body is computed
// as the body is sent.
type fingerprint struct {
	target     string // the method and the URL
	hash       maphash.Hash
	size       int64
	isComplete bool // hash covers the whole body

	mu          sync.Mutex // guards the fields above while isStreaming
	isStreaming bool
}

// isComparableWith reports whether f is of a write to target, and is no longer being computed.
func (f *fingerprint) isComparableWith(target string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.target == target && !f.isStreaming
}

// readAndCompare hashes body, and reports whether it matches all that is known of the body of first.
func (f *fingerprint) readAndCompare(body io.Reader, first *fingerprint) (isSame bool, err error) {
	f.hash.SetSeed(first.hash.Seed())
	if first.size > 0 {
		f.size, err = io.Copy(&f.hash, io.LimitReader(body, first.size))
		if err != nil {
			return false, err
		}
	}
	isSame = f.size == first.size && f.hash.Sum64() == first.hash.Sum64()
	extraSize, err := io.CopyBuffer(&f.hash, body, make([]byte, 4<<10))
	f.size, f.isComplete = f.size+extraSize, true
	return isSame && (extraSize == 0 || !first.isComplete), err
}

// wrapStream returns a reader of stream that updates f.
func (f *fingerprint) wrapStream(stream io.ReadCloser) io.ReadCloser {
	f.isStreaming = true
	return &hashingReader{stream, f}
}

// update adds the result of one Read of the stream.
func (f *fingerprint) update(data []byte, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.isStreaming {
		_, _ = f.hash.Write(data)
		f.size += int64(len(data))
		f.isComplete, f.isStreaming = roundtrip.IsEOF(err), err == nil
	}
}

type hashingReader struct {
	io.ReadCloser
	fingerprint *fingerprint
}

func (r *hashingReader) Read(p []byte) (int, error) {
	n, err := r.ReadCloser.Read(p)
	r.fingerprint.update(p[:n], err)
	return n, err
}

func (r *hashingReader) Close() error {
	r.fingerprint.update(nil, http.ErrBodyReadAfterClose)
	return r.ReadCloser.Close()
}
