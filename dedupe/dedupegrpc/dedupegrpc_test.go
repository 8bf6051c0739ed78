package dedupegrpc_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/dedupegrpc"
	"github.com/idemhttp/idem/dedupe/internal/adaptertest"
)

var errSoldOut = errors.New("sold out")

func createOrder(context.Context) (*wrapperspb.StringValue, error) {
	return wrapperspb.String("created"), nil
}

func newFailure(err error) behavior {
	return func(context.Context) (*wrapperspb.StringValue, error) { return nil, err }
}

// withMetadata sets a header and a trailer before it calls respond.
func withMetadata(respond behavior) behavior {
	return func(ctx context.Context) (*wrapperspb.StringValue, error) {
		method, _ := grpc.Method(ctx)
		err := errors.Join(
			grpc.SetHeader(ctx, metadata.Pairs("order", "1", "order", "2", "raw-bin", "\x00", "method", method, "retry-after", "7")),
			grpc.SendHeader(ctx, metadata.Pairs("sent", "")),
			grpc.SetTrailer(ctx, metadata.Pairs("order", "3", "sum-bin", "\xff\n", "grpc-status", "0")))
		if err != nil {
			return nil, err
		}
		return respond(ctx)
	}
}

func withRefusal(mark func(context.Context), respond behavior) behavior {
	return func(ctx context.Context) (*wrapperspb.StringValue, error) {
		mark(ctx)
		return respond(ctx)
	}
}

// convertErrors is an outer interceptor that depends on the types of a handler's results.
func convertErrors(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	response, err := handler(ctx, request)
	if errors.Is(err, errSoldOut) {
		return nil, status.Error(codes.OutOfRange, "converted")
	}
	if err != nil {
		return nil, err
	}
	return response.(*wrapperspb.StringValue), nil
}

func TestResultIsTheSameAsWithoutDedupe(t *testing.T) {
	detailed, err := status.New(codes.FailedPrecondition, "declined").WithDetails(wrapperspb.String("detail"))
	require.NoError(t, err)
	decline := withMetadata(newFailure(detailed.Err()))

	adaptertest.ForEachStore(t, func(t *testing.T, store adaptertest.Store) {
		for name, c := range map[string]struct {
			respond       behavior
			expectedState dedupe.State
			effectCount   int
		}{
			"success":            {createOrder, dedupe.Applied, 1},
			"metadata":           {withMetadata(createOrder), dedupe.Applied, 1},
			"empty response":     {newFailure(nil), dedupe.Applied, 1},
			"status":             {decline, dedupe.Unused, 0},
			"plain error":        {newFailure(context.DeadlineExceeded), dedupe.Unused, 0},
			"converted error":    {newFailure(errSoldOut), dedupe.Unused, 0},
			"panic":              {func(context.Context) (*wrapperspb.StringValue, error) { panic("boom") }, dedupe.Unused, 0},
			"stored refusal":     {withRefusal(dedupe.StoreRefusal, decline), dedupe.Refused, 0},
			"committed refusal":  {withRefusal(dedupe.CommitRefusal, decline), dedupe.Refused, 1},
			"ineligible refusal": {withRefusal(dedupe.CommitRefusal, newFailure(status.Error(codes.Unavailable, "down"))), dedupe.Unused, 0},
		} {
			expected := startServer(t, c.respond, convertErrors).create(name)
			deduplicated := startServer(t, c.respond, convertErrors, dedupegrpc.UnaryServerInterceptor(store.Store, getAccountID))
			assert.Equal(t, expected, deduplicated.create(name), name)
			expected.isReplayed = c.expectedState != dedupe.Unused
			assert.Equal(t, expected, deduplicated.create(name), "retry of %s", name)
			assert.Equal(t, c.effectCount, store.DeleteEffects(), name)
			stored, err := store.Lookup(t.Context(), "alice", name)
			require.NoError(t, err)
			assert.Equal(t, c.expectedState, stored.State, name)
		}
	})
}

func TestRequestsAreComparedByContent(t *testing.T) {
	adaptertest.ForEachStore(t, func(t *testing.T, store adaptertest.Store) {
		c := startServer(t, createOrder, dedupegrpc.UnaryServerInterceptor(store.Store, getAccountID))
		request := &structpb.Struct{Fields: map[string]*structpb.Value{}}
		for i := range 50 {
			request.Fields[strconv.Itoa(i)] = structpb.NewNumberValue(float64(i))
		}
		send := func(method, caller string) result {
			return c.call(method, request, "caller", caller, "idempotency-key", "k")
		}
		for attempt := range 10 { // the client encodes the map in a new order each time
			r := send(createMethod, "alice")
			assert.Equal(t, "created", r.text)
			assert.Equal(t, attempt > 0, r.isReplayed)
		}
		assert.False(t, send(createMethod, "bob").isReplayed)
		assert.Equal(t, codes.FailedPrecondition, send(cancelMethod, "alice").code)
		request.Fields["7"] = structpb.NewNumberValue(8)
		assert.Equal(t, codes.FailedPrecondition, send(createMethod, "alice").code)
		assert.Equal(t, 2, store.DeleteEffects())
	})
}

