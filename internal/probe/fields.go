package probe

import (
	"bytes"
	"encoding/json"
	"regexp"
	"strconv"
	"strings"
	"unicode"
)

// fields maps the name of each value in a response to its text, which is never empty. A name is a JSON
// path such as data.items.0.id, or a position such as "word 3" in a non-JSON body.
type fields map[string]string

const (
	locationField = "Location header"

	// JSON nested beyond these limits is treated as a single value.
	maxDepth     = 16
	maxNameBytes = 256
)

func isJSON(body []byte) bool {
	body = bytes.TrimSpace(body)
	return json.Valid(body) && (body[0] == '{' || body[0] == '[')
}

func parseBody(body []byte) fields {
	f := make(fields)
	if isJSON(body) {
		f.addJSON("", bytes.TrimSpace(body), 0)
		return f
	}
	words := strings.FieldsFunc(string(body), func(r rune) bool {
		return unicode.IsSpace(r) || strings.ContainsRune(`<>"'=&,;`, r)
	})
	for i, word := range words {
		f["word "+strconv.Itoa(i+1)] = word
	}
	return f
}

func (f fields) addJSON(name string, value json.RawMessage, depth int) {
	var nested map[string]json.RawMessage
	if depth < maxDepth && len(name) < maxNameBytes {
		nested = parseMembers(value)
	}
	if len(nested) == 0 {
		f[name] = string(value)
		return
	}
	if depth > 0 {
		name += "."
	}
	for member, value := range nested {
		f.addJSON(name+dotEscaper.Replace(member), value, depth+1)
	}
}

// dotEscaper distinguishes a member named "a.b" from member b of object a.
var dotEscaper = strings.NewReplacer(`\`, `\\`, `.`, `\.`)

// parseMembers returns the members of an object by name, or the elements of an array by index. value
// must be valid JSON.
func parseMembers(value json.RawMessage) map[string]json.RawMessage {
	nested := make(map[string]json.RawMessage)
	switch value[0] {
	case '{':
		_ = json.Unmarshal(value, &nested)
	case '[':
		var elements []json.RawMessage
		_ = json.Unmarshal(value, &elements)
		for i, element := range elements {
			nested[strconv.Itoa(i)] = element
		}
	}
	return nested
}

// timestampPattern matches the RFC 3339, SQL, Go and HTTP timestamp formats.
var timestampPattern = regexp.MustCompile(`(\d{4}-\d\d-\d\d[T ]|\w{3}, \d\d \w{3} \d{4} )\d\d:\d\d:\d\d(\.\d+)?(Z| ?[+-]\d\d:?\d\d)?`)

// newMasker returns a function that replaces timestamps and key with "*". An echoed key would
// otherwise be detected as an identity field, even if the API ignores keys.
func newMasker(key string) func(string) string {
	keyPattern := strings.ReplaceAll(regexp.QuoteMeta(key), "-", "[-_]?")
	pattern := regexp.MustCompile("(?i)" + keyPattern + "|" + timestampPattern.String())
	return func(text string) string { return pattern.ReplaceAllLiteralString(text, "*") }
}

// matchesFieldName converts a field name to snake_case before it matches the name patterns below.
var (
	camelCaseBoundary = regexp.MustCompile(`([a-z0-9])([A-Z])`)

	// metadataNamePattern matches timestamps, durations and replay flags, which are not part of a
	// result.
	metadataNamePattern = regexp.MustCompile(`(^|[._])(at|ts|time|timestamp|date|now|created|updated|took|elapsed|duration|latency|ms|replay|replayed|cached)$`)

	// requestIDNamePattern matches request IDs, which a replay may either preserve or regenerate.
	requestIDNamePattern = regexp.MustCompile(`(^|[._])((req|request|trace|span|correlation|debug)[._]?(id|uuid)|traceparent)$`)
)

func matchesFieldName(pattern *regexp.Regexp, name string) bool {
	name = strings.ReplaceAll(camelCaseBoundary.ReplaceAllString(name, "${1}_${2}"), "-", "_")
	return pattern.MatchString(strings.ToLower(name))
}
