// Package protorpc has the options that dedupe's net/http middleware needs in front of protobuf
// services, such as those of connect-go. It does not import grpc-go.
//
//	store.Middleware(getAccountID, dedupe.WithFingerprint(protorpc.Fingerprint), dedupe.WithSkip(protorpc.IsSkipped))
//
// Both functions find the method that a request's path names in [protoregistry.GlobalFiles],
// where generated code registers it.
package protorpc

import (
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"mime"
	"net/http"
	"path"
	"strings"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/idemhttp/idem/dedupe/dedupegrpc/internal/canonical"
)

const (
	// A frame is a byte of flags, a 4-byte length and a message.
	framePrefixBytes = 5
	flagCompressed   = 0x01

	// maxDecompressedBytes limits the total size of the compressed messages of a request.
	maxDecompressedBytes = 4 << 20
)

// IsSkipped reports whether r calls a method that streams its response, or that has the
// option idempotency_level = NO_SIDE_EFFECTS. It is for dedupe.WithSkip.
func IsSkipped(r *http.Request) bool {
	method := findMethod(r.URL.Path)
	if method == nil {
		return false
	}
	options, _ := method.Options().(*descriptorpb.MethodOptions)
	return method.IsStreamingServer() || options.GetIdempotencyLevel() == descriptorpb.MethodOptions_NO_SIDE_EFFECTS
}

// Fingerprint hashes the media type and the messages of a Connect, gRPC or gRPC-Web request, whatever
// the order of their fields and map entries. It is for dedupe.WithFingerprint. It returns an error for
// an unknown method, a codec other than protobuf and JSON, or a compression other than gzip, and the
// middleware then compares the bytes.
func Fingerprint(r *http.Request) (string, error) {
	method := findMethod(r.URL.Path)
	if method == nil {
		return "", fmt.Errorf("protorpc: no method is registered for the path %q", r.URL.Path)
	}
	mediaType, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	payloads, unmarshal, err := readPayloads(r, mediaType)
	if err != nil {
		return "", fmt.Errorf("protorpc: %w", err)
	}
	// The stored response is in the protocol and the codec of the first request, so a retry must use the same.
	hash := sha256.New()
	hash.Write(protowire.AppendString(nil, mediaType))
	for _, payload := range payloads {
		message := dynamicpb.NewMessage(method.Input())
		if err := unmarshal(payload, message); err != nil {
			return "", fmt.Errorf("protorpc: %w", err)
		}
		encoded, err := canonical.Marshal(message)
		if err != nil {
			return "", fmt.Errorf("protorpc: %w", err)
		}
		hash.Write(protowire.AppendBytes(nil, encoded))
	}
	return string(hash.Sum(nil)), nil
}

// findMethod returns the method for a path that ends in /package.Service/Method, or nil.
func findMethod(urlPath string) protoreflect.MethodDescriptor {
	directory, methodName := path.Split(urlPath)
	descriptor, _ := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(path.Base(directory)))
	service, ok := descriptor.(protoreflect.ServiceDescriptor)
	if !ok {
		return nil
	}
	return service.Methods().ByName(protoreflect.Name(methodName))
}

// readPayloads returns the encoded messages of r, and the function that decodes them.
func readPayloads(r *http.Request, mediaType string) (payloads [][]byte, unmarshal func([]byte, proto.Message) error, err error) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return nil, nil, err
	}
	protocol, codec, _ := strings.Cut(strings.TrimPrefix(mediaType, "application/"), "+")
	switch protocol {
	case "grpc", "grpc-web", "connect":
		payloads, err = splitFrames(body)
	case "proto", "json": // a unary Connect request
		if r.Header.Get("Content-Encoding") != "" && r.Header.Get("Content-Encoding") != "identity" {
			body, err = decompress(body, maxDecompressedBytes)
		}
		payloads, codec = [][]byte{body}, protocol
	default:
		return nil, nil, fmt.Errorf("the media type %q is not supported", mediaType)
	}
	switch codec {
	case "", "proto":
		return payloads, proto.Unmarshal, err
	case "json":
		return payloads, protojson.Unmarshal, err
	}
	return nil, nil, fmt.Errorf("the codec %q is not supported", codec)
}

func splitFrames(body []byte) (payloads [][]byte, err error) {
	remainingBytes := maxDecompressedBytes
	for len(body) > 0 {
		if len(body) < framePrefixBytes || int64(binary.BigEndian.Uint32(body[1:])) > int64(len(body)-framePrefixBytes) {
			return nil, errors.New("a frame is truncated")
		}
		end := framePrefixBytes + int(binary.BigEndian.Uint32(body[1:]))
		payload := body[framePrefixBytes:end]
		if body[0]&flagCompressed != 0 {
			if payload, err = decompress(payload, remainingBytes); err != nil {
				return nil, err
			}
			remainingBytes -= len(payload)
		}
		payloads, body = append(payloads, payload), body[end:]
	}
	return payloads, nil
}

func decompress(compressed []byte, maxBytes int) ([]byte, error) {
	reader, err := gzip.NewReader(bytes.NewReader(compressed))
	if err != nil {
		return nil, err
	}
	payload, err := io.ReadAll(io.LimitReader(reader, int64(maxBytes)+1))
	if len(payload) > maxBytes {
		return nil, fmt.Errorf("the decompressed request is over the limit of %d bytes", maxDecompressedBytes)
	}
	return payload, err
}
