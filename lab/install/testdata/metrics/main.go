package main

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"time"

	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/oteldedupe"
	"github.com/idemhttp/idem/dedupe/sqlite"
)

func main() {
	store, err := dedupe.Open(context.Background(), sqlite.File("shop.db"))
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
	receiver := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer receiver.Close()

	ctx, reader := context.Background(), sdkmetric.NewManualReader()
	metrics := oteldedupe.WithMetrics(oteldedupe.WithMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))))
	go store.Relay(ctx, receiver.Client(), 24*time.Hour, metrics)
	if _, err := store.Send(ctx, "charge 1", dedupe.Call{URL: receiver.URL}); err != nil {
		log.Fatal(err)
	}
	var collected metricdata.ResourceMetrics
	if err := reader.Collect(ctx, &collected); err != nil {
		log.Fatal(err)
	}
	fmt.Println(collected.ScopeMetrics[0].Metrics[0].Name)
}
