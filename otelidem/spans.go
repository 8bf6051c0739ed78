package otelidem

import (
	"cmp"
	"context"
	"net/http"
	"net/url"
	"strings"

	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/idemhttp/idem"
)

type attemptTracer struct {
	tracer     trace.Tracer
	propagator propagation.TextMapPropagator
}

// startSpan starts the span of an attempt, and injects its context into req.Header.
func (s attemptTracer) startSpan(req *http.Request, target metricLabels) (context.Context, trace.Span) {
	name, attrs := target.method, append(target.toAttributes(), semconv.URLFull(redactURL(req.URL)))
	if name == otherValue {
		name, attrs = "HTTP", append(attrs, semconv.HTTPRequestMethodOriginal(cmp.Or(req.Method, http.MethodGet)))
	}
	ctx, span := s.tracer.Start(req.Context(), name, trace.WithSpanKind(trace.SpanKindClient), trace.WithAttributes(attrs...))
	s.propagator.Inject(ctx, propagation.HeaderCarrier(req.Header))
	return ctx, span
}

func endSpan(span trace.Span, a idem.Attempt) {
	defer span.End()
	if !span.IsRecording() {
		return
	}
	result := metricLabels{reason: formatReason(a.Reason)}.withResult(a)
	attrs := result.toAttributes()
	if a.Number > 1 {
		attrs = append(attrs, semconv.HTTPRequestResendCount(a.Number-1))
	}
	if a.Key != "" {
		attrs = append(attrs, idempotencyKey.String(a.Key), outcomeKey.String(outcomeLabels[a.Outcome]))
	}
	span.SetAttributes(attrs...)
	if result.errorType != "" {
		span.SetStatus(codes.Error, "") // no description: error text may contain the URL or response data
	}
}

// redactURL returns u without its fragment, and with its userinfo and query values replaced by
// REDACTED.
func redactURL(u *url.URL) string {
	redacted := url.URL{Scheme: u.Scheme, Host: u.Host, Path: u.Path, RawPath: u.RawPath}
	if u.User != nil {
		redacted.User = url.UserPassword("REDACTED", "REDACTED")
	}
	if u.RawQuery != "" {
		params := strings.Split(u.RawQuery, "&")
		for i, param := range params {
			params[i] = "REDACTED"
			// A parameter without a value may be an access token, possibly with base64 padding.
			if name, _, hasValue := strings.Cut(strings.TrimRight(param, "="), "="); hasValue {
				params[i] = name + "=REDACTED"
			}
		}
		redacted.RawQuery = strings.Join(params, "&")
	}
	return redacted.String()
}
