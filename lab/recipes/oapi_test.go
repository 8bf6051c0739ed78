package recipes

import (
	"net/http"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
	"github.com/idemhttp/idem/lab/recipes/shopapi"
)

func newShopClient(baseURL string, opts ...idem.Option) (*shopapi.ClientWithResponses, error) {
	httpClient := idem.NewClient(idem.KeysHonoredBy(baseURL), opts...)
	return shopapi.NewClientWithResponses(baseURL, shopapi.WithHTTPClient(httpClient))
}

// A fakeShop deduplicates by idempotency key and returns a fixed response body.
type fakeShop struct {
	*idemtest.API
	keys headerLog
}

func startShop(t *testing.T, responseBody string, faults ...idemtest.Fault) (*shopapi.ClientWithResponses, *fakeShop) {
	f := &fakeShop{API: idemtest.NewAPI(newJSONHandler(responseBody))}
	base := idemtest.InMemory(t, f.keys.record(keys.DefaultHeader, idemtest.Script(faults...).Handler(f.API)))
	shop, err := newShopClient("https://shop.example.com/v1", idem.WithBase(base))
	require.NoError(t, err)
	return shop, f
}

var teaOrder = shopapi.Order{Item: "tea"}

func TestOAPIWriteIsRetriedAfterLostAndTruncatedResponses(t *testing.T) {
	for _, key := range []string{"", "order-1"} {
		synctest.Test(t, func(t *testing.T) {
			shop, server := startShop(t, `{"item": "tea"}`, idemtest.LoseReply(), idemtest.CutBody(3))

			resp, err := shop.CreateOrderWithResponse(t.Context(), &shopapi.CreateOrderParams{IdempotencyKey: key}, teaOrder)

			require.NoError(t, err)
			assert.Equal(t, &teaOrder, resp.JSON200)
			assert.Equal(t, 1, server.Effects())
			report := idem.Inspect(resp.HTTPResponse, nil)
			assert.Equal(t, slices.Repeat([]string{report.Key}, 3), server.keys.snapshot())
			assert.Equal(t, key != "", report.Key == key, "an empty parameter is replaced by a generated key")
		})
	}
}

func TestOAPIOutcomeOfAFailure(t *testing.T) {
	for fault, expected := range map[*idemtest.Fault]idem.Outcome{
		new(idemtest.Pass()):                        idem.Applied, // the response body does not match the schema
		new(idemtest.Status(http.StatusBadRequest)): idem.NotApplied,
	} {
		shop, _ := startShop(t, `{"item": 7}`, *fault)
		ctx, order := t.Context(), teaOrder

		var report idem.Report
		ctx = idem.NewContext(ctx, idem.WithDone(func(r idem.Report) { report = r }))
		resp, err := shop.CreateOrderWithResponse(ctx, &shopapi.CreateOrderParams{}, order)

		assert.True(t, err != nil || resp.JSON200 == nil)
		assert.Equal(t, expected, report.Outcome)
	}
}

func TestOAPISearchIsARead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		shop, server := startShop(t, `[{"item": "tea"}]`, idemtest.LoseReply())
		ctx, query := t.Context(), teaOrder

		searchResponse, err := shop.SearchOrdersWithResponse(idem.NewContext(ctx, idem.WithReadOnly()), query)
		require.NoError(t, err)

		assert.Equal(t, &[]shopapi.Order{teaOrder}, searchResponse.JSON200)
		assert.Equal(t, []string{"", ""}, server.keys.snapshot())
	})
}
