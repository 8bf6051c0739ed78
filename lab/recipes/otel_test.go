package recipes

import (
	"net/http"
	"testing"
	"time"

	"go.opentelemetry.io/contrib/instrumentation/net/http/otelhttp"
	"go.opentelemetry.io/otel/propagation"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/otelidem"
)

// A stubTransport responds without network I/O, whose variance would exceed the measured overhead.
type stubTransport struct{}

func (stubTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	resp := &http.Response{StatusCode: http.StatusCreated, ProtoMajor: 1, ProtoMinor: 1, Header: http.Header{}, Body: http.NoBody, Request: req}
	return resp, req.Body.Close()
}

// BenchmarkTelemetry reports the time that each library adds to a keyed write, with every span
// sampled. The clients run in interleaved batches, so that system load affects them equally.
func BenchmarkTelemetry(b *testing.B) {
	tracerProvider, meterProvider := sdktrace.NewTracerProvider(), sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewManualReader()))
	contract, base := idem.KeysHonoredBy("api.example.com"), idem.WithBase(stubTransport{})
	clients := [...]*http.Client{
		idem.NewClient(contract, base),
		idem.NewClient(contract, base, otelidem.WithTelemetry(
			otelidem.WithTracerProvider(tracerProvider), otelidem.WithMeterProvider(meterProvider), otelidem.WithPropagator(propagation.TraceContext{}))),
		idem.NewClient(contract, idem.WithBase(otelhttp.NewTransport(stubTransport{},
			otelhttp.WithTracerProvider(tracerProvider), otelhttp.WithMeterProvider(meterProvider), otelhttp.WithPropagators(propagation.TraceContext{})))),
	}
	const batchSize = 1000
	var durations [len(clients)]time.Duration
	for b.Loop() {
		for i, client := range clients {
			start := time.Now()
			for range batchSize {
				if _, err := sendPost(b.Context(), client, "https://api.example.com/charges"); err != nil {
					b.Fatal(err)
				}
			}
			durations[i] += time.Since(start)
		}
	}
	nanosecondsPerCall := func(d time.Duration) float64 { return float64(d.Nanoseconds()) / float64(b.N*batchSize) }
	b.ReportMetric(nanosecondsPerCall(durations[0]), "ns/op")
	b.ReportMetric(nanosecondsPerCall(durations[1]-durations[0]), "otelidem-ns/op")
	b.ReportMetric(nanosecondsPerCall(durations[2]-durations[0]), "otelhttp-ns/op")
	b.ReportMetric(float64(durations[1]-durations[0])/float64(durations[2]-durations[0]), "otelidem/otelhttp")
}
