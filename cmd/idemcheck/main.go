// Idemcheck tests whether a running API honors idempotency keys. It sends real writes, so it first
// prints their number and prompts for confirmation.
//
//	idemcheck -H 'Authorization: Bearer ...' -d BODY --other-data BODY2 URL
//
// The exit status is 0 if keys are honored, 1 if they are not, and 2 for an inconclusive result or a
// usage error. Run idemcheck -h for the flags.
package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"

	"github.com/idemhttp/idem/internal/probe"
)

const (
	exitHonored      = 0
	exitNotHonored   = 1
	exitInconclusive = 2
)

func main() {
	os.Exit(run(context.Background(), os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}

func run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	exitCode, err := runChecks(ctx, args, stdin, stdout, stderr)
	if err != nil {
		fmt.Fprintln(stderr, "idemcheck:", err)
		return exitInconclusive
	}
	return exitCode
}

func runChecks(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) (exitCode int, err error) {
	opts, err := parseArgs(args)
	if err != nil {
		return 0, fmt.Errorf("%w (see idemcheck -h)", err)
	}
	if opts.help {
		_, err := io.WriteString(stdout, usage)
		return 0, err
	}
	target, err := opts.buildTarget(stdin)
	if err != nil {
		return 0, err
	}
	plan, err := probe.NewPlan(target)
	if err != nil {
		return 0, err
	}

	printPlan(stderr, plan)
	if !opts.skipConfirmation && !promptForConfirmation(stdin, stderr) {
		return 0, errors.New("no request was sent: enter yes at the prompt, or pass --yes")
	}
	// After this point, SIGINT cancels the checks and the report is still printed.
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt)
	defer stop()
	r := newReport(plan, plan.Run(ctx))

	text := r.formatTable()
	if opts.jsonReport {
		text = r.formatJSON()
	}
	_, err = io.WriteString(stdout, text)
	return r.exitCode, err
}

func printPlan(w io.Writer, plan probe.Plan) {
	fmt.Fprintf(w, "This sends real writes: %s %s\n", plan.Method, redactURL(plan.URL))
	fmt.Fprintf(w, "If the API honors keys, %d are applied. If not, up to %d may be.\n", plan.WriteCount, plan.MaxRequests)
	if plan.OtherBody == nil {
		fmt.Fprintln(w, "Without --other-data or --other-form one check cannot run, so the verdict is at best inconclusive.")
	}
}

func promptForConfirmation(stdin io.Reader, stderr io.Writer) bool {
	fmt.Fprint(stderr, "Continue? [y/N] ")
	scanner := bufio.NewScanner(stdin)
	if !scanner.Scan() {
		fmt.Fprintln(stderr)
	}
	input := strings.ToLower(strings.TrimSpace(scanner.Text()))
	return input == "y" || input == "yes"
}
