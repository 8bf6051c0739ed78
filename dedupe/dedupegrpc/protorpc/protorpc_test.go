package protorpc_test

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"encoding/hex"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	_ "google.golang.org/grpc/health/grpc_health_v1" // registers a service

	"github.com/idemhttp/idem/dedupe/dedupegrpc/protorpc"
)

const checkPath = "/prefix/grpc.health.v1.Health/Check"

// These encode the same message, whose field 2 is unknown.
const message, reorderedMessage = "\x0a\x01a\x10\x01", "\x10\x01\x0a\x01a"

func compress(t *testing.T, text string) string {
	var compressed bytes.Buffer
	w := gzip.NewWriter(&compressed)
	_, err := w.Write([]byte(text))
	require.NoError(t, err)
	require.NoError(t, w.Close())
	return compressed.String()
}

func frame(flags byte, payload string) string {
	return string(binary.BigEndian.AppendUint32([]byte{flags}, uint32(len(payload)))) + payload
}

func computeFingerprint(path, contentType, contentEncoding, body string) (string, error) {
	r := httptest.NewRequest(http.MethodPost, path, strings.NewReader(body))
	r.Header = http.Header{"Content-Type": {contentType}, "Content-Encoding": {contentEncoding}}
	return protorpc.Fingerprint(r)
}

func TestFingerprintComparesContent(t *testing.T) {
	get := func(contentType, contentEncoding, body string) string {
		fingerprint, err := computeFingerprint(checkPath, contentType, contentEncoding, body)
		require.NoError(t, err)
		return hex.EncodeToString([]byte(fingerprint))
	}
	unary, framed := get("application/proto", "", message), get("application/grpc", "", frame(0, message))
	assert.Equal(t, "e11483072b656bffed91c107e73e677fa7c590b1f7846c087989784cef5f92cc", unary, "fingerprints are stored")
	assert.Equal(t, unary, get("Application/Proto; a=b", "gzip", compress(t, reorderedMessage)))
	assert.Equal(t, framed, get("application/grpc", "", frame(1, compress(t, reorderedMessage))))
	assert.Equal(t, get("application/json", "", `{}`), get("application/json", "identity", `{"service": ""}`))

	assert.NotEqual(t, unary, get("application/proto", "", "\x0a\x01b\x10\x01"))
	assert.NotEqual(t, framed, get("application/grpc-web", "", frame(0, message)))
	assert.NotEqual(t, framed, get("application/grpc", "", frame(0, message)+frame(0, "")))
}

func TestFingerprintRejectsWhatItCannotDecode(t *testing.T) {
	largeFrame := frame(1, compress(t, strings.Repeat("\x10\x01", 3<<19)))
	for expectedError, c := range map[string]struct{ path, contentType, body string }{
		"no method":      {"/grpc.health.v1.Health/Unknown", "application/proto", message},
		"media type":     {checkPath, "application/grpc-web-text", ""},
		"codec":          {checkPath, "application/grpc+thrift", ""},
		"truncated":      {checkPath, "application/grpc", frame(0, message)[:7]},
		"gzip":           {checkPath, "application/grpc", frame(1, "not compressed")},
		"over the limit": {checkPath, "application/connect+proto", largeFrame + largeFrame},
		"wire-format":    {checkPath, "application/proto", "\xff"},
	} {
		_, err := computeFingerprint(c.path, c.contentType, "", c.body)
		assert.ErrorContains(t, err, expectedError)
	}
}

func TestIsSkipped(t *testing.T) {
	for path, expected := range map[string]bool{"/grpc.health.v1.Health/Watch": true, checkPath: false, "/": false, "/grpc.health.v1.HealthCheckRequest/service": false} {
		assert.Equal(t, expected, protorpc.IsSkipped(httptest.NewRequest(http.MethodPost, path, nil)), path)
	}
}
