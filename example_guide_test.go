package idem_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

// An order is stored by the application before it is charged.
type order struct {
	ID        string
	Amount    int
	CreatedAt time.Time
}

func chargeOrder(ctx context.Context, client *http.Client, baseURL string, o order) (idem.Report, error) {
	chargeCtx := idem.NewContext(ctx, idem.WithOperation("charge", o.ID), idem.WithFirstSent(o.CreatedAt))
	body := strings.NewReader(fmt.Sprintf(`{"amount": %d}`, o.Amount))
	req, err := http.NewRequestWithContext(chargeCtx, http.MethodPost, baseURL+"/charges", body)
	if err != nil {
		return idem.Report{}, err
	}
	req.Header.Set("Content-Type", "application/json")
	resp, err := client.Do(req)
	if err == nil {
		defer resp.Body.Close()
	}
	return idem.Inspect(resp, err), err
}

// The server applies the first attempt, whose response is lost, and replays that response to the retry.
func Example_lostResponse() {
	server, api := startFlakyAPI()
	defer server.Close()
	baseURL := server.URL

	client := idem.NewClient(idem.KeysHonoredBy(baseURL))
	resp, err := client.Post(baseURL+"/charges", "application/json", strings.NewReader(`{"amount": 42}`))
	if err == nil {
		defer resp.Body.Close()
	}

	report := idem.Inspect(resp, err)
	fmt.Println(report.Outcome, report.Attempts, report.Replayed) // applied 2 true

	fmt.Println("charges:", api.Effects())
	// Output:
	// applied 2 true
	// charges: 1
}

// A named operation has the same key in a new process, until the server's key retention has elapsed.
func Example_restart() {
	api := idemtest.NewAPI(nil)
	server := httptest.NewServer(api)
	defer server.Close()
	orders := []order{
		{ID: "42", Amount: 100, CreatedAt: time.Now()},
		{ID: "7", Amount: 100, CreatedAt: time.Now().Add(-48 * time.Hour)},
	}

	for range 2 { // the second iteration simulates a restart, with a new client
		client := idem.NewClient(idem.KeysHonoredBy(server.URL))
		for _, o := range orders {
			report, err := chargeOrder(context.Background(), client, server.URL, o)
			_, isExpired := errors.AsType[*idem.KeyExpiredError](err)
			fmt.Printf("order %s: %v, replayed=%t, expired=%t\n", o.ID, report.Outcome, report.Replayed, isExpired)
		}
	}
	fmt.Println("charges:", api.Effects())
	// Output:
	// order 42: applied, replayed=false, expired=false
	// order 7: unknown, replayed=false, expired=true
	// order 42: applied, replayed=true, expired=false
	// order 7: unknown, replayed=false, expired=true
	// charges: 1
}

// A 402 for a named operation is NotApplied only if the contract lists that status in Declines.
func Example_decline() {
	server := httptest.NewServer(idemtest.Always(idemtest.Status(http.StatusPaymentRequired)).Handler(nil))
	defer server.Close()
	baseURL := server.URL

	contract := keys.Custom(keys.API{Hosts: []string{baseURL}, Declines: []int{http.StatusPaymentRequired}})

	for _, client := range []*http.Client{idem.NewClient(idem.KeysHonoredBy(baseURL)), idem.NewClient(contract)} {
		report, _ := chargeOrder(context.Background(), client, baseURL, order{ID: "42", Amount: 100, CreatedAt: time.Now()})
		fmt.Println(report.Status, report.Outcome)
	}
	// Output:
	// 402 unknown
	// 402 not applied
}
