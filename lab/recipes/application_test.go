package recipes

import (
	"context"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

// A checkout is the application code under test. It creates its own client, as production code does.
type checkout struct{ client *http.Client }

func newCheckout() *checkout {
	return &checkout{idem.NewClient(idem.KeysHonoredBy("pay.example.com"), idem.WithTransportConfig(func(t *http.Transport) { t.MaxConnsPerHost = 50 }))}
}

// payOrder returns the order's new state.
func (c *checkout) payOrder(ctx context.Context, orderID string) string {
	report, _ := sendPost(idem.NewContext(ctx, idem.WithOperation("pay", orderID), idem.WithFirstRun()), c.client, "https://pay.example.com/charges")
	return map[idem.Outcome]string{idem.Applied: "paid", idem.NotApplied: "failed", idem.Unknown: "pending"}[report.Outcome]
}

func TestOrderStaysPendingIfEveryResponseIsLost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := idemtest.NewAPI(nil)
		transport := idemtest.InMemory(t, idemtest.Always(idemtest.LoseReply()).Handler(api))
		ctx := idem.NewContext(t.Context(), idem.WithBase(transport))

		assert.Equal(t, "pending", newCheckout().payOrder(ctx, "order-1"))
		assert.Equal(t, 1, api.Effects())
	})
}

func TestApplicationHandlesEachOutcome(t *testing.T) {
	for name, test := range map[string]struct {
		faults          *idemtest.Faults
		expectedState   string
		expectedEffects int
	}{
		"one lost response":   {idemtest.Script(idemtest.LoseReply()), "paid", 1},
		"refused connections": {idemtest.Always(idemtest.Refuse()), "failed", 0},
		"rejection":           {idemtest.Always(idemtest.Status(http.StatusBadRequest)), "failed", 0},
		"gateway timeouts":    {idemtest.Always(idemtest.StatusAfterEffect(http.StatusGatewayTimeout)), "pending", 1},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				api := idemtest.NewAPI(nil)
				ctx := idem.NewContext(t.Context(), idem.WithBase(test.faults.Transport(idemtest.InMemory(t, api))))

				assert.Equal(t, test.expectedState, newCheckout().payOrder(ctx, "order-1"))
				assert.Equal(t, test.expectedEffects, api.Effects())
			})
		})
	}
}

func TestApplicationOnRealClockWithShortBackoff(t *testing.T) {
	faults := idemtest.Always(idemtest.Status(http.StatusServiceUnavailable))
	ctx := idem.NewContext(t.Context(), idem.WithBase(faults.Transport(idemtest.InMemory(t, http.NotFoundHandler()))), shortBackoff, idem.WithMaxAttempts(3))

	assert.Equal(t, "pending", newCheckout().payOrder(ctx, "order-1"))
	assert.Equal(t, 3, faults.Requests())
}

// Mocking libraries replace http.DefaultTransport, usually after the client is created.
func TestMockInDefaultTransportIsUsed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, api, original := idem.NewClient(idem.KeysHonoredBy("127.0.0.1")), idemtest.NewAPI(nil), http.DefaultTransport
		t.Cleanup(func() { http.DefaultTransport = original })
		http.DefaultTransport = idemtest.InMemory(t, idemtest.Script(idemtest.Status(503).WithHeader("Retry-After", "20")).Handler(api))

		report, err := sendPost(t.Context(), client, "http://127.0.0.1:0/charges")

		require.NoError(t, err)
		assert.GreaterOrEqual(t, report.Waited, 20*time.Second)
		assert.Equal(t, 1, api.Effects())
	})
}
