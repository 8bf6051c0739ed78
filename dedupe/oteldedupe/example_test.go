package oteldedupe_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"time"

	"go.opentelemetry.io/otel"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/oteldedupe"
	"github.com/idemhttp/idem/dedupe/sqlite"
)

func ExampleWithMetrics() {
	reader := sdkmetric.NewManualReader()
	otel.SetMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader)))
	provider := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer provider.Close()
	directory, err := os.MkdirTemp("", "oteldedupe")
	if err != nil {
		log.Print(err)
		return
	}
	defer os.RemoveAll(directory)
	ctx := context.Background()
	store, err := dedupe.Open(ctx, sqlite.File(filepath.Join(directory, "outbox.db")))
	if err != nil {
		log.Print(err)
		return
	}
	defer store.Close()

	metrics := oteldedupe.WithMetrics(oteldedupe.WithDestinations(provider.URL))
	go store.Relay(ctx, http.DefaultClient, 24*time.Hour, dedupe.WithQueue("payments"), metrics) //nolint:errcheck // Close stops it

	if _, err := store.Send(ctx, "charge 1", dedupe.Call{Queue: "payments", URL: provider.URL + "/charges"}); err != nil {
		log.Print(err)
		return
	}
	var collected metricdata.ResourceMetrics
	if err := reader.Collect(ctx, &collected); err != nil {
		log.Print(err)
		return
	}
	fmt.Println(collected.ScopeMetrics[0].Metrics[0].Name)
	// Output: dedupe.outbox.attempt.duration
}
