package replay

import (
	"cmp"
	"context"
	"io"
	"maps"
	"net/http"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/idemhttp/idem/internal/roundtrip"
)

// An Upload is the request body of one attempt. It records the time of the last progress,
// and errors of the caller's reader, which net/http does not distinguish from network
// errors. Stop and Err may be called on a nil Upload.
type Upload struct {
	body           io.ReadCloser
	file           *os.File    // non-nil if body can be sent with sendfile
	callerTrailer  http.Header // must not be read before body returns io.EOF
	attemptTrailer http.Header // receives a copy of callerTrailer at io.EOF
	// onRead, if set, runs as part of each Read, so its duration does not count toward a timeout.
	onRead func(byteCount int)

	mu           sync.Mutex
	state        readState
	lastProgress time.Time
	bytesRead    int64 // excludes bytes sent with sendfile
	fileOffset   int64 // as of the last call to LastProgress
	isAtEOF      bool
	isStopped    bool // no new Read may start
	isBodyClosed bool
	err          error
	afterClose   func()
	stateChanged chan struct{} // created by waitUntilInactive, and closed by notifyWaiter
}

// A readState identifies the operation in progress on an Upload's body.
type readState uint8

const (
	notReading readState = iota
	inRead
	inSendfile
)

func newUpload(body io.ReadCloser, callerTrailer, attemptTrailer http.Header) *Upload {
	u := &Upload{body: body, callerTrailer: callerTrailer, attemptTrailer: attemptTrailer}
	if r, ok := body.(*fileReader); ok {
		u.file, u.fileOffset = r.file, -1
	}
	return u
}

func (u *Upload) asRequestBody() io.ReadCloser {
	if u.file != nil && u.onRead == nil { // sendfile bypasses Read
		return fileUpload{u}
	}
	return u
}

func (u *Upload) Read(p []byte) (int, error) {
	if err := u.beginRead(inRead); err != nil {
		return 0, err
	}
	n, err := u.body.Read(p)
	if roundtrip.IsEOF(err) && u.attemptTrailer != nil {
		clear(u.attemptTrailer)
		maps.Copy(u.attemptTrailer, u.callerTrailer)
	}
	if u.onRead != nil {
		u.onRead(n)
	}
	u.endRead(n, err)
	return n, err
}

func (u *Upload) beginRead(state readState) error {
	u.mu.Lock()
	defer u.mu.Unlock()
	switch {
	case u.isAtEOF:
		return io.EOF
	case u.isStopped:
		return http.ErrBodyReadAfterClose
	}
	u.state = state
	return nil
}

// endRead records the result of a read, and closes the body if Stop was called during it.
func (u *Upload) endRead(n int, err error) {
	u.mu.Lock()
	u.state, u.lastProgress, u.isAtEOF = notReading, time.Now(), roundtrip.IsEOF(err)
	u.bytesRead += int64(n)
	if !u.isAtEOF && !u.isStopped && u.err == nil {
		u.err = err
	}
	isStopped := u.isStopped
	u.notifyWaiter()
	u.mu.Unlock()
	if isStopped {
		_ = u.stopReading(false)
	}
}

// Close is called by the base transport. It closes the body even during a Read, as that
// transport would without the wrapper. net/http does so for HTTP/2, but not for HTTP/1.
func (u *Upload) Close() error {
	u.mu.Lock()
	isReading, afterClose := u.state != notReading, u.afterClose
	u.afterClose = nil
	u.mu.Unlock()

	err := u.stopReading(isReading)
	if err != nil {
		u.mu.Lock()
		u.err = cmp.Or(u.err, err)
		u.mu.Unlock()
	}
	if afterClose != nil {
		afterClose()
	}
	return err
}

// Stop makes later reads fail and closes the upload's reader. If a Read is in progress and
// canInterrupt is false, the caller's body is closed only after that Read returns, unless
// it is a pipe, a file or a connection.
func (u *Upload) Stop(canInterrupt bool) {
	if u != nil {
		_ = u.stopReading(canInterrupt)
	}
}

