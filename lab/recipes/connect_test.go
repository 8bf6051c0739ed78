package recipes

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"
	"time"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

// applyIdempotencyLevel maps a method's idempotency_level to an idem option.
func applyIdempotencyLevel(next connect.ClientFunc) connect.ClientFunc {
	return func(ctx context.Context, spec connect.Spec) (connect.ClientStream, error) {
		switch spec.IdempotencyLevel {
		case connect.IdempotencyNoSideEffects:
			return next(idem.NewContext(ctx, idem.WithReadOnly()), spec)
		case connect.IdempotencyIdempotent:
			return next(idem.NewContext(ctx, idem.WithSafeToRepeat()), spec)
		}
		return next(ctx, spec)
	}
}

// A responseRecorder stores the last response and error for idem.Inspect, because connect-go does
// not expose them.
type responseRecorder struct {
	client *http.Client
	resp   *http.Response
	err    error
}

func (r *responseRecorder) Do(req *http.Request) (*http.Response, error) {
	r.resp, r.err = r.client.Do(req)
	return r.resp, r.err
}

func (r *responseRecorder) inspect() idem.Report { return idem.Inspect(r.resp, r.err) }

type rpcProtocol struct {
	name    string
	options []connecthttp.Option
	http2   bool

	// The expected outcomes of successful calls. Some protocols send the RPC status in the body.
	unaryOutcome, streamOutcome idem.Outcome
}

var (
	connectHTTP1 = rpcProtocol{"Connect on HTTP1", nil, false, idem.Applied, idem.Unknown}
	connectHTTP2 = rpcProtocol{"Connect on HTTP2", nil, true, idem.Applied, idem.Unknown}
	grpc         = rpcProtocol{"gRPC", []connecthttp.Option{connecthttp.WithGRPC()}, true, idem.Applied, idem.Applied}
	grpcWeb      = rpcProtocol{"gRPC-Web", []connecthttp.Option{connecthttp.WithGRPCWeb()}, true, idem.Unknown, idem.Unknown}
	rpcProtocols = []rpcProtocol{connectHTTP1, connectHTTP2, grpc, grpcWeb}
)

func runForEachProtocol(t *testing.T, protocols []rpcProtocol, test func(*testing.T, rpcProtocol)) {
	for _, p := range protocols {
		t.Run(p.name, func(t *testing.T) {
			t.Parallel()
			test(t, p)
		})
	}
}

func (p rpcProtocol) newClient(b *bankServer, keyed bool, opts ...idem.Option) (*connect.Client, *responseRecorder) {
	contract := idem.NoKeys()
	if keyed {
		contract = idem.KeysHonoredBy(b.url)
	}
	recorder := &responseRecorder{client: idem.NewClient(contract, append(opts, idem.WithBase(b.base))...)}
	return connect.NewClient(connecthttp.NewTransport(recorder, b.url, p.options...), applyIdempotencyLevel), recorder
}

func newOrder() *text { return wrapperspb.String("order-1") }

func callUnary(ctx context.Context, client *connect.Client, spec connect.Spec) (string, error) {
	var response text
	err := client.CallUnary(ctx, spec, newOrder(), &response)
	return response.GetValue(), err
}

func TestConnectRerunOfNamedOperationIsDeduplicated(t *testing.T) {
	b := startBankServer(t, true, idemtest.Script(idemtest.LoseReply()))
	baseURL, opts := b.url, []idem.Option{idem.WithBase(b.base), idem.WithMaxAttempts(1)}
	httpClient := idem.NewClient(idem.KeysHonoredBy(baseURL), opts...)
	client := connect.NewClient(connecthttp.NewTransport(httpClient, baseURL), applyIdempotencyLevel)
	pay := func() error {
		_, err := callUnary(idem.NewContext(t.Context(), idem.WithOperation("pay", "order-1")), client, paySpec)
		return err
	}

	assert.Equal(t, idem.Report{Key: payKey[0], Attempts: 1, Outcome: idem.Unknown}, summarizeReport(idem.Inspect(nil, pay())))
	require.NoError(t, pay())

	_, paymentCount := b.snapshot()
	assert.Equal(t, 1, paymentCount)
}

