package main

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/idemhttp/idem/internal/probe"
)

const maxFileBytes = 10 << 20

// buildTarget converts o to a probe.Target, and reads the files that o references.
func (o options) buildTarget(stdin io.Reader) (t probe.Target, err error) {
	t = probe.Target{Method: o.method, KeyHeader: o.keyHeader, QuoteKey: o.quoteKey, Ignore: o.ignore}
	reader := &fileReader{stdin: stdin, needsConfirmation: !o.skipConfirmation}
	t.URL, err = parseURL(o.urls[0])
	if err != nil {
		return t, err
	}
	t.Timeout, err = parseMaxTime(o.maxTime)
	if err != nil {
		return t, err
	}
	t.Header, err = o.buildHeader(reader)
	if err != nil {
		return t, err
	}
	if err := o.setBodies(&t, reader); err != nil {
		return t, err
	}
	t.TLS, err = o.buildTLSConfig(reader)
	return t, err
}

func (o options) setBodies(t *probe.Target, reader *fileReader) (err error) {
	if len(o.form) > 0 {
		var contentType string
		t.Body, t.OtherBody, contentType, err = reader.buildForms(o.form, o.otherForm)
		t.Header.Set("Content-Type", contentType) // overrides a user-specified value, which lacks the boundary
		return err
	}
	t.Body, err = reader.buildBody(o.data)
	if err != nil {
		return err
	}
	t.OtherBody, err = reader.buildBody(o.buildOtherDataArgs())
	return err
}

// buildOtherDataArgs returns --other-data as a dataArg with the flag of the first body, so that @FILE
// is read the same way for both.
func (o options) buildOtherDataArgs() []dataArg {
	if len(o.otherData) == 0 {
		return nil
	}
	flag := "data"
	if len(o.data) > 0 {
		flag = o.data[0].flag
	}
	return []dataArg{{flag, o.otherData[0]}}
}

// parseURL parses text as a URL. A missing scheme defaults to https, so that credentials are not
// accidentally sent in plaintext, or to http for a loopback host.
func parseURL(text string) (*url.URL, error) {
	text = strings.TrimSpace(text)
	if before, _, found := strings.Cut(text, "://"); !found || strings.ContainsAny(before, "/?#") {
		if malformedSchemePattern.MatchString(text) {
			return nil, errors.New("the URL's scheme is malformed: use http:// or https://")
		}
		text = "//" + text
	}
	u, err := url.Parse(text)
	if err != nil {
		return nil, errors.New("the URL is malformed: check its port, spaces and % escapes, and percent-encode any / ? or # in a password")
	}
	if hasAmbiguousUserinfo(u) {
		return nil, errors.New("the URL has an @ after a / ? or #: percent-encode those in a password or use --user, and encode any other @ as %40")
	}
	if u.Scheme == "" {
		u.Scheme = "https"
		if strings.EqualFold(u.Hostname(), "localhost") || net.ParseIP(u.Hostname()).IsLoopback() {
			u.Scheme = "http"
		}
	}
	return u, nil
}

var malformedSchemePattern = regexp.MustCompile(`(?i)^https?[:/]`)

// hasAmbiguousUserinfo reports whether u's host may be the start of a credential that has an
// unescaped delimiter. "user:12/34@host" parses as host "user", port 12 and path "/34@host".
func hasAmbiguousUserinfo(u *url.URL) bool {
	if !strings.Contains(u.EscapedPath()+u.RawQuery+u.EscapedFragment(), "@") {
		return false
	}
	isAddress := strings.EqualFold(u.Hostname(), "localhost") || net.ParseIP(u.Hostname()) != nil
	isDomainOnly := u.User == nil && strings.Contains(u.Host, ".") && !strings.Contains(u.Host, ":")
	return !isAddress && !isDomainOnly
}

// redactURL returns u without its userinfo, query and fragment.
func redactURL(u *url.URL) string {
	return (&url.URL{Scheme: u.Scheme, Host: u.Host, Path: u.Path, RawPath: u.RawPath}).String()
}

