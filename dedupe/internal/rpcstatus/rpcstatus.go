// Package rpcstatus maps the result of a gRPC, gRPC-Web or Connect streaming call
// to an HTTP status. Those protocols send errors in a response with status 200.
package rpcstatus

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime"
	"net/http"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"
)

const (
	grpcStatusHeader = "Grpc-Status"

	// A frame is a byte of flags, a 4-byte length and a payload.
	framePrefixBytes = 5
	flagCompressed   = 0x01
	flagEndStream    = 0x02 // Connect
	flagTrailers     = 0x80 // gRPC-Web

	// maxFinalFrameBytes limits how much of the frame with the status is decompressed.
	maxFinalFrameBytes = 4 << 20
)

// ErrUnreadable means that the status of an RPC response is missing or malformed.
var ErrUnreadable = errors.New("dedupe: the RPC response has no readable status")

// rpcCodes lists the gRPC status codes by number, with the name and the HTTP
// status that the Connect protocol gives to each.
var rpcCodes = []struct {
	name       string
	httpStatus int
}{
	{"", http.StatusOK},
	{"canceled", 499},
	{"unknown", http.StatusInternalServerError},
	{"invalid_argument", http.StatusBadRequest},
	{"deadline_exceeded", http.StatusGatewayTimeout},
	{"not_found", http.StatusNotFound},
	{"already_exists", http.StatusConflict},
	{"permission_denied", http.StatusForbidden},
	{"resource_exhausted", http.StatusTooManyRequests},
	{"failed_precondition", http.StatusBadRequest},
	{"aborted", http.StatusConflict},
	{"out_of_range", http.StatusBadRequest},
	{"unimplemented", http.StatusNotImplemented},
	{"internal", http.StatusInternalServerError},
	{"unavailable", http.StatusServiceUnavailable},
	{"data_loss", http.StatusInternalServerError},
	{"unauthenticated", http.StatusUnauthorized},
}

// Resolve returns the HTTP status that describes a response's outcome.
// That is status itself, except in gRPC, gRPC-Web and Connect streams, which
// send errors with status 200. header includes the trailers, under [http.TrailerPrefix].
func Resolve(status int, header http.Header, body []byte) (int, error) {
	if status != http.StatusOK {
		return status, nil
	}
	if code := FindGRPCStatus(header); code != "" {
		return convertGRPCStatus(code), nil
	}
	var err error
	switch parseProtocol(header) {
	case protocolGRPC:
		err = errors.New("the grpc-status trailer is missing")
	case protocolGRPCWebText:
		body, err = decodeBase64Chunks(body)
		if err == nil {
			status, err = readGRPCWebStatus(body, header.Get("Grpc-Encoding"))
		}
	case protocolGRPCWeb:
		status, err = readGRPCWebStatus(body, header.Get("Grpc-Encoding"))
	case protocolConnectStream:
		status, err = readConnectStatus(body, header.Get("Connect-Content-Encoding"))
	}
	if err != nil {
		return 0, fmt.Errorf("%w: %w", ErrUnreadable, err)
	}
	return status, nil
}

// IsClientError reports whether a response with a success status holds an RPC
// error that is equivalent to a 4xx.
func IsClientError(status int, header http.Header, body []byte) bool {
	resolved, _ := Resolve(status, header, body)
	return resolved/100 == 4
}

// An rpcProtocol is a Content-Type without its codec suffix, such as "+proto".
type rpcProtocol string

const (
	protocolGRPC          rpcProtocol = "application/grpc"
	protocolGRPCWeb       rpcProtocol = "application/grpc-web"
	protocolGRPCWebText   rpcProtocol = "application/grpc-web-text"
	protocolConnectStream rpcProtocol = "application/connect"
)

func parseProtocol(header http.Header) rpcProtocol {
	mediaType, _, _ := mime.ParseMediaType(header.Get("Content-Type"))
	protocol, _, _ := strings.Cut(mediaType, "+")
	return rpcProtocol(protocol)
}

