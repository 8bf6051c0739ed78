package idem_test

import (
	"context"
	"fmt"
	"log"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"time"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

// The response from the first replica is lost, and the second replica replays it.
func ExampleWithReplicas() {
	api := idemtest.NewAPI(nil)
	first, second := httptest.NewServer(idemtest.Always(idemtest.LoseReply()).Handler(api)), httptest.NewServer(api)
	defer first.Close()
	defer second.Close()
	east, west := first.URL, second.URL

	client := idem.NewClient(idem.KeysHonoredBy(east, west), idem.WithReplicas(east, west))
	resp, err := client.Post(east+"/charges", "application/json", strings.NewReader(`{"amount": 42}`))
	if err != nil {
		log.Print(err)
		return
	}
	defer resp.Body.Close()

	fmt.Println("response from west:", idem.Inspect(resp, err).Origin == west, "charges:", api.Effects())
	// Output: response from west: true charges: 1
}

// WithDone delivers the Report even when an SDK hides the response and returns only an error.
func ExampleWithDone() {
	server := httptest.NewServer(idemtest.Always(idemtest.Status(http.StatusPaymentRequired)).Handler(nil))
	defer server.Close()
	client, ctx := idem.NewClient(idem.KeysHonoredBy(server.URL)), context.Background()
	charge := func(ctx context.Context) error {
		req, _ := http.NewRequestWithContext(ctx, http.MethodPost, server.URL, strings.NewReader(`{"amount": 42}`))
		resp, err := client.Do(req)
		if err != nil {
			return err
		}
		return resp.Body.Close()
	}

	var report idem.Report
	err := charge(idem.NewContext(ctx, idem.WithDone(func(r idem.Report) { report = r })))

	fmt.Println(err, report.Status, report.Outcome)
	// Output: <nil> 402 not applied
}

// Validate checks options at startup: here for a service, a batch job and a command-line tool.
func ExampleValidate() {
	contract, logger := idem.KeysHonoredBy("api.example.com"), slog.Default()

	service := []idem.Option{idem.WithMaxWait(2 * time.Second), idem.WithIdleTimeout(30 * time.Second), idem.WithLogger(logger)}

	batch := []idem.Option{
		idem.WithMaxAttempts(100), idem.WithMaxWait(30 * time.Minute),
		idem.WithIdleTimeout(5 * time.Minute), idem.WithLogger(logger),
	}

	commandLine := []idem.Option{
		idem.WithoutBudget(), idem.WithMaxAttempts(4), idem.WithMaxWait(5 * time.Second),
		idem.WithAttemptTimeout(8 * time.Second), idem.WithIdleTimeout(8 * time.Second),
		idem.WithObserver(func(a idem.Attempt) {
			if a.Retry {
				fmt.Fprintf(os.Stderr, "%s; trying again in %v\n", a.Reason, a.Wait.Round(time.Millisecond))
			}
		}),
	}

	for _, opts := range [][]idem.Option{service, batch, commandLine, {idem.WithReplicas("eu.example.com/v1", "us.example.com")}} {
		fmt.Println(idem.Validate(contract, opts...))
	}
	// Output:
	// <nil>
	// <nil>
	// <nil>
	// idem: WithReplicas: origin "eu.example.com/v1" has a path; give only its scheme and host
}

func ExampleWithThrottleKey() {
	server := httptest.NewServer(idemtest.Script(idemtest.Status(http.StatusTooManyRequests)).Handler(idemtest.NewAPI(nil)))
	defer server.Close()
	client := idem.NewClient(idem.NoKeys())
	ctx, accountID := context.Background(), "acct_1"

	account := idem.NewContext(ctx, idem.WithThrottleKey(accountID))
	req, _ := http.NewRequestWithContext(account, http.MethodPost, server.URL+"/messages", nil)
	printOutcome(client.Do(req))
	// Output: applied after 2
}
