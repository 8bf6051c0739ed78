package roundtrip

import (
	"context"
	"fmt"
	"sync"
	"time"
)

// A TimeoutError says that the server made no progress for this duration.
type TimeoutError time.Duration

func (e TimeoutError) Error() string {
	return fmt.Sprintf("timed out after %v without progress", time.Duration(e))
}

// Timeout implements net.Error.
func (TimeoutError) Timeout() bool { return true }

// Temporary implements net.Error.
func (TimeoutError) Temporary() bool { return true }

// Is matches context.DeadlineExceeded, as net/http's own timeouts do.
func (TimeoutError) Is(target error) bool { return target == context.DeadlineExceeded }

// A StallHandler is notified when an exchange has made no progress for its timeout.
type StallHandler interface {
	// OnStall is called at most once, on another goroutine, and before Send returns. It must not block.
	OnStall()
}

// maxCheckInterval is short enough that the timer of the header's wait can also serve the body's default timeout.
const maxCheckInterval = 3 * time.Second

// An idleTimer detects an exchange that has waited too long for the server. It checks several times
// in each timeout, because sendfile cannot report its progress, and so that a Read need not reset it.
type idleTimer struct {
	exchange *Exchange

	mu      sync.Mutex
	timeout time.Duration // 0 for none
	onStall StallHandler  // nil to abort the exchange
	timer   *time.Timer
	// checkDelay is the delay with which the timer is running, or 0 if it is not.
	checkDelay time.Duration
	isWaiting  bool
	idleSince  time.Time
}

func (t *idleTimer) startHeaderWait(timeout time.Duration, onStall StallHandler) {
	e := t.exchange
	t.mu.Lock()
	defer t.mu.Unlock()
	t.isWaiting, t.idleSince, t.timeout, t.onStall = true, e.startTime, timeout, onStall
	if deadline, ok := e.ctx.Deadline(); ok && onStall != nil && timeout > deadline.Sub(e.startTime) {
		return // the deadline comes first, so the timer would never matter
	}
	t.scheduleCheck(timeout)
}

// endHeaderWait leaves the timer running, since the body is likely to need it too.
func (t *idleTimer) endHeaderWait() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.isWaiting = false
	if t.onStall != nil {
		t.timeout, t.onStall = 0, nil
	}
}

func (t *idleTimer) setTimeout(timeout time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.timeout, t.onStall = timeout, nil
	if t.isWaiting {
		t.checkDelay = 0
		t.scheduleCheck(timeout - t.idleTimeLocked())
	}
}

func (t *idleTimer) startRead() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.isWaiting = true
	if t.timeout > 0 {
		t.idleSince = time.Now()
		t.scheduleCheck(t.timeout)
	}
}

func (t *idleTimer) endRead() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.isWaiting = false
}

func (t *idleTimer) stop() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.checkDelay > 0 {
		t.timer.Stop()
	}
	t.timeout, t.checkDelay = 0, 0
}

// isBlocked reports whether the exchange is waiting for the header or in a Read.
func (t *idleTimer) isBlocked() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.isWaiting
}

func (t *idleTimer) idleTime() time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.idleTimeLocked()
}

func (t *idleTimer) idleTimeLocked() time.Duration {
	if upload := t.exchange.opts.Upload; upload != nil {
		if lastProgress := upload.LastProgress(); lastProgress.After(t.idleSince) {
			t.idleSince = lastProgress
		}
	}
	return time.Since(t.idleSince)
}

// scheduleCheck ensures that check runs within remaining.
func (t *idleTimer) scheduleCheck(remaining time.Duration) {
	delay := max(min(remaining, t.timeout/8, maxCheckInterval), 1)
	if t.timeout == 0 || t.checkDelay > 0 && t.checkDelay <= delay {
		return
	}
	t.checkDelay = delay
	if t.timer == nil {
		t.timer = time.AfterFunc(delay, t.check)
	} else {
		t.timer.Reset(delay)
	}
}

func (t *idleTimer) check() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.checkDelay = 0
	if !t.isWaiting || t.timeout == 0 {
		return
	}
	switch remaining := t.timeout - t.idleTimeLocked(); {
	case remaining > 0:
		t.scheduleCheck(remaining)
	case t.onStall != nil:
		t.timeout = 0
		t.onStall.OnStall()
	default:
		t.exchange.Abort(TimeoutError(t.timeout))
	}
}
