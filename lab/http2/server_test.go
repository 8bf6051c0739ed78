package http2

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

// A server serves HTTP/2 over TLS on a loopback socket.
type server struct {
	URL  string
	base *http.Transport // trusts the certificate of every server in this package

	connCount    atomic.Int64
	requestCount atomic.Int64 // fully received requests, whether or not they were processed
}

// startServer starts a server that calls handle for each fully received request. The connection
// reads no frames until handle returns.
func startServer(t *testing.T, handle func(*stream)) *server {
	t.Helper()
	s := &server{}
	ts := httptest.NewUnstartedServer(nil)
	ts.EnableHTTP2 = true
	ts.Config.TLSNextProto = map[string]func(*http.Server, *tls.Conn, http.Handler){
		http2.NextProtoTLS: func(_ *http.Server, socket *tls.Conn, _ http.Handler) {
			c := &conn{sequenceNumber: s.connCount.Add(1), framer: http2.NewFramer(socket, socket)}
			if _, err := io.CopyN(io.Discard, socket, int64(len(http2.ClientPreface))); err != nil {
				return
			}
			c.sendSettings()
			c.readRequests(func(st *stream) {
				st.sequenceNumber = s.requestCount.Add(1)
				handle(st)
			})
		},
	}
	ts.StartTLS()
	t.Cleanup(func() {
		ts.CloseClientConnections()
		ts.Close()
	})
	s.URL, s.base = ts.URL, ts.Client().Transport.(*http.Transport)
	return s
}

// A conn is the server side of a connection. It ignores write errors, because the client may
// disconnect at any time.
type conn struct {
	sequenceNumber int64 // 1-based

	mu     sync.Mutex // serializes frame writes
	framer *http2.Framer
}

// readRequests calls handle for each fully received request until the connection closes.
func (c *conn) readRequests(handle func(*stream)) {
	const defaultTableSize = 4096
	c.framer.ReadMetaHeaders = hpack.NewDecoder(defaultTableSize, nil)
	openStreams := map[uint32]*stream{}
	for {
		frame, err := c.framer.ReadFrame()
		if err != nil {
			return
		}
		id, ended := frame.Header().StreamID, false
		switch f := frame.(type) {
		case *http2.PingFrame:
			if !f.IsAck() {
				c.write(func() error { return c.framer.WritePing(true, f.Data) })
			}
		case *http2.MetaHeadersFrame:
			openStreams[id], ended = &stream{conn: c, id: id, path: f.PseudoValue("path")}, f.StreamEnded()
		case *http2.DataFrame:
			openStreams[id].body += string(f.Data())
			ended = f.StreamEnded()
		}
		if ended {
			handle(openStreams[id])
			delete(openStreams, id)
		}
	}
}

func (c *conn) write(writeFrame func() error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	_ = writeFrame()
}

// sendSettings sends the server's SETTINGS, acknowledges the client's, and adds 1 GiB to the
// connection's flow-control window.
func (c *conn) sendSettings() {
	c.write(func() error {
		return errors.Join(c.framer.WriteSettings(), c.framer.WriteSettingsAck(), c.framer.WriteWindowUpdate(0, 1<<30))
	})
}

// sendGoAway starts a graceful shutdown, in which no stream above lastStreamID is processed.
func (c *conn) sendGoAway(lastStreamID uint32) {
	c.write(func() error { return c.framer.WriteGoAway(lastStreamID, http2.ErrCodeNo, nil) })
}

// A stream is a received request, with methods that send response frames.
type stream struct {
	conn           *conn
	id             uint32
	sequenceNumber int64 // 1-based, across all of the server's connections
	path, body     string
}

func (s *stream) respondOK() { s.respondWithHeaders(":status", "200") }

// respondWithHeaders ends the stream with a HEADERS frame. fields alternates names and values,
// which are not validated.
func (s *stream) respondWithHeaders(fields ...string) { s.sendHeaders(true, fields...) }

func (s *stream) sendEarlyHints() { s.sendHeaders(false, ":status", "103") }

func (s *stream) sendHeaders(endStream bool, fields ...string) {
	var block bytes.Buffer
	encoder := hpack.NewEncoder(&block)
	for pair := range slices.Chunk(fields, 2) {
		// A sensitive field is not added to the HPACK dynamic table, so header blocks are
		// independent.
		_ = encoder.WriteField(hpack.HeaderField{Name: pair[0], Value: pair[1], Sensitive: true})
	}
	s.conn.write(func() error {
		return s.conn.framer.WriteHeaders(http2.HeadersFrameParam{
			StreamID: s.id, BlockFragment: block.Bytes(), EndHeaders: true, EndStream: endStream,
		})
	})
}

func (s *stream) sendRefusedStream() { s.sendReset(http2.ErrCodeRefusedStream) }

func (s *stream) sendReset(code http2.ErrCode) {
	s.conn.write(func() error { return s.conn.framer.WriteRSTStream(s.id, code) })
}

// A requestCounter counts the processed requests by path.
type requestCounter struct {
	mu     sync.Mutex
	counts map[string]int
}

// countAndRespond counts the request and responds 200.
func (l *requestCounter) countAndRespond(s *stream) {
	l.increment(s.path)
	s.respondOK()
}

func (l *requestCounter) increment(path string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.counts == nil {
		l.counts = map[string]int{}
	}
	l.counts[path]++
}

func (l *requestCounter) count(path string) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.counts[path]
}

// receiveStream returns the next value from streams, or fails the test when ctx is done.
func receiveStream(ctx context.Context, t *testing.T, streams <-chan *stream) *stream {
	t.Helper()
	select {
	case st := <-streams:
		return st
	case <-ctx.Done():
		require.FailNow(t, "a request did not arrive")
		return nil
	}
}
