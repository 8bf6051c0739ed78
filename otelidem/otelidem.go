// Package otelidem instruments an idem client with OpenTelemetry spans and metrics.
//
//	client := idem.NewClient(contract, otelidem.WithTelemetry())
//
// # Spans
//
// Each attempt is a client span, a child of the caller's span, and is propagated to the server. It
// follows the HTTP semantic conventions, and ends when the response header arrives. It also has
// idem.reason and, for a write with a key, idem.key and the current idem.outcome. It contains the URL
// path, but no query value, fragment, user name, password, other header value or error text.
//
// # Metrics
//
//	http.client.request.duration  duration of each attempt, until the response header
//	idem.client.attempts          attempts, by idem.reason and idem.resend
//	idem.client.call.duration     duration of each call, by idem.reason and a write's idem.outcome
//	idem.client.call.wait         time that each call spent in backoff or throttled
//	idem.client.queued_calls      calls queued by throttling, excluding those in backoff
//
// Each hop of a redirect counts as a call, and only the last has an outcome.
//
// In spans and http.client.request.duration, server.address and server.port are those of the
// Host header. The idem.client instruments use the URL's, by which idem throttles and fails over.
//
// Every metric attribute has bounded cardinality. The first 100 servers are reported by address. Later
// servers and nonstandard methods are reported as _OTHER. The environment variable
// OTEL_INSTRUMENTATION_HTTP_KNOWN_METHODS, a case-sensitive, comma-separated list, replaces the
// standard methods. [WithTelemetry] reads it. error.type is a status code of 400 or more, timeout,
// dns, connect, tls or _OTHER. idem.reason is the name of an [idem.Reason] in snake case, such as
// rate_limited.
package otelidem

import (
	"cmp"
	"net/http"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/idemhttp/idem"
)

const instrumentationScope = "github.com/idemhttp/idem/otelidem"

// An Option overrides one of OpenTelemetry's global settings. A nil argument selects the global
// setting.
type Option func(*config)

type config struct {
	tracerProvider trace.TracerProvider
	meterProvider  metric.MeterProvider
	propagator     propagation.TextMapPropagator
}

// WithTracerProvider sets the provider that creates spans.
func WithTracerProvider(p trace.TracerProvider) Option {
	return func(c *config) { c.tracerProvider = p }
}

// WithMeterProvider sets the provider that creates metric instruments.
func WithMeterProvider(p metric.MeterProvider) Option { return func(c *config) { c.meterProvider = p } }

// WithPropagator sets the propagator that injects the span context into request headers. The global
// propagator is a no-op until the program calls [otel.SetTextMapPropagator].
func WithPropagator(p propagation.TextMapPropagator) Option {
	return func(c *config) { c.propagator = p }
}

// WithTelemetry returns a client option that records spans and metrics. Create it once and share it
// among clients, because each returned option has a separate limit of 100 servers.
func WithTelemetry(opts ...Option) idem.Option {
	var c config
	for _, opt := range opts {
		opt(&c)
	}
	s := attemptTracer{
		tracer:     cmp.Or(c.tracerProvider, otel.GetTracerProvider()).Tracer(instrumentationScope, trace.WithSchemaURL(semconv.SchemaURL)),
		propagator: cmp.Or(c.propagator, otel.GetTextMapPropagator()),
	}
	methods := loadKnownMethods()
	m, err := newMetrics(cmp.Or(c.meterProvider, otel.GetMeterProvider()).Meter(instrumentationScope, metric.WithSchemaURL(semconv.SchemaURL)), methods)
	if err != nil {
		otel.Handle(err)
	}
	return idem.WithTrace(idem.Trace{
		Send: func(req *http.Request) func(idem.Attempt) {
			target, origin := metricLabels{server: parseAuthority(req), method: methods.normalizeMethod(req)}, parseServerAddress(req.URL)
			ctx, span := s.startSpan(req, target)
			return func(a idem.Attempt) {
				m.recordAttempt(ctx, target, origin, a)
				endSpan(span, a)
			}
		},
		Queue: m.recordEnqueue,
		Done:  m.recordCall,
	})
}
