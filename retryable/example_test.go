package retryable_test

import (
	"fmt"
	"log"
	"net/http/httptest"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/retryable"
)

func ExampleNewClient() {
	api := idemtest.NewAPI(nil)
	server := httptest.NewServer(idemtest.Script(idemtest.LoseReply()).Handler(api))
	defer server.Close()
	baseURL := server.URL

	client := retryable.NewClient(idem.KeysHonoredBy(baseURL)) // was retryablehttp.NewClient()

	resp, err := client.Post(baseURL+"/charges", "application/json", []byte(`{"amount": 42}`))
	if err != nil {
		log.Print(err)
		return
	}
	defer resp.Body.Close()
	fmt.Println(resp.Status, "charges:", api.Effects())
	// Output: 201 Created charges: 1
}
