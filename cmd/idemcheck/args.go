package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// options holds the unvalidated command-line arguments.
type options struct {
	urls, headers, ignore                    []string
	method, user, cacert, maxTime, keyHeader string

	data      []dataArg
	otherData []string

	form, otherForm []dataArg

	insecure, quoteKey, jsonReport, skipConfirmation, help bool
}

// A dataArg is one part of the request body, with the long name of the flag that specified it.
type dataArg struct{ flag, text string }

var shortFlags = map[byte]string{
	'X': "request", 'H': "header", 'd': "data", 'F': "form", 'u': "user", 'k': "insecure", 'm': "max-time", 'y': "yes", 'h': "help",
	's': "silent", 'S': "show-error", 'i': "include", 'v': "verbose", 'f': "fail", 'L': "location",
}

// A parser parses curl's argument syntax, which package flag does not support: -XPOST, -sk, and flags
// after the URL. Its errors omit argument values, which may be credentials.
type parser struct {
	options
	remainingArgs []string
	boolFlags     map[string]*bool
	valueFlags    map[string]func(string)
}

func parseArgs(args []string) (options, error) {
	p := newParser(args)
	for len(p.remainingArgs) > 0 && !p.help {
		if err := p.parseNext(); err != nil {
			return options{}, err
		}
	}
	switch {
	case p.help:
	case len(p.urls) == 0:
		return options{}, errors.New("no URL specified")
	case len(p.urls) > 1:
		return options{}, fmt.Errorf("%d positional arguments, expected only the URL: quote a header or body that contains spaces, and pass valid JSON to --json", len(p.urls))
	case len(p.otherData) > 1:
		return options{}, errors.New("--other-data is a complete body, so specify it once: join form fields with &")
	case len(p.form) > 0 && len(p.data)+len(p.otherData) > 0:
		return options{}, errors.New("-F cannot be combined with --data or --other-data: change a field with --other-form")
	case len(p.form) == 0 && len(p.otherForm) > 0:
		return options{}, errors.New("--other-form requires -F")
	}
	return p.options, nil
}

func newParser(args []string) *parser {
	p := &parser{remainingArgs: args}
	ignoredFlag := new(bool) // accepted for compatibility with curl commands
	p.boolFlags = map[string]*bool{
		"insecure": &p.insecure, "quote-key": &p.quoteKey, "yes": &p.skipConfirmation, "help": &p.help,
		"silent": ignoredFlag, "show-error": ignoredFlag, "include": ignoredFlag, "verbose": ignoredFlag,
		"fail": ignoredFlag, "location": ignoredFlag, "compressed": ignoredFlag,
	}
	newSetter := func(field *string) func(string) { return func(v string) { *field = v } }
	newAppender := func(list *[]string) func(string) { return func(v string) { *list = append(*list, v) } }
	p.valueFlags = map[string]func(string){
		"request": newSetter(&p.method), "user": newSetter(&p.user), "cacert": newSetter(&p.cacert),
		"max-time": newSetter(&p.maxTime), "key-header": newSetter(&p.keyHeader),
		"url": newAppender(&p.urls), "header": newAppender(&p.headers), "ignore": newAppender(&p.ignore), "other-data": newAppender(&p.otherData),
	}
	for flag, list := range map[string]*[]dataArg{
		"data": &p.data, "data-binary": &p.data, "data-raw": &p.data, "json": &p.data,
		"form": &p.form, "form-string": &p.form, "other-form": &p.otherForm,
	} {
		p.valueFlags[flag] = func(v string) { *list = append(*list, dataArg{flag, v}) }
	}
	return p
}

func (p *parser) popArg() string {
	arg := p.remainingArgs[0]
	p.remainingArgs = p.remainingArgs[1:]
	return arg
}

func (p *parser) parseNext() error {
	arg := p.popArg()
	name, value, hasInlineValue := strings.Cut(strings.TrimLeft(arg, "-"), "=")
	name = strings.ToLower(name)
	switch {
	case arg == "--":
		p.urls, p.remainingArgs = slices.Concat(p.urls, p.remainingArgs), nil
	case arg == "-" || !strings.HasPrefix(arg, "-"):
		p.urls = append(p.urls, arg)
	case name == "json" && !hasInlineValue && (len(p.remainingArgs) == 0 || !looksLikeJSONBody(p.remainingArgs[0])):
		p.jsonReport = true
	case p.boolFlags[name] != nil || p.valueFlags[name] != nil: // a long flag may have one dash, as in package flag
		return p.applyFlag(name, value, hasInlineValue)
	case strings.HasPrefix(arg, "--") && flagNamePattern.MatchString(name):
		return fmt.Errorf("unknown flag --%s", name)
	case strings.HasPrefix(arg, "--"):
		return errors.New("an argument starts with -- and is not a flag")
	default:
		return p.parseShortFlags(arg[1:])
	}
	return nil
}

var flagNamePattern = regexp.MustCompile(`^[a-z][a-z0-9.-]{0,24}$`)

// looksLikeJSONBody reports whether arg, the argument after --json, is a request body as in curl.
// Otherwise arg is a flag or the URL, and --json selects the JSON report.
func looksLikeJSONBody(arg string) bool {
	arg = strings.TrimSpace(arg)
	return strings.HasPrefix(arg, "{") || strings.HasPrefix(arg, "@") || json.Valid([]byte(arg))
}

// parseShortFlags parses combined short flags: any number of Boolean flags, then at most one flag with
// a value.
func (p *parser) parseShortFlags(letters string) error {
	for i := range len(letters) {
		name, known := shortFlags[letters[i]]
		switch {
		case !known:
			return fmt.Errorf("unknown flag %q", "-"+letters[i:i+1])
		case p.valueFlags[name] != nil:
			return p.applyFlag(name, letters[i+1:], i+1 < len(letters))
		}
		*p.boolFlags[name] = true
	}
	return nil
}

func (p *parser) applyFlag(name, value string, hasInlineValue bool) error {
	boolValue, isBoolFlag := p.boolFlags[name]
	switch {
	case isBoolFlag && hasInlineValue:
		return fmt.Errorf("--%s takes no value", name)
	case isBoolFlag:
		*boolValue = true
	case hasInlineValue:
		p.valueFlags[name](value)
	case len(p.remainingArgs) == 0:
		return fmt.Errorf("--%s requires a value", name)
	default:
		p.valueFlags[name](p.popArg())
	}
	return nil
}
