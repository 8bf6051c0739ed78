package perf

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
)

// A responder is a minimal HTTP/1.1 server. It returns the encoded response to a request, and whether
// to close the connection after it.
type responder func(isGet bool) (encoded []byte, shouldClose bool)

// encodeResponse returns a 200 in wire format. Each header line must end in CRLF.
func encodeResponse(header string, body []byte) []byte {
	return fmt.Appendf(nil, "HTTP/1.1 200 OK\r\n%sContent-Length: %d\r\n\r\n%s", header, len(body), body)
}

var smallResponse = encodeResponse("Content-Type: application/json\r\n", []byte(`{"ok":true}`))

func respondOK(bool) ([]byte, bool) { return smallResponse, false }

func (respond responder) serve(conn net.Conn) {
	defer conn.Close()
	r := bufio.NewReaderSize(conn, 32<<10)
	for {
		isGet, err := skipRequest(r)
		if err != nil {
			return
		}
		encoded, shouldClose := respond(isGet)
		_, err = conn.Write(encoded)
		if err != nil || shouldClose {
			return
		}
	}
}

// skipRequest reads past one request, as net/http writes it.
func skipRequest(r *bufio.Reader) (isGet bool, err error) {
	line, err := r.ReadSlice('\n')
	isGet = bytes.HasPrefix(line, []byte("GET "))
	length, isChunked := 0, false
	for err == nil && string(line) != "\r\n" {
		if value, ok := bytes.CutPrefix(line, []byte("Content-Length:")); ok {
			length, _ = strconv.Atoi(string(bytes.TrimSpace(value)))
		}
		isChunked = isChunked || string(line) == "Transfer-Encoding: chunked\r\n"
		line, err = r.ReadSlice('\n')
	}
	if err == nil && isChunked {
		_, err = io.Copy(io.Discard, httputil.NewChunkedReader(r))
		length = len("\r\n") // the empty trailer
	}
	if err == nil {
		_, err = r.Discard(length)
	}
	return isGet, err
}

// newPipeTransport returns a transport whose connections reach respond without the kernel.
func newPipeTransport(b *testing.B, respond responder) *http.Transport {
	return newTransport(b, func(context.Context) (net.Conn, error) {
		client, server := net.Pipe()
		go respond.serve(server)
		return client, nil
	})
}

// newLoopbackTransport returns a transport whose connections reach respond over TCP.
func newLoopbackTransport(b *testing.B, respond responder) *http.Transport {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(b, err)
	b.Cleanup(func() { listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go respond.serve(conn)
		}
	}()
	return newTransport(b, func(ctx context.Context) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", listener.Addr().String())
	})
}

func newTransport(b *testing.B, dial func(context.Context) (net.Conn, error)) *http.Transport {
	t := &http.Transport{
		DialContext:         func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx) },
		MaxIdleConnsPerHost: 1000,
	}
	b.Cleanup(t.CloseIdleConnections)
	return t
}
