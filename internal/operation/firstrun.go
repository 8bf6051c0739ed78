package operation

import (
	"hash/maphash"
	"sync"
)

// maxFirstRunKeys bounds the memory of a long-lived context. Later keys count as reruns.
const maxFirstRunKeys = 100_000

// A FirstRun is the caller's assertion that the keys used under one context are new. That holds only
// once for each key, since an SDK may retry under the same context. It is safe for concurrent use.
type FirstRun struct {
	mu         sync.Mutex
	usedHashes map[uint64]struct{}
}

// claim reports whether this is the first use of key. A nil f always returns false.
func (f *FirstRun) claim(key string) bool {
	if f == nil {
		return false
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	hash := maphash.String(hashSeed, unquote(key))
	if _, isUsed := f.usedHashes[hash]; isUsed || len(f.usedHashes) == maxFirstRunKeys {
		return false
	}
	if f.usedHashes == nil {
		f.usedHashes = map[uint64]struct{}{}
	}
	f.usedHashes[hash] = struct{}{}
	return true
}
