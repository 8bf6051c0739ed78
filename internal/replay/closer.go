package replay

import (
	"io"
	"net"
	"os"
	"sync"
)

// A refCountedCloser closes the caller's body once, when it has been released and its
// reference count is zero. Closing during a Read could free memory that the Read is using.
type refCountedCloser struct {
	body io.Closer

	mu         sync.Mutex
	refCount   int
	isReleased bool // no new reader will be opened
	isClosed   bool
	closeErr   error
}

func (c *refCountedCloser) addRef() { c.updateState(func() { c.refCount++ }) }

func (c *refCountedCloser) removeRef() { c.updateState(func() { c.refCount-- }) }

func (c *refCountedCloser) release() { c.updateState(func() { c.isReleased = true }) }

// updateState calls mutate with c.mu held, and then closes the body if it is no longer in use.
func (c *refCountedCloser) updateState(mutate func()) {
	c.mu.Lock()
	mutate()
	isUnused := c.isReleased && c.refCount == 0
	c.mu.Unlock()
	if isUnused {
		c.forceClose()
	}
}

// forceClose closes the body regardless of the reference count, unless it is already closed.
func (c *refCountedCloser) forceClose() {
	c.mu.Lock()
	wasClosed := c.isClosed
	c.isClosed = true
	c.mu.Unlock()
	if wasClosed {
		return
	}
	err := c.body.Close()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closeErr = err
}

// closeError returns the result of the body's Close, or nil if that has not returned yet.
func (c *refCountedCloser) closeError() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.closeErr
}

// isInterruptible reports whether the type of body documents that Close unblocks a
// concurrent Read.
func isInterruptible(body io.Closer) bool {
	switch body.(type) {
	case *io.PipeReader, *os.File, net.Conn:
		return true
	}
	return false
}
