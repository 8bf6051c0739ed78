package guard

import (
	"iter"
	"slices"
	"strings"
)

// A StringSyntax specifies how a connection reads a backslash in '...'.
type StringSyntax int

const (
	// StandardStrings treats a backslash as an ordinary character.
	StandardStrings StringSyntax = iota

	// EscapeStrings is PostgreSQL's standard_conforming_strings = off.
	EscapeStrings

	// UnknownStrings may be either, so a script is checked under both.
	UnknownStrings

	// MySQLSyntax has backslash escapes in '...' and "...", and MySQL's comments and quoted identifiers.
	MySQLSyntax
)

// endsTx reports whether any statement of script begins or ends a transaction. It
// tokenizes quotes and comments as PostgreSQL does. SQLite differs in edge cases, which
// its commit and rollback hooks catch. In an XA transaction, MySQL rejects those statements itself.
func endsTx(script string, syntax StringSyntax) bool {
	if syntax == UnknownStrings {
		return endsTx(script, StandardStrings) || endsTx(script, EscapeStrings)
	}
	inBody := false // of a trigger or a function, which END closes
	for words := range splitStatements(script, syntax) {
		switch words[0] {
		case "begin", "start", "commit", "abort":
			return true
		case "xa":
			return true
		case "end":
			if !inBody {
				return true
			}
			inBody = false
		case "rollback":
			if !slices.Contains(words, "to") {
				return true
			}
		case "prepare":
			if len(words) > 1 && words[1] == "transaction" && !slices.Contains(words, "as") {
				return true
			}
		case "create":
			inBody = inBody || opensBody(words)
		}
	}
	return false
}

// startsWithRollbackTo reports whether script's first statement is ROLLBACK TO SAVEPOINT.
func startsWithRollbackTo(script string) bool {
	for words := range splitStatements(script, StandardStrings) {
		return words[0] == "rollback" && slices.Contains(words, "to")
	}
	return false
}

// opensBody reports whether a CREATE statement continues after its first semicolon.
// BEGIN and ATOMIC are not reserved, so elsewhere they are identifiers.
func opensBody(words []string) bool {
	objectType := slices.IndexFunc(words, func(word string) bool {
		return !slices.Contains([]string{"create", "or", "replace", "temp", "temporary"}, word)
	})
	if objectType < 0 {
		return false
	}
	switch words[objectType] {
	case "function", "procedure":
		begin := indexPair(words, "begin", "atomic")
		return begin >= 0 && indexPair(words[begin:], "atomic", "end") != 1
	case "trigger": // only SQLite's has a body
		return slices.Contains(words, "begin") &&
			indexPair(words, "execute", "function") < 0 && indexPair(words, "execute", "procedure") < 0
	}
	return false
}

// indexPair returns the index in words where second follows first, or -1.
func indexPair(words []string, first, second string) int {
	for i := 1; i < len(words); i++ {
		if words[i-1] == first && words[i] == second {
			return i - 1
		}
	}
	return -1
}

// splitStatements yields the unquoted words of each statement, in lower case. After the
// first word it includes commas and periods, and omits text in parentheses. Except for
// CREATE, ROLLBACK and PREPARE, it yields only the first word.
func splitStatements(script string, syntax StringSyntax) iter.Seq[[]string] {
	return func(yield func([]string) bool) {
		var words []string
		depth := 0 // of parentheses
		for script != "" {
			n, isWord := nextToken(script, syntax)
			switch c := script[0]; {
			case len(words) == 0:
				if isWord {
					words, depth = append(words, strings.ToLower(script[:n])), 0
				}
			case words[0] != "create" && words[0] != "rollback" && words[0] != "prepare":
			case c == '(':
				depth++
			case c == ')':
				depth--
			case depth == 0 && (isWord || c == ',' || c == '.'):
				words = append(words, strings.ToLower(script[:n]))
			}
			if len(words) > 0 && (script[0] == ';' || n == len(script)) {
				if !yield(words) {
					return
				}
				words = words[:0]
			}
			script = script[n:]
		}
	}
}