func TestConnectUnaryIsRetried(t *testing.T) {
	runForEachProtocol(t, rpcProtocols, func(t *testing.T, p rpcProtocol) {
		b := startBankServer(t, p.http2, idemtest.Script(idemtest.Status(http.StatusServiceUnavailable), idemtest.LoseReply()))
		client, recorder := p.newClient(b, true)

		receipt, err := callUnary(t.Context(), client, paySpec)

		require.NoError(t, err)
		assert.Equal(t, "receipt for order-1", receipt)
		assert.Equal(t, p.unaryOutcome, recorder.inspect().Outcome)
		orders, paymentCount := b.snapshot()
		assert.Equal(t, []string{"order-1", "order-1"}, orders)
		assert.Equal(t, 1, paymentCount)
	})
}

func TestConnectUnaryWithoutKeyIsSentOnce(t *testing.T) {
	runForEachProtocol(t, rpcProtocols, func(t *testing.T, p rpcProtocol) {
		b := startBankServer(t, p.http2, idemtest.Script(idemtest.LoseReply()))
		client, recorder := p.newClient(b, false)

		_, err := callUnary(t.Context(), client, paySpec)

		require.Error(t, err)
		assert.Equal(t, idem.Report{Attempts: 1, Outcome: idem.Unknown}, summarizeReport(recorder.inspect()))
		_, paymentCount := b.snapshot()
		assert.Equal(t, 1, paymentCount)
	})
}

func TestConnectIdempotentMethodIsRetriedWithoutKey(t *testing.T) {
	runForEachProtocol(t, rpcProtocols, func(t *testing.T, p rpcProtocol) {
		for _, spec := range []connect.Spec{balanceSpec, limitSpec} {
			client, recorder := p.newClient(startBankServer(t, p.http2, idemtest.Script(idemtest.LoseReply())), false)

			_, err := callUnary(t.Context(), client, spec)

			require.NoError(t, err)
			assert.Equal(t, spec == balanceSpec, recorder.inspect().Read)
		}
	})
}

func TestConnectReadDoesNotConsumeOperationName(t *testing.T) {
	client, recorder := connectHTTP2.newClient(startBankServer(t, true, idemtest.Script()), true)
	ctx := idem.NewContext(t.Context(), idem.WithOperation("pay", "order-1"))

	_, err := callUnary(ctx, client, balanceSpec)
	require.NoError(t, err)
	assert.Empty(t, recorder.inspect().Key)

	_, err = callUnary(ctx, client, paySpec)
	require.NoError(t, err)
	assert.Equal(t, payKey[0], recorder.inspect().Key)
}

// connect-go's GetBody rewinds one shared reader, which two attempts must not read at once.
func TestConnectReadIsHedged(t *testing.T) {
	runForEachProtocol(t, rpcProtocols, func(t *testing.T, p rpcProtocol) {
		b := startBankServer(t, p.http2, idemtest.Script(idemtest.Stall(time.Minute)))
		client, recorder := p.newClient(b, false, idem.WithHedging(10*time.Millisecond))

		receipt, err := callUnary(t.Context(), client, balanceSpec)

		require.NoError(t, err)
		assert.Equal(t, "receipt for order-1", receipt)
		assert.Equal(t, 2, recorder.inspect().Attempts)
	})
}

// A bodyLog records each request body that is read to EOF without error. The server cannot record
// them: net/http rejects a body that is shorter than its Content-Length.
type bodyLog struct {
	next   http.RoundTripper
	bodies []string
}

func (r *bodyLog) RoundTrip(req *http.Request) (*http.Response, error) {
	defer req.Body.Close()
	body, err := io.ReadAll(req.Body)
	if err != nil {
		return nil, err
	}
	r.bodies = append(r.bodies, string(body))
	req = req.Clone(req.Context())
	req.Body = io.NopCloser(bytes.NewReader(body))
	return r.next.RoundTrip(req)
}

// connect-go releases the request buffer when Do returns, after which GetBody returns an empty
// body. An empty body is a valid protobuf message.
func TestConnectTruncatedResponseNeverChangesRequestBody(t *testing.T) {
	runForEachProtocol(t, rpcProtocols, func(t *testing.T, p rpcProtocol) {
		for _, spec := range []connect.Spec{paySpec, balanceSpec} {
			b := startBankServer(t, p.http2, idemtest.Script(idemtest.CutBody(1)))
			requestLog := &bodyLog{next: b.base}
			b.base = requestLog
			client, _ := p.newClient(b, true)

			receipt, err := callUnary(t.Context(), client, spec)

			if err == nil {
				assert.Equal(t, "receipt for order-1", receipt)
			}
			assert.Len(t, slices.Compact(requestLog.bodies), 1, "different bodies in one call")
			_, paymentCount := b.snapshot()
			assert.Equal(t, 1, paymentCount)
		}
	})
}

