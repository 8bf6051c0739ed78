// Dedupectl inspects and changes the outbox and the keys of a dedupe store.
//
//	dedupectl -db orders.db backlog
//	dedupectl -db postgres://app@db.example.com/orders list -status dead
//
// It never creates or migrates a database. The exit status is 0 on success, 1 on
// failure and 2 for a usage error. Run dedupectl -h for the commands and flags.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"

	"github.com/idemhttp/idem/dedupe"
)

const (
	exitSuccess = 0
	exitFailure = 1
	exitUsage   = 2
)

// An invocation is one run of a command on an open store.
type invocation struct {
	options
	store          *dedupe.Store
	stdin          io.Reader
	stdout, stderr io.Writer
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	context.AfterFunc(ctx, stop) // a second interrupt terminates the process
	os.Exit(run(ctx, os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}

func run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) (exitCode int) {
	opts, err := parseArgs(args)
	switch {
	case errors.Is(err, flag.ErrHelp):
		fmt.Fprint(stdout, usage)
		return exitSuccess
	case err != nil:
		fmt.Fprintf(stderr, "dedupectl: %s (see dedupectl -h)\n", formatError(err))
		return exitUsage
	}
	store, err := openStore(ctx, opts.database, stderr)
	if err == nil {
		err = opts.command.run(&invocation{opts, store, stdin, stdout, stderr}, ctx)
		err = errors.Join(err, store.Close())
	}
	if err != nil {
		fmt.Fprintln(stderr, "dedupectl:", formatError(err))
		return exitFailure
	}
	return exitSuccess
}
