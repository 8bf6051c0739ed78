package dedupe

import (
	"bytes"
	"io"
	"os"
)

// maxBodyInMemory is the size in bytes above which a body is buffered in a temporary file.
const maxBodyInMemory = 256 << 10

// A bufferedBody holds a complete request body, which can be read any number of times.
type bufferedBody struct {
	size        int64
	memory      []byte
	file        *os.File // nil if the body is small
	needsRemove bool     // the file could not be unlinked while it was open
}

// readFrom reads all of r. An error of the temporary file is an *[os.PathError].
func (b *bufferedBody) readFrom(r io.Reader) (err error) {
	b.memory, err = io.ReadAll(io.LimitReader(r, maxBodyInMemory+1))
	b.size = int64(len(b.memory))
	if err != nil || b.size <= maxBodyInMemory {
		return err
	}
	b.file, err = os.CreateTemp("", "dedupe-")
	if err != nil {
		return err
	}
	// Unlink the file at once, so that not even SIGKILL leaks it. This fails on Windows.
	b.needsRemove = os.Remove(b.file.Name()) != nil
	fullBody := io.MultiReader(bytes.NewReader(b.memory), r)
	b.memory = nil
	b.size, err = io.Copy(b.file, fullBody)
	return err
}

// Size implements [fingerprint.Body].
func (b *bufferedBody) Size() int64 { return b.size }

// NewReader returns a reader that is positioned at the first byte.
func (b *bufferedBody) NewReader() io.ReadSeeker {
	if b.file != nil {
		return io.NewSectionReader(b.file, 0, b.size)
	}
	return bytes.NewReader(b.memory)
}

func (b *bufferedBody) close() {
	if b.file != nil {
		_ = b.file.Close() // its content is no longer needed
	}
	if b.needsRemove {
		_ = os.Remove(b.file.Name())
	}
}
