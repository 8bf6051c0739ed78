package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/idemhttp/idem/dedupe"
)

const usage = `Usage: dedupectl [-db DATABASE] [-json] COMMAND [ARGUMENTS] [FLAGS]

Commands:
  backlog                   Show each queue's calls, and whether a relay serves it
  list [FILTERS]            List pending calls and dead letters, oldest first
  get ID                    Show one call
  retry ID... | FILTERS     Send calls now, under the same keys (alias: requeue)
  cancel ID... | FILTERS    Delete calls that were not applied; dead-letter the others
  discard ID... | FILTERS   Like cancel, but also delete dead letters that may have been applied
  resolve ID STATUS [BODY]  Give a dead letter's answer function the receiver's response
  lookup SCOPE KEY          Show what is stored under a caller's idempotency key
  settle SCOPE KEY          Like lookup, but block the key permanently if it is unused
  erase SCOPE               Delete a caller's stored responses and dead letters

Filters:
  -status pending|dead
  -queue NAME               May be repeated; -queue '' is the default queue
  -url PREFIX, -topic NAME, -ordering-key KEY
  -scope SCOPE              The caller whose request enqueued the call
  -error TEXT               A substring of the last error
  -since TIME, -before TIME When it was enqueued: RFC 3339, or an age such as 90m

Flags:
  -db DATABASE              A SQLite path, or a PostgreSQL or MySQL URL (default $DEDUPE_DATABASE)
  -json                     Print JSON instead of a table
  -limit N                  list: at most N calls, or all for 0 (default 100)
  -reveal                   list, get, lookup, settle: print URL paths, header values
                            and bodies, which may contain credentials
  -yes                      retry, cancel, discard, erase: do not ask for confirmation
  -receiver-asked           retry ID...: the receiver confirms that it did not apply
                            the call, so send it even if it has expired
  -first-sent TIME          settle: when the key was first sent, or earlier
`

var filterFlags = []string{"status", "queue", "url", "topic", "ordering-key", "scope", "error", "since", "before"}

// A command describes the arguments and flags that a subcommand accepts.
type command struct {
	run              func(*invocation, context.Context) error
	minArgs, maxArgs int
	flags            []string // besides -db and -json

	// selectsCalls means that it takes either call IDs or filters.
	selectsCalls bool
}

func newChangeCommand(run func(*invocation, context.Context) error, flags ...string) command {
	return command{run: run, flags: slices.Concat(filterFlags, flags, []string{"yes"}), selectsCalls: true}
}

var commands = map[string]command{
	"backlog": {run: (*invocation).showBacklog},
	"list":    {run: (*invocation).listCalls, flags: slices.Concat(filterFlags, []string{"limit", "reveal"})},
	"get":     {run: (*invocation).showCall, minArgs: 1, maxArgs: 1, flags: []string{"reveal"}},
	"retry":   newChangeCommand((*invocation).retryCalls, "receiver-asked"),
	"requeue": newChangeCommand((*invocation).retryCalls, "receiver-asked"),
	"cancel":  newChangeCommand((*invocation).cancelCalls),
	"discard": newChangeCommand((*invocation).discardCalls),
	"resolve": {run: (*invocation).resolveCall, minArgs: 2, maxArgs: 3},
	"lookup":  {run: (*invocation).lookupKey, minArgs: 2, maxArgs: 2, flags: []string{"reveal"}},
	"settle":  {run: (*invocation).settleKey, minArgs: 2, maxArgs: 2, flags: []string{"reveal", "first-sent"}},
	"erase":   {run: (*invocation).eraseCaller, minArgs: 1, maxArgs: 1, flags: []string{"yes"}},
}

// options holds the parsed command line.
type options struct {
	commandName string
	command     command
	args        []string // those after the command's name

	database  string
	filter    dedupe.CallFilter
	limit     uint
	firstSent time.Time

	printsJSON, revealsSecrets, skipsConfirmation, isReceiverAsked bool
}