// nextToken returns the length of the word, comment, quoted string or single byte
// that s starts with.
func nextToken(s string, syntax StringSyntax) (n int, isWord bool) {
	switch {
	case syntax == MySQLSyntax:
		return nextMySQLToken(s)
	case strings.HasPrefix(s, "--"):
		return lineLength(s), false
	case strings.HasPrefix(s, "/*"):
		return commentLength(s), false
	case strings.HasPrefix(s, "E'"), strings.HasPrefix(s, "e'"):
		return 1 + escapeStringLength(s[1:]), false
	case s[0] == '\'' && syntax == EscapeStrings:
		return escapeStringLength(s), false
	case s[0] == '\'', s[0] == '"':
		return quotedLength(s, s[:1]), false // a doubled quote is tokenized as two adjacent strings
	case s[0] == '$':
		if tag := 1 + wordLength(s[1:], false); strings.HasPrefix(s[tag:], "$") {
			return quotedLength(s, s[:tag+1]), false
		}
	}
	n = wordLength(s, true)
	return max(n, 1), n > 0
}

// nextMySQLToken is nextToken for [MySQLSyntax].
func nextMySQLToken(s string) (n int, isWord bool) {
	switch {
	case s[0] == '#', strings.HasPrefix(s, "--") && (len(s) == 2 || s[2] <= ' '):
		return lineLength(s), false
	case strings.HasPrefix(s, "/*!"), strings.HasPrefix(s, "/*M!"):
		return strings.IndexByte(s, '!'), false // the server executes the content of these comments
	case strings.HasPrefix(s, "/*"):
		_, after, _ := strings.Cut(s[2:], "*/")
		return len(s) - len(after), false
	case s[0] == '`':
		return quotedLength(s, "`"), false
	case s[0] == '\'', s[0] == '"':
		for n = 1; n < len(s) && s[n] != s[0]; n++ {
			if s[n] == '\\' {
				n++
			}
		}
		return min(n+1, len(s)), false
	}
	n = wordLength(s, true)
	return max(n, 1), n > 0
}

func lineLength(s string) int {
	if end := strings.IndexAny(s, "\r\n"); end >= 0 {
		return end
	}
	return len(s)
}

func wordLength(s string, allowDollar bool) int {
	for i := range len(s) {
		c := s[i]
		letter := 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || c == '_' || c >= 0x80
		if !letter && (i == 0 || (c < '0' || c > '9') && (c != '$' || !allowDollar)) {
			return i
		}
	}
	return len(s)
}

func quotedLength(s, quote string) int {
	_, after, _ := strings.Cut(s[len(quote):], quote)
	return len(s) - len(after)
}

// escapeStringLength returns the length of the string with backslash escapes
// whose opening quote is s[0], including its continuations.
func escapeStringLength(s string) int {
	for i := 1; i < len(s); i++ {
		if s[i] == '\\' || strings.HasPrefix(s[i:], "''") {
			i++
		} else if s[i] == '\'' {
			n := continuationLength(s[i+1:])
			if n == 0 {
				return i + 1
			}
			i += n
		}
	}
	return len(s)
}

// continuationLength returns the length of s up to and including a quote that
// continues the preceding string, or 0. PostgreSQL joins two strings if only
// whitespace and line comments, with at least one newline, separate them.
func continuationLength(s string) int {
	hasNewline := false
	for i := 0; i < len(s); i++ {
		switch c := s[i]; {
		case c == '\n', c == '\r':
			hasNewline = true
		case c == ' ', c == '\t', c == '\f', c == '\v':
		case strings.HasPrefix(s[i:], "--"):
			i += lineLength(s[i:]) - 1
		case c == '\'' && hasNewline:
			return i + 1
		default:
			return 0
		}
	}
	return 0
}

// commentLength returns the length of the block comment that s starts with, including
// nested comments.
func commentLength(s string) int {
	for i, depth := 0, 0; i < len(s)-1; i++ {
		switch s[i : i+2] {
		case "/*":
			depth++
			i++
		case "*/":
			depth--
			if depth == 0 {
				return i + 2
			}
			i++
		}
	}
	return len(s)
}
