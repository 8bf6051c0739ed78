package idem_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

func printOutcome(resp *http.Response, err error) {
	r := idem.Inspect(resp, err)
	fmt.Println(r.Outcome, "after", r.Attempts)
	if err == nil {
		resp.Body.Close()
	}
}

// Each step of a workflow has its own operation name, nested under the name of the workflow.
func ExampleWithOperation() {
	server, api := startFlakyAPI()
	defer server.Close()
	client := idem.NewClient(idem.KeysHonoredBy(server.URL))
	send := func(ctx context.Context, path string) {
		req, _ := http.NewRequestWithContext(ctx, http.MethodPost, server.URL+path, nil)
		printOutcome(client.Do(req))
	}
	ctx, orderID, createdAt := context.Background(), "42", time.Now()

	for range 2 { // the second iteration simulates a restart after a crash
		order := idem.NewContext(ctx, idem.WithOperation("order", orderID), idem.WithFirstSent(createdAt))
		send(idem.NewContext(order, idem.WithOperation("pay")), "/charges")
		send(idem.NewContext(order, idem.WithOperation("mail")), "/mails")
	}
	fmt.Println("effects:", api.Effects())
	// Output:
	// applied after 2
	// applied after 1
	// applied after 1
	// applied after 1
	// effects: 2
}

// A PUT to a client-generated resource ID is idempotent, so it needs no idempotency key.
func Example_clientChosenID() {
	server, _ := startFlakyAPI()
	defer server.Close()
	client := idem.NewClient(idem.NoKeys())
	ctx, baseURL, orderID, body := context.Background(), server.URL, "42", strings.NewReader("{}")

	id := keys.Derive("invoice", orderID) // or keys.Random(), if you store it first
	req, _ := http.NewRequestWithContext(ctx, http.MethodPut, baseURL+"/invoices/"+id, body)
	printOutcome(client.Do(req))
	// Output: applied after 2
}

// Square expects the idempotency key in the request body instead of a header.
func ExampleWithSafeToRepeat() {
	server, _ := startFlakyAPI()
	defer server.Close()
	client := idem.NewClient(idem.NoKeys())
	ctx, baseURL, orderID := context.Background(), server.URL, "42"

	body := fmt.Sprintf(`{"idempotency_key": %q}`, keys.Derive("payment", orderID)) // and the payment's own fields
	payment := idem.NewContext(ctx, idem.WithOperation("payment", orderID), idem.WithSafeToRepeat())
	req, _ := http.NewRequestWithContext(payment, http.MethodPost, baseURL+"/v2/payments", strings.NewReader(body))
	printOutcome(client.Do(req))
	// Output: applied after 2
}

func ExampleUpdate() {
	var stock atomic.Int64 // the value is also the ETag
	stock.Store(7)
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodGet {
			count := stock.Load()
			w.Header().Set("ETag", fmt.Sprintf(`"%d"`, count))
			fmt.Fprint(w, count)
			return
		}
		var oldCount, newCount int64
		_, _ = fmt.Sscanf(r.Header.Get("If-Match"), `"%d"`, &oldCount)
		_, _ = fmt.Fscan(r.Body, &newCount)
		if !stock.CompareAndSwap(oldCount, newCount) {
			w.WriteHeader(http.StatusPreconditionFailed)
		}
	})
	server := httptest.NewServer(idemtest.Script(idemtest.Pass(), idemtest.LoseReply()).Handler(idemtest.NewAPI(handler)))
	defer server.Close()
	client := idem.NewClient(idem.KeysHonoredBy(server.URL))
	ctx, baseURL := context.Background(), server.URL

	req, _ := http.NewRequestWithContext(ctx, http.MethodPut, baseURL+"/stock/apples", nil)
	resp, err := idem.Update(client, req, func(current []byte) ([]byte, error) {
		n, err := strconv.Atoi(string(current))
		return []byte(strconv.Itoa(n + 1)), err
	})
	printOutcome(resp, err)
	fmt.Println(stock.Load())
	// Output:
	// applied after 2
	// 8
}

// This API reports a lock timeout as status 400 with an error code in the body.
func ExampleWithRetryRule() {
	var requestCount atomic.Int64
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if requestCount.Add(1) == 1 {
			http.Error(w, `{"code": "lock_timeout"}`, http.StatusBadRequest)
		}
	}))
	defer server.Close()

	onLock := idem.WithRetryRule(func(a idem.Attempt) (idem.Decision, error) {
		if a.Err == nil && a.Response.StatusCode == http.StatusBadRequest {
			if body, _ := io.ReadAll(a.Response.Body); strings.Contains(string(body), "lock_timeout") {
				return idem.Retry, nil
			}
		}
		return idem.NoOpinion, nil
	})
	resp, err := idem.NewClient(idem.NoKeys(), onLock).Post(server.URL, "", nil)
	printOutcome(resp, err)
	// Output: applied after 2
}
