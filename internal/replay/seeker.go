package replay

import (
	"io"
	"io/fs"
	"os"
)

// A seekSource replays a body by seeking back to its initial offset. It detects a change
// in a file by its size and modification time, and in any other reader by a checksum.
type seekSource struct {
	closer      refCountedCloser
	reader      io.ReadSeeker
	startOffset int64
	wasOpened   bool
	verifier    verifier

	file     *os.File // reader, if it is a file
	fileInfo fs.FileInfo
}

// newSeekSource returns nil if reader cannot be replayed by seeking. body is the request
// body, which is either reader or a wrapper around it.
func newSeekSource(reader io.Reader, body io.Closer) *seekSource {
	seeker, ok := reader.(io.ReadSeeker)
	if !ok {
		return nil
	}
	s := &seekSource{closer: refCountedCloser{body: body}, reader: seeker}
	if file, isFile := seeker.(*os.File); isFile {
		// A terminal or a device may accept Seek and still return different bytes.
		info, err := file.Stat()
		if err != nil || !info.Mode().IsRegular() {
			return nil
		}
		s.file, s.fileInfo = file, info
	}
	offset, err := seeker.Seek(0, io.SeekCurrent)
	if err != nil {
		return nil
	}
	s.startOffset = offset
	return s
}

func (s *seekSource) open() (io.ReadCloser, error) {
	reader, err := s.acquireReader(s.reader)
	if err != nil {
		return nil, err
	}
	if s.wasOpened {
		if _, err := s.reader.Seek(s.startOffset, io.SeekStart); err != nil {
			reader.Close()
			return nil, err
		}
	}
	s.wasOpened = true
	if s.isFile() {
		return &fileReader{ReadCloser: reader, file: s.file}, nil
	}
	return s.verifier.wrapReader(reader), nil
}

func (s *seekSource) isFile() bool { return s.file != nil }

// openConcurrentReader returns a reader that leaves the file offset to the active upload.
func (s *seekSource) openConcurrentReader() (io.ReadCloser, error) {
	return s.acquireReader(io.NewSectionReader(s.file, s.startOffset, s.fileInfo.Size()-s.startOffset))
}

// acquireReader wraps reader so that the body stays open until the wrapper is closed. On a
// replay, it returns errBodyChanged if the file has been modified.
func (s *seekSource) acquireReader(reader io.Reader) (io.ReadCloser, error) {
	if s.wasOpened && s.isFile() {
		info, err := s.file.Stat()
		if err != nil {
			return nil, err
		}
		if info.Size() != s.fileInfo.Size() || !info.ModTime().Equal(s.fileInfo.ModTime()) {
			return nil, errBodyChanged
		}
	}
	s.closer.addRef()
	return refCountedReader{reader, &s.closer}, nil
}

func (s *seekSource) release() { s.closer.release() }

// A fileReader reads at the file's own offset, so an [Upload] can use sendfile instead.
type fileReader struct {
	io.ReadCloser
	file *os.File
}

// A refCountedReader holds one reference to closer until it is closed.
type refCountedReader struct {
	io.Reader
	closer *refCountedCloser
}

func (r refCountedReader) Close() error {
	r.closer.removeRef()
	return nil
}
