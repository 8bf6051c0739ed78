// Package service holds the HTTP and process helpers that the ledger and orders examples share.
package service

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"strings"
)

// GetAccountID returns the SHA-256 hash of r's bearer token, so that the token is never stored, or
// "" if r has none. A production service would look up the token's account.
func GetAccountID(r *http.Request) string {
	fields := strings.Fields(r.Header.Get("Authorization"))
	if len(fields) != 2 || !strings.EqualFold(fields[0], "Bearer") {
		return ""
	}
	return fmt.Sprintf("%x", sha256.Sum256([]byte(fields[1])))
}

// RequireAuthentication responds 401 to a request without a bearer token.
func RequireAuthentication(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if GetAccountID(r) == "" {
			w.Header().Set("WWW-Authenticate", "Bearer")
			WriteProblem(w, http.StatusUnauthorized, "Send Authorization: Bearer and a token.")
			return
		}
		next.ServeHTTP(w, r)
	})
}

// ReadAmount returns the amount in r's JSON body. If that is invalid, it responds 400 and ok is
// false.
func ReadAmount(w http.ResponseWriter, r *http.Request) (amount int64, ok bool) {
	var request struct{ Amount int64 }
	body, err := io.ReadAll(r.Body)
	if err != nil || json.Unmarshal(body, &request) != nil || request.Amount <= 0 {
		WriteProblem(w, http.StatusBadRequest, `Send a positive integer amount, as in {"amount": 42}.`)
		return 0, false
	}
	return request.Amount, true
}

// WriteJSON responds with status, and body encoded as JSON.
func WriteJSON[T any](w http.ResponseWriter, status int, body T) {
	writeResponse(w, status, "application/json", body)
}

// WriteDatabaseError logs err and responds 503.
func WriteDatabaseError(w http.ResponseWriter, err error) {
	slog.Error("database error", "error", err)
	WriteProblem(w, http.StatusServiceUnavailable, "Send the same request again.")
}

type problem struct {
	Status int    `json:"status"`
	Title  string `json:"title"`
	Detail string `json:"detail"`
}

// WriteProblem responds with RFC 9457 problem details.
func WriteProblem(w http.ResponseWriter, status int, detail string) {
	writeResponse(w, status, "application/problem+json", problem{status, http.StatusText(status), detail})
}

func writeResponse[T any](w http.ResponseWriter, status int, contentType string, body T) {
	w.Header().Set("Content-Type", contentType)
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // fails only if the client has disconnected
}
