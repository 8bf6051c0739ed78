package main

import (
	"fmt"
	"net/http/httptest"
	"strings"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

func main() {
	api := idemtest.NewAPI(nil)
	server := httptest.NewServer(idemtest.Script(idemtest.LoseReply()).Handler(api))
	defer server.Close()

	r := idem.Inspect(idem.NewClient(idem.KeysHonoredBy(server.URL)).Post(server.URL, "text/plain", strings.NewReader("42")))
	fmt.Println(r.Outcome, r.Attempts, api.Effects())
}
