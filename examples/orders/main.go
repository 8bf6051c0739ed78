// Orders is a shop that charges each order exactly once at a payment provider,
// even if it is killed between the order and the charge.
//
//	go run ./examples/orders -addr 127.0.0.1:8080 -db orders.db
//
//	curl -i 127.0.0.1:8080/orders -H 'Authorization: Bearer alice' \
//		-H 'Idempotency-Key: order-1' -d '{"amount": 42}'
//	curl 127.0.0.1:8080/orders -H 'Authorization: Bearer alice'
//
// Any bearer token is accepted, and each token identifies a separate account. Without -provider it
// starts an embedded provider, which declines amounts over 10,000.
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
	"time"

	"github.com/idemhttp/idem/examples/internal/service"
)

// providerRetention is how long the provider retains an idempotency key.
const providerRetention = 24 * time.Hour

type config struct{ addr, db, provider string }

func main() {
	var c config
	flag.StringVar(&c.addr, "addr", "127.0.0.1:8080", "`address` to listen on")
	flag.StringVar(&c.db, "db", "orders.db", "`path` of a SQLite file, or a postgres:// or mysql:// URL")
	flag.StringVar(&c.provider, "provider", "", "`URL` of the payment provider, which must retain idempotency keys for 24 hours (default: an embedded provider)")
	service.Main("orders", func(ctx context.Context) error { return run(ctx, c, os.Stdout) })
}

// run serves until ctx is done. It writes the listen address to out.
func run(ctx context.Context, c config, out io.Writer) error {
	c.provider = strings.TrimSpace(c.provider)
	if c.provider != "" && !service.IsHTTPURL(c.provider) {
		return errors.New("-provider must be an http:// or https:// URL")
	}
	store, err := service.OpenPortableStore(ctx, c.db, "orders", schema, mysqlSchema)
	if err != nil {
		return err
	}
	defer store.Close()

	client := http.DefaultClient
	if c.provider == "" {
		embedded, err := startProvider(store.Store)
		if err != nil {
			return err
		}
		defer embedded.server.Close()
		c.provider, client = embeddedProviderURL, embedded.client
	}
	chargesURL, err := url.JoinPath(c.provider, "charges")
	if err != nil {
		return err
	}

	s := &shop{store: store, chargesURL: chargesURL}
	store.HandleAnswers("charged", s.handleChargeResponse)
	return service.Serve(ctx, c.addr, s.newHandler(), out, func(ctx context.Context) error {
		return store.Relay(ctx, client, providerRetention)
	})
}
