// Payments sends 1,000 charges with each of three retry strategies to an unreliable API on
// loopback, and prints the results from the API's ledger. It exits with status 1 unless idem
// charged each order exactly once.
//
//	go run ./examples/payments
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strconv"
	"strings"
	"sync"
	"text/tabwriter"
	"time"

	"github.com/idemhttp/idem"
)

const (
	orderCount     = 1000
	workerCount    = 50
	attemptTimeout = 300 * time.Millisecond
)

type retryStrategy struct {
	name      string
	newClient func(apiURL string) *http.Client
}

var strategies = []retryStrategy{
	{"no retries", func(string) *http.Client {
		return &http.Client{Timeout: attemptTimeout}
	}},
	// A charge is not idempotent. WithSafeToRepeat simulates a retry loop that assumes that it is.
	{"retries, no key", func(string) *http.Client {
		return idem.NewClient(idem.NoKeys(), idem.WithSafeToRepeat(), idem.WithAttemptTimeout(attemptTimeout))
	}},
	{"idem", func(apiURL string) *http.Client {
		return idem.NewClient(idem.KeysHonoredBy(apiURL), idem.WithAttemptTimeout(attemptTimeout))
	}},
}

func main() {
	if _, err := compareStrategies(os.Stdout, strategies); err != nil {
		fmt.Fprintln(os.Stderr, "payments:", err)
		os.Exit(1)
	}
}

// compareStrategies prints a table of results to out. It returns an error unless the last strategy
// charged every order exactly once.
func compareStrategies(out io.Writer, strategies []retryStrategy) ([]chargeCounts, error) {
	fmt.Fprintf(out, "%d charges to an API that loses responses, stalls, and returns 429 and 5xx.\n\n", orderCount)
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	fmt.Fprintln(table, "\tcharged once\ttwice or more\tnever\trequests")
	var results []chargeCounts
	for _, strategy := range strategies {
		t := chargeAll(strategy)
		results = append(results, t)
		fmt.Fprintf(table, "%s\t%d\t%d\t%d\t%d\n", strategy.name, t.chargedOnce, t.duplicated, t.missing, t.requestCount)
	}
	if err := table.Flush(); err != nil {
		return nil, err
	}
	if results[len(results)-1].chargedOnce != orderCount {
		return results, errors.New("not every order was charged exactly once")
	}
	return results, nil
}

func chargeAll(strategy retryStrategy) chargeCounts {
	api := newAPI()
	server := httptest.NewServer(api)
	client := strategy.newClient(server.URL)
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()

	var wg sync.WaitGroup
	for worker := range workerCount {
		wg.Go(func() {
			for order := worker; order < orderCount; order += workerCount {
				postCharge(ctx, client, server.URL, order)
			}
		})
	}
	wg.Wait()
	server.Close() // waits for running handlers
	return api.countCharges()
}

// postCharge ignores the response, because the results are read from the API's ledger.
func postCharge(ctx context.Context, client *http.Client, apiURL string, order int) {
	req, _ := http.NewRequestWithContext(ctx, http.MethodPost, apiURL+"/charges", strings.NewReader(strconv.Itoa(order)))
	if resp, err := client.Do(req); err == nil {
		_, _ = io.Copy(io.Discard, resp.Body)
		resp.Body.Close()
	}
}
