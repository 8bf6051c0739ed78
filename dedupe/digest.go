package dedupe

import "github.com/idemhttp/idem/dedupe/internal/fingerprint"

// A digest is the primary key of a row in dedupe_keys. Digests are stored, so a
// change to any hash in this file would make every stored key execute again.
type digest = fingerprint.Digest

func hashParts(parts ...[]byte) digest { return fingerprint.HashParts(parts...) }

// requestID returns the primary key for a caller's Idempotency-Key.
func requestID(scope, key string) digest {
	return hashParts([]byte("http"), []byte(scope), []byte(key))
}

// messageID returns the primary key for a message of [Store.Once].
func messageID(consumer, id string) digest {
	return hashParts([]byte("inbox"), []byte(consumer), []byte(id))
}

// sendID returns the primary key for a name passed to [Store.Send].
func sendID(name string) digest { return hashParts([]byte("call"), []byte(name)) }

// hashCall returns the fingerprint that detects reuse of a name for a different call.
func hashCall(c Call) []byte {
	d := hashParts([]byte(c.Method), []byte(c.URL), []byte(c.Topic), c.Body)
	return d[:]
}

// callerID returns the value of the caller column for scope.
func callerID(scope string) []byte {
	d := hashParts([]byte("caller"), []byte(scope))
	return d[:]
}
