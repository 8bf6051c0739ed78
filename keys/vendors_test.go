package keys_test

import (
	"cmp"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

const day = 24 * time.Hour

// An endpoint holds the idempotency behavior that a vendor documents for one write.
type endpoint struct {
	contract     func() keys.Contract
	target       string // "URL" for a POST, or "METHOD URL"
	header       string
	retention    time.Duration // 0 if keys never expire
	maxKeyLength int           // 0 if undocumented
	conflictBody string        // if set, a duplicate receives 409 with this body instead of a replay
}

var (
	orbSubscription      = endpoint{keys.Orb, "https://api.withorb.com/v1/subscriptions", "Idempotency-Key", 2 * day, 64, ""}
	moovTransfer         = endpoint{keys.Moov, "https://api.moov.io/accounts/a/transfers", "X-Idempotency-Key", 0, 36, `{"transferID": "t", "status": "pending"}`}
	treasuryPaymentOrder = endpoint{keys.ModernTreasury, "https://app.moderntreasury.com/api/payment_orders", "Idempotency-Key", day, 0, ""}
)

var endpoints = []endpoint{
	{keys.Stripe, "https://api.stripe.com/v1/charges", "Idempotency-Key", day, 255, ""},
	{keys.Stripe, "https://api.stripe.com/v2/core/accounts", "Idempotency-Key", 30 * day, 255, ""},
	{keys.Adyen, "https://checkout-test.adyen.com/v71/payments", "Idempotency-Key", 7 * day, 64, ""},
	{keys.Mollie, "https://api.mollie.com/v2/payments", "Idempotency-Key", time.Hour, 0, ""},
	{keys.Mollie, "https://api.mollie.com/v2/disputes/1/defenses", "Idempotency-Key", time.Hour, 64, ""},
	{keys.PayPal, "https://api-m.paypal.com/v2/checkout/orders/1/capture", "PayPal-Request-Id", 6 * time.Hour, 108, ""},
	{keys.PayPal, "https://api-m.sandbox.paypal.com/v2/payments/captures/1/refund", "PayPal-Request-Id", 6 * time.Hour, 0, ""},
	{keys.PayPal, "https://api-m.paypal.com/v2/payments/authorizations/1/capture", "PayPal-Request-Id", 6 * time.Hour, 0, ""},
	{keys.PayPal, "https://api-m.paypal.com/v2/payments/authorizations/1/reauthorize", "PayPal-Request-Id", 6 * time.Hour, 0, ""},
	{keys.PayPal, "https://api-m.paypal.com/v2/payments/authorizations/1/void", "PayPal-Request-Id", 6 * time.Hour, 0, ""},
	{keys.PayPal, "https://api-m.paypal.com/v1/payments/payouts", "PayPal-Request-Id", 30 * day, 1000, ""},
	{keys.PayPal, "https://api-m.paypal.com/v1/billing/subscriptions", "PayPal-Request-Id", 3 * day, 0, ""},
	{keys.PayPal, "https://api-m.paypal.com/v3/vault/setup-tokens", "PayPal-Request-Id", 3 * time.Hour, 0, ""},
	{keys.CheckoutCom, "https://api.checkout.com/payments", "Cko-Idempotency-Key", day, 0, ""},
	{keys.CheckoutCom, "https://abcd1234.api.sandbox.checkout.com/payments/1/refunds", "Cko-Idempotency-Key", day, 0, ""},
	{keys.CheckoutCom, "https://transfers.checkout.com/transfers", "Cko-Idempotency-Key", day, 0, ""},
	orbSubscription,
	{keys.Orb, "PATCH https://api.withorb.com/v1/customers/1/usage", "Idempotency-Key", 2 * day, 64, ""},
	treasuryPaymentOrder,
	{keys.Lob, "https://api.lob.com/v1/checks", "Idempotency-Key", day, 256, ""},
	moovTransfer,
	{keys.Moov, "https://api.moov.io/accounts/a/transfers/t/refunds", "X-Idempotency-Key", 0, 36, `{"refundID": "r"}`},
}

// A fakeVendor implements an endpoint. A write takes one second, during which a duplicate receives
// 409.
type fakeVendor struct {
	endpoint
	mu         sync.Mutex
	startTimes map[string]time.Time
	effects    int
}

func (s *fakeVendor) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	key := r.Header.Get(s.header)
	s.mu.Lock()
	startTime, isDuplicate := s.startTimes[key]
	isDuplicate = isDuplicate && key != "" && (s.retention == 0 || time.Since(startTime) < s.retention)
	if !isDuplicate {
		s.startTimes[key] = time.Now()
		s.effects++
	}
	s.mu.Unlock()

	switch {
	case !isDuplicate:
		time.Sleep(time.Second)
	case time.Since(startTime) < time.Second:
		w.Header().Set("Transient-Error", "true") // the Adyen preset retries only with this header
		http.Error(w, `{"error": "in progress"}`, http.StatusConflict)
	case s.conflictBody != "":
		http.Error(w, s.conflictBody, http.StatusConflict)
	}
}

