// Package oteldedupe records OpenTelemetry metrics for the relays of a dedupe outbox.
//
//	err := store.Relay(ctx, client, retention, oteldedupe.WithMetrics())
//
// # Metrics
//
//	dedupe.outbox.attempt.duration  duration of each attempt, with error.type if it failed
//	dedupe.outbox.dead_letters      calls that the relay has stopped retrying
//
// Both have dedupe.queue, which is empty for the default queue, and http.response.status_code if the
// attempt received a response with a standard status code. error.type is that status code, timeout,
// canceled, dns, connect, tls or _OTHER.
//
// Every attribute has bounded cardinality, even if customers choose the URLs and the responses. A
// destination is reported only if [WithDestinations] lists it. No attribute contains a URL path, a
// call ID or error text.
package oteldedupe

import (
	"cmp"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	"github.com/idemhttp/idem/dedupe"
)

const instrumentationScope = "github.com/idemhttp/idem/dedupe/oteldedupe"

// An Option changes a setting of [WithMetrics].
type Option func(*config)

type config struct {
	meterProvider metric.MeterProvider
	destinations  []string
}

// WithMeterProvider sets the provider that creates metric instruments. The default, which nil also
// selects, is the global provider.
func WithMeterProvider(p metric.MeterProvider) Option { return func(c *config) { c.meterProvider = p } }

// WithDestinations adds destinations that have their own series. A URL, such as
// "https://api.example.com", matches by scheme, host and port, and is reported as server.address and
// server.port. "topic:name" is reported as messaging.destination.name. Any other string is an error,
// which [WithMetrics] passes to [otel.Handle].
func WithDestinations(destinations ...string) Option {
	return func(c *config) { c.destinations = append(c.destinations, destinations...) }
}

// WithMetrics returns a relay option that records metrics. Several relays may share it, and their
// other hooks still run.
func WithMetrics(opts ...Option) dedupe.RelayOption {
	var c config
	for _, opt := range opts {
		opt(&c)
	}
	meter := cmp.Or(c.meterProvider, otel.GetMeterProvider()).Meter(instrumentationScope, metric.WithSchemaURL(semconv.SchemaURL))
	m, err := newMetrics(meter, c.destinations)
	if err != nil {
		otel.Handle(err)
	}
	return combineOptions(dedupe.WithAttemptHook(m.recordAttempt), dedupe.WithDeadLetterHook(m.recordDeadLetter))
}

// combineOptions returns an option that applies first and second. It is generic because the
// parameter type of dedupe.RelayOption is unexported.
func combineOptions[O ~func(T) error, T any](first, second O) O {
	return func(target T) error { return cmp.Or(first(target), second(target)) }
}
