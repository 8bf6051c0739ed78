package tus

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"sync/atomic"
)

// A checkedSource is an io.ReaderAt that fails instead of returning bytes of a modified file.
type checkedSource struct {
	reader      io.ReaderAt
	size        int64
	stat        func() (fs.FileInfo, error) // nil if reader has no Stat method
	initialInfo fs.FileInfo
	firstError  atomic.Pointer[error] // the transport reads on its own goroutine
}

func newCheckedSource(reader io.ReaderAt, size int64) (*checkedSource, error) {
	if reader == nil {
		return nil, errors.New("tus: source is nil")
	}
	if size < 0 {
		return nil, fmt.Errorf("tus: size %d is negative", size)
	}
	source := &checkedSource{reader: reader, size: size}
	if file, ok := reader.(interface{ Stat() (fs.FileInfo, error) }); ok {
		info, err := file.Stat()
		if err != nil {
			return nil, fmt.Errorf("tus: source: %w", err)
		}
		if !info.Mode().IsRegular() {
			return nil, fmt.Errorf("tus: source %q is not a regular file", info.Name())
		}
		if info.Size() != size {
			return nil, fmt.Errorf("tus: size is %d, but file %q has %d bytes", size, info.Name(), info.Size())
		}
		source.stat, source.initialInfo = file.Stat, info
	}
	return source, nil
}

// ReadAt reads a range that lies within size. It checks the file after the read, so that it also
// detects a write that was concurrent with the read.
func (s *checkedSource) ReadAt(buffer []byte, offset int64) (int, error) {
	byteCount, readErr := s.reader.ReadAt(buffer, offset)
	err := s.checkUnmodified()
	if err == nil && byteCount < len(buffer) {
		err = fmt.Errorf("tus: reading source at offset %d of %d: %w", offset+int64(byteCount), s.size, readErr)
	}
	if err != nil {
		s.firstError.CompareAndSwap(nil, &err)
		return 0, err
	}
	return byteCount, nil
}

func (s *checkedSource) checkUnmodified() error {
	if s.stat == nil {
		return nil
	}
	info, err := s.stat()
	if err != nil {
		return fmt.Errorf("tus: source: %w", err)
	}
	if info.Size() != s.size || !info.ModTime().Equal(s.initialInfo.ModTime()) {
		return ErrSourceChanged
	}
	return nil
}

// getError returns the first error of ReadAt, or nil.
func (s *checkedSource) getError() error {
	if err := s.firstError.Load(); err != nil {
		return *err
	}
	return nil
}

// computeDigest returns the hexadecimal SHA-256 of the source.
func (s *checkedSource) computeDigest(ctx context.Context) (string, error) {
	hash, buffer := sha256.New(), make([]byte, 256<<10)
	for offset := int64(0); offset < s.size; {
		if ctx.Err() != nil {
			return "", context.Cause(ctx)
		}
		byteCount, err := s.ReadAt(buffer[:min(int64(len(buffer)), s.size-offset)], offset)
		if err != nil {
			return "", err
		}
		hash.Write(buffer[:byteCount])
		offset += int64(byteCount)
	}
	return hex.EncodeToString(hash.Sum(nil)), nil
}

// maxReadBytes limits the size of an HTTP/2 DATA frame. Each connection has a write buffer as large as
// its largest frame, up to 512 KiB, which stays reachable for a while after the connection has failed.
const maxReadBytes = 64 << 10

// A requestBody returns at most maxReadBytes from each Read. Closing it leaves the source open.
type requestBody struct{ reader io.Reader }

func (b requestBody) Read(buffer []byte) (int, error) {
	return b.reader.Read(buffer[:min(len(buffer), maxReadBytes)])
}

func (requestBody) Close() error { return nil }
