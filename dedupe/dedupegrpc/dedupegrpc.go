// Package dedupegrpc is dedupe's idempotency middleware for grpc-go, as a unary interceptor.
//
//	grpc.NewServer(grpc.ChainUnaryInterceptor(authenticate, dedupegrpc.UnaryServerInterceptor(store, getAccountID)))
//
// A client sends its key as the metadata idempotency-key. A handler writes through dedupe.TxFrom(ctx).
//
// # Status codes
//
// The interceptor's own errors have these codes:
//
//	Unauthenticated     the scope is empty
//	InvalidArgument     the key is missing or malformed
//	ResourceExhausted   the request is over the limit of dedupe.WithMaxRequestBytes
//	Aborted             a call with the same key is running
//	FailedPrecondition  the key was used for another request, or is void
//	Unavailable         a database failure, a timeout or an unknown commit outcome
//	Internal            the transaction could not commit, or the stored response is lost
//
// After Aborted or Unavailable, the client should repeat the call with the same key. Both have the
// trailer grpc-retry-pushback-ms, which a retry policy obeys.
package dedupegrpc

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/dedupegrpc/internal/canonical"
	"github.com/idemhttp/idem/dedupe/dedupegrpc/protorpc"
	"github.com/idemhttp/idem/dedupe/internal/adapter"
)

// healthServicePrefix starts the methods of the standard health service, which declare no idempotency level.
const healthServicePrefix = "/grpc.health.v1.Health/"

// UnaryServerInterceptor is [dedupe.Store.Middleware] for unary methods. getScope returns the
// authenticated caller. Health checks, and methods with the option idempotency_level =
// NO_SIDE_EFFECTS, pass through. Streams are not intercepted.
//
// A handler that returns no error commits. A retry gets its response, its header and its trailer,
// and the metadata idempotent-replayed. An error rolls back and is returned unchanged. For
// [dedupe.StoreRefusal] and [dedupe.CommitRefusal], a code counts as the HTTP status that the
// Connect protocol gives it. Metadata is sent after the commit, even by [grpc.SendHeader], and
// [grpc.SetSendCompressor] works only in an outer interceptor.
//
// After [dedupe.Tx.Await], pass [dedupe.Tx.Respond] status 200 and the protobuf encoding of the
// response. For a rejection, pass 422, which becomes FailedPrecondition.
//
// Requests are compared by content. The functions of [dedupe.WithSkip] and [dedupe.WithFingerprint]
// get a POST request whose path is the full method name and whose header is the metadata. For the
// latter, the body is the protobuf encoding of the request.
//
// UnaryServerInterceptor panics if getScope is nil or an option is invalid.
func UnaryServerInterceptor(store *dedupe.Store, getScope func(context.Context) string, opts ...dedupe.MiddlewareOption) grpc.UnaryServerInterceptor {
	if getScope == nil {
		panic(errors.New("dedupegrpc: UnaryServerInterceptor: getScope is nil"))
	}
	core := adapter.NewCore(store.Middleware, opts)
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		r := newHTTPRequest(ctx, info.FullMethod)
		if strings.HasPrefix(info.FullMethod, healthServicePrefix) || protorpc.IsSkipped(r) || core.IsSkipped(r) {
			return handler(ctx, request)
		}
		if err := setBody(r, request); err != nil {
			return nil, status.Errorf(codes.Internal, "dedupegrpc: encode the request: %v", err)
		}

		var response any
		var err error
		sent := &httpResponse{header: make(http.Header)}
		isHandlerResponse := core.Serve(sent, r, getScope(ctx), func(buffer adapter.Buffer, r *http.Request) {
			stream := &metadataBuffer{method: info.FullMethod}
			request := request
			if core.AllowsReruns() {
				request = cloneMessage(request) // a handler may modify its request
			}
			response, err = handler(grpc.NewContextWithServerTransportStream(r.Context(), stream), request)
			stream.copyTo(buffer.Header())
			err = writeResult(buffer, response, err)
		})
		if !isHandlerResponse {
			response, err = sent.decodeResult(info.FullMethod)
		}
		sendMetadata(ctx, sent.header, err != nil)
		return response, err
	}
}

// newHTTPRequest returns a call's HTTP form, with an empty body.
func newHTTPRequest(ctx context.Context, fullMethod string) *http.Request {
	md, _ := metadata.FromIncomingContext(ctx)
	header := make(http.Header, len(md))
	for name, values := range md {
		header[http.CanonicalHeaderKey(name)] = values
	}
	header.Set("Content-Type", protobufMediaType)
	return (&http.Request{Method: http.MethodPost, URL: &url.URL{Path: fullMethod}, Header: header, Body: http.NoBody}).WithContext(ctx)
}

func setBody(r *http.Request, request any) error {
	message, err := convertMessage(request)
	if err != nil {
		return err
	}
	body, err := canonical.Marshal(message)
	r.Body, r.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
	return err
}

// convertMessage accepts the same types as the default codec of grpc-go.
func convertMessage(value any) (proto.Message, error) {
	switch value := value.(type) {
	case proto.Message:
		return value, nil
	case protoadapt.MessageV1:
		return protoadapt.MessageV2Of(value), nil
	}
	return nil, fmt.Errorf("%T is not a protobuf message", value)
}

// cloneMessage returns a deep copy of value, which convertMessage must accept.
func cloneMessage(value any) any {
	if message, ok := value.(proto.Message); ok {
		return proto.Clone(message)
	}
	return protoadapt.MessageV1Of(proto.Clone(protoadapt.MessageV2Of(value.(protoadapt.MessageV1))))
}
