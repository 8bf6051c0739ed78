package keys_test

import (
	"encoding/json/v2"
	"fmt"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/keys"
)

func interpretResponse(resp *http.Response) keys.Meaning {
	var problem struct {
		Code string `json:"code"`
	}
	if resp.StatusCode < 400 || json.UnmarshalRead(resp.Body, &problem) != nil {
		return keys.Usual
	}
	switch problem.Code {
	case "already_created":
		return keys.Applied
	case "insufficient_funds":
		return keys.Declined
	case "account_locked":
		return keys.TryAgain
	}
	return keys.Usual
}

// This API returns error codes that are more specific than its HTTP status codes.
func ExampleAPI() {
	codes := make(chan string, 3)
	codes <- "account_locked"
	codes <- "already_created"
	codes <- "insufficient_funds"
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		code := <-codes
		w.Header().Set("X-Replayed", fmt.Sprint(code == "already_created"))
		http.Error(w, fmt.Sprintf(`{"code": %q}`, code), http.StatusUnprocessableEntity)
	}))
	defer server.Close()
	baseURL := server.URL

	contract := keys.Custom(keys.API{
		Hosts:        []string{baseURL},
		Methods:      []string{"POST"},
		Paths:        []string{"/payouts", "/payouts/*/cancel"},
		Header:       "X-Request-Key",
		Retention:    48 * time.Hour,
		MaxKeyLength: 64,
		ReplayHeader: "X-Replayed",
		Interpret:    interpretResponse,
	})

	client := idem.NewClient(contract)
	for range 2 {
		resp, err := client.Post(baseURL+"/payouts", "application/json", nil)
		if err == nil {
			resp.Body.Close()
		}
		report := idem.Inspect(resp, err)
		fmt.Printf("%v: attempts %d, replayed %v\n", report.Outcome, report.Attempts, report.Replayed)
	}
	// Output:
	// applied: attempts 2, replayed true
	// not applied: attempts 1, replayed false
}
