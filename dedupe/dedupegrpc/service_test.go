package dedupegrpc_test

import (
	"context"
	"net"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/idemhttp/idem/dedupe/internal/adaptertest"
)

const (
	createMethod = "/shop.Orders/Create"
	cancelMethod = "/shop.Orders/Cancel"
	getMethod    = "/shop.Orders/Get"
)

const serviceDescriptor = `name: "shop.proto" package: "shop" dependency: ["google/protobuf/struct.proto", "google/protobuf/wrappers.proto"]
	service {
		name: "Orders"
		method { name: "Create" input_type: ".google.protobuf.Struct" output_type: ".google.protobuf.StringValue" }
		method { name: "Cancel" input_type: ".google.protobuf.Struct" output_type: ".google.protobuf.StringValue" options { idempotency_level: IDEMPOTENT } }
		method { name: "Get" input_type: ".google.protobuf.Struct" output_type: ".google.protobuf.StringValue" options { idempotency_level: NO_SIDE_EFFECTS } }
	}`

func TestMain(m *testing.M) {
	var file descriptorpb.FileDescriptorProto
	if err := prototext.Unmarshal([]byte(serviceDescriptor), &file); err != nil {
		panic(err)
	}
	descriptor, err := protodesc.NewFile(&file, protoregistry.GlobalFiles)
	if err == nil {
		err = protoregistry.GlobalFiles.RegisterFile(descriptor)
	}
	if err != nil {
		panic(err)
	}
	adaptertest.Main(m)
}

type accountKey struct{}

func authenticate(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	if callers := metadata.ValueFromIncomingContext(ctx, "caller"); len(callers) > 0 {
		ctx = context.WithValue(ctx, accountKey{}, callers[0])
	}
	return handler(ctx, request)
}

func getAccountID(ctx context.Context) string {
	id, _ := ctx.Value(accountKey{}).(string)
	return id
}

func recoverPanic(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (response any, err error) {
	defer func() {
		if value := recover(); value != nil {
			err = status.Errorf(codes.Internal, "panic: %v", value)
		}
	}()
	return handler(ctx, request)
}

// A behavior is what a method does after it has written its effect.
type behavior func(context.Context) (*wrapperspb.StringValue, error)

type client struct {
	*grpc.ClientConn
	t *testing.T
}

// startServer serves every method of shop.Orders with respond, behind interceptors.
func startServer(t *testing.T, respond behavior, interceptors ...grpc.UnaryServerInterceptor) client {
	service := grpc.ServiceDesc{ServiceName: "shop.Orders"}
	for _, name := range []string{"Create", "Cancel", "Get"} {
		service.Methods = append(service.Methods, grpc.MethodDesc{
			MethodName: name,
			Handler: func(_ any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (any, error) {
				request := new(structpb.Struct)
				if err := decode(request); err != nil {
					return nil, err
				}
				return intercept(ctx, request, &grpc.UnaryServerInfo{FullMethod: "/shop.Orders/" + name}, func(ctx context.Context, _ any) (any, error) {
					adaptertest.WriteEffect(ctx)
					return respond(ctx)
				})
			},
		})
	}
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(recoverPanic, authenticate), grpc.ChainUnaryInterceptor(interceptors...))
	server.RegisterService(&service, nil)
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	go server.Serve(listener) //nolint:errcheck // it returns when the test stops it
	t.Cleanup(server.Stop)
	return dial(t, "passthrough:///"+listener.Addr().String())
}

func dial(t *testing.T, target string, opts ...grpc.DialOption) client {
	conn, err := grpc.NewClient(target, append(opts, grpc.WithNoProxy(), grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return client{conn, t}
}

// A result is what a client sees of a call. Its metadata omits the entries that dedupe adds.
type result struct {
	code            codes.Code
	text            string // the response, or the status with its details
	header, trailer metadata.MD
	isReplayed      bool
}

// create calls Create as alice.
func (c client) create(key string) result {
	return c.call(createMethod, new(structpb.Struct), "caller", "alice", "idempotency-key", key)
}

func (c client) call(method string, request *structpb.Struct, metadataPairs ...string) (r result) {
	var response wrapperspb.StringValue
	err := c.Invoke(metadata.AppendToOutgoingContext(c.t.Context(), metadataPairs...), method, request, &response, grpc.Header(&r.header), grpc.Trailer(&r.trailer))
	r.code, r.text = status.Code(err), response.GetValue()
	if err != nil {
		r.text = status.Convert(err).Proto().String()
	}
	for _, md := range []metadata.MD{r.header, r.trailer} {
		r.isReplayed = r.isReplayed || len(md["idempotent-replayed"]) > 0
		for _, name := range []string{"idempotent-replayed", "idempotency-retention", "grpc-status-details-bin"} {
			delete(md, name)
		}
	}
	return r
}
