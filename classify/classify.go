// Package classify says what the result of an HTTP attempt means: whether a retry could help,
// whether the request may have been applied, and how long the server asks the client to wait.
//
// [Response] and [Error] classify one attempt, and a [History] combines several into an [Outcome].
// [RetryAfter] reads only the wait headers. Nothing here has side effects or decides to retry.
package classify

import (
	"net/http"
	"time"
)

// A Classification is the meaning of one attempt.
type Classification struct {
	Reason Reason
	// RetryAfter is the minimum delay that the server requests before a retry.
	RetryAfter time.Duration
	Effect     Effect
	Health     Health
	// IsRetryable says that another attempt could help. One is safe only if Effect is
	// [NoEffect] or the request is idempotent.
	IsRetryable bool
	// ShouldPoll says that the server is still processing a request with the same idempotency key.
	ShouldPoll bool
	// IsUnprocessed says that a closing connection rejected the request unread, which is no sign of
	// a failing server.
	IsUnprocessed bool
	// IsReplayed says that the response is a stored one.
	IsReplayed bool
}

// An Effect is what one attempt shows about the write.
type Effect uint8

// The effects.
const (
	MaybeApplied Effect = iota // the server may have applied the write
	NoEffect                   // this attempt applied nothing, though an earlier one may have
	Declined                   // the operation itself failed, so no attempt applied it
	Succeeded                  // the write is applied
)

// Health is what one attempt shows about the server.
type Health uint8

// The health signals.
const (
	HealthUnknown     Health = iota
	HealthOK                 // it responded normally, if only with a client error
	HealthRateLimited        // it asks for fewer requests
	HealthServerError        // it failed in a way that the request may have caused, such as with a 500
	HealthUnavailable        // a connection failure, 502, 503 or 504
	HealthTimeout            // the client stopped waiting for it
	HealthUnreachable        // its name or certificate is invalid
)

// IsSafe reports whether method only reads.
func IsSafe(method string) bool {
	switch method {
	case "", http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace, "QUERY":
		return true
	}
	return false
}

// IsIdempotent reports whether sending method twice has, by definition, the effect of sending it once.
func IsIdempotent(method string) bool {
	return IsSafe(method) || method == http.MethodPut || method == http.MethodDelete
}
