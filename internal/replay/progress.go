package replay

import "sync"

// A progress reports how much of a request body the base transport has read. Concurrent uploads of
// one body share it, and it reports the one that is furthest ahead.
type progress struct {
	observers []func(sent, total int64)

	mu sync.Mutex // held while the observers run
	// generation identifies the uploads that are reported. Incrementing it excludes all existing ones.
	generation int
	sent       int64
}

// ObserveProgress makes every upload of the body call observers after each read. It must be called
// before Attach.
func (b *Body) ObserveProgress(observers []func(sent, total int64)) {
	if len(observers) > 0 && b.source != nil {
		b.progress = &progress{observers: observers}
	}
}

// ResetProgress stops the reports of all existing uploads, and waits for one that is running. The next
// upload is reported from its first byte. It is safe for concurrent use.
func (b *Body) ResetProgress() {
	if p := b.progress; p != nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.generation++
		p.sent = 0
	}
}

// newReadObserver returns the function that one upload of total bytes calls with the size of each read.
func (p *progress) newReadObserver(total int64) func(byteCount int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	generation, sent := p.generation, int64(0)
	return func(byteCount int) {
		p.mu.Lock()
		defer p.mu.Unlock()
		sent += int64(byteCount)
		if generation != p.generation || sent <= p.sent {
			return
		}
		p.sent = sent
		for _, observer := range p.observers {
			observer(sent, total)
		}
	}
}
