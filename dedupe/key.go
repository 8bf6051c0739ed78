package dedupe

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
)

const (
	keyHeader       = "Idempotency-Key"
	replayedHeader  = "Idempotent-Replayed"
	retentionHeader = "Idempotency-Retention"

	maxKeyBytes = 255
)

// itemParameters matches the parameters that may follow an RFC 9651 Item, such
// as ;v=1. It also accepts upper case and spaces, and does not check value types.
var itemParameters = regexp.MustCompile(`^(?: *; *[A-Za-z*][\w.*-]*(?: *= *(?:%?"(?:[^"\\]|\\.)*"|[^\s",;]+))?)*$`)

// parseKey returns the key in values, the Idempotency-Key header fields, which may be
// bare or quoted. Its errors are sent to the client and never echo the input.
func parseKey(values []string) (key string, err error) {
	if len(values) != 1 {
		return "", fmt.Errorf("the header appears %d times", len(values))
	}
	key = strings.Trim(values[0], " \t")
	if rest, quoted := strings.CutPrefix(key, `"`); quoted {
		key, err = unquote(rest)
		if err != nil {
			return "", err
		}
	}
	switch {
	case strings.TrimSpace(key) == "":
		return "", errors.New("the key is empty")
	case len(key) > maxKeyBytes:
		return "", fmt.Errorf("the key has %d bytes, and the limit is %d", len(key), maxKeyBytes)
	case strings.ContainsFunc(key, func(r rune) bool { return r < ' ' || r > '~' }):
		return "", errors.New("the key has a character that is not printable ASCII")
	}
	return key, nil
}

// unquote decodes an RFC 9651 String. s starts after the opening quote. Parameters after
// the closing quote are validated and discarded.
func unquote(s string) (string, error) {
	var key strings.Builder
	for i := 0; i < len(s); i++ {
		switch s[i] {
		case '"':
			if !itemParameters.MatchString(s[i+1:]) {
				return "", errors.New("the text after the closing quote is not a list of parameters")
			}
			return key.String(), nil
		case '\\':
			i++
			if i == len(s) || s[i] != '"' && s[i] != '\\' {
				return "", errors.New("a backslash may escape only a quote or a backslash")
			}
		}
		key.WriteByte(s[i])
	}
	return "", errors.New("the closing quote is missing")
}