func (s *fakeVendor) effectCount() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.effects
}

// startServer returns a fakeVendor for e with faults injected, and a client with e's preset.
func (e endpoint) startServer(t *testing.T, faults ...idemtest.Fault) (*fakeVendor, *http.Client) {
	s := &fakeVendor{endpoint: e, startTimes: map[string]time.Time{}}
	return s, idem.NewClient(e.contract(), idem.WithBase(idemtest.InMemory(t, idemtest.Script(faults...).Handler(s))))
}

func (e endpoint) sendWrite(t *testing.T, client *http.Client, opts ...idem.Option) (idem.Report, error) {
	method, rawURL, found := strings.Cut(e.target, " ")
	if !found {
		method, rawURL = http.MethodPost, e.target
	}
	req, err := http.NewRequestWithContext(idem.NewContext(t.Context(), opts...), method, rawURL, strings.NewReader("{}"))
	require.NoError(t, err)
	resp, err := client.Do(req)
	if err == nil {
		defer resp.Body.Close()
		_, err = io.Copy(io.Discard, resp.Body)
	}
	return idem.Inspect(resp, err), err
}

func runForEachEndpoint(t *testing.T, endpoints []endpoint, test func(*testing.T, endpoint)) {
	for _, e := range endpoints {
		t.Run(e.target, func(t *testing.T) { synctest.Test(t, func(t *testing.T) { test(t, e) }) })
	}
}

func TestPresetRetriesAfterLostResponse(t *testing.T) {
	runForEachEndpoint(t, endpoints, func(t *testing.T, e endpoint) {
		server, client := e.startServer(t, idemtest.LoseReply())

		report, err := e.sendWrite(t, client)

		require.NoError(t, err)
		assert.Equal(t, idem.Applied, report.Outcome)
		assert.Equal(t, 2, report.Attempts)
		assert.Equal(t, 1, server.effectCount())
	})
}

func TestPresetPollsWhileFirstAttemptIsInProgress(t *testing.T) {
	runForEachEndpoint(t, endpoints, func(t *testing.T, e endpoint) {
		server, client := e.startServer(t)

		report, err := e.sendWrite(t, client, idem.WithAttemptTimeout(100*time.Millisecond))

		require.NoError(t, err)
		assert.Equal(t, idem.Applied, report.Outcome)
		assert.GreaterOrEqual(t, report.Took, time.Second, "Applied was reported before the handler finished")
		assert.Equal(t, 1, server.effectCount())
	})
}

func TestPresetRerunsOnlyWithinRetention(t *testing.T) {
	runForEachEndpoint(t, endpoints, func(t *testing.T, e endpoint) {
		server, client := e.startServer(t)
		operationOptions := []idem.Option{idem.WithOperation("order-1"), idem.WithFirstSent(time.Now())}

		for _, delay := range []time.Duration{cmp.Or(e.retention, 3650*day) - time.Minute, time.Minute} {
			report, err := e.sendWrite(t, client, operationOptions...)
			require.NoError(t, err)
			assert.Equal(t, idem.Applied, report.Outcome)
			synctest.Sleep(delay)
		}
		report, _ := e.sendWrite(t, client, operationOptions...)

		assert.Equal(t, e.retention != 0, report.Reason == idem.ReasonKeyExpired)
		assert.Equal(t, 1, server.effectCount())
	})
}

