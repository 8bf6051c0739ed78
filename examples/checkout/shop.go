package main

import (
	"crypto/rand"
	"fmt"
	"net/http"

	"github.com/idemhttp/idem/idemtest"
)

// A shop simulates three services that deduplicate by idempotency key, indexed by URL path.
type shop map[string]*idemtest.API

func newShop() shop {
	createHandler := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusCreated)
		fmt.Fprint(w, rand.Text()[:8])
	})
	return shop{"/order": idemtest.NewAPI(createHandler), "/pay": idemtest.NewAPI(createHandler), "/mail": idemtest.NewAPI(createHandler)}
}

func (s shop) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if api, ok := s[r.URL.Path]; ok {
		api.ServeHTTP(w, r)
	} else {
		http.NotFound(w, r)
	}
}

type effectCounts struct{ Orders, Payments, Mails int }

func (s shop) countEffects() effectCounts {
	return effectCounts{s["/order"].Effects(), s["/pay"].Effects(), s["/mail"].Effects()}
}
