package otelidem_test

import (
	"context"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/propagation"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/otelidem"
)

const chargesURL = "https://api.example.com/charges"

// A fixture is an instrumented client with recorders for its spans and metrics.
type fixture struct {
	t              *testing.T
	client         *http.Client
	tracerProvider *sdktrace.TracerProvider
	spans          *tracetest.SpanRecorder
	metrics        *sdkmetric.ManualReader
}

// newFixture returns a fixture that sends every request to h, unless opts set another base transport.
func newFixture(t *testing.T, h http.Handler, opts ...idem.Option) *fixture {
	f := &fixture{t: t, spans: tracetest.NewSpanRecorder(), metrics: sdkmetric.NewManualReader()}
	f.tracerProvider = sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(f.spans))
	telemetry := otelidem.WithTelemetry(
		otelidem.WithTracerProvider(f.tracerProvider),
		otelidem.WithMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(f.metrics))),
		otelidem.WithPropagator(propagation.NewCompositeTextMapPropagator(propagation.TraceContext{})))
	f.client = idem.NewClient(idem.KeysHonoredBy("*"), append([]idem.Option{idem.WithBase(idemtest.InMemory(t, h)), telemetry}, opts...)...)
	return f
}

func newAPIWithFaults(faults ...idemtest.Fault) http.Handler {
	return idemtest.Script(faults...).Handler(idemtest.NewAPI(nil))
}

// sendRequest sends a request, drains the response body, and returns the call's report.
func (f *fixture) sendRequest(ctx context.Context, method, url string) idem.Report {
	req, err := http.NewRequestWithContext(ctx, method, url, strings.NewReader(""))
	require.NoError(f.t, err)
	resp, err := f.client.Do(req)
	if err == nil {
		defer resp.Body.Close()
		_, err = io.Copy(io.Discard, resp.Body)
	}
	require.NotContains(f.t, req.Header, "Traceparent", "the caller's request was changed")
	return idem.Inspect(resp, err)
}

type labels = map[string]string

func toLabels(attrs []attribute.KeyValue) labels {
	l := labels{}
	for _, a := range attrs {
		l[string(a.Key)] = a.Value.String()
	}
	return l
}

// A dataPoint is the value of one time series. For a counter, count is the value and sum is 0.
type dataPoint struct {
	labels labels
	count  int
	sum    float64
}

func (f *fixture) collectDataPoints(name string) (points []dataPoint) {
	var resourceMetrics metricdata.ResourceMetrics
	require.NoError(f.t, f.metrics.Collect(f.t.Context(), &resourceMetrics))
	for _, m := range resourceMetrics.ScopeMetrics[0].Metrics {
		if m.Name != name {
			continue
		}
		switch data := m.Data.(type) {
		case metricdata.Sum[int64]:
			for _, d := range data.DataPoints {
				points = append(points, dataPoint{labels: toLabels(d.Attributes.ToSlice()), count: int(d.Value)})
			}
		case metricdata.Histogram[float64]:
			for _, d := range data.DataPoints {
				points = append(points, dataPoint{toLabels(d.Attributes.ToSlice()), int(d.Count), d.Sum})
			}
		}
	}
	return points
}

// countByLabel sums the counts of metric name, grouped by the value of label. A missing label has the
// value "".
func (f *fixture) countByLabel(name, label string) map[string]int {
	counts := map[string]int{}
	for _, series := range f.collectDataPoints(name) {
		counts[series.labels[label]] += series.count
	}
	return counts
}

func (f *fixture) sumSeconds(name string) (sum float64) {
	for _, series := range f.collectDataPoints(name) {
		sum += series.sum
	}
	return sum
}
