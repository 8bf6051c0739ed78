package dedupe

import (
	"context"
	"net/http"
	"regexp"
	"strings"
)

const traceparentHeader = "Traceparent"

// traceparentPattern matches the version, trace id, parent id and flags of a W3C traceparent.
var traceparentPattern = regexp.MustCompile(`^[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}$`)

type traceparentKey struct{}

// withTraceparent returns a context that carries the traceparent of header, if it has one.
func withTraceparent(ctx context.Context, header http.Header) context.Context {
	if values := header[traceparentHeader]; len(values) == 1 {
		return context.WithValue(ctx, traceparentKey{}, values[0])
	}
	return ctx
}

// encodeCallHeader is encodeHeader, but it adds the traceparent of ctx if that is
// well-formed, header has none, and the result is within the size limit.
func encodeCallHeader(ctx context.Context, header http.Header) (string, error) {
	traceparent, _ := ctx.Value(traceparentKey{}).(string)
	if !traceparentPattern.MatchString(traceparent) {
		return encodeHeader(header)
	}
	traced := http.Header{traceparentHeader: {traceparent}}
	for name, values := range header {
		if strings.EqualFold(name, traceparentHeader) {
			return encodeHeader(header)
		}
		traced[name] = values
	}
	if encoded, err := encodeHeader(traced); err == nil {
		return encoded, nil
	}
	return encodeHeader(header)
}
