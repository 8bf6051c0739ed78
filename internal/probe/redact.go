package probe

import (
	"encoding/base64"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"unicode"
)

// identifierPathPattern matches field names that consist of conventional identifiers. Any other name
// may be data, such as an access token used as a map key.
var identifierPathPattern = regexp.MustCompile(`^(word \d+|` + locationField + `|(([A-Za-z_-]{1,32}\d{0,3}|\d{1,3})(\.|$)){1,8})$`)

// formatFieldNames formats the first 3 names for a Finding, and redacts those that may contain a
// secret.
func (c *checker) formatFieldNames(names []string) string {
	const maxNames = 3
	secrets := c.collectSecrets()
	var formattedNames []string
	for _, name := range names[:min(maxNames, len(names))] {
		containsSecret := slices.ContainsFunc(secrets, func(secret string) bool { return strings.Contains(strings.ToLower(name), secret) })
		if containsSecret || !identifierPathPattern.MatchString(name) {
			formattedNames = append(formattedNames, "a field with a redacted name")
		} else {
			formattedNames = append(formattedNames, `"`+name+`"`)
		}
	}
	if len(names) > maxNames {
		return fmt.Sprintf("%s and %d more", strings.Join(formattedNames, ", "), len(names)-maxNames)
	}
	return strings.Join(formattedNames, ", ")
}

// collectSecrets returns, in lower case, each word of the request that may be a credential.
func (t Target) collectSecrets() []string {
	password, _ := t.URL.User.Password()
	texts := []string{t.URL.User.Username(), password}
	for _, values := range t.URL.Query() {
		texts = append(texts, values...)
	}
	for name, values := range t.Header {
		if name != "Content-Type" && name != "Accept" {
			texts = append(texts, values...)
		}
	}
	if _, encoded, found := strings.Cut(t.Header.Get("Authorization"), " "); found {
		decoded, _ := base64.StdEncoding.DecodeString(encoded)
		texts = append(texts, string(decoded))
	}
	for _, body := range [][]byte{t.Body, t.OtherBody} {
		texts = append(texts, extractBodyValues(body)...)
	}
	words := strings.FieldsFunc(strings.ToLower(strings.Join(texts, " ")), func(r rune) bool {
		return !unicode.IsLetter(r) && !unicode.IsDigit(r) && r != '_' && r != '-'
	})
	// Words under 4 bytes are too short to be secrets, and would match most field names.
	return slices.DeleteFunc(words, func(word string) bool { return len(word) < 4 })
}

func extractBodyValues(body []byte) []string {
	if isJSON(body) {
		return slices.Collect(maps.Values(parseBody(body)))
	}
	var values []string
	for pair := range strings.SplitSeq(string(body), "&") {
		values = append(values, pair[strings.Index(pair, "=")+1:])
	}
	return values
}

// replaceNonPrintable replaces non-printable runes with '?', so that untrusted text, such as a name in
// a certificate, cannot inject terminal escape sequences.
func replaceNonPrintable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return '?'
	}, text)
}