// stopReading implements Stop, and returns the error of closing u.body.
func (u *Upload) stopReading(canInterrupt bool) error {
	switch body := u.body.(type) {
	case *recorderReader:
		if canInterrupt {
			body.recorder.allowInterrupt()
		}
		canInterrupt = true // the recorder decides when to close the caller's body
	case *verifiedReader:
		canInterrupt = canInterrupt || isInterruptible(body.ReadCloser)
	}
	u.mu.Lock()
	u.isStopped = true
	shouldClose := !u.isBodyClosed && (u.state == notReading || canInterrupt)
	u.isBodyClosed = u.isBodyClosed || shouldClose
	u.notifyWaiter()
	u.mu.Unlock()
	if !shouldClose {
		return nil
	}
	return u.body.Close()
}

// notifyWaiter wakes waitUntilInactive if no new Read can start. u.mu must be held.
func (u *Upload) notifyWaiter() {
	if u.stateChanged != nil && (u.isAtEOF || u.isStopped) {
		close(u.stateChanged)
		u.stateChanged = nil
	}
}

// AfterClose registers callback to run when the base transport closes the upload. If the
// upload is already stopped, it runs callback immediately.
func (u *Upload) AfterClose(callback func()) {
	u.mu.Lock()
	isStopped := u.isStopped
	if !isStopped {
		u.afterClose = callback
	}
	u.mu.Unlock()
	if isStopped {
		callback()
	}
}

// hasRead reports whether Read has returned at least size bytes in total. u may be nil.
func (u *Upload) hasRead(size int64) bool {
	if u == nil {
		return false
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.bytesRead >= size
}

// isActive reports whether the upload is reading its body or may read it again. u may be nil.
func (u *Upload) isActive() bool {
	if u == nil {
		return false
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.isActiveLocked()
}

func (u *Upload) isActiveLocked() bool { return u.state != notReading || !u.isAtEOF && !u.isStopped }

// waitUntilInactive blocks until the upload can no longer read its body, and then closes
// the body. It returns ctx.Err() if ctx is done first.
func (u *Upload) waitUntilInactive(ctx context.Context) error {
	for {
		u.mu.Lock()
		isActive := u.isActiveLocked()
		if isActive && u.stateChanged == nil {
			u.stateChanged = make(chan struct{})
		}
		stateChanged := u.stateChanged
		u.mu.Unlock()
		if !isActive {
			_ = u.stopReading(false) // HTTP/2 would close the body only after the response ends
			return nil
		}
		select {
		case <-stateChanged:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Err returns the first error, other than io.EOF, from reading or closing the caller's body.
func (u *Upload) Err() error {
	if u == nil {
		return nil
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.err
}

// LastProgress returns when the base transport last consumed part of the body. While the
// caller's reader is blocked it returns the current time, so that the delay does not count
// toward the server's timeout.
func (u *Upload) LastProgress() time.Time {
	u.mu.Lock()
	defer u.mu.Unlock()
	switch u.state {
	case inRead:
		return time.Now()
	case inSendfile:
		if offset, _ := u.file.Seek(0, io.SeekCurrent); offset != u.fileOffset {
			u.fileOffset, u.lastProgress = offset, time.Now()
		}
	case notReading:
	}
	return u.lastProgress
}

// A fileUpload implements syscall.Conn so that package net can use sendfile, as it would
// for the unwrapped file.
type fileUpload struct{ *Upload }

func (u fileUpload) SyscallConn() (syscall.RawConn, error) {
	rawConn, err := u.file.SyscallConn()
	return sendfileConn{RawConn: rawConn, upload: u.Upload}, err
}

// A sendfileConn keeps its upload in state inSendfile while package net uses the file descriptor.
type sendfileConn struct {
	syscall.RawConn
	upload *Upload
}

func (c sendfileConn) Read(callback func(fd uintptr) bool) error {
	if err := c.upload.beginRead(inSendfile); err != nil {
		return err
	}
	defer c.upload.endRead(0, nil)
	return c.RawConn.Read(callback)
}