// RestrictCompression removes every encoding but gzip from those that a
// request accepts, if its response will have the status in a frame of the body.
func RestrictCompression(requestHeader http.Header) {
	var name string
	switch parseProtocol(requestHeader) {
	case protocolGRPCWeb, protocolGRPCWebText:
		name = "Grpc-Accept-Encoding"
	case protocolConnectStream:
		name = "Connect-Accept-Encoding"
	default:
		return
	}
	if httpguts.HeaderValuesContainsToken(requestHeader[name], "gzip") {
		requestHeader.Set(name, "gzip")
	} else {
		requestHeader.Del(name)
	}
}

// FindGRPCStatus returns the grpc-status trailer, or else the header, or "".
func FindGRPCStatus(header http.Header) (code string) {
	// Header.Set does not canonicalize a name that has the trailer prefix.
	for name, values := range header {
		name, isTrailer := strings.CutPrefix(name, http.TrailerPrefix)
		if len(values) > 0 && strings.EqualFold(name, grpcStatusHeader) && (isTrailer || code == "") {
			code = values[0]
		}
	}
	return code
}

func convertGRPCStatus(code string) (httpStatus int) {
	number, err := strconv.Atoi(strings.TrimSpace(code))
	if err != nil || number < 0 || number >= len(rpcCodes) {
		return http.StatusInternalServerError
	}
	return rpcCodes[number].httpStatus
}

func readGRPCWebStatus(body []byte, encoding string) (httpStatus int, err error) {
	trailers, err := readFinalFrame(body, flagTrailers, encoding)
	if err != nil {
		return 0, err
	}
	for line := range strings.Lines(string(trailers)) {
		if name, code, _ := strings.Cut(line, ":"); strings.EqualFold(name, grpcStatusHeader) {
			return convertGRPCStatus(code), nil
		}
	}
	return 0, errors.New("the trailers frame has no grpc-status")
}

func readConnectStatus(body []byte, encoding string) (httpStatus int, err error) {
	payload, err := readFinalFrame(body, flagEndStream, encoding)
	if err != nil {
		return 0, err
	}
	var endStream struct{ Error *struct{ Code string } }
	if err := json.Unmarshal(payload, &endStream); err != nil {
		return 0, err
	}
	if endStream.Error == nil {
		return http.StatusOK, nil
	}
	for _, code := range rpcCodes[1:] {
		if code.name == endStream.Error.Code {
			return code.httpStatus, nil
		}
	}
	return http.StatusInternalServerError, nil
}

// readFinalFrame returns the decompressed payload of the first frame that has finalFlag.
func readFinalFrame(body []byte, finalFlag byte, encoding string) ([]byte, error) {
	for len(body) >= framePrefixBytes {
		flags, length, rest := body[0], binary.BigEndian.Uint32(body[1:]), body[framePrefixBytes:]
		if int64(length) > int64(len(rest)) {
			break
		}
		switch payload := rest[:length]; {
		case flags&finalFlag == 0:
			body = rest[length:]
		case flags&flagCompressed == 0:
			return payload, nil
		default:
			return decompressFrame(payload, encoding)
		}
	}
	return nil, errors.New("the final frame is missing or truncated")
}

func decompressFrame(payload []byte, encoding string) ([]byte, error) {
	if encoding != "gzip" {
		return nil, fmt.Errorf("the final frame has the encoding %q, and only gzip is supported", encoding)
	}
	reader, err := gzip.NewReader(bytes.NewReader(payload))
	if err != nil {
		return nil, err
	}
	return io.ReadAll(io.LimitReader(reader, maxFinalFrameBytes))
}

// decodeBase64Chunks decodes a grpc-web-text body, in which each chunk has its own padding.
func decodeBase64Chunks(text []byte) (decoded []byte, err error) {
	for len(text) > 0 && err == nil {
		end := len(text)
		if padding := bytes.IndexByte(text, '='); padding >= 0 {
			end = min(end, padding/4*4+4)
		}
		decoded, err = base64.StdEncoding.AppendDecode(decoded, text[:end])
		text = text[end:]
	}
	return decoded, err
}
