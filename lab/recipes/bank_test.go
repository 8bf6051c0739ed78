package recipes

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

// text is a substitute for a generated protobuf message type.
type text = wrapperspb.StringValue

// Generated code passes specs like these to the client and the server.
var (
	paySpec     = connect.Spec{Procedure: "/bank.Bank/Pay", StreamType: connect.StreamTypeUnary}
	balanceSpec = connect.Spec{Procedure: "/bank.Bank/Balance", StreamType: connect.StreamTypeUnary, IdempotencyLevel: connect.IdempotencyNoSideEffects}
	limitSpec   = connect.Spec{Procedure: "/bank.Bank/SetLimit", StreamType: connect.StreamTypeUnary, IdempotencyLevel: connect.IdempotencyIdempotent}
	watchSpec   = connect.Spec{Procedure: "/bank.Bank/Watch", StreamType: connect.StreamTypeServer}
	chatSpec    = connect.Spec{Procedure: "/bank.Bank/Chat", StreamType: connect.StreamTypeBidi}
)

// A bankServer is a connect-go server that deduplicates by idempotency key. Each unary method
// returns a receipt, Watch streams paymentStates, and Chat echoes each message.
type bankServer struct {
	url  string
	base http.RoundTripper

	rejectNext atomic.Bool // respond 503 to the next request without reading its body

	mu           sync.Mutex
	orders       []string // one for each request handled by a method other than Chat
	paymentCount int
	seenKeys     map[string]bool
	errorCodes   []connect.Code
}

var paymentStates = []string{"accepted", "checked", "settled"}

// startBankServer starts a server whose first calls apply their effect and then fail with
// errorCodes, in order.
func startBankServer(t *testing.T, http2 bool, faults *idemtest.Faults, errorCodes ...connect.Code) *bankServer {
	b := &bankServer{seenKeys: map[string]bool{}, errorCodes: errorCodes}
	rpc, mux := connect.NewServer(), http.NewServeMux()
	rpc.Register(
		connect.Method{Spec: paySpec, Handler: b.handleUnary},
		connect.Method{Spec: balanceSpec, Handler: b.handleUnary},
		connect.Method{Spec: limitSpec, Handler: b.handleUnary},
		connect.Method{Spec: watchSpec, Handler: b.handleWatch},
		connect.Method{Spec: chatSpec, Handler: b.handleChat},
	)
	connecthttp.Mount(mux, rpc)
	server := httptest.NewUnstartedServer(faults.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if b.rejectNext.Swap(false) {
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		}
		// Disable compression, so that tests can truncate the body at a known offset.
		for _, name := range []string{"Accept-Encoding", "Connect-Accept-Encoding", "Grpc-Accept-Encoding"} {
			r.Header.Del(name)
		}
		mux.ServeHTTP(w, r)
	})))
	server.EnableHTTP2 = http2
	server.StartTLS()
	t.Cleanup(server.Close)
	b.url, b.base = server.URL, server.Client().Transport
	return b
}

// applyOrder reads an order from stream, applies it unless its key is a duplicate, and returns it.
func (b *bankServer) applyOrder(ctx context.Context, stream connect.ServerStream) (string, error) {
	var order text
	if err := stream.Receive(&order); err != nil {
		return "", err
	}
	call, _ := connect.CallInfoForServerContext(ctx)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.orders = append(b.orders, order.GetValue())
	if key := call.RequestHeader().Get(keys.DefaultHeader); key == "" || !b.seenKeys[key] {
		b.seenKeys[key] = true
		b.paymentCount++
	}
	if n := len(b.orders); n <= len(b.errorCodes) {
		return "", connect.NewError(b.errorCodes[n-1], "failed after the effect")
	}
	return order.GetValue(), nil
}

func (b *bankServer) snapshot() (orders []string, paymentCount int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.orders), b.paymentCount
}

func (b *bankServer) handleUnary(ctx context.Context, _ connect.Spec, stream connect.ServerStream) error {
	order, err := b.applyOrder(ctx, stream)
	if err != nil {
		return err
	}
	return stream.Send(wrapperspb.String("receipt for " + order))
}

func (b *bankServer) handleWatch(ctx context.Context, _ connect.Spec, stream connect.ServerStream) error {
	_, rpcErr := b.applyOrder(ctx, stream)
	for _, state := range paymentStates {
		if err := stream.Send(wrapperspb.String(state)); err != nil {
			return err
		}
	}
	return rpcErr
}

func (b *bankServer) handleChat(_ context.Context, _ connect.Spec, stream connect.ServerStream) error {
	for {
		message := new(text)
		err := stream.Receive(message)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		if err := stream.Send(message); err != nil {
			return err
		}
	}
}
