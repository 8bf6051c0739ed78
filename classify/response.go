package classify

import (
	"net/http"
	"slices"
	"strings"
	"time"
)

const (
	// statusClientClosed is how nginx and Connect say that a request was canceled.
	statusClientClosed = 499
	// statusOverloaded is how Anthropic and others reject a request under load.
	statusOverloaded = 529
)

// A Request holds what the meaning of a response depends on. The zero value describes the first
// attempt of a request without an idempotency key.
type Request struct {
	Header http.Header
	// IsKeyed says that the request had an idempotency key that the server honors.
	IsKeyed bool
	// MayHaveApplied says that an earlier attempt or run may have applied the write.
	MayHaveApplied bool

	// The remaining fields are as in keys.API. Header names must be in canonical form.
	ReplayHeader     string
	RetryHeader      string
	RetryOnlyIfAsked bool
	Declines         []int
}

// Response classifies resp from its status and header. It does not read the body.
func Response(req *Request, resp *http.Response) Classification {
	isReplayed := isTrue(getHeader(resp.Header, "Idempotent-Replayed")) || req.ReplayHeader != "" && isTrue(getHeader(resp.Header, req.ReplayHeader))
	if resp.StatusCode < 400 {
		reason, effect := classifyNonError(resp)
		return Classification{Reason: reason, Effect: effect, Health: HealthOK, IsReplayed: isReplayed}
	}

	status := resp.StatusCode
	retryAfter, hasRetryAfter := RetryAfter(status, resp.Header, time.Now())
	c := classifyErrorStatus(req, status, hasRetryAfter)
	c.RetryAfter, c.IsReplayed = retryAfter, isReplayed

	// A server that asks the client to wait has not declined, whatever the status means at other times.
	isDecline := slices.Contains(req.Declines, status) && c.Reason != ReasonStillRunning && c.Reason != ReasonRateLimited
	switch {
	case isRateLimit(status) && !hasRetryAfter && isRPC(req.Header, resp.Header):
		c.Effect = MaybeApplied
	case (isReplayed || isDecline) && !IsServerFailure(status):
		c = Classification{Reason: ReasonClientError, Effect: Declined, Health: HealthOK, IsReplayed: isReplayed}
	}

	switch signal := getRetrySignal(req, resp.Header); {
	case isReplayed:
		c.IsRetryable, c.ShouldPoll, c.Reason, c.Health = false, false, ReasonReplayed, HealthOK
	case c.IsRetryable && (strings.EqualFold(signal, "false") || signal == "" && req.RetryOnlyIfAsked):
		c.IsRetryable, c.ShouldPoll, c.Reason = false, false, ReasonRetryHeader
	case !c.IsRetryable && isTrue(signal):
		c.IsRetryable, c.RetryAfter, c.Reason = true, retryAfter, ReasonRetryHeader
		// This is how Stripe and Adyen say that the key is still in use.
		if status == http.StatusConflict || status == http.StatusUnprocessableEntity && req.IsKeyed {
			c.Effect = MaybeApplied
		}
	}
	return c
}

func classifyNonError(resp *http.Response) (Reason, Effect) {
	switch status := resp.StatusCode; {
	case status < 300 && isRPCEnvelope(resp.Header):
		return ReasonSuccess, MaybeApplied
	case status < 300:
		return ReasonSuccess, Succeeded
	case status == http.StatusTemporaryRedirect, status == http.StatusPermanentRedirect:
		return ReasonRedirect, NoEffect
	}
	// Servers send 301, 302 and 303 after applying a write, and login gateways send them instead of applying it.
	return ReasonRedirect, MaybeApplied
}

func classifyErrorStatus(req *Request, status int, hasRetryAfter bool) Classification {
	switch {
	case isRateLimit(status), status == http.StatusForbidden && hasRetryAfter: // GitHub uses 403
		return Classification{Reason: ReasonRateLimited, Effect: NoEffect, Health: HealthRateLimited, IsRetryable: true}
	case status == http.StatusTooEarly:
		return Classification{Reason: ReasonClientError, Effect: NoEffect, Health: HealthOK, IsRetryable: true}
	case status == http.StatusMisdirectedRequest:
		return Classification{Reason: ReasonClientError, Effect: NoEffect, IsRetryable: true}
	case status == http.StatusConflict && (hasRetryAfter || req.MayHaveApplied):
		return Classification{Reason: ReasonStillRunning, Effect: MaybeApplied, Health: HealthOK, IsRetryable: req.IsKeyed, ShouldPoll: req.IsKeyed && hasRetryAfter}
	case status == http.StatusNotImplemented, status == http.StatusHTTPVersionNotSupported, status == http.StatusNetworkAuthenticationRequired:
		return Classification{Reason: ReasonPermanent, Effect: NoEffect, Health: HealthOK}
	case status == http.StatusBadGateway, status == http.StatusServiceUnavailable, status == http.StatusGatewayTimeout:
		return Classification{Reason: ReasonServerError, Effect: MaybeApplied, Health: HealthUnavailable, IsRetryable: true}
	case IsServerFailure(status):
		return Classification{Reason: ReasonServerError, Effect: MaybeApplied, Health: HealthServerError, IsRetryable: true}
	}
	return Classification{Reason: ReasonClientError, Effect: NoEffect, Health: HealthOK}
}

// IsServerFailure reports whether status is an error that may be sent after the write was applied.
// That includes 408 and 499, which timeout middleware, Twirp, Connect and Envoy send while the handler runs.
func IsServerFailure(status int) bool {
	return status >= 500 || status == http.StatusRequestTimeout || status == statusClientClosed
}

func isRateLimit(status int) bool {
	return status == http.StatusTooManyRequests || status == statusOverloaded
}

// getRetrySignal returns the value of the first should-retry header in h.
func getRetrySignal(req *Request, h http.Header) string {
	for _, name := range [...]string{req.RetryHeader, "Stripe-Should-Retry", "X-Should-Retry"} {
		if value := getHeader(h, name); value != "" {
			return value
		}
	}
	return ""
}

func isTrue(value string) bool { return strings.EqualFold(value, "true") }

// getHeader is Header.Get for a name that is already canonical, with spaces trimmed.
func getHeader(h http.Header, name string) string {
	if values := h[name]; len(values) > 0 {
		return strings.TrimSpace(values[0])
	}
	return ""
}
