package recipes

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/dedupegrpc/protorpc"
	"github.com/idemhttp/idem/dedupe/pgtest"
	"github.com/idemhttp/idem/dedupe/postgres"
	"github.com/idemhttp/idem/dedupe/sqlite"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

var (
	unaryInsertSpec  = connect.Spec{Procedure: "/rows.Rows/Insert", StreamType: connect.StreamTypeUnary}
	streamInsertSpec = connect.Spec{Procedure: "/rows.Rows/InsertStream", StreamType: connect.StreamTypeClient}
	putRowSpec       = connect.Spec{Procedure: "/rows.Rows/Put", StreamType: connect.StreamTypeUnary}
	getRowSpec       = connect.Spec{Procedure: "/rows.Rows/Get", StreamType: connect.StreamTypeUnary}
	watchRowsSpec    = connect.Spec{Procedure: "/rows.Rows/Watch", StreamType: connect.StreamTypeServer}
)

// init registers the service, as generated code does.
func init() {
	var file descriptorpb.FileDescriptorProto
	err := prototext.Unmarshal([]byte(`name: "rows.proto" package: "rows" dependency: ["google/protobuf/struct.proto", "google/protobuf/wrappers.proto"]
		service {
			name: "Rows"
			method { name: "Insert" input_type: ".google.protobuf.StringValue" output_type: ".google.protobuf.StringValue" }
			method { name: "InsertStream" input_type: ".google.protobuf.StringValue" output_type: ".google.protobuf.StringValue" client_streaming: true }
			method { name: "Put" input_type: ".google.protobuf.Struct" output_type: ".google.protobuf.StringValue" }
			method { name: "Get" input_type: ".google.protobuf.Struct" output_type: ".google.protobuf.StringValue" options { idempotency_level: NO_SIDE_EFFECTS } }
			method { name: "Watch" input_type: ".google.protobuf.Struct" output_type: ".google.protobuf.StringValue" server_streaming: true }
		}`), &file)
	if err != nil {
		panic(err)
	}
	descriptor, err := protodesc.NewFile(&file, protoregistry.GlobalFiles)
	if err == nil {
		err = protoregistry.GlobalFiles.RegisterFile(descriptor)
	}
	if err != nil {
		panic(err)
	}
}

// insertRow inserts the request's idempotency key as a row. The request message selects the rest of
// its behavior: an error code, or 0 for success, followed by any of "header", "message" and
// "commit".
func insertRow(ctx context.Context, _ connect.Spec, stream connect.ServerStream) error {
	var request wrapperspb.StringValue
	if err := stream.Receive(&request); err != nil {
		return err
	}
	call, _ := connect.CallInfoForServerContext(ctx)
	if _, err := dedupe.TxFrom(ctx).ExecContext(ctx, `INSERT INTO effects VALUES ($1)`, call.RequestHeader().Get("Idempotency-Key")); err != nil {
		return err
	}
	var code connect.Code
	if _, err := fmt.Sscanf(request.GetValue(), "%d", &code); err != nil {
		return err
	}
	if strings.Contains(request.GetValue(), "header") {
		call.ResponseHeader().Set("Request-Id", "1")
	}
	if strings.Contains(request.GetValue(), "commit") {
		dedupe.CommitRefusal(ctx)
	}
	if code == 0 || strings.Contains(request.GetValue(), "message") {
		if err := stream.Send(wrapperspb.String("inserted")); err != nil || code == 0 {
			return err
		}
	}
	return connect.NewError(code, "after the insert")
}

