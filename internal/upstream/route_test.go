package upstream

import (
	"fmt"
	"net/http"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idemhttp/idem/keys"
)

func newRoute(method, url string, header ...string) Route {
	req, _ := http.NewRequest(method, url, nil)
	for pair := range slices.Chunk(header, 2) {
		req.Header.Set(pair[0], pair[1])
	}
	route := RouteOf(req)
	route.Resolve()
	return route
}

func TestRouteIdentity(t *testing.T) {
	post := func(path string, header ...string) Route { return newRoute("POST", "https://api.test"+path, header...) }
	for name, pair := range map[string][2]Route{
		"numbers":        {post("/v1/orders/7/pay"), post("/v1/orders/123456/pay")},
		"UUIDs":          {post("/orders/" + keys.Random()), post("/orders/" + keys.Random())},
		"Stripe's ids":   {post("/v1/customers/cus_NffrFeUfNV2Hib"), post("/v1/customers/cus_QXgaKBnTwuqRzx")},
		"a query":        {post("/search?q=a"), post("/search?q=b")},
		"a default port": {post("/"), newRoute("POST", "https://API.test:443/")},
		"a key":          {post("/", "Idempotency-Key", "a"), post("/", "Idempotency-Key", "b")},
		"a signature":    {post("/", "Authorization", "AWS4 Credential=a, Signature=1"), post("/", "Authorization", "AWS4 Credential=a, Signature=2")},
	} {
		assert.Equal(t, routeKey(&pair[0]), routeKey(&pair[1]), name)
	}
	for name, pair := range map[string][2]Route{
		"actions":         {post("/v1/orders/7/pay"), post("/v1/orders/7/refund")},
		"versions":        {post("/v1/orders"), post("/v2/orders")},
		"RPCs":            {post("/shop.v1.Orders/Pay"), post("/shop.v1.Orders/Refund")},
		"methods":         {post("/"), newRoute("GET", "https://api.test/")},
		"tokens":          {post("/", "Authorization", "a"), post("/", "Authorization", "b")},
		"API keys":        {post("/", "x-goog-api-key", "a"), post("/", "x-goog-api-key", "b")},
		"accounts":        {post("/", "Stripe-Account", "a"), post("/", "Stripe-Account", "b")},
		"keys in a query": {post("/?key=a"), post("/?key=b")},
	} {
		assert.NotEqual(t, routeKey(&pair[0]), routeKey(&pair[1]), name)
	}
	assert.NotContains(t, fmt.Sprintf("%+v", post("/?key=secret", "Authorization", "secret")), "secret")
}
