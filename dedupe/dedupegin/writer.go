package dedupegin

import (
	"bufio"
	"cmp"
	"net"
	"net/http"

	"github.com/gin-gonic/gin"
)

// notWritten is what gin's writers report as their size before the response has started.
const notWritten = -1

// A bufferWriter is a [gin.ResponseWriter] that writes to the middleware's response buffer.
// Like gin's own writer, it defers the status until the body starts.
type bufferWriter struct {
	gin.ResponseWriter
	buffer http.ResponseWriter
	status int // zero until a handler sets it or the response starts
	size   int
}

func (w *bufferWriter) Header() http.Header         { return w.buffer.Header() }
func (w *bufferWriter) Status() int                 { return cmp.Or(w.status, w.ResponseWriter.Status()) }
func (w *bufferWriter) Size() int                   { return w.size }
func (w *bufferWriter) Written() bool               { return w.size != notWritten }
func (w *bufferWriter) Flush()                      { w.WriteHeaderNow() }
func (w *bufferWriter) Unwrap() http.ResponseWriter { return w.buffer }

func (w *bufferWriter) WriteHeader(status int) {
	// The buffer lets an error replace a response that has started, so that it rolls back.
	if status > 0 && (!w.Written() || status >= http.StatusBadRequest) {
		w.status = status
	}
}

func (w *bufferWriter) WriteHeaderNow() {
	w.status, w.size = w.Status(), max(w.size, 0)
	w.buffer.WriteHeader(w.status)
}

func (w *bufferWriter) Write(p []byte) (int, error) {
	w.WriteHeaderNow()
	n, err := w.buffer.Write(p)
	w.size += n
	return n, err
}

func (w *bufferWriter) WriteString(s string) (int, error) { return w.Write([]byte(s)) }

func (w *bufferWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	return nil, nil, http.ErrNotSupported
}

// A clientWriter is the writer of outer middleware, to which the response is sent.
type clientWriter struct {
	gin.ResponseWriter
	hasBody bool
}

func (w *clientWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *clientWriter) Write(p []byte) (int, error) {
	w.hasBody = true
	return w.ResponseWriter.Write(p)
}

// sendEmptyResponse sends the header of a response that has no body. With a body, that is left to
// the outer writer, which may buffer the body and then change the header, as compression does.
func (w *clientWriter) sendEmptyResponse() {
	if !w.hasBody {
		w.WriteHeaderNow()
	}
}