func TestOwnErrorsHaveTheirCodes(t *testing.T) {
	adaptertest.ForEachStore(t, func(t *testing.T, store adaptertest.Store) {
		start := func(respond behavior, opts ...dedupe.MiddlewareOption) client {
			return startServer(t, withMetadata(respond), dedupegrpc.UnaryServerInterceptor(store.Store, getAccountID, opts...))
		}
		assertError := func(r result, expectedCode codes.Code, expectedText string) {
			t.Helper()
			assert.Equal(t, expectedCode, r.code)
			assert.Contains(t, r.text, expectedText)
		}
		c := start(createOrder, dedupe.WithMaxRequestBytes(100))
		assertError(c.call(createMethod, nil, "idempotency-key", "k"), codes.Unauthenticated, "not identified")
		assertError(c.call(cancelMethod, nil, "caller", "alice"), codes.InvalidArgument, "missing")
		assertError(c.create(strings.Repeat("k", 256)), codes.InvalidArgument, "256 bytes")
		large := &structpb.Struct{Fields: map[string]*structpb.Value{strings.Repeat("x", 100): structpb.NewNullValue()}}
		assertError(c.call(createMethod, large, "caller", "alice", "idempotency-key", "k"), codes.ResourceExhausted, "100 bytes")
		_, err := store.Settle(t.Context(), "alice", "settled")
		require.NoError(t, err)
		assertError(c.create("settled"), codes.FailedPrecondition, "void")

		assertError(start(createOrder, dedupe.WithMaxResponseBytes(1)).create("k"), codes.Internal, "too large")
		assertError(start(func(context.Context) (*wrapperspb.StringValue, error) { return wrapperspb.String("\xff"), nil }).create("k"), codes.Internal, "UTF-8")
		rolledBack := start(func(ctx context.Context) (*wrapperspb.StringValue, error) {
			adaptertest.FailStatement(ctx)
			return createOrder(ctx)
		}).create("k")
		assertError(rolledBack, codes.Internal, "rolled back")
		assert.Empty(t, rolledBack.header, "the metadata of a discarded response is not sent")

		timedOut := start(func(ctx context.Context) (*wrapperspb.StringValue, error) {
			<-ctx.Done()
			return createOrder(ctx)
		}, dedupe.WithRouteTimeout(50*time.Millisecond)).create("k")
		assertError(timedOut, codes.Unavailable, "same key")
		assert.Equal(t, []string{"1000"}, timedOut.trailer["grpc-retry-pushback-ms"])
		assert.Zero(t, store.DeleteEffects())
	})
}

func TestClientRetryPolicyApplies(t *testing.T) {
	const serviceConfig = `{"methodConfig": [{"name": [{"service": "shop.Orders"}], "retryPolicy": {"maxAttempts": 2,
		"initialBackoff": "0.001s", "maxBackoff": "0.001s", "backoffMultiplier": 1, "retryableStatusCodes": ["ABORTED", "UNAVAILABLE"]}}]}`
	store := adaptertest.OpenSQLiteStore(t)
	var runCount atomic.Int64
	server := startServer(t, func(ctx context.Context) (*wrapperspb.StringValue, error) {
		if runCount.Add(1) == 1 {
			return nil, status.Error(codes.Unavailable, "down")
		}
		return createOrder(ctx)
	}, dedupegrpc.UnaryServerInterceptor(store.Store, getAccountID))

	assert.Equal(t, "created", dial(t, server.Target(), grpc.WithDefaultServiceConfig(serviceConfig)).create("k").text)
	assert.Equal(t, 1, store.DeleteEffects())
}

