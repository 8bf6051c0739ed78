// Ledger is a small payments service that uses dedupe to apply each charge exactly once.
//
//	go run ./examples/ledger -addr 127.0.0.1:8080 -db ledger.db
//
//	curl -i 127.0.0.1:8080/charges -H 'Authorization: Bearer alice' \
//		-H 'Idempotency-Key: order-1' -d '{"amount": 42}'
//	curl 127.0.0.1:8080/charges -H 'Authorization: Bearer alice'
//
// Any bearer token is accepted, and each token identifies a separate account.
package main

import (
	"context"
	"errors"
	"flag"
	"io"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/examples/internal/service"
)

type config struct {
	addr, db, webhook                string
	webhookTimeout, webhookRetention time.Duration
}

func main() {
	var c config
	flag.StringVar(&c.addr, "addr", "127.0.0.1:8080", "`address` to listen on")
	flag.StringVar(&c.db, "db", "ledger.db", "`path` of a SQLite file, or a postgres:// or mysql:// URL")
	flag.StringVar(&c.webhook, "webhook", "", "`URL` that receives a receipt for each charge")
	flag.DurationVar(&c.webhookTimeout, "webhook-timeout", 5*time.Second, "timeout of one attempt to send a receipt")
	flag.DurationVar(&c.webhookRetention, "webhook-retention", 24*time.Hour, "how long the webhook retains an idempotency key")
	service.Main("ledger", func(ctx context.Context) error { return run(ctx, c, os.Stdout) })
}

// run serves until ctx is done. It writes the listen address to out.
func run(ctx context.Context, c config, out io.Writer) error {
	c.webhook = strings.TrimSpace(c.webhook)
	if c.webhook != "" && !service.IsHTTPURL(c.webhook) {
		return errors.New("-webhook must be an http:// or https:// URL")
	}
	store, err := service.OpenPortableStore(ctx, c.db, "ledger", schema, mysqlSchema)
	if err != nil {
		return err
	}
	defer store.Close()

	l := &ledger{store: store, webhook: c.webhook}
	// Run the relay even without -webhook, because an earlier run may have left receipts in the
	// outbox.
	return service.Serve(ctx, c.addr, l.newHandler(), out, func(ctx context.Context) error {
		return store.Relay(ctx, http.DefaultClient, c.webhookRetention, dedupe.WithSendTimeout(c.webhookTimeout))
	})
}
