package recipes

import (
	"context"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/stripe/stripe-go/v85"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

func newStripeClient(secretKey string, opts ...idem.Option) *stripe.Client {
	backends := stripe.NewBackendsWithConfig(&stripe.BackendConfig{
		HTTPClient:        idem.NewClient(keys.Stripe(), opts...),
		MaxNetworkRetries: stripe.Int64(0),
	})
	return stripe.NewClient(secretKey, stripe.WithBackends(backends))
}

func createPayment(ctx context.Context, sc *stripe.Client, orderID string) (*stripe.PaymentIntent, error) {
	paymentCtx := idem.NewContext(ctx, idem.WithOperation("pay", orderID))
	return sc.V1PaymentIntents.Create(paymentCtx, &stripe.PaymentIntentCreateParams{
		Amount:   stripe.Int64(4200),
		Currency: stripe.String("eur"),
	})
}

// A fakeStripe deduplicates by idempotency key. Its base option dials the fake server for every
// host.
type fakeStripe struct {
	*idemtest.API
	keys headerLog
	base idem.Option
}

func newFakeStripe(t *testing.T, faults ...idemtest.Fault) *fakeStripe {
	f := &fakeStripe{API: idemtest.NewAPI(newJSONHandler(`{"id": "pi_1", "object": "payment_intent"}`))}
	mux := http.NewServeMux()
	mux.Handle("POST api.stripe.com/v1/payment_intents", f.keys.record(keys.DefaultHeader, idemtest.Script(faults...).Handler(f.API)))
	server := httptest.NewTLSServer(mux)
	t.Cleanup(server.Close)

	base := server.Client().Transport.(*http.Transport)
	base.TLSClientConfig.ServerName = "127.0.0.1" // matches the server's certificate
	base.DialContext = func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, server.Listener.Addr().String())
	}
	f.base = idem.WithBase(base)
	return f
}

var payKey = []string{keys.Derive("pay", "order-1")}

func TestStripeIsRetriedAfterLostAndTruncatedResponses(t *testing.T) {
	f := newFakeStripe(t, idemtest.LoseReply(), idemtest.CutBody(10))

	intent, err := createPayment(t.Context(), newStripeClient("sk_test", f.base), "order-1")

	require.NoError(t, err)
	assert.Equal(t, "pi_1", intent.ID)
	assert.Equal(t, slices.Repeat(payKey, 3), f.keys.snapshot())
	assert.Equal(t, 1, f.Effects())
}

func TestStripeRerunAfterMaxAttempts(t *testing.T) {
	f := newFakeStripe(t, idemtest.LoseReply())

	_, err := createPayment(t.Context(), newStripeClient("sk_test", f.base, idem.WithMaxAttempts(1)), "order-1")
	require.Error(t, err)
	assert.Equal(t, idem.Report{Key: payKey[0], Attempts: 1, Outcome: idem.Unknown}, summarizeReport(idem.Inspect(nil, err)))

	_, err = createPayment(t.Context(), newStripeClient("sk_test", f.base), "order-1")
	require.NoError(t, err)
	assert.Equal(t, 1, f.Effects())
}

func TestStripeWithSDKRetriesEnabled(t *testing.T) {
	f := newFakeStripe(t, idemtest.LoseReply(), idemtest.LoseReply(), idemtest.LoseReply())
	sc := stripe.NewClient("sk_test", stripe.WithBackends(stripe.NewBackendsWithConfig(&stripe.BackendConfig{
		HTTPClient: idem.NewClient(keys.Stripe(), f.base, idem.WithMaxAttempts(2)),
	})))

	_, err := createPayment(t.Context(), sc, "order-1")

	require.NoError(t, err)
	assert.Equal(t, slices.Repeat(payKey, 4), f.keys.snapshot(), "two SDK calls of two attempts each")
	assert.Equal(t, 1, f.Effects())
}

func TestStripeSDKKeyIsUsedWithoutOperationName(t *testing.T) {
	f := newFakeStripe(t, idemtest.LoseReply())
	sc := newStripeClient("sk_test", f.base)

	for range 2 {
		_, err := sc.V1PaymentIntents.Create(t.Context(), &stripe.PaymentIntentCreateParams{Amount: stripe.Int64(1)})
		require.NoError(t, err)
	}

	assert.Len(t, f.keys.snapshot(), 3)
	assert.Equal(t, 2, f.Effects(), "the retry reuses the key, and the second call has a new key")
}

func TestStripeReusedOperationNameFails(t *testing.T) {
	f := newFakeStripe(t)
	sc := newStripeClient("sk_test", f.base)
	ctx := idem.NewContext(t.Context(), idem.WithOperation("order-1"))

	_, err := sc.V1PaymentIntents.Create(ctx, &stripe.PaymentIntentCreateParams{Amount: stripe.Int64(1)})
	require.NoError(t, err)
	_, err = sc.V1PaymentIntents.Create(ctx, &stripe.PaymentIntentCreateParams{Amount: stripe.Int64(2)})

	require.ErrorIs(t, err, idem.ErrOperationReused)
	assert.Len(t, f.keys.snapshot(), 1)
}

func TestStripeErrorDoesNotWrapReport(t *testing.T) {
	sc := newStripeClient("sk_test", newFakeStripe(t, idemtest.Status(http.StatusPaymentRequired)).base)
	ctx := t.Context()

	var report idem.Report
	reportCtx := idem.NewContext(ctx, idem.WithDone(func(r idem.Report) { report = r }))
	_, err := createPayment(reportCtx, sc, "order-1")

	require.Error(t, err)
	assert.Equal(t, idem.Unknown, idem.Inspect(nil, err).Outcome)
	assert.Equal(t, idem.NotApplied, report.Outcome, "the preset classifies 402 as declined")
}

func TestStripeRejectionIsNotAppliedOnlyOnFirstRun(t *testing.T) {
	for expected, option := range map[idem.Outcome]idem.Option{idem.Unknown: {}, idem.NotApplied: idem.WithFirstRun()} {
		sc := newStripeClient("sk_test", newFakeStripe(t, idemtest.Status(http.StatusBadRequest)).base)
		var report idem.Report
		ctx := idem.NewContext(t.Context(), option, idem.WithDone(func(r idem.Report) { report = r }))

		_, err := sc.V1PaymentIntents.Create(ctx, &stripe.PaymentIntentCreateParams{})

		require.Error(t, err)
		assert.Equal(t, idem.ReasonRefused, report.Reason)
		assert.Equal(t, expected, report.Outcome)
	}
}
