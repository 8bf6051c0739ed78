package fingerprint

import (
	"crypto/sha256"
	"encoding/binary"
	"hash"
)

// A Digest is a SHA-256 hash.
type Digest [sha256.Size]byte

// HashParts hashes each part with a length prefix, so that different splits of
// the same bytes have different digests.
func HashParts(parts ...[]byte) Digest {
	h := sha256.New()
	for _, part := range parts {
		writePart(h, part)
	}
	return sumDigest(h)
}

func writePart(h hash.Hash, part []byte) {
	writeLength(h, int64(len(part)))
	h.Write(part)
}

func writeLength(h hash.Hash, n int64) { h.Write(binary.BigEndian.AppendUint64(nil, uint64(n))) }

func sumDigest(h hash.Hash) (d Digest) {
	h.Sum(d[:0])
	return d
}