// Connect sends these codes as 499 and 504, and gRPC as a 200 with a Grpc-Status.
func TestConnectErrorAfterEffectIsUnknown(t *testing.T) {
	for _, code := range []connect.Code{connect.CodeCanceled, connect.CodeDeadlineExceeded} {
		t.Run(code.String(), func(t *testing.T) {
			runForEachProtocol(t, rpcProtocols, func(t *testing.T, p rpcProtocol) {
				b := startBankServer(t, p.http2, idemtest.Script(), code)
				client, recorder := p.newClient(b, false)

				_, err := callUnary(t.Context(), client, paySpec)

				assert.Equal(t, code, connect.CodeOf(err))
				assert.Equal(t, idem.Report{Attempts: 1, Outcome: idem.Unknown}, summarizeReport(recorder.inspect()))
				_, paymentCount := b.snapshot()
				assert.Equal(t, 1, paymentCount)
			})
		})
	}
}

func TestConnectErrorIsRetriedByItsHTTPStatus(t *testing.T) {
	for _, code := range []connect.Code{connect.CodeCanceled, connect.CodeUnavailable} {
		t.Run(code.String(), func(t *testing.T) {
			runForEachProtocol(t, []rpcProtocol{connectHTTP2, grpc}, func(t *testing.T, p rpcProtocol) {
				b := startBankServer(t, p.http2, idemtest.Script(), code)
				client, recorder := p.newClient(b, true)

				_, err := callUnary(t.Context(), client, paySpec)

				if p.name == grpc.name {
					assert.Equal(t, code, connect.CodeOf(err))
					assert.Equal(t, idem.Unknown, recorder.inspect().Outcome)
				} else {
					require.NoError(t, err)
					assert.Equal(t, idem.Applied, recorder.inspect().Outcome)
				}
				_, paymentCount := b.snapshot()
				assert.Equal(t, 1, paymentCount)
			})
		})
	}
}

