package dedupe

import (
	"cmp"
	"encoding/json"
	"errors"
	"net/http"
)

// A problem is an RFC 9457 error response that the middleware generates.
type problem struct {
	Status int    `json:"status"`
	Title  string `json:"title"`
	Detail string `json:"detail"`

	cause error // goes only to the log, as it may reveal internals
}

func newProblem(status int, title, detail string) *problem {
	return &problem{Status: status, Title: title, Detail: detail}
}

var (
	problemNoCaller = newProblem(http.StatusForbidden, "The caller is not identified",
		"Idempotency keys belong to a caller. Authenticate and send the request again.")
	problemInFlight = newProblem(http.StatusConflict, "A request is outstanding for this Idempotency-Key",
		"Send the same request again to get its result.")
	problemKeyReused = newProblem(http.StatusUnprocessableEntity, "Idempotency-Key is already used",
		"A request with this key and another method, path, query or body has already been processed. "+
			"If this is a retry, send it exactly as it was first sent: under another key it could take effect twice.")
	problemVoid = newProblem(http.StatusGone, "Idempotency-Key is void",
		"The key was settled before any request used it. No request with it has taken effect, and none will.")
	problemUnavailable = newProblem(http.StatusServiceUnavailable, "The request could not be completed",
		"The database is unavailable or too slow. Send the same request again with the same key.")
	problemHandlerTimeout = problemUnavailable.withDetail(
		"The handler ran past its timeout and was rolled back. Send the same request again with the same key.")
	problemSerializationFailure = problemUnavailable.withDetail(
		"The transaction conflicted with another one and was rolled back. Send the same request again with the same key.")
	problemBufferFailed = problemUnavailable.withDetail(
		"The server could not store the request body. Send the same request again with the same key.")
	problemUnknownOutcome = newProblem(http.StatusServiceUnavailable, "The result is unknown",
		"The request may have been applied. Send it again with the same key to find out.")
	problemPending = problemUnknownOutcome.withDetail(
		"The request is recorded, and waits for another service. Send it again with the same key to get its result.")
	problemRolledBack = newProblem(http.StatusInternalServerError, "The request failed",
		"This attempt was rolled back.")
	problemNoResponse = newProblem(http.StatusInternalServerError, "The response is lost",
		"The request was applied or rejected, but its response is not stored. Do not send it again with a new key.")
)

// withDetail returns a copy of p with another detail.
func (p problem) withDetail(detail string) *problem {
	p.Detail = detail
	return &p
}

func (p problem) withCause(err error) *problem {
	p.cause = err
	return &p
}

// sendProblem writes p as the response, and logs it if it is a 5xx.
func (s *Store) sendProblem(w http.ResponseWriter, r *http.Request, p *problem) {
	if p.Status >= http.StatusInternalServerError {
		s.logFailure(r, p.Status, cmp.Or(p.cause, errors.New(p.Detail)))
	}
	w.Header().Set("Content-Type", "application/problem+json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	if p.Status == http.StatusConflict || p.Status == http.StatusServiceUnavailable {
		w.Header().Set("Retry-After", "1")
	}
	w.WriteHeader(p.Status)
	_ = json.NewEncoder(w).Encode(p) // fails only if the client has disconnected
}

func (s *Store) logFailure(r *http.Request, status int, cause error) {
	s.logger().ErrorContext(r.Context(), "dedupe: request failed",
		"method", r.Method, "path", r.URL.EscapedPath(), "status", status, "error", cause)
}