func TestPresetEnforcesMaxKeyLength(t *testing.T) {
	runForEachEndpoint(t, endpoints, func(t *testing.T, e endpoint) {
		server, client := e.startServer(t)
		maxLengthKey := strings.Repeat("k", cmp.Or(e.maxKeyLength, 255))

		_, err := e.sendWrite(t, client, idem.WithKey(maxLengthKey))
		require.NoError(t, err)
		if e.maxKeyLength != 0 {
			_, err = e.sendWrite(t, client, idem.WithKey(maxLengthKey+"k"))
			require.ErrorContains(t, err, "bytes")
		}

		assert.Equal(t, 1, server.effectCount())
	})
}

func TestPresetDoesNotRetryUncoveredEndpoint(t *testing.T) {
	runForEachEndpoint(t, []endpoint{
		{contract: keys.PayPal, target: "https://api-m.paypal.com/v2/invoicing/invoices"},
		{contract: keys.PayPal, target: "https://api-m.paypal.com/v2/checkout/orders/1/track"},
		{contract: keys.PayPal, target: "PATCH https://api-m.paypal.com/v2/checkout/orders/1"},
		{contract: keys.CheckoutCom, target: "https://api.checkout.com/payment-links"},
		{contract: keys.CheckoutCom, target: "https://access.checkout.com/payments"},
		{contract: keys.Orb, target: "http://api.withorb.com/v1/subscriptions"},
		{contract: keys.ModernTreasury, target: "PATCH https://app.moderntreasury.com/api/payment_orders/1"},
		{contract: keys.Lob, target: "https://api.lob.com/v1/addresses"},
		{contract: keys.Moov, target: "https://api.moov.io/accounts/a/transfers/t/cancellations"},
	}, func(t *testing.T, e endpoint) {
		server, client := e.startServer(t, idemtest.LoseReply())

		report, _ := e.sendWrite(t, client)

		assert.Equal(t, idem.ReasonUnsafe, report.Reason)
		assert.Equal(t, 1, server.effectCount())
	})
}

func TestMoovConflictWithoutResourceIDIsUnknown(t *testing.T) {
	for _, body := range []string{`{"error": "conflict"}`, `{"transferID": "t"`, `<html>`} {
		synctest.Test(t, func(t *testing.T) {
			e := moovTransfer
			e.conflictBody = body
			_, client := e.startServer(t, idemtest.LoseReply())

			report, _ := e.sendWrite(t, client)

			assert.Equal(t, idem.Unknown, report.Outcome, body)
		})
	}
}

func TestModernTreasuryIndeterminateWriteIsNotRetriedWithNewCredential(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, client := treasuryPaymentOrder.startServer(t, idemtest.LoseReply())
		rotateCredentials := idem.WithBeforeAttempt(func(req *http.Request) error {
			req.SetBasicAuth("organization", keys.Random())
			return nil
		})

		report, _ := treasuryPaymentOrder.sendWrite(t, client, rotateCredentials)

		assert.Equal(t, idem.Unknown, report.Outcome)
		assert.Equal(t, 1, report.Attempts)
	})
}

func TestOrbTransientErrorHeaderControlsRetry(t *testing.T) {
	for transient, expectedAttempts := range map[string]int{"true": 2, "false": 1} {
		synctest.Test(t, func(t *testing.T) {
			_, client := orbSubscription.startServer(t, idemtest.Status(http.StatusInternalServerError).WithHeader("Transient-Error", transient))

			report, _ := orbSubscription.sendWrite(t, client)

			assert.Equal(t, expectedAttempts, report.Attempts)
		})
	}
}
