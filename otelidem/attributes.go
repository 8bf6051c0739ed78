package otelidem

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	"github.com/idemhttp/idem"
)

const (
	idempotencyKey = attribute.Key("idem.key")
	outcomeKey     = attribute.Key("idem.outcome")
	reasonKey      = attribute.Key("idem.reason")
	resendKey      = attribute.Key("idem.resend")
)

// otherValue is the semantic conventions' placeholder for a value outside a bounded set.
const otherValue = "_OTHER"

// metricLabels holds the attributes of a measurement. Fields with a zero value are omitted.
type metricLabels struct {
	server                                      serverAddress
	method, version, errorType, reason, outcome string
	status                                      int
	resend                                      attribute.Value
}

func (l metricLabels) toAttributes() []attribute.KeyValue {
	return slices.DeleteFunc([]attribute.KeyValue{
		semconv.ServerAddress(l.server.address),
		semconv.ServerPort(l.server.port),
		semconv.HTTPRequestMethodKey.String(l.method),
		semconv.HTTPResponseStatusCode(l.status),
		semconv.NetworkProtocolVersion(l.version),
		semconv.ErrorTypeKey.String(l.errorType),
		reasonKey.String(l.reason),
		outcomeKey.String(l.outcome),
		{Key: resendKey, Value: l.resend},
	}, func(a attribute.KeyValue) bool {
		return a.Value == attribute.Value{} || a.Value == attribute.StringValue("") || a.Value == attribute.IntValue(0)
	})
}

var protocolVersions = map[[2]int]string{{1, 0}: "1.0", {1, 1}: "1.1", {2, 0}: "2", {3, 0}: "3"}

// withResult returns a copy of l with the status code, protocol version and error.type of attempt a.
func (l metricLabels) withResult(a idem.Attempt) metricLabels {
	if resp := a.Response; resp != nil {
		l.status, l.version = resp.StatusCode, protocolVersions[[2]int{resp.ProtoMajor, resp.ProtoMinor}]
	}
	l.errorType = classifyErrorType(a.Request.Context(), l.status, a.Reason, a.Err)
	return l
}

type serverAddress struct {
	address string
	port    int
}

var defaultPorts = map[string]string{"http": "80", "https": "443"}

func parseServerAddress(u *url.URL) serverAddress {
	port, _ := strconv.Atoi(cmp.Or(u.Port(), defaultPorts[u.Scheme])) // 0 if u has no port and its scheme has no default
	return serverAddress{strings.ToLower(u.Hostname()), port}
}

// parseAuthority returns the server in req's Host header, which defaults to that of its URL.
func parseAuthority(req *http.Request) serverAddress {
	if req.Host != "" && req.Host != req.URL.Host {
		if u, err := url.Parse(req.URL.Scheme + "://" + req.Host); err == nil {
			return parseServerAddress(u)
		}
	}
	return parseServerAddress(req.URL)
}

// knownMethods lists the case-sensitive values that http.request.method may have.
type knownMethods []string

// loadKnownMethods returns the conventions' defaults, unless the environment replaces them.
func loadKnownMethods() knownMethods {
	methods := strings.Fields(strings.ReplaceAll(os.Getenv("OTEL_INSTRUMENTATION_HTTP_KNOWN_METHODS"), ",", " "))
	if len(methods) > 0 {
		return methods
	}
	return knownMethods{
		http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace, "QUERY",
		http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete, http.MethodConnect,
	}
}

// normalizeMethod returns req's method if it is known, and _OTHER otherwise.
func (known knownMethods) normalizeMethod(req *http.Request) string {
	if method := cmp.Or(req.Method, http.MethodGet); slices.Contains(known, method) {
		return method
	}
	return otherValue
}

// classifyErrorType returns the value of error.type, or "" for a success or an intentional
// cancellation. ctx is the caller's request context.
func classifyErrorType(ctx context.Context, status int, reason idem.Reason, err error) string {
	switch {
	case err == nil && status >= 400:
		return strconv.Itoa(status)
	case err == nil, reason == idem.ReasonOutrun, reason == idem.ReasonCallEnded && !errors.Is(ctx.Err(), context.DeadlineExceeded):
		return ""
	}
	if cause, ok := errors.AsType[net.Error](err); reason == idem.ReasonCallEnded || ok && cause.Timeout() {
		return "timeout"
	}
	if hasErrorType[*net.DNSError](err) {
		return "dns"
	}
	if op, ok := errors.AsType[*net.OpError](err); ok && (op.Op == "dial" || op.Op == "proxyconnect") {
		return "connect"
	}
	if hasErrorType[*tls.CertificateVerificationError](err) || hasErrorType[tls.RecordHeaderError](err) {
		return "tls"
	}
	return otherValue
}

func hasErrorType[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}

var outcomeLabels = map[idem.Outcome]string{idem.Unknown: "unknown", idem.NotApplied: "not_applied", idem.Applied: "applied"}

// reasonLabels holds the values of idem.reason. They are stable for use in alerts, whereas the result
// of Reason.String may change.
var reasonLabels = map[idem.Reason]string{
	idem.ReasonSuccess:     "success",
	idem.ReasonRedirect:    "redirect",
	idem.ReasonRefused:     "refused",
	idem.ReasonReplayed:    "replayed",
	idem.ReasonServerError: "server_error",
	idem.ReasonRateLimited: "rate_limited",
	idem.ReasonRunning:     "running",
	idem.ReasonRetryHeader: "retry_header",
	idem.ReasonNotSent:     "not_sent",
	idem.ReasonNoResponse:  "no_response",
	idem.ReasonPermanent:   "permanent",
	idem.ReasonBodyBroke:   "body_broke",
	idem.ReasonRule:        "rule",
	idem.ReasonOutrun:      "outrun",
	idem.ReasonStaleToken:  "stale_token",
	idem.ReasonCallEnded:   "call_ended",
	idem.ReasonUnsafe:      "unsafe",
	idem.ReasonNoReplay:    "no_replay",
	idem.ReasonNoAttempts:  "no_attempts",
	idem.ReasonNoTime:      "no_time",
	idem.ReasonKeyExpired:  "key_expired",
	idem.ReasonHostDown:    "host_down",
	idem.ReasonQueueFull:   "queue_full",
	idem.ReasonInvalid:     "invalid",
	idem.ReasonHookFailed:  "hook_failed",
}

func formatReason(r idem.Reason) string { return cmp.Or(reasonLabels[r], otherValue) }
