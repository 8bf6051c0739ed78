package main

import (
	"fmt"
	"net/http/httptest"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/otelidem"
)

func main() {
	server := httptest.NewServer(idemtest.Script(idemtest.LoseReply()).Handler(idemtest.NewAPI(nil)))
	defer server.Close()
	spans := tracetest.NewSpanRecorder()
	telemetry := otelidem.WithTelemetry(otelidem.WithTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))))

	r := idem.Inspect(idem.NewClient(idem.KeysHonoredBy(server.URL), telemetry).Post(server.URL, "text/plain", nil))
	fmt.Println(r.Outcome, len(spans.Ended()), "spans")
}
