package dedupegrpc

import (
	"cmp"
	"encoding/json"
	"net/http"
	"strconv"
	"strings"

	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/known/emptypb"
)

// A result is stored as an HTTP response with status 200, so this encoding must never change.
// Its body is the response message or, if the code is not OK, a google.rpc.Status.
const (
	statusHeader      = "Grpc-Status"
	messageTypeHeader = "Grpc-Message-Type"
)

const protobufMediaType = "application/proto"

// codeByHTTPStatus maps the statuses of the middleware's own errors. Any other is FailedPrecondition.
var codeByHTTPStatus = map[int]codes.Code{
	http.StatusBadRequest:            codes.InvalidArgument,
	http.StatusForbidden:             codes.Unauthenticated,
	http.StatusConflict:              codes.Aborted,
	http.StatusRequestEntityTooLarge: codes.ResourceExhausted,
	http.StatusInternalServerError:   codes.Internal,
	http.StatusServiceUnavailable:    codes.Unavailable,
}

// writeResult writes what a handler returned to w. It returns handlerErr, or an error if response cannot be encoded.
func writeResult(w http.ResponseWriter, response any, handlerErr error) error {
	if handlerErr == nil {
		err := writeMessage(w, codes.OK, response)
		if err == nil {
			return nil
		}
		handlerErr = status.Errorf(codes.Internal, "dedupegrpc: encode the response: %v", err)
	}
	s := status.Convert(handlerErr)
	if s.Code() == codes.OK || writeMessage(w, s.Code(), s.Proto()) != nil {
		w.WriteHeader(http.StatusInternalServerError) // rolls back, so nothing needs to be stored
	}
	return handlerErr
}

func writeMessage(w http.ResponseWriter, code codes.Code, value any) error {
	message, err := convertMessage(value)
	if err != nil {
		return err
	}
	body, err := proto.Marshal(message)
	if err != nil {
		return err
	}
	w.Header().Set(statusHeader, strconv.Itoa(int(code)))
	w.Header().Set(messageTypeHeader, string(proto.MessageName(message)))
	_, _ = w.Write(body) // the middleware reports a body that is over its limit
	return nil
}

// An httpResponse records the response that the middleware sends.
type httpResponse struct {
	status int
	header http.Header
	body   []byte
}

func (r *httpResponse) Header() http.Header    { return r.header }
func (r *httpResponse) WriteHeader(status int) { r.status = status }

func (r *httpResponse) Write(p []byte) (int, error) {
	r.body = append(r.body, p...)
	return len(p), nil
}

// decodeResult converts a stored response, or an error of the middleware, to the results of a handler.
func (r *httpResponse) decodeResult(fullMethod string) (proto.Message, error) {
	if r.status/100 != 2 {
		text := http.StatusText(r.status)
		var problem struct{ Title, Detail string }
		if json.Unmarshal(r.body, &problem) == nil && problem.Title != "" {
			text = problem.Title + ": " + problem.Detail
		}
		return nil, status.Error(cmp.Or(codeByHTTPStatus[r.status], codes.FailedPrecondition), text)
	}

	typeName := protoreflect.FullName(r.header.Get(messageTypeHeader))
	if typeName == "" { // the response is from Tx.Respond
		typeName = findOutputName(fullMethod)
	}
	// An Empty keeps the fields of an unregistered type as unknown fields, and so has the same encoding.
	var message proto.Message = new(emptypb.Empty)
	if messageType, err := protoregistry.GlobalTypes.FindMessageByName(typeName); err == nil {
		message = messageType.New().Interface()
	}
	if err := proto.Unmarshal(r.body, message); err != nil {
		return nil, status.Errorf(codes.Internal, "dedupegrpc: the call was applied or rejected, but its stored response cannot be decoded: %v", err)
	}
	if rejection, ok := message.(*spb.Status); ok && cmp.Or(r.header.Get(statusHeader), "0") != "0" {
		return nil, status.ErrorProto(rejection)
	}
	return message, nil
}

// findOutputName returns the name of the response type of fullMethod, or "" if the method is not registered.
func findOutputName(fullMethod string) protoreflect.FullName {
	name := strings.ReplaceAll(strings.TrimPrefix(fullMethod, "/"), "/", ".")
	descriptor, _ := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(name))
	if method, ok := descriptor.(protoreflect.MethodDescriptor); ok {
		return method.Output().FullName()
	}
	return ""
}