// callWatch returns the messages of a server stream, and its error unless that is io.EOF.
func callWatch(ctx context.Context, client *connect.Client) (messages []string, err error) {
	stream, err := client.CallServerStream(ctx, watchSpec, newOrder())
	if err != nil {
		return nil, err
	}
	defer stream.Close()
	var message text
	for err = stream.Receive(&message); err == nil; err = stream.Receive(&message) {
		messages = append(messages, message.GetValue())
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return messages, err
}

func TestConnectServerStreamIsRetriedBeforeFirstMessage(t *testing.T) {
	runForEachProtocol(t, rpcProtocols, func(t *testing.T, p rpcProtocol) {
		b := startBankServer(t, p.http2, idemtest.Script(idemtest.LoseReply()))
		client, recorder := p.newClient(b, true)

		messages, err := callWatch(t.Context(), client)

		require.NoError(t, err)
		assert.Equal(t, paymentStates, messages)
		assert.Equal(t, p.streamOutcome, recorder.inspect().Outcome)
		_, paymentCount := b.snapshot()
		assert.Equal(t, 1, paymentCount)
	})
}

func TestConnectServerStreamEndsInAnError(t *testing.T) {
	runForEachProtocol(t, rpcProtocols, func(t *testing.T, p rpcProtocol) {
		b := startBankServer(t, p.http2, idemtest.Script(), connect.CodeInternal)
		client, recorder := p.newClient(b, true)

		messages, err := callWatch(t.Context(), client)

		assert.Equal(t, connect.CodeInternal, connect.CodeOf(err))
		assert.Equal(t, paymentStates, messages)
		assert.Equal(t, idem.Unknown, recorder.inspect().Outcome)
	})
}

// secondMessageOffset is a body offset inside the second message, given a first message of eight
// characters and its framing.
const secondMessageOffset = 20

func TestConnectServerStreamIsTruncated(t *testing.T) {
	runForEachProtocol(t, rpcProtocols, func(t *testing.T, p rpcProtocol) {
		b := startBankServer(t, p.http2, idemtest.Script(idemtest.CutBody(secondMessageOffset)))
		client, recorder := p.newClient(b, true)

		messages, err := callWatch(t.Context(), client)

		if err == nil {
			assert.Equal(t, paymentStates, messages)
		} else {
			assert.Equal(t, paymentStates[:1], messages)
			assert.Equal(t, idem.Unknown, recorder.inspect().Outcome)
		}
		orders, paymentCount := b.snapshot()
		assert.Equal(t, []string{"order-1"}, slices.Compact(orders))
		assert.Equal(t, 1, paymentCount)
	})
}

func openChatStream(t *testing.T, client *connect.Client) connect.ClientStream {
	stream, err := client.CallClientStream(t.Context(), chatSpec)
	require.NoError(t, err)
	return stream
}

func sendAndReceive(t *testing.T, stream connect.ClientStream, message string) error {
	require.NoError(t, stream.Send(wrapperspb.String(message)))
	var echo text
	err := stream.Receive(&echo)
	if err == nil {
		assert.Equal(t, message, echo.GetValue())
	}
	return err
}

func TestConnectBidiStream(t *testing.T) {
	const timeout = 200 * time.Millisecond
	runForEachProtocol(t, []rpcProtocol{connectHTTP2, grpc}, func(t *testing.T, p rpcProtocol) {
		b := startBankServer(t, true, idemtest.Script())
		client, recorder := p.newClient(b, true, idem.WithAttemptTimeout(timeout))
		stream := openChatStream(t, client)

		require.NoError(t, sendAndReceive(t, stream, "hello"))
		assert.Equal(t, idem.Unknown, recorder.inspect().Outcome, "there is no status yet")
		time.Sleep(2 * timeout)
		require.NoError(t, sendAndReceive(t, stream, "still there?"))
		require.NoError(t, stream.CloseSend())
		err := stream.Receive(new(text))

		require.ErrorIs(t, err, io.EOF)
		require.NoError(t, stream.Close())
		assert.Equal(t, p.streamOutcome, recorder.inspect().Outcome)
	})
}

func TestConnectBidiStreamIsRetriedBeforeFirstMessage(t *testing.T) {
	runForEachProtocol(t, []rpcProtocol{connectHTTP2, grpc}, func(t *testing.T, p rpcProtocol) {
		b := startBankServer(t, true, idemtest.Script())
		b.rejectNext.Store(true)
		client, recorder := p.newClient(b, true)
		stream := openChatStream(t, client)

		require.NoError(t, sendAndReceive(t, stream, "hello"))
		require.NoError(t, sendAndReceive(t, stream, "again"))

		require.NoError(t, stream.CloseSend())
		require.NoError(t, stream.Close())
		assert.Equal(t, 2, recorder.inspect().Attempts)
	})
}

func TestConnectBidiStreamIsTruncated(t *testing.T) {
	runForEachProtocol(t, []rpcProtocol{connectHTTP2, grpc}, func(t *testing.T, p rpcProtocol) {
		faults := idemtest.Script(idemtest.CutBody(secondMessageOffset))
		client, recorder := p.newClient(startBankServer(t, true, faults), true)
		stream := openChatStream(t, client)

		require.NoError(t, sendAndReceive(t, stream, "question"))
		require.Error(t, sendAndReceive(t, stream, "question"))

		require.NoError(t, stream.CloseSend())
		_ = stream.Close() // may return the truncation error again
		assert.Equal(t, 1, faults.Requests())
		assert.Equal(t, idem.Unknown, recorder.inspect().Outcome)
	})
}

func TestConnectOversizedResponseIsNotRetriedWithoutAKey(t *testing.T) {
	b, rpc, mux := &bankServer{seenKeys: map[string]bool{}}, connect.NewServer(), http.NewServeMux()
	rpc.Register(connect.Method{Spec: paySpec, Handler: b.handleUnary})
	connecthttp.Mount(mux, rpc, connecthttp.WithSendMaxBytes(1))
	server := httptest.NewTestServer(t, mux)
	b.base = server.Client().Transport
	b.url = server.URL
	client, recorder := connectHTTP1.newClient(b, false)

	_, err := callUnary(t.Context(), client, paySpec)

	assert.Equal(t, connect.CodeResourceExhausted, connect.CodeOf(err))
	assert.Equal(t, http.StatusTooManyRequests, recorder.inspect().Status)
	assert.Equal(t, idem.Report{Attempts: 1, Outcome: idem.Unknown}, summarizeReport(recorder.inspect()))
	_, paymentCount := b.snapshot()
	assert.Equal(t, 1, paymentCount)
}
