package otelidem

import (
	"context"
	"errors"
	"net/http"
	"net/url"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/semconv/v1.45.0/httpconv"

	"github.com/idemhttp/idem"
)

// callDurationBuckets extends the semantic conventions' request duration buckets with 0, for calls
// that never wait, and with 30 to 120 seconds, for calls with long retry delays.
var callDurationBuckets = metric.WithExplicitBucketBoundaries(0, .005, .01, .025, .05, .075, .1, .25, .5, .75, 1, 2.5, 5, 7.5, 10, 30, 60, 120)

type metrics struct {
	attemptDuration            httpconv.ClientRequestDuration
	attemptCount               metric.Int64Counter
	callDuration, waitDuration metric.Float64Histogram
	queuedCallCount            metric.Int64UpDownCounter
	series                     *seriesCache
	httpSeries                 *seriesCache // separate, so that Host headers cannot exhaust the server limit of series
	methods                    knownMethods
}

// newMetrics creates the instruments. As with metric.Meter, they are usable even if the error is not
// nil.
func newMetrics(meter metric.Meter, methods knownMethods) (*metrics, error) {
	m := &metrics{series: newSeriesCache(), httpSeries: newSeriesCache(), methods: methods}
	var errs [5]error
	m.attemptDuration, errs[0] = httpconv.NewClientRequestDuration(meter)
	m.attemptCount, errs[1] = meter.Int64Counter("idem.client.attempts", metric.WithUnit("{attempt}"),
		metric.WithDescription("Number of completed attempts."))
	m.callDuration, errs[2] = meter.Float64Histogram("idem.client.call.duration", metric.WithUnit("s"), callDurationBuckets,
		metric.WithDescription("Duration of calls, with all their attempts and the response body."))
	m.waitDuration, errs[3] = meter.Float64Histogram("idem.client.call.wait", metric.WithUnit("s"), callDurationBuckets,
		metric.WithDescription("Time that calls spent in backoff or throttled."))
	m.queuedCallCount, errs[4] = meter.Int64UpDownCounter("idem.client.queued_calls", metric.WithUnit("{call}"),
		metric.WithDescription("Number of calls queued by throttling, excluding those in backoff."))
	return m, errors.Join(errs[:]...)
}

func (m *metrics) recordAttempt(ctx context.Context, target metricLabels, origin serverAddress, a idem.Attempt) {
	m.attemptDuration.Inst().Record(ctx, a.Took.Seconds(), m.httpSeries.getAttributeOption(target.withResult(a)))
	target.server, target.reason, target.resend = origin, formatReason(a.Reason), attribute.BoolValue(a.Number > 1)
	m.attemptCount.Add(ctx, 1, m.series.getAttributeOption(target))
}

func (m *metrics) recordEnqueue(req *http.Request) (recordDequeue func()) {
	ctx, serverOption := req.Context(), m.series.getAttributeOption(metricLabels{server: parseServerAddress(req.URL)})
	m.queuedCallCount.Add(ctx, 1, serverOption)
	return func() { m.queuedCallCount.Add(ctx, -1, serverOption) }
}

func (m *metrics) recordCall(req *http.Request, report idem.Report, err error) {
	if req.Response != nil { // the report's durations include earlier redirect hops
		previousHops := idem.Inspect(req.Response, nil)
		report.Took, report.Waited = report.Took-previousHops.Took, report.Waited-previousHops.Waited
	}
	ctx, l := req.Context(), metricLabels{server: serverAddress{address: otherValue}, method: m.methods.normalizeMethod(req)}
	if origin, err := url.Parse(report.Origin); err == nil {
		l.server = parseServerAddress(origin)
	}
	m.waitDuration.Record(ctx, report.Waited.Seconds(), m.series.getAttributeOption(l))

	l.reason, l.errorType = formatReason(report.Reason), classifyErrorType(ctx, report.Status, report.Reason, err)
	if !report.Read && report.Reason != idem.ReasonRedirect {
		l.outcome = outcomeLabels[report.Outcome]
	}
	m.callDuration.Record(ctx, report.Took.Seconds(), m.series.getAttributeOption(l))
}
