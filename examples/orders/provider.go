package main

import (
	"context"
	"crypto/rand"
	"net"
	"net/http"
	"time"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/examples/internal/service"
)

const (
	// embeddedProviderURL has no port, because outbox calls persist across restarts and the port
	// changes.
	embeddedProviderURL = "http://provider.invalid"

	cardLimit = 10_000
)

// A provider simulates a payment provider. Its client dials its server for every URL.
type provider struct {
	server *http.Server
	client *http.Client
}

// startProvider starts a provider whose idempotency keys are in store, so that they persist across
// restarts.
func startProvider(store *dedupe.Store) (*provider, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	deduplicate := store.Middleware(func(*http.Request) string { return "provider" }, dedupe.WithRetention(providerRetention))
	dial := func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, listener.Addr().String())
	}
	p := &provider{
		server: &http.Server{Handler: deduplicate(http.HandlerFunc(postCharge)), ReadTimeout: 30 * time.Second},
		client: &http.Client{Transport: &http.Transport{DialContext: dial}},
	}
	go p.server.Serve(listener) //nolint:errcheck // returns ErrServerClosed after Close
	return p, nil
}

func postCharge(w http.ResponseWriter, r *http.Request) {
	amount, ok := service.ReadAmount(w, r)
	switch {
	case !ok: // ReadAmount has responded
	case amount > cardLimit:
		service.WriteProblem(w, http.StatusPaymentRequired, "The amount is over the card's limit.")
	default:
		service.WriteJSON(w, http.StatusCreated, map[string]string{"id": "ch_" + rand.Text()})
	}
}
