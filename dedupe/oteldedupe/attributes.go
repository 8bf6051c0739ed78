package oteldedupe

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"strconv"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	"github.com/idemhttp/idem/dedupe"
)

const queueKey = attribute.Key("dedupe.queue")

// otherValue is the semantic conventions' placeholder for a value outside a bounded set.
const otherValue = "_OTHER"

// buildAttributes returns the attributes that both instruments have.
func buildAttributes(a dedupe.Attempt, destinations destinationAllowlist) []attribute.KeyValue {
	attributes := append([]attribute.KeyValue{queueKey.String(a.Queue)}, destinations.getAttributes(a.Destination)...)
	if hasStandardStatus(a) {
		attributes = append(attributes, semconv.HTTPResponseStatusCode(a.Status))
	}
	return attributes
}

// hasStandardStatus reports whether a received an HTTP response with a status code that net/http
// names. A server can send any three digits, and the relay reports 200 for a published message.
func hasStandardStatus(a dedupe.Attempt) bool {
	return http.StatusText(a.Status) != "" && !strings.HasPrefix(a.Destination, topicPrefix)
}

// classifyErrorType returns the value of error.type for a failed attempt.
func classifyErrorType(a dedupe.Attempt) string {
	if hasStandardStatus(a) {
		return strconv.Itoa(a.Status)
	}
	if errors.Is(a.Err, context.Canceled) {
		return "canceled"
	}
	if cause, ok := errors.AsType[net.Error](a.Err); ok && cause.Timeout() {
		return "timeout"
	}
	if hasErrorType[*net.DNSError](a.Err) {
		return "dns"
	}
	if op, ok := errors.AsType[*net.OpError](a.Err); ok && (op.Op == "dial" || op.Op == "proxyconnect") {
		return "connect"
	}
	if hasErrorType[*tls.CertificateVerificationError](a.Err) || hasErrorType[tls.RecordHeaderError](a.Err) {
		return "tls"
	}
	return otherValue
}

func hasErrorType[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}