func callRows(ctx context.Context, client *connect.Client, spec connect.Spec, key string, request proto.Message) (replayed bool, err error) {
	ctx, call := connect.NewClientContext(ctx)
	if key != "" {
		call.RequestHeader().Set("Idempotency-Key", key)
	}
	stream, err := client.CallClientStream(ctx, spec)
	if err != nil {
		return false, err
	}
	defer stream.Close()
	// Send returns io.EOF if the server has already responded.
	if err := errors.Join(stream.Send(request), stream.CloseSend()); err != nil && !errors.Is(err, io.EOF) {
		return false, err
	}
	for err == nil {
		err = stream.Receive(new(wrapperspb.StringValue))
	}
	if _, isRPCError := errors.AsType[*connect.Error](err); !isRPCError && errors.Is(err, io.EOF) {
		err = nil
	}
	return call.ResponseHeader().Get("Idempotent-Replayed")+call.ResponseTrailer().Get("Idempotent-Replayed") != "", err
}

func forEachStore(t *testing.T, test func(*testing.T, *dedupe.Store)) {
	t.Parallel()
	for name, createDatabase := range map[string]func(*testing.T) dedupe.Database{
		"sqlite":   func(t *testing.T) dedupe.Database { return sqlite.File(filepath.Join(t.TempDir(), "test.db")) },
		"postgres": func(t *testing.T) dedupe.Database { return postgres.URL(pgtest.URL(t)) },
	} {
		t.Run(name, func(t *testing.T) {
			store, err := dedupe.Open(t.Context(), createDatabase(t))
			require.NoError(t, err)
			t.Cleanup(func() { assert.NoError(t, store.Close()) })
			_, err = store.DB().Exec(`CREATE TABLE effects (name TEXT)`)
			require.NoError(t, err)
			test(t, store)
		})
	}
}

func startConnectServer(t *testing.T, store *dedupe.Store, methods ...connect.Method) *httptest.Server {
	accountID := func(*http.Request) string { return "alice" }
	rpc, mux := connect.NewServer(), http.NewServeMux()
	rpc.Register(methods...)
	connecthttp.Mount(mux, rpc, connecthttp.WithCompressMinBytes(0))
	handler := store.Middleware(accountID, dedupe.WithFingerprint(protorpc.Fingerprint), dedupe.WithSkip(protorpc.IsSkipped))(mux)
	server := httptest.NewUnstartedServer(handler)
	server.EnableHTTP2, server.Config.ErrorLog = true, log.New(io.Discard, "", 0)
	server.StartTLS()
	t.Cleanup(server.Close)
	return server
}

func TestConnectErrorRollsBackUnderDedupe(t *testing.T) { forEachStore(t, testConnectErrorRollsBack) }

func testConnectErrorRollsBack(t *testing.T, store *dedupe.Store) {
	server := startConnectServer(t, store, connect.Method{Spec: unaryInsertSpec, Handler: insertRow}, connect.Method{Spec: streamInsertSpec, Handler: insertRow})

	for protocol, options := range map[string][]connecthttp.Option{
		"Connect":               nil,
		"Connect uncompressed":  {connecthttp.WithCompressors()},
		"gRPC":                  {connecthttp.WithGRPC()},
		"gRPC-Web":              {connecthttp.WithGRPCWeb()},
		"gRPC-Web uncompressed": {connecthttp.WithGRPCWeb(), connecthttp.WithCompressors()},
	} {
		client := connect.NewClient(connecthttp.NewTransport(server.Client(), server.URL, options...))
		for _, spec := range []connect.Spec{unaryInsertSpec, streamInsertSpec} {
			assertCall := func(code connect.Code, behavior string, expectedState dedupe.State) {
				message := fmt.Sprintf("%d %s", code, behavior)
				key := strings.TrimSpace(protocol + " " + spec.Procedure + " " + message)
				commits := expectedState != dedupe.Unused
				for attempt := range 2 {
					replayed, err := callRows(t.Context(), client, spec, key, wrapperspb.String(message))
					if code == 0 {
						require.NoError(t, err, key)
					} else {
						require.ErrorContains(t, err, "after the insert", key)
						assert.Equal(t, code, connect.CodeOf(err), key)
					}
					assert.Equal(t, commits && attempt == 1, replayed, key)
				}
				var rowCount int
				require.NoError(t, store.ReadDB().QueryRow(`SELECT COUNT(*) FROM effects WHERE name = $1`, key).Scan(&rowCount))
				assert.Equal(t, map[bool]int{true: 1}[commits], rowCount, key)
				result, err := store.Lookup(t.Context(), "alice", key)
				require.NoError(t, err)
				assert.Equal(t, expectedState, result.State, key)
			}
			for _, behavior := range []string{"", "header"} {
				assertCall(0, behavior, dedupe.Applied)
				assertCall(connect.CodeNotFound, behavior, dedupe.Unused)
				assertCall(connect.CodeUnavailable, behavior, dedupe.Unused)
			}
			if spec.StreamType == connect.StreamTypeClient {
				assertCall(connect.CodeAborted, "message", dedupe.Unused)
			}
			assertCall(connect.CodeFailedPrecondition, "header commit", dedupe.Refused)
			assertCall(connect.CodeInternal, "header commit", dedupe.Unused)
		}
	}
}

