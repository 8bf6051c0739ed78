package rpcstatus

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestResolve(t *testing.T) {
	for _, c := range []struct {
		contentType, body string
		expected          int // 0 for ErrUnreadable
	}{
		{"application/json", "{}", 200},
		{"application/grpc", "", 0},
		{"application/grpc-web", "\x80\x00\x00\x00\x0dgrpc-status:5", 404},
		{"application/grpc-web", "\x80\x00\x00\x00\x0egrpc-status:5", 0},
		{"application/connect+json", "\x02\x00\x00\x00\x02{}", 200},
		{"application/connect+json", "\x02\x00\x00\x00\x0c" + `{"error":{}}`, 500},
	} {
		header := http.Header{"Content-Type": {c.contentType}}
		status, err := Resolve(http.StatusOK, header, []byte(c.body))
		if c.expected == 0 {
			require.ErrorIs(t, err, ErrUnreadable)
		}
		assert.Equal(t, c.expected, status, "%q", c.body)
		assert.Equal(t, c.expected == 404, IsClientError(http.StatusOK, header, []byte(c.body)))
	}
}

func TestRestrictCompressionKeepsOnlyGzip(t *testing.T) {
	for accepted, expected := range map[string]string{"br, gzip": "gzip", "br": ""} {
		header := http.Header{"Content-Type": {"application/grpc-web"}, "Grpc-Accept-Encoding": {accepted}}
		RestrictCompression(header)
		assert.Equal(t, expected, header.Get("Grpc-Accept-Encoding"))
	}
}
