package idem_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

// startFlakyAPI starts a server that honors idempotency keys. It applies the first request and drops the response.
func startFlakyAPI() (*httptest.Server, *idemtest.API) {
	api := idemtest.NewAPI(nil)
	return httptest.NewServer(idemtest.Script(idemtest.LoseReply()).Handler(api)), api
}

// KeysHonoredBy declares which servers honor idempotency keys, so that writes to them can be retried.
func ExampleNewClient() {
	server, api := startFlakyAPI()
	defer server.Close()
	baseURL, body := server.URL, strings.NewReader(`{"amount": 42}`)

	client := idem.NewClient(idem.KeysHonoredBy(baseURL), idem.WithAttemptTimeout(10*time.Second))
	resp, err := client.Post(baseURL+"/charges", "application/json", body)
	if err != nil {
		log.Print(err)
		return
	}
	defer resp.Body.Close()

	fmt.Println(resp.Status, "after", idem.Inspect(resp, err).Attempts, "attempts; charges:", api.Effects())
	// Output: 201 Created after 2 attempts; charges: 1
}

// "*" is safe only if every server that the program writes to honors idempotency keys.
func Example_defaultClient() {
	server, api := startFlakyAPI()
	defer server.Close()
	defer func(original *http.Client) { http.DefaultClient = original }(http.DefaultClient)

	http.DefaultClient = idem.NewClient(idem.KeysHonoredBy("*"))

	resp, err := http.Post(server.URL+"/charges", "application/json", strings.NewReader(`{"amount": 42}`))
	if err != nil {
		log.Print(err)
		return
	}
	defer resp.Body.Close()

	fmt.Println(resp.Status, "charges:", api.Effects())
	// Output: 201 Created charges: 1
}

// NewContext sets options for one call: here an attempt limit, and an idempotency key that is stable across restarts.
func ExampleNewContext() {
	server := httptest.NewServer(idemtest.Always(idemtest.LoseReply()).Handler(idemtest.NewAPI(nil)))
	defer server.Close()
	client := idem.NewClient(idem.KeysHonoredBy(server.URL))
	ctx, orderID := context.Background(), "42"
	req, _ := http.NewRequest(http.MethodPost, server.URL+"/charges", strings.NewReader(`{"amount": 42}`))
	reconcileLater := func(key string) { fmt.Println("may have been charged under key", key) }

	chargeCtx := idem.NewContext(ctx, idem.WithMaxAttempts(3), idem.WithOperation("charge", orderID))
	resp, err := client.Do(req.WithContext(chargeCtx))
	if r := idem.Inspect(resp, err); r.Outcome == idem.Unknown {
		reconcileLater(r.Key)
	}
	// Output: may have been charged under key 1e2ae5c1-fdec-529d-aa90-f047495a8421
}
