package dedupe_test

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"encoding/binary"
	"io"
	"maps"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idemhttp/idem/dedupe"
)

func encodeFrame(flags byte, payload string) string {
	return string(binary.BigEndian.AppendUint32([]byte{flags}, uint32(len(payload)))) + payload
}

func compressGzip(text string) string {
	var compressed bytes.Buffer
	w := gzip.NewWriter(&compressed)
	_, _ = io.WriteString(w, text)
	_ = w.Close()
	return compressed.String()
}

func encodeBase64(text string) string { return base64.StdEncoding.EncodeToString([]byte(text)) }

func TestRPCStatusDecidesTheCommit(t *testing.T) {
	const (
		grpc, web, webText, connect = "application/grpc", "application/grpc-web+proto", "application/grpc-web-text", "application/connect+json"

		success, rejection, serverError, unreadable = "success", "rejection", "server error", "unreadable"
	)
	message := encodeFrame(0, "grpc-status: 0\r\n")
	cases := map[string]struct {
		contentType string
		header      http.Header
		body        string // if empty, the handler calls neither Write nor WriteHeader
		expected    string
	}{
		"trailer OK":         {grpc, http.Header{"Trailer:Grpc-Status": {"0"}}, message, success},
		"trailer":            {grpc, http.Header{"Trailer:grpc-status": {"9"}}, message, rejection},
		"declared trailer":   {grpc, http.Header{"Trailer": {"grpc-status"}, "Grpc-Status": {"14"}}, message, serverError},
		"trailer overrides":  {grpc, http.Header{"Grpc-Status": {"0"}, "Trailer:Grpc-Status": {"13"}}, message, serverError},
		"trailers only":      {web, http.Header{"Grpc-Status": {"5"}}, "", rejection},
		"undefined code":     {grpc, http.Header{"Trailer:Grpc-Status": {"99"}}, "", serverError},
		"missing trailer":    {grpc, nil, message, unreadable},
		"web OK":             {web, nil, message + encodeFrame(0x80, "x: y\r\ngrpc-status:0\r\n"), success},
		"web":                {web, nil, message + encodeFrame(0x80, "grpc-status: 7\r\n"), rejection},
		"web gzip":           {web, http.Header{"Grpc-Encoding": {"gzip"}}, encodeFrame(0x81, compressGzip("grpc-status: 2")), serverError},
		"web zstd":           {web, http.Header{"Grpc-Encoding": {"zstd"}}, encodeFrame(0x81, "grpc-status: 0"), unreadable},
		"web truncated":      {web, nil, encodeFrame(0x80, "grpc-status: 0\r\n")[:19], unreadable},
		"web without status": {web, nil, encodeFrame(0x80, "x: y\r\n"), unreadable},
		"text OK":            {webText, nil, encodeBase64(encodeFrame(0, "ab")) + encodeBase64(encodeFrame(0x80, "grpc-status: 0")), success},
		"text":               {webText, nil, encodeBase64(encodeFrame(0x80, "grpc-status: 3")), rejection},
		"stream OK":          {connect, nil, message + encodeFrame(2, `{"error":null}`), success},
		"stream":             {connect, nil, message + encodeFrame(2, `{"error":{"code":"aborted"}}`), rejection},
		"stream no code":     {connect, nil, encodeFrame(2, `{"error":{}}`), serverError},
		"stream without end": {connect, nil, message, unreadable},
	}
	forEachDialect(t, func(t *testing.T, a *app) {
		s := a.startServer(func(w http.ResponseWriter, r *http.Request) {
			name, _ := io.ReadAll(r.Body)
			assert.NoError(t, writeEffect(r.Context(), r.Header.Get("Idempotency-Key")))
			if r.Header.Get("Idempotency-Key") != string(name) {
				dedupe.StoreRefusal(r.Context())
			}
			c := cases[string(name)]
			w.Header().Set("Content-Type", c.contentType)
			maps.Copy(w.Header(), c.header)
			if c.body != "" {
				_, _ = io.WriteString(w, c.body)
			}
		})
		for name, c := range cases {
			r := s.post(name, name)
			assert.Equal(t, c.expected == success, a.countRows(`effects WHERE name = '`+name+`'`) == 1, name)
			assert.Equal(t, c.expected == success, s.post(name, name).isReplayed(), name)
			if c.expected == unreadable {
				assertProblem(t, r, http.StatusInternalServerError, "no readable status")
				continue
			}
			assert.Equal(t, http.StatusOK, r.status, name)
			assert.Equal(t, c.body, r.body, name)

			s.post("stored "+name, name)
			expectedState := map[string]dedupe.State{success: dedupe.Applied, rejection: dedupe.Refused, serverError: dedupe.Unused}[c.expected]
			assert.Equal(t, expectedState, a.queryState(a.Lookup, "alice", "stored "+name), name)
		}
	})
}

func TestRPCHandlerIsOfferedOnlyReadableCompression(t *testing.T) {
	t.Parallel()
	s := newApp(t, newSQLite(t)).startServer(func(w http.ResponseWriter, r *http.Request) {
		http.Error(w, r.Header.Get("Grpc-Accept-Encoding")+"|"+r.Header.Get("Connect-Accept-Encoding"), http.StatusBadRequest)
	})
	for contentType, expected := range map[string]string{
		"application/grpc":          "zstd, gzip|br\n",
		"application/grpc-web+json": "gzip|br\n",
		"application/connect+proto": "zstd, gzip|\n",
	} {
		req := s.newRequest("POST", "/", "k", "")
		req.Header.Set("Content-Type", contentType)
		req.Header.Set("Grpc-Accept-Encoding", "zstd, gzip")
		req.Header.Set("Connect-Accept-Encoding", "br")
		assert.Equal(t, expected, s.doRequest(req).body)
	}
}
