package roundtrip

import (
	"crypto/tls"
	"errors"
	"net/http"
	"regexp"
	"strings"
)

// This file holds every error that is recognized by its text, because net/http and crypto/tls give it
// no exported type. Tests provoke each from the real libraries. If a text changes, its error no longer
// proves anything, which is safe.

type errorKind uint8

const (
	unknownText       errorKind = iota
	closingConnection           // not processed, because the connection was shutting down
	invalidRequest              // rejected before the header was complete
	wrongBodyLength             // the body disagrees with ContentLength
	rejectedHandshake           // the server rejected the client certificate or TLS settings
	malformedResponse           // the response is not valid HTTP, or its header is too large
)

const cannotRetryPrefix = "http2: Transport: cannot retry err ["

var knownPrefixes = [...]struct {
	text string
	kind errorKind
}{
	{cannotRetryPrefix + "http2: Transport received Server's graceful shutdown GOAWAY", closingConnection},
	{"net/http: invalid header ", invalidRequest},
	{"net/http: invalid trailer ", invalidRequest},
	{"net/http: invalid method ", invalidRequest},
	{"net/http: can't write control character", invalidRequest},
	{"unsupported protocol scheme ", invalidRequest},
	{"http: no Host in request URL", invalidRequest},
	{"http: invalid Host header", invalidRequest},
	{"http2: invalid Host header", invalidRequest},
	{"http2: invalid request :path", invalidRequest},
	{"http2: invalid :protocol header", invalidRequest},
	{"http2: invalid Trailer key", invalidRequest},
	{"invalid Trailer key", invalidRequest},
	{"http2: idna: ", invalidRequest},
	{"idna: ", invalidRequest},
	{"http: Request.ContentLength=", invalidRequest},
	{"http2: invalid Connection request header", invalidRequest},
	{"http2: invalid Upgrade request header", invalidRequest},
	{"http2: invalid Transfer-Encoding request header", invalidRequest},
	{"http2: request header list larger", invalidRequest},
	{"http2: request body larger than specified", wrongBodyLength},
	{"http: ContentLength=", wrongBodyLength},
}

var (
	// A truncated status line or header name means only that the connection broke.
	truncatedLinePattern = regexp.MustCompile(`^malformed (HTTP response "(H|HT|HTT|HTTP.{0,4})"|HTTP status code "\d{0,2}"|` +
		`MIME header: missing colon: "[A-Z][a-z]*(-[A-Z]?[a-z]*)*")$`)
	// A server that writes first, as SSH does, causes either of these errors, depending on a race.
	otherProtocolPattern   = regexp.MustCompile(`^(malformed HTTP (response|status code|version) |readLoopPeekFailLocked: %!w\(<nil>\))`)
	malformedHeaderPattern = regexp.MustCompile(`^(malformed MIME header|net/http: server response headers exceeded|bad Content-Length|` +
		`http: message cannot contain multiple Content-Length|(unsupported|too many) transfer encoding|connection error: (PROTOCOL|COMPRESSION|FRAME_SIZE)_ERROR)`)
	malformedStreamPattern = regexp.MustCompile(`^stream error: stream ID \d+; PROTOCOL_ERROR; (.+)`)
)

// fatalAlerts are the TLS alerts that a retry would get again (RFC 8446, 6.2).
var fatalAlerts = [...]tls.AlertError{40, 42, 43, 44, 45, 46, 48, 49, 70, 71, 112, 116, 120}

// matchErrorText returns the kind of err, and for a malformed response a text that identifies the fault.
func matchErrorText(err error) (kind errorKind, detail string) {
	for ; err != nil; err = errors.Unwrap(err) {
		text := err.Error()
		for _, p := range knownPrefixes {
			if strings.HasPrefix(text, p.text) {
				return p.kind, ""
			}
		}
		for _, alert := range fatalAlerts {
			if text == "remote error: "+alert.Error() {
				return rejectedHandshake, ""
			}
		}
		switch stream := malformedStreamPattern.FindStringSubmatch(text); {
		case truncatedLinePattern.MatchString(text):
		case otherProtocolPattern.MatchString(text):
			return malformedResponse, "not HTTP"
		case malformedHeaderPattern.MatchString(text):
			return malformedResponse, text
		case stream != nil && stream[1] != "received from peer":
			return malformedResponse, stream[1]
		}
	}
	return unknownText, ""
}

var transientTextPattern = regexp.MustCompile(`(?i)connect|\b(dial|lookup|(read|write) tcp|EOF|429|50[0234])\b|broken pipe|http[23]|stream|` +
	`time(d )?out|deadline|temporar|unavailable|unreachable`)

// hasTransientText reports whether err may describe a network failure or an outage that has lost its
// type, as one does that is formatted with %v. A false match costs only retries that are safe.
func hasTransientText(err error) bool { return transientTextPattern.MatchString(err.Error()) }

// removeGetBodyAdvice drops net/http's advice to define GetBody, which idem has removed.
func removeGetBodyAdvice(err error) error {
	if rest, ok := strings.CutPrefix(err.Error(), cannotRetryPrefix); ok {
		cause, _, _ := strings.Cut(rest, "] after Request.Body")
		return errors.New(cause)
	}
	return err
}

var deniedPhrasePattern = regexp.MustCompile(`(?i)forbid|auth|denied|blocked|not allowed`)

// isTunnelDenied reports whether a proxy's response to CONNECT is a permanent rejection. net/http keeps
// only the reason phrase, which proxies word freely. A retry is safe, so an unknown phrase counts as transient.
func isTunnelDenied(err error) bool {
	for errors.Unwrap(err) != nil {
		err = errors.Unwrap(err)
	}
	for status := 400; status < 500; status++ {
		if phrase := http.StatusText(status); phrase != "" && strings.EqualFold(err.Error(), phrase) {
			return !isTransientStatus(status)
		}
	}
	return deniedPhrasePattern.MatchString(err.Error())
}
