package tus

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/classify"
)

const maxErrorBodyBytes = 512

// A StatusError is a response whose status ended the upload.
type StatusError struct {
	Method     string
	StatusCode int
	// Body holds the first 512 bytes of the response body.
	Body string

	retryAfter time.Duration
}

func (e *StatusError) Error() string {
	return fmt.Sprintf("tus: %s returned status %d with body %q", e.Method, e.StatusCode, e.Body)
}

// Is reports whether target is ErrUploadGone and the status means that the upload does not exist.
func (e *StatusError) Is(target error) bool {
	return target == ErrUploadGone && e.Method != http.MethodPost &&
		(e.StatusCode == http.StatusNotFound || e.StatusCode == http.StatusGone)
}

func newStatusError(method string, resp *http.Response) *StatusError {
	body, _ := io.ReadAll(io.LimitReader(resp.Body, maxErrorBodyBytes)) // a partial body is still informative
	retryAfter, _ := classify.RetryAfter(resp.StatusCode, resp.Header, time.Now())
	return &StatusError{Method: method, StatusCode: resp.StatusCode, Body: strings.TrimSpace(string(body)), retryAfter: retryAfter}
}

// isRetryable reports whether another PATCH could succeed after one failed with err.
func isRetryable(err error) bool {
	if status, ok := errors.AsType[*StatusError](err); ok {
		switch status.StatusCode {
		case http.StatusBadRequest, // tusd's response to an interrupted body
			http.StatusRequestTimeout, http.StatusConflict, http.StatusLocked, http.StatusTooEarly, http.StatusTooManyRequests:
			return true
		}
		return status.StatusCode >= 500 && status.StatusCode != http.StatusNotImplemented
	}
	switch idem.Inspect(nil, err).Reason {
	case idem.ReasonInvalid, idem.ReasonHookFailed, idem.ReasonPermanent:
		return false
	}
	return true
}

// isCompletionFailure reports whether err, from a PATCH that stored the last byte, may mean that the
// server then rejected the upload or failed to finish it, as tusd's pre-finish hook can.
func isCompletionFailure(err error) bool {
	status, ok := errors.AsType[*StatusError](err)
	return ok && (status.StatusCode == http.StatusBadRequest || status.StatusCode == http.StatusInternalServerError)
}