func parseMaxTime(text string) (time.Duration, error) {
	text = strings.TrimSpace(text)
	if text == "" {
		return 0, nil
	}
	if strings.Trim(text, "0123456789.") == "" {
		text += "s"
	}
	d, err := time.ParseDuration(text)
	if err != nil || d <= 0 {
		return 0, errors.New("--max-time must be a positive number of seconds")
	}
	return d, nil
}

func (o options) buildHeader(reader *fileReader) (http.Header, error) {
	header := make(http.Header)
	for _, arg := range o.headers {
		lines := []string{arg}
		if name, isFile := strings.CutPrefix(arg, "@"); isFile {
			content, err := reader.readFile(name)
			if err != nil {
				return nil, err
			}
			lines = strings.FieldsFunc(string(content), func(r rune) bool { return r == '\r' || r == '\n' })
		}
		for _, line := range lines {
			if err := addHeader(header, line); err != nil {
				return nil, err
			}
		}
	}

	setDefault := func(name, value string) {
		if _, exists := header[name]; !exists {
			header.Set(name, value)
		}
	}
	if o.user != "" {
		if !strings.Contains(o.user, ":") {
			return nil, errors.New("--user must be NAME:PASSWORD, or NAME: for an empty password")
		}
		setDefault("Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(o.user)))
	}
	if slices.ContainsFunc(o.data, func(arg dataArg) bool { return arg.flag == "json" }) {
		setDefault("Content-Type", "application/json")
		setDefault("Accept", "application/json")
	}
	setDefault("Accept", "*/*")
	setDefault("User-Agent", "idemcheck")
	return header, nil
}

// addHeader parses line and adds it to header. As in curl, "Name:" suppresses the header and "Name;"
// sends it with an empty value.
func addHeader(header http.Header, line string) error {
	name, value, hasColon := strings.Cut(strings.TrimSpace(line), ":")
	name, hasSemicolon := strings.CutSuffix(name, ";")
	if hasColon == hasSemicolon {
		return errors.New("a header must have the format 'Name: value', in quotes")
	}
	name, value = http.CanonicalHeaderKey(strings.TrimSpace(name)), strings.TrimSpace(value)
	if hasColon && value == "" {
		header[name] = nil
	} else {
		header.Add(name, value)
	}
	return nil
}

func (o options) buildTLSConfig(reader *fileReader) (*tls.Config, error) {
	config := &tls.Config{InsecureSkipVerify: o.insecure}
	if o.cacert == "" {
		return config, nil
	}
	pem, err := reader.readFile(o.cacert)
	if err != nil {
		return nil, err
	}
	config.RootCAs = x509.NewCertPool()
	if !config.RootCAs.AppendCertsFromPEM(pem) {
		return nil, fmt.Errorf("--cacert: %q contains no PEM certificate", o.cacert)
	}
	return config, nil
}

// A fileReader reads the files named on the command line. The name "-" is standard input.
type fileReader struct {
	stdin             io.Reader // nil after it is consumed
	needsConfirmation bool
}

func (f *fileReader) readFile(name string) ([]byte, error) {
	var r io.Reader
	switch {
	case name != "-":
		file, err := os.Open(name)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		r = file
	case f.needsConfirmation:
		return nil, errors.New("standard input cannot supply both @- and the confirmation: add --yes")
	case f.stdin == nil:
		return nil, errors.New("@- may be specified only once")
	default:
		r, f.stdin = f.stdin, nil
	}
	content, err := io.ReadAll(io.LimitReader(r, maxFileBytes+1))
	if len(content) > maxFileBytes {
		return nil, fmt.Errorf("%q exceeds the limit of 10 MiB", name)
	}
	return content, err
}

// buildBody concatenates args as curl does. The result is nil only if args is empty.
func (f *fileReader) buildBody(args []dataArg) (body []byte, err error) {
	for i, arg := range args {
		part := []byte(arg.text)
		if name, isFile := strings.CutPrefix(arg.text, "@"); isFile && arg.flag != "data-raw" {
			part, err = f.readFile(name)
			if err != nil {
				return nil, err
			}
			if arg.flag == "data" {
				part = slices.DeleteFunc(part, func(b byte) bool { return b == '\r' || b == '\n' })
			}
		}
		switch {
		case i == 0:
			body = []byte{}
		case arg.flag != "json":
			body = append(body, '&')
		}
		body = append(body, part...)
	}
	return body, nil
}
