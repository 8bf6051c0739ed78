package main

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf16"
)

const redacted = "[redacted]"

var urlPattern = regexp.MustCompile(`[A-Za-z][A-Za-z0-9+.-]*://[^\s"]+`)

// printResult prints value as JSON if -json is set, and otherwise rows as a table.
func (inv *invocation) printResult(value any, rows [][]string) error {
	if inv.printsJSON {
		return writeJSON(inv.stdout, value)
	}
	return writeTable(inv.stdout, rows)
}

func writeTable(w io.Writer, rows [][]string) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for index, cell := range row {
			cells[index] = escapeText(cell)
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	return table.Flush()
}

// writeJSON also escapes the non-printable characters that JSON allows unescaped,
// such as C1 controls and bidirectional overrides.
func writeJSON(w io.Writer, value any) error {
	encoded, err := json.Marshal(value, jsontext.WithIndent("  "), jsontext.AllowInvalidUTF8(true), json.Deterministic(true))
	if err != nil {
		return err
	}
	var output strings.Builder
	for _, r := range string(encoded) {
		if r == '\n' || unicode.IsPrint(r) { // a newline here is indentation
			output.WriteRune(r)
			continue
		}
		for _, codeUnit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&output, `\u%04x`, codeUnit)
		}
	}
	_, err = fmt.Fprintln(w, output.String())
	return err
}

// escapeText writes backslashes, non-printable characters and invalid UTF-8 as Go escape sequences.
func escapeText(text string) string {
	quoted := strconv.Quote(text)
	return strings.ReplaceAll(quoted[1:len(quoted)-1], `\"`, `"`)
}

func formatError(err error) string { return escapeText(redactURLs(err.Error())) }

func formatTime(t time.Time) string {
	if t.IsZero() {
		return "-"
	}
	return t.UTC().Format(time.RFC3339)
}

// redactURL returns only the origin, since the user information, path and query may each contain a credential.
// In a database URL with a misplaced "@", even the parsed host may be part of the password.
func redactURL(rawURL string) string {
	parsed, err := url.Parse(rawURL)
	if err != nil || misplacedAtSignPattern.MatchString(rawURL) && parsed.Scheme != "http" && parsed.Scheme != "https" {
		return redacted
	}
	return (&url.URL{Scheme: parsed.Scheme, Host: parsed.Host}).String()
}

func redactURLs(text string) string { return urlPattern.ReplaceAllStringFunc(text, redactURL) }

// redactHeader replaces every value except Content-Type, since any header may carry a credential.
func redactHeader(header http.Header) http.Header {
	result := make(http.Header, len(header))
	for name, values := range header {
		if !strings.EqualFold(name, "Content-Type") {
			values = []string{redacted}
		}
		result[name] = values
	}
	return result
}
