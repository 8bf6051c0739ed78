package replay

import (
	"bytes"
	"io"
	"strings"
)

// maxUntrackedSize is the largest in-memory body that is sent without an [Upload]. It is
// about the size of a socket buffer or of HTTP/2's initial flow-control window, so such a
// body is written at once and has no progress to track.
const maxUntrackedSize = 64 << 10

// A memorySource replays a *bytes.Reader, *bytes.Buffer or *strings.Reader by copying the
// reader, not its data. The copies are independent, so attempts can run concurrently.
type memorySource struct {
	// At most one of the two readers is nonempty. Neither is ever advanced.
	bytesReader  bytes.Reader
	stringReader strings.Reader

	checksum    checksum // of bytesReader, when saveChecksum was called
	hasChecksum bool
}

// newMemorySource returns false if reader has any other type.
func newMemorySource(reader io.Reader) (memorySource, bool) {
	switch r := reader.(type) {
	case *bytes.Reader:
		return memorySource{bytesReader: *r}, true
	case *bytes.Buffer:
		return memorySource{bytesReader: *bytes.NewReader(r.Bytes())}, true
	case *strings.Reader:
		return memorySource{stringReader: *r}, true
	}
	return memorySource{}, false
}

func (s *memorySource) size() int64 { return int64(s.bytesReader.Len() + s.stringReader.Len()) }

func (s *memorySource) open() (io.ReadCloser, error) {
	if s.stringReader.Len() > 0 {
		return io.NopCloser(new(s.stringReader)), nil
	}
	reader := io.NopCloser(new(s.bytesReader))
	if !s.hasChecksum {
		return reader, nil
	}
	var actual checksum
	s.writeBytesTo(&actual)
	if actual != s.checksum {
		return nil, errBodyChanged
	}
	// RoundTrip has returned, so the caller could also modify the bytes during the upload.
	v := &verifier{expected: s.checksum, isComplete: true}
	return v.wrapReader(reader), nil
}

func (s *memorySource) release() {}

// saveChecksum makes later readers fail if the bytes change after this call.
func (s *memorySource) saveChecksum() {
	s.checksum, s.hasChecksum = checksum{}, true
	s.writeBytesTo(&s.checksum)
}

func (s *memorySource) writeBytesTo(sum *checksum) {
	reader := s.bytesReader
	_, _ = reader.WriteTo(sum)
}