func TestConnectRecipeUnderDedupe(t *testing.T) {
	forEachStore(t, func(t *testing.T, store *dedupe.Store) {
		for protocol, options := range map[string][]connecthttp.Option{"Connect": nil, "gRPC": {connecthttp.WithGRPC()}, "gRPC-Web": {connecthttp.WithGRPCWeb()}} {
			t.Run(protocol, func(t *testing.T) { testConnectRecipe(t, store, protocol, options) })
		}
	})
}

func testConnectRecipe(t *testing.T, store *dedupe.Store, key string, options []connecthttp.Option) {
	started, released := make(chan struct{}), make(chan struct{})
	var runCount atomic.Int64
	respond := func(_ context.Context, _ connect.Spec, stream connect.ServerStream) error {
		return errors.Join(stream.Receive(new(structpb.Struct)), stream.Send(wrapperspb.String("row")))
	}
	put := func(ctx context.Context, spec connect.Spec, stream connect.ServerStream) error {
		if _, err := dedupe.TxFrom(ctx).ExecContext(ctx, `INSERT INTO effects VALUES ($1)`, key); err != nil {
			return err
		}
		switch runCount.Add(1) {
		case 1:
			panic("boom")
		case 2:
			close(started)
			<-released
		}
		return respond(ctx, spec, stream)
	}
	server := startConnectServer(t, store, connect.Method{Spec: putRowSpec, Handler: put},
		connect.Method{Spec: getRowSpec, Handler: respond}, connect.Method{Spec: watchRowsSpec, Handler: respond})
	client := connect.NewClient(connecthttp.NewTransport(server.Client(), server.URL, options...))
	row := &structpb.Struct{Fields: map[string]*structpb.Value{}}
	for i := range 50 {
		row.Fields[strconv.Itoa(i)] = structpb.NewNumberValue(float64(i))
	}
	call := func(spec connect.Spec, key string) error {
		_, err := callRows(t.Context(), client, spec, key, row)
		return err
	}

	require.NoError(t, call(getRowSpec, ""))
	require.NoError(t, call(watchRowsSpec, ""))
	require.ErrorContains(t, call(putRowSpec, ""), "400")
	require.Error(t, call(putRowSpec, key), "the handler panics")

	firstErr := make(chan error)
	go func() { firstErr <- call(putRowSpec, key) }()
	<-started
	duplicateErr := call(putRowSpec, key)
	close(released)
	require.ErrorContains(t, duplicateErr, "409")
	assert.Equal(t, connect.CodeUnknown, connect.CodeOf(duplicateErr))
	require.NoError(t, <-firstErr)

	for range 5 { // the client encodes the map in a new order each time
		replayed, err := callRows(t.Context(), client, putRowSpec, key, row)
		require.NoError(t, err)
		assert.True(t, replayed)
	}
	delete(row.Fields, "7")
	require.ErrorContains(t, call(putRowSpec, key), "422")
	var rowCount int
	require.NoError(t, store.ReadDB().QueryRow(`SELECT COUNT(*) FROM effects WHERE name = $1`, key).Scan(&rowCount))
	assert.Equal(t, 1, rowCount)
}
