package idemtest_test

import (
	"net/http"
	"testing"

	"github.com/idemhttp/idem/idemtest"
)

func ExampleCheck() {
	var t *testing.T // the parameter of your test function

	mux := http.NewServeMux()
	mux.Handle("POST /refunds", idemtest.NewAPI(nil)) // your handler, inside its middleware

	idemtest.Check(t, mux, idemtest.Endpoint{Path: "/refunds", Body: "amount=5", OtherBody: "amount=6"})
}
