package otelidem_test

import (
	"fmt"
	"net/http/httptest"
	"strings"

	"go.opentelemetry.io/otel"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/otelidem"
)

// The first response is lost, so one charge produces two spans.
func ExampleWithTelemetry() {
	server := httptest.NewServer(idemtest.Script(idemtest.LoseReply()).Handler(idemtest.NewAPI(nil)))
	defer server.Close()
	contract := idem.KeysHonoredBy(server.URL)

	client := idem.NewClient(contract, otelidem.WithTelemetry())

	// The global provider may be set after the client is created.
	spans := tracetest.NewSpanRecorder()
	otel.SetTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)))

	resp, err := client.Post(server.URL+"/charges", "text/plain", strings.NewReader("42"))
	if err != nil {
		fmt.Println(err)
		return
	}
	defer resp.Body.Close()
	for _, span := range spans.Ended() {
		fmt.Println(span.Name(), span.Status().Code)
	}
	// Output:
	// POST Error
	// POST Unset
}
