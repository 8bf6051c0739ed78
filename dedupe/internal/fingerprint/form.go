package fingerprint

import (
	"cmp"
	"io"
	"net/url"
	"slices"
	"strings"
)

// maxFormBytes limits the URL-encoded body that is held in memory to be sorted.
const maxFormBytes = 1 << 20

// hashForm hashes the canonical encoding of a URL-encoded body.
func hashForm(body io.Reader) (Digest, error) {
	form, err := io.ReadAll(io.LimitReader(body, maxFormBytes+1))
	if err != nil || len(form) > maxFormBytes {
		return Digest{}, cmp.Or(err, errNoCanonicalForm)
	}
	canonical, ok := canonicalizeForm(string(form))
	if !ok {
		return Digest{}, errNoCanonicalForm
	}
	return HashParts([]byte("form"), []byte(canonical)), nil
}

// canonicalizeForm sorts the fields of a URL-encoded form or query by name, and
// normalizes their escapes. Its result is hashed and stored, so it must never change.
//
// Fields with the same name keep their order. So do those with the same prefix
// before "[]", as in items[][id], which Rack and PHP assign to elements by position.
func canonicalizeForm(form string) (canonical string, ok bool) {
	// curl -d labels any body as a form, such as XML or malformed JSON, where "+" is not a space.
	if strings.ContainsFunc(form, requiresEscape) || strings.Count(form, "&") >= maxFieldCount {
		return "", false
	}
	type field struct{ sortKey, encoded string }
	var fields []field
	for pair := range strings.SplitSeq(form, "&") {
		rawName, rawValue, hasValue := strings.Cut(pair, "=")
		name, nameErr := url.QueryUnescape(rawName)
		value, valueErr := url.QueryUnescape(rawValue)
		if nameErr != nil || valueErr != nil {
			return "", false
		}
		encoded := url.QueryEscape(name)
		if hasValue {
			encoded += "=" + url.QueryEscape(value)
		}
		sortKey, _, _ := strings.Cut(name, "[]")
		fields = append(fields, field{sortKey, encoded})
	}
	slices.SortStableFunc(fields, func(a, b field) int { return cmp.Compare(a.sortKey, b.sortKey) })
	pairs := make([]string, len(fields))
	for i, f := range fields {
		pairs[i] = f.encoded
	}
	return strings.Join(pairs, "&"), true
}

// requiresEscape reports whether r is a character that form encoders always
// escape. Parsers disagree on whether a semicolon separates fields.
func requiresEscape(r rune) bool { return r <= ' ' || strings.ContainsRune(`"<>{};`, r) }
