package probe

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"sync/atomic"
	"time"
)

const maxResponseBytes = 1 << 20

var errInterrupted = errors.New("the run was interrupted")

// A sender sends each request exactly once, on a new HTTP/1.1 connection. It does not use
// http.Transport, which may transparently retry a request with an idempotency key, and can neither
// delay a request's last byte nor read a response after a half-close.
type sender struct {
	target    Target
	sentCount atomic.Int32
}

// A pendingRequest is a request that has been sent except for its last byte.
type pendingRequest struct {
	conn       halfCloser
	key        string
	lastByte   []byte
	timeout    time.Duration
	networkRTT time.Duration // measured by the TCP dial
	sentAt     time.Time
}

type halfCloser interface {
	net.Conn
	CloseWrite() error
}

// send sends a complete request and reads its response.
func (s *sender) send(ctx context.Context, key string, body []byte) (response, error) {
	r, err := s.startRequest(ctx, key, body)
	if err != nil {
		return response{}, err
	}
	r.sendLastByte()
	return r.receiveResponse(ctx)
}

// startRequest connects and sends a request except for its last byte. The caller must call
// receiveResponse on the result, or close its conn.
func (s *sender) startRequest(ctx context.Context, key string, body []byte) (*pendingRequest, error) {
	encoded, err := s.encodeRequest(key, body)
	if err != nil {
		return nil, err
	}
	conn, networkRTT, err := s.dial(ctx)
	if ctx.Err() != nil && err != nil {
		return nil, errInterrupted
	} else if err != nil {
		return nil, fmt.Errorf("cannot connect: %w", err)
	}
	s.sentCount.Add(1)
	r := &pendingRequest{conn: conn, key: key, lastByte: encoded[len(encoded)-1:], timeout: s.target.Timeout, networkRTT: networkRTT}
	defer r.closeOnCancel(ctx)()
	r.write(encoded[:len(encoded)-1])
	return r, nil
}

func (s *sender) encodeRequest(key string, body []byte) ([]byte, error) {
	t := s.target
	req := &http.Request{
		Method:        t.Method,
		URL:           t.URL,
		Host:          t.Header.Get("Host"),
		Header:        t.Header.Clone(),
		ContentLength: int64(len(body)),
	}
	if len(body) > 0 {
		req.Body = io.NopCloser(bytes.NewReader(body))
	}
	if user := t.URL.User; user != nil && req.Header.Get("Authorization") == "" {
		password, _ := user.Password()
		req.SetBasicAuth(user.Username(), password)
	}
	if t.QuoteKey {
		key = `"` + key + `"`
	}
	req.Header.Set(t.KeyHeader, key)

	var encoded bytes.Buffer
	if req.Write(&encoded) != nil {
		return nil, errors.New("the URL or the Host header contains a character that HTTP does not allow")
	}
	return encoded.Bytes(), nil
}

func (s *sender) dial(ctx context.Context) (conn halfCloser, networkRTT time.Duration, err error) {
	t := s.target
	ctx, cancel := context.WithTimeout(ctx, t.Timeout)
	defer cancel()

	start := time.Now()
	address := net.JoinHostPort(t.URL.Hostname(), cmp.Or(t.URL.Port(), t.URL.Scheme))
	tcpConn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, 0, err
	}
	networkRTT = time.Since(start)
	if t.URL.Scheme == "http" {
		return tcpConn.(*net.TCPConn), networkRTT, nil
	}

	config := cmp.Or(t.TLS.Clone(), new(tls.Config))
	config.ServerName, config.NextProtos = t.URL.Hostname(), []string{"http/1.1"}
	tlsConn := tls.Client(tcpConn, config)
	if err := tlsConn.HandshakeContext(ctx); err != nil {
		tcpConn.Close()
		return nil, 0, err
	}
	return tlsConn, networkRTT, nil
}

// closeOnCancel closes the connection if ctx is canceled before stop is called.
func (r *pendingRequest) closeOnCancel(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, func() { r.conn.Close() })
}

// write ignores errors, because a server that stopped reading may already have responded.
// receiveResponse reports a broken connection.
func (r *pendingRequest) write(p []byte) {
	_ = r.conn.SetWriteDeadline(time.Now().Add(r.timeout))
	_, _ = r.conn.Write(p)
}

// sendLastByte completes the request and records the time in sentAt.
func (r *pendingRequest) sendLastByte() {
	r.write(r.lastByte)
	r.sentAt = time.Now()
}

// receiveResponse reads the response and closes the connection.
func (r *pendingRequest) receiveResponse(ctx context.Context) (response, error) {
	defer r.conn.Close()
	defer r.closeOnCancel(ctx)()
	_ = r.conn.SetReadDeadline(time.Now().Add(r.timeout))

	limited := &io.LimitedReader{R: r.conn, N: maxResponseBytes + 1}
	resp, body, err := readResponse(bufio.NewReader(limited))
	// Parse errors are not wrapped: they quote the response, which may echo a credential.
	switch {
	case limited.N == 0:
		return response{}, errors.New("a response exceeds the limit of 1 MiB")
	case err == nil:
		return newResponse(r.key, resp, body, max(0, time.Since(r.sentAt)-r.networkRTT)), nil
	case ctx.Err() != nil:
		return response{}, errInterrupted
	case errors.Is(err, os.ErrDeadlineExceeded):
		return response{}, fmt.Errorf("no complete response was received within %v", r.timeout)
	}
	return response{}, errors.New("the connection closed without a complete HTTP response")
}

// readResponse returns the first non-1xx response from reader, and its body.
func readResponse(reader *bufio.Reader) (*http.Response, []byte, error) {
	for {
		resp, err := http.ReadResponse(reader, nil)
		if err != nil {
			return nil, nil, err
		}
		if resp.StatusCode >= http.StatusOK {
			body, err := io.ReadAll(resp.Body)
			return resp, body, err
		}
	}
}
