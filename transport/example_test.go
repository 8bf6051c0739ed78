package transport_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
	"github.com/idemhttp/idem/transport"
)

func ExampleNew() {
	server := httptest.NewServer(idemtest.Script(idemtest.LoseReply()).Handler(idemtest.NewAPI(nil)))
	defer server.Close()

	t, err := transport.New(transport.Config{
		Contract:       keys.Custom(keys.API{Hosts: []string{server.URL}}),
		MaxAttempts:    3,
		AttemptTimeout: 10 * time.Second,
	})
	if err != nil {
		panic(err)
	}
	resp, err := (&http.Client{Transport: t}).Post(server.URL+"/charges", "", nil)
	if err == nil {
		defer resp.Body.Close()
	}
	report := transport.Inspect(resp, err)
	fmt.Println(report.Outcome, "after", report.Attempts, "attempts")
	// Output: applied after 2 attempts
}

func ExampleNew_invalid() {
	_, err := transport.New(transport.Config{
		Contract: keys.None(), MaxAttempts: -1,
		Replicas: [][]string{{"https://east.example.com"}}, Tokens: []transport.TokenSource{{Origin: "east.example.com"}},
	})
	fmt.Println(err)
	// Output:
	// MaxAttempts must not be negative
	// Replicas: got ["https://east.example.com"], need at least two origins, including the one that requests name
	// element 0 of Tokens: its Fetch is nil
}
