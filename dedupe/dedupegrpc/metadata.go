package dedupegrpc

import (
	"context"
	"encoding/base64"
	"net/http"
	"strings"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
)

// binarySuffix ends the name of metadata with binary values, which are stored in base64.
const binarySuffix = "-bin"

// A metadataBuffer is a [grpc.ServerTransportStream] that holds a handler's metadata until its transaction has ended.
type metadataBuffer struct {
	method string

	mu              sync.Mutex
	header, trailer metadata.MD
}

func (b *metadataBuffer) Method() string                  { return b.method }
func (b *metadataBuffer) SetHeader(md metadata.MD) error  { return b.add(&b.header, md) }
func (b *metadataBuffer) SendHeader(md metadata.MD) error { return b.add(&b.header, md) }
func (b *metadataBuffer) SetTrailer(md metadata.MD) error { return b.add(&b.trailer, md) }

func (b *metadataBuffer) add(target *metadata.MD, md metadata.MD) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	*target = metadata.Join(*target, md)
	return nil
}

// copyTo adds the metadata to header under lowercase names, which distinguish it from the fields of the middleware.
func (b *metadataBuffer) copyTo(header http.Header) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for prefix, md := range map[string]metadata.MD{"": b.header, http.TrailerPrefix: b.trailer} {
		for name, values := range md {
			name = strings.ToLower(name)
			if strings.EqualFold(name, statusHeader) {
				continue // grpc-go does not send it either, and it would decide the commit
			}
			for _, value := range values {
				if strings.HasSuffix(name, binarySuffix) {
					value = base64.StdEncoding.EncodeToString([]byte(value))
				}
				header[prefix+name] = append(header[prefix+name], value)
			}
		}
	}
}

// sendMetadata sets the metadata of the call from the header of the middleware's response.
func sendMetadata(ctx context.Context, httpHeader http.Header, isError bool) {
	header, trailer := metadata.MD{}, metadata.MD{}
	own := header
	if isError {
		own = trailer // a client's retry policy applies only to a response without a header
	}
	for name, values := range httpHeader {
		name, isTrailer := strings.CutPrefix(name, http.TrailerPrefix)
		switch {
		case name == "Retry-After":
			trailer.Set("grpc-retry-pushback-ms", httpHeader.Get(name)+"000")
		case name == "Idempotent-Replayed", name == "Idempotency-Retention":
			own.Append(name, values...)
		case isTrailer:
			trailer.Append(name, decodeValues(name, values)...)
		case name == strings.ToLower(name):
			header.Append(name, decodeValues(name, values)...)
		}
	}
	// These fail only if the client has disconnected or an outer interceptor has sent the header.
	// The transaction has ended, so that must not change the result.
	_ = grpc.SetHeader(ctx, header)
	_ = grpc.SetTrailer(ctx, trailer)
}

func decodeValues(name string, values []string) []string {
	if !strings.HasSuffix(name, binarySuffix) {
		return values
	}
	decoded := make([]string, len(values))
	for i, value := range values {
		raw, _ := base64.StdEncoding.DecodeString(value) // copyTo has encoded it
		decoded[i] = string(raw)
	}
	return decoded
}
