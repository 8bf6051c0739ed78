package replay

import (
	"hash/crc32"
	"io"

	"github.com/idemhttp/idem/internal/roundtrip"
)

// A checksum is the length and CRC-32C of the bytes written to it. It detects accidental
// changes, such as the reuse of a pooled buffer.
type checksum struct {
	size int64
	crc  uint32
}

func (c *checksum) Write(p []byte) (int, error) {
	table := crc32.MakeTable(crc32.Castagnoli) // cached, and selects the hardware implementation
	c.size += int64(len(p))
	c.crc = crc32.Update(c.crc, table, p)
	return len(p), nil
}

// A verifier checks that each reader of a body returns the same bytes as the earlier
// readers. It supports one reader at a time.
type verifier struct {
	expected   checksum // of the longest prefix that any reader has returned
	isComplete bool     // that prefix is the entire body
}

func (v *verifier) wrapReader(reader io.ReadCloser) io.ReadCloser {
	return &verifiedReader{ReadCloser: reader, verifier: v}
}

// verifyRead adds data, which a Read returned with err, to actual, the running checksum of
// that reader. It returns false if the reader is now known to differ from an earlier one.
func (v *verifier) verifyRead(actual *checksum, data []byte, err error) bool {
	if remaining := v.expected.size - actual.size; remaining > 0 {
		overlap := min(remaining, int64(len(data)))
		_, _ = actual.Write(data[:overlap])
		if overlap < remaining {
			return !roundtrip.IsEOF(err)
		}
		data = data[overlap:]
	}
	if *actual != v.expected || v.isComplete && len(data) > 0 {
		return false
	}
	_, _ = actual.Write(data)
	v.expected = *actual
	v.isComplete = v.isComplete || roundtrip.IsEOF(err)
	return true
}

// A verifiedReader returns errBodyChanged, and no data, from the Read that reveals a
// mismatch. The request is then truncated, so the server does not process it.
type verifiedReader struct {
	io.ReadCloser
	verifier *verifier
	checksum checksum
}

func (r *verifiedReader) Read(p []byte) (int, error) {
	n, err := r.ReadCloser.Read(p)
	if !r.verifier.verifyRead(&r.checksum, p[:n], err) {
		return 0, errBodyChanged
	}
	return n, err
}
