package main

import (
	"context"
	"net/http"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/idemhttp/idem/dedupe"
)

const (
	paymentQueue = "payments"
	webhookQueue = "webhooks"

	// providerRetention is how long the provider retains an idempotency key.
	providerRetention = 24 * time.Hour

	// webhookRetention gives three days of retries, because a relay stops at 90% of its retention.
	webhookRetention = 80 * time.Hour
)

// runRelays runs one relay for each queue until ctx is done or either fails.
func (a *api) runRelays(ctx context.Context, providerTransport, webhookTransport http.RoundTripper) error {
	providerClient := &http.Client{Transport: providerTransport}
	webhookClient := &http.Client{Transport: signingTransport{base: webhookTransport, getSecret: a.getSecret}}

	relays, ctx := errgroup.WithContext(ctx)
	relays.Go(func() error {
		return a.store.Relay(ctx, providerClient, providerRetention, dedupe.WithQueue(paymentQueue))
	})
	relays.Go(func() error {
		return a.store.Relay(ctx, webhookClient, webhookRetention,
			dedupe.WithQueue(webhookQueue),
			dedupe.WithRetryRule(func(int, http.Header) bool { return true }), // every non-2xx response
			dedupe.WithBackoff(5*time.Second, time.Hour))
	})
	return relays.Wait()
}
