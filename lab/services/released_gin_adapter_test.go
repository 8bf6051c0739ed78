package services

import (
	"bufio"
	"cmp"
	"net"
	"net/http"

	"github.com/gin-gonic/gin"
)

// adaptToGin is the adapter that programs copied from the manual of release 63d7575. It must keep
// working. New programs use dedupegin.
func adaptToGin(deduplicate func(http.Handler) http.Handler) gin.HandlerFunc {
	return func(c *gin.Context) {
		writer, request := c.Writer, c.Request
		defer func() { c.Writer, c.Request = writer, request }()
		deduplicate(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if w == writer { // a read, which is not buffered
				c.Next()
				return
			}
			inner := &ginWriter{ResponseWriter: writer, buffer: w, size: -1}
			c.Writer, c.Request = inner, r
			c.Next()
			if inner.status != 0 || writer.Status() != http.StatusOK { // gin presets 404 and 405
				inner.WriteHeaderNow()
			}
		})).ServeHTTP(writer, request)
		c.Abort() // a replay runs no handler
	}
}

// A ginWriter writes to the middleware's response buffer. Like gin's own writer, it defers the
// status until the first body write.
type ginWriter struct {
	gin.ResponseWriter
	buffer       http.ResponseWriter
	status, size int
}

func (w *ginWriter) Header() http.Header { return w.buffer.Header() }
func (w *ginWriter) Status() int         { return cmp.Or(w.status, w.ResponseWriter.Status()) }
func (w *ginWriter) Size() int           { return w.size }
func (w *ginWriter) Written() bool       { return w.size >= 0 }
func (w *ginWriter) Flush()              {}

func (w *ginWriter) WriteHeader(status int) {
	if status > 0 {
		w.status = status
	}
}

func (w *ginWriter) WriteHeaderNow() {
	w.size = max(w.size, 0)
	w.buffer.WriteHeader(w.Status())
}

func (w *ginWriter) Write(p []byte) (int, error) {
	w.WriteHeaderNow()
	n, err := w.buffer.Write(p)
	w.size += n
	return n, err
}

func (w *ginWriter) WriteString(s string) (int, error) { return w.Write([]byte(s)) }

func (w *ginWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	return nil, nil, http.ErrNotSupported
}
