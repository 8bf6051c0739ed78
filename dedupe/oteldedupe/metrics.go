package oteldedupe

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	"github.com/idemhttp/idem/dedupe"
)

// attemptDurationBuckets extends the semantic conventions' request duration buckets with 30 seconds,
// the relay's default send timeout, and with 60.
var attemptDurationBuckets = metric.WithExplicitBucketBoundaries(.005, .01, .025, .05, .075, .1, .25, .5, .75, 1, 2.5, 5, 7.5, 10, 30, 60)

type metrics struct {
	attemptDuration metric.Float64Histogram
	deadLetterCount metric.Int64Counter
	destinations    destinationAllowlist
}

// newMetrics creates the instruments. As with metric.Meter, they are usable even if the error is not
// nil.
func newMetrics(meter metric.Meter, destinations []string) (*metrics, error) {
	var m metrics
	var errs [3]error
	m.attemptDuration, errs[0] = meter.Float64Histogram("dedupe.outbox.attempt.duration", metric.WithUnit("s"), attemptDurationBuckets,
		metric.WithDescription("Duration of attempts to send outbox calls."))
	m.deadLetterCount, errs[1] = meter.Int64Counter("dedupe.outbox.dead_letters", metric.WithUnit("{call}"),
		metric.WithDescription("Number of outbox calls that became dead letters."))
	m.destinations, errs[2] = newDestinationAllowlist(destinations)
	return &m, errors.Join(errs[:]...)
}

func (m *metrics) recordAttempt(ctx context.Context, a dedupe.Attempt) {
	attributes := buildAttributes(a, m.destinations)
	if a.Err != nil {
		attributes = append(attributes, semconv.ErrorTypeKey.String(classifyErrorType(a)))
	}
	m.attemptDuration.Record(ctx, a.Duration.Seconds(), metric.WithAttributes(attributes...))
}

func (m *metrics) recordDeadLetter(ctx context.Context, a dedupe.Attempt) {
	m.deadLetterCount.Add(ctx, 1, metric.WithAttributes(buildAttributes(a, m.destinations)...))
}
