package main

import (
	"crypto/rand"
	"net/http"
	"net/http/httptest"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/examples/internal/service"
)

const (
	embeddedProviderURL = "http://provider.invalid"
	cardLimit           = 10_000
)

// An embeddedProvider is a transport that simulates a payment provider in this process.
type embeddedProvider struct{ handler http.Handler }

// newEmbeddedProvider returns a provider whose idempotency keys are in store, so that they persist
// across restarts.
func newEmbeddedProvider(store *dedupe.Store) embeddedProvider {
	deduplicate := store.Middleware(func(*http.Request) string { return "provider" }, dedupe.WithRetention(providerRetention))
	return embeddedProvider{deduplicate(http.HandlerFunc(postCharge))}
}

func (p embeddedProvider) RoundTrip(req *http.Request) (*http.Response, error) {
	defer req.Body.Close()
	recorder := httptest.NewRecorder()
	p.handler.ServeHTTP(recorder, req.Clone(req.Context()))
	return recorder.Result(), nil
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