func TestAwaitedResponse(t *testing.T) {
	store := adaptertest.OpenSQLiteStore(t)
	store.HandleAnswers("charged", func(ctx context.Context, tx *dedupe.Tx, _ dedupe.Call, _ dedupe.Answer) error {
		body, err := proto.Marshal(wrapperspb.String("charged"))
		return errors.Join(err, tx.Respond(ctx, dedupe.Answer{Status: http.StatusOK, Body: body}))
	})
	provider := adaptertest.StartServer(t, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	go store.Relay(t.Context(), provider.Client(), time.Hour) //nolint:errcheck // it returns when the test ends
	c := startServer(t, func(ctx context.Context) (*wrapperspb.StringValue, error) {
		_, err := dedupe.TxFrom(ctx).Await(ctx, dedupe.Call{URL: provider.URL, OnAnswer: "charged"})
		return nil, err
	}, convertErrors, dedupegrpc.UnaryServerInterceptor(store.Store, getAccountID))

	assert.Equal(t, "charged", c.create("k").text)
	assert.Equal(t, "charged", c.create("k").text)
	assert.Equal(t, 1, store.DeleteEffects())
}

func TestPassThrough(t *testing.T) {
	store := adaptertest.OpenSQLiteStore(t)
	isSkipped := func(r *http.Request) bool { return r.URL.Path == cancelMethod }
	c := startServer(t, createOrder, dedupegrpc.UnaryServerInterceptor(store.Store, getAccountID, dedupe.WithSkip(isSkipped), dedupe.WithKeyHeader("request-id")))

	assert.Equal(t, "created", c.call(getMethod, nil).text)
	assert.Equal(t, "created", c.call(cancelMethod, nil).text)
	assert.Equal(t, codes.Unimplemented, c.call("/shop.Orders/Unknown", nil).code)
	healthClient := grpc_health_v1.NewHealthClient(c)
	_, err := healthClient.Check(t.Context(), nil)
	require.NoError(t, err)
	stream, err := healthClient.Watch(t.Context(), nil)
	require.NoError(t, err)
	_, err = stream.Recv()
	require.NoError(t, err)
	assert.Zero(t, store.DeleteEffects())

	assert.Contains(t, c.create("k").text, "Request-Id is missing")
	assert.Equal(t, "created", c.call(createMethod, nil, "caller", "alice", "request-id", "k").text)
	assert.Equal(t, 1, store.DeleteEffects())
}

func TestConcurrentDuplicates(t *testing.T) {
	adaptertest.ForEachStore(t, func(t *testing.T, store adaptertest.Store) {
		store.AssertConcurrentDuplicates(func(onRequest func()) func() string {
			c := startServer(t, func(ctx context.Context) (*wrapperspb.StringValue, error) {
				onRequest()
				return createOrder(ctx)
			}, dedupegrpc.UnaryServerInterceptor(store.Store, getAccountID))
			return func() string {
				switch r := c.create("k"); {
				case r.isReplayed:
					return "replay"
				case r.code == codes.OK:
					return "ok"
				case r.code == codes.Aborted:
					return "conflict"
				default:
					return r.text
				}
			}
		})
	})
}

func TestRerunGetsTheOriginalRequest(t *testing.T) {
	store := adaptertest.OpenPostgresStore(t)
	var runCount atomic.Int64
	addFee := func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		fields := request.(*structpb.Struct).GetFields()
		fields["amount"] = structpb.NewNumberValue(fields["amount"].GetNumberValue() + 1)
		if err := grpc.SetHeader(ctx, metadata.Pairs("amount", fmt.Sprint(fields["amount"].GetNumberValue()))); err != nil {
			return nil, err
		}
		return handler(ctx, request)
	}
	c := startServer(t, func(ctx context.Context) (*wrapperspb.StringValue, error) {
		if runCount.Add(1) < 3 {
			return nil, adaptertest.FailSerialization(ctx)
		}
		return createOrder(ctx)
	}, dedupegrpc.UnaryServerInterceptor(store.Store, getAccountID, dedupe.WithReruns()), addFee)

	request := &structpb.Struct{Fields: map[string]*structpb.Value{"amount": structpb.NewNumberValue(100)}}
	r := c.call(createMethod, request, "caller", "alice", "idempotency-key", "k")
	assert.Equal(t, "created", r.text)
	assert.Equal(t, []string{"101"}, r.header["amount"])
	assert.Equal(t, 1, store.DeleteEffects())
}

func TestMessageOfAnotherCodecIsRejected(t *testing.T) {
	intercept := dedupegrpc.UnaryServerInterceptor(adaptertest.OpenSQLiteStore(t).Store, getAccountID)
	_, err := intercept(t.Context(), "text", &grpc.UnaryServerInfo{FullMethod: createMethod}, nil)
	assert.ErrorContains(t, err, "string is not a protobuf message")
}

func BenchmarkInterceptor(b *testing.B) {
	request := &structpb.Struct{Fields: map[string]*structpb.Value{"item": structpb.NewStringValue("tea")}}
	handler := func(ctx context.Context, _ any) (any, error) {
		adaptertest.WriteEffect(ctx)
		return createOrder(ctx)
	}
	adaptertest.BenchmarkBesidePlain(b, func(store adaptertest.Store) func(string) {
		intercept := dedupegrpc.UnaryServerInterceptor(store.Store, func(context.Context) string { return "alice" })
		return func(key string) {
			ctx := metadata.NewIncomingContext(context.Background(), metadata.Pairs("idempotency-key", key))
			if _, err := intercept(ctx, request, &grpc.UnaryServerInfo{FullMethod: createMethod}, handler); err != nil {
				b.Error(err)
			}
		}
	})
}
