package oteldedupe_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"path"
	"path/filepath"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/oteldedupe"
	"github.com/idemhttp/idem/dedupe/sqlite"
)

const responseDelay = 250 * time.Millisecond

// measurements holds the value of each series, by its encoded attributes.
type measurements struct {
	attemptCounts, deadLetterCounts map[string]int
	totalSeconds                    float64
}

// A scenario is the input of one relay of the queue "q", which runs for 5 seconds of fake time.
type scenario struct {
	calls        []dedupe.Call
	destinations []string
	dialErr      error // if nil, the server responds with the status code in the URL's path
	relayOptions []dedupe.RelayOption
}

func respondWithPathStatus(w http.ResponseWriter, r *http.Request) {
	time.Sleep(responseDelay)
	status, _ := strconv.Atoi(path.Base(r.URL.Path)) // WriteHeader panics for 0
	w.WriteHeader(status)
}

func runScenario(t *testing.T, s scenario) (m measurements) {
	synctest.Test(t, func(t *testing.T) {
		store, err := dedupe.Open(t.Context(), sqlite.File(filepath.Join(t.TempDir(), "outbox.db")))
		require.NoError(t, err)
		defer store.Close()
		_, err = store.Once(t.Context(), "test", "1", func(ctx context.Context, tx *dedupe.Tx) error {
			for _, call := range s.calls {
				call.Queue = "q"
				if _, err := tx.Enqueue(ctx, call); err != nil {
					return err
				}
			}
			return nil
		})
		require.NoError(t, err)

		client := httptest.NewTestServer(t, http.HandlerFunc(respondWithPathStatus)).Client()
		if s.dialErr != nil {
			dial := func(context.Context, string, string) (net.Conn, error) { return nil, s.dialErr }
			client = &http.Client{Transport: &http.Transport{DialContext: dial}}
		}
		reader := sdkmetric.NewManualReader()
		metrics := oteldedupe.WithMetrics(
			oteldedupe.WithMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))),
			oteldedupe.WithDestinations(s.destinations...))
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		defer cancel()
		// The backoff limits each call to one attempt.
		options := append([]dedupe.RelayOption{dedupe.WithQueue("q"), dedupe.WithBackoff(time.Hour, time.Hour), metrics}, s.relayOptions...)
		require.NoError(t, store.Relay(ctx, client, 24*time.Hour, options...))
		m = collectMeasurements(t, reader)
	})
	return m
}

func collectMeasurements(t *testing.T, reader sdkmetric.Reader) measurements {
	var collected metricdata.ResourceMetrics
	require.NoError(t, reader.Collect(t.Context(), &collected))
	require.Len(t, collected.ScopeMetrics, 1)
	m := measurements{attemptCounts: map[string]int{}, deadLetterCounts: map[string]int{}}
	for _, instrument := range collected.ScopeMetrics[0].Metrics {
		switch data := instrument.Data.(type) {
		case metricdata.Histogram[float64]:
			assert.Equal(t, "dedupe.outbox.attempt.duration s", instrument.Name+" "+instrument.Unit)
			for _, point := range data.DataPoints {
				m.attemptCounts[point.Attributes.Encoded(attribute.DefaultEncoder())] = int(point.Count)
				m.totalSeconds += point.Sum
			}
		case metricdata.Sum[int64]:
			assert.Equal(t, "dedupe.outbox.dead_letters {call}", instrument.Name+" "+instrument.Unit)
			for _, point := range data.DataPoints {
				m.deadLetterCounts[point.Attributes.Encoded(attribute.DefaultEncoder())] = int(point.Value)
			}
		}
	}
	return m
}

func TestAttemptsAndDeadLettersAreRecorded(t *testing.T) {
	m := runScenario(t, scenario{calls: []dedupe.Call{
		{URL: "http://a.example/200"}, {URL: "http://b.example/200"}, {URL: "http://a.example/503"}, {URL: "http://a.example/404"},
	}})

	assert.Equal(t, map[string]int{
		"dedupe.queue=q,http.response.status_code=200":                2,
		"dedupe.queue=q,error.type=503,http.response.status_code=503": 1,
		"dedupe.queue=q,error.type=404,http.response.status_code=404": 1,
	}, m.attemptCounts)
	assert.InDelta(t, 4*responseDelay.Seconds(), m.totalSeconds, 1e-9)
	assert.Equal(t, map[string]int{"dedupe.queue=q,http.response.status_code=404": 1}, m.deadLetterCounts)
}

func TestCustomersCannotIncreaseCardinality(t *testing.T) {
	const callCount = 150
	var calls []dedupe.Call
	for index := range callCount {
		calls = append(calls, dedupe.Call{URL: fmt.Sprintf("http://customer-%d.example/%d", index, 460+index%30)}) // nonstandard status codes
	}

	m := runScenario(t, scenario{calls: calls})

	assert.Equal(t, map[string]int{"dedupe.queue=q,error.type=_OTHER": callCount}, m.attemptCounts)
	assert.Equal(t, map[string]int{"dedupe.queue=q": callCount}, m.deadLetterCounts)
}

func TestOnlyListedDestinationsAreReported(t *testing.T) {
	m := runScenario(t, scenario{
		destinations: []string{" HTTP://Provider.example/v1 ", "topic:orders"},
		calls: []dedupe.Call{
			{URL: "http://provider.example/200"}, {URL: "http://PROVIDER.example:80/200"}, {URL: "http://provider.example:81/200"},
			{Topic: "orders"}, {Topic: "unlisted"},
		},
		relayOptions: []dedupe.RelayOption{dedupe.WithPublisher(func(context.Context, string, dedupe.Call) error { return nil })},
	})

	assert.Equal(t, map[string]int{
		"dedupe.queue=q,http.response.status_code=200,server.address=provider.example,server.port=80": 2,
		"dedupe.queue=q,http.response.status_code=200":                                                1,
		"dedupe.queue=q,messaging.destination.name=orders":                                            1,
		"dedupe.queue=q": 1,
	}, m.attemptCounts)
}

func TestErrorTypeOfAttemptWithoutResponse(t *testing.T) {
	for expectedType, s := range map[string]scenario{
		"timeout":  {relayOptions: []dedupe.RelayOption{dedupe.WithSendTimeout(responseDelay / 2)}},
		"canceled": {dialErr: context.Canceled},
		"dns":      {dialErr: &net.OpError{Op: "dial", Err: &net.DNSError{IsNotFound: true}}},
		"connect":  {dialErr: &net.OpError{Op: "dial", Err: errors.New("connection refused")}},
		"tls":      {dialErr: &tls.CertificateVerificationError{Err: errors.New("expired")}},
		"_OTHER":   {dialErr: errors.New("unclassified")},
	} {
		t.Run(expectedType, func(t *testing.T) {
			s.calls = []dedupe.Call{{URL: "http://a.example/200"}}
			assert.Equal(t, map[string]int{"dedupe.queue=q,error.type=" + expectedType: 1}, runScenario(t, s).attemptCounts)
		})
	}
}

func TestInvalidDestinationIsReportedByIndex(t *testing.T) {
	var handled error
	defer otel.SetErrorHandler(otel.GetErrorHandler())
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) { handled = err }))

	oteldedupe.WithMetrics(oteldedupe.WithDestinations("https://a.example", "a.example/secret", "topic:"))

	require.ErrorContains(t, handled, "index 1 is neither an http or https URL")
	require.ErrorContains(t, handled, "index 2")
	assert.NotContains(t, handled.Error(), "index 0")
	assert.NotContains(t, handled.Error(), "secret")
}
