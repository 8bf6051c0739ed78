package service

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/postgres"
	"github.com/idemhttp/idem/dedupe/sqlite"
)

// Main parses the flags, and calls run with a context that SIGINT or SIGTERM cancels.
func Main(name string, run func(context.Context) error) {
	flag.Parse()
	if flag.NArg() > 0 {
		fmt.Fprintf(os.Stderr, "%s: unexpected argument %q; see -h\n", name, flag.Arg(0))
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal terminates the process immediately
	if err := run(ctx); err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", name, err)
		os.Exit(1)
	}
}

// OpenStore opens db, a SQLite path or a postgres:// URL, and executes schema once for each name.
// Store.Once makes that safe when processes start concurrently.
func OpenStore(ctx context.Context, db, name, schema string) (*dedupe.Store, error) {
	database := sqlite.File(db)
	if strings.Contains(db, "://") {
		database = postgres.URL(db)
	}
	store, err := dedupe.Open(ctx, database)
	if err != nil {
		return nil, err
	}
	_, err = store.Once(ctx, name+" schema", "1", func(ctx context.Context, tx *dedupe.Tx) error {
		_, err := tx.ExecContext(ctx, schema)
		return err
	})
	if err != nil {
		return nil, errors.Join(err, store.Close())
	}
	return store, nil
}

// Serve runs h and relay until ctx is done. It writes the listen address to out.
func Serve(ctx context.Context, addr string, h http.Handler, out io.Writer, relay func(context.Context) error) error {
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "listening on http://%s\n", listener.Addr())

	server := &http.Server{Handler: h, ReadTimeout: 30 * time.Second, WriteTimeout: 2 * time.Minute}
	relayCtx, stopRelay := context.WithCancel(context.WithoutCancel(ctx))
	ctx, stop := context.WithCancelCause(ctx)
	relayErr := make(chan error, 1)
	go func() { stop(server.Serve(listener)) }()
	go func() {
		defer stop(nil)
		relayErr <- relay(relayCtx)
	}()

	<-ctx.Done()
	// Stop the relay last, because in-flight requests may be waiting for its outbox calls.
	err = server.Shutdown(context.WithoutCancel(ctx))
	stopRelay()
	if serveErr, ok := errors.AsType[*net.OpError](context.Cause(ctx)); ok {
		err = serveErr
	}
	return errors.Join(err, <-relayErr)
}

// IsHTTPURL reports whether rawURL is an http or https URL with a host.
func IsHTTPURL(rawURL string) bool {
	u, err := url.Parse(rawURL)
	return err == nil && (u.Scheme == "http" || u.Scheme == "https") && u.Hostname() != ""
}