// parseArgs accepts flags before, between and after the positional arguments, up to "--".
func parseArgs(args []string) (options, error) {
	var opts options
	flags := opts.newFlagSet()
	var positional []string
	for len(args) > 0 {
		if err := flags.Parse(args); err != nil {
			return opts, err
		}
		parsedCount := len(args) - flags.NArg()
		if flags.NArg() == 0 || parsedCount > 0 && args[parsedCount-1] == "--" {
			positional = append(positional, flags.Args()...)
			break
		}
		positional, args = append(positional, flags.Arg(0)), flags.Args()[1:]
	}
	if len(positional) == 0 {
		return opts, errors.New("the command is missing")
	}
	opts.commandName, opts.args = strings.ToLower(strings.TrimSpace(positional[0])), positional[1:]
	if opts.commandName == "help" {
		return opts, flag.ErrHelp
	}
	var setFlags []string
	flags.Visit(func(f *flag.Flag) { setFlags = append(setFlags, f.Name) })
	if !slices.Contains(setFlags, "db") {
		opts.database = os.Getenv("DEDUPE_DATABASE")
	}
	opts.database, opts.command = strings.TrimSpace(opts.database), commands[opts.commandName]
	return opts, opts.validate(setFlags)
}

// validate never quotes a positional argument, which could be a misplaced database URL.
func (o *options) validate(setFlags []string) error {
	if o.command.run == nil {
		return fmt.Errorf("unknown command: expected one of %s", strings.Join(slices.Sorted(maps.Keys(commands)), ", "))
	}
	var hasFilter bool
	for _, name := range setFlags {
		if name != "db" && name != "json" && !slices.Contains(o.command.flags, name) {
			return fmt.Errorf("%s does not accept -%s", o.commandName, name)
		}
		hasFilter = hasFilter || slices.Contains(filterFlags, name)
	}
	switch {
	case o.command.selectsCalls && hasFilter == (len(o.args) > 0):
		return fmt.Errorf("%s requires either call IDs or filters", o.commandName)
	case o.isReceiverAsked && hasFilter:
		return errors.New("-receiver-asked requires call IDs: each call must be checked with its receiver")
	case !o.command.selectsCalls && (len(o.args) < o.command.minArgs || len(o.args) > o.command.maxArgs):
		return fmt.Errorf("wrong number of arguments for %s: %d", o.commandName, len(o.args))
	case o.database == "":
		return errors.New("no database: pass -db or set DEDUPE_DATABASE")
	}
	return nil
}

func (o *options) newFlagSet() *flag.FlagSet {
	flags := flag.NewFlagSet("dedupectl", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.StringVar(&o.database, "db", "", "")
	flags.UintVar(&o.limit, "limit", 100, "")
	flags.BoolVar(&o.printsJSON, "json", false, "")
	flags.BoolVar(&o.revealsSecrets, "reveal", false, "")
	flags.BoolVar(&o.skipsConfirmation, "yes", false, "")
	flags.BoolVar(&o.isReceiverAsked, "receiver-asked", false, "")
	flags.Func("queue", "", func(value string) error {
		o.filter.Queues = append(o.filter.Queues, value)
		if strings.EqualFold(strings.TrimSpace(value), formatQueue("")) { // as copied from a table
			o.filter.Queues = append(o.filter.Queues, "")
		}
		return nil
	})
	flags.Func("status", "", func(value string) error {
		o.filter.Status = dedupe.CallStatus(strings.ToLower(strings.TrimSpace(value)))
		if o.filter.Status != dedupe.CallPending && o.filter.Status != dedupe.CallDead {
			return errors.New("expected pending or dead")
		}
		return nil
	})
	for name, field := range map[string]*string{
		"url": &o.filter.URLPrefix, "topic": &o.filter.Topic, "ordering-key": &o.filter.OrderingKey,
		"scope": &o.filter.Scope, "error": &o.filter.ErrorContains,
	} {
		flags.Func(name, "", func(value string) error {
			if strings.TrimSpace(value) == "" { // an unset shell variable must not select every call
				return errors.New("the value is empty")
			}
			*field = value
			return nil
		})
	}
	for name, field := range map[string]*time.Time{"since": &o.filter.EnqueuedSince, "before": &o.filter.EnqueuedBefore, "first-sent": &o.firstSent} {
		flags.Func(name, "", func(value string) (err error) {
			*field, err = parseTime(value)
			return err
		})
	}
	return flags
}

// parseTime accepts an RFC 3339 timestamp, or a duration before now.
func parseTime(value string) (time.Time, error) {
	value = strings.TrimSpace(value)
	if age, err := time.ParseDuration(strings.ToLower(value)); err == nil && age >= 0 {
		return time.Now().Add(-age), nil
	}
	timestamp, err := time.Parse(time.RFC3339, strings.ToUpper(value))
	if err != nil || timestamp.IsZero() {
		return time.Time{}, errors.New("expected a timestamp such as 2006-01-02T15:04:05Z, or an age such as 90m")
	}
	return timestamp, nil
}
