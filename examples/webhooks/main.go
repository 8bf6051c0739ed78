// Webhooks is a service that charges payments at a provider, and reports each result to its customer
// in a signed webhook. The two kinds of call have separate queues, clients and retry rules.
//
//	go run ./examples/webhooks -db webhooks.db -allow-network 127.0.0.0/8
//
//	curl -X PUT 127.0.0.1:8080/endpoint -H 'Authorization: Bearer alice' \
//		-d '{"url": "http://127.0.0.1:9000/webhooks"}'
//	curl 127.0.0.1:8080/payments -H 'Authorization: Bearer alice' \
//		-H 'Idempotency-Key: payment-1' -d '{"amount": 42}'
//
// The first response contains the secret with which any Standard Webhooks library verifies the
// signature. Without -allow-network, webhooks are sent only to public addresses.
//
// Any bearer token is accepted, and each token identifies a separate account. Without -provider it
// uses an embedded provider, which declines amounts over 10,000.
package main

import (
	"context"
	"errors"
	"flag"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"

	"github.com/idemhttp/idem/examples/internal/service"
)

type config struct {
	addr, db, provider string
	allowedNetworks    networkList
}

func main() {
	var c config
	flag.StringVar(&c.addr, "addr", "127.0.0.1:8080", "`address` to listen on")
	flag.StringVar(&c.db, "db", "webhooks.db", "`path` of a SQLite file, or a postgres:// URL")
	flag.StringVar(&c.provider, "provider", "", "`URL` of the payment provider, which must retain idempotency keys for 24 hours (default: an embedded provider)")
	flag.Func("allow-network", "non-public network, in `CIDR` notation, to which webhooks may be sent (repeatable)", c.allowedNetworks.addCIDR)
	service.Main("webhooks", func(ctx context.Context) error { return run(ctx, c, os.Stdout) })
}

// run serves until ctx is done. It writes the listen address to out.
func run(ctx context.Context, c config, out io.Writer) error {
	c.provider = strings.TrimSpace(c.provider)
	if c.provider != "" && !service.IsHTTPURL(c.provider) {
		return errors.New("-provider must be an http:// or https:// URL")
	}
	store, err := service.OpenStore(ctx, c.db, "webhooks", schema)
	if err != nil {
		return err
	}
	defer store.Close()

	providerTransport := http.DefaultTransport
	if c.provider == "" {
		c.provider, providerTransport = embeddedProviderURL, newEmbeddedProvider(store)
	}
	chargesURL, err := url.JoinPath(c.provider, "charges")
	if err != nil {
		return err
	}
	a := newAPI(store, chargesURL)
	return service.Serve(ctx, c.addr, a.newHandler(), out, func(ctx context.Context) error {
		return a.runRelays(ctx, providerTransport, newGuardedTransport(c.allowedNetworks))
	})
}
