package probe

import (
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A response holds the parts of an HTTP response that the checks compare.
type response struct {
	key            string
	status         int
	header         http.Header
	fields         fields
	timestamps     string        // the body's timestamps, sorted and joined; they are masked in fields
	processingTime time.Duration // estimated server processing time
}

func newResponse(key string, resp *http.Response, body []byte, processingTime time.Duration) response {
	mask := newMasker(key)
	fields := parseBody([]byte(mask(string(body))))
	if location := resp.Header.Get("Location"); location != "" {
		fields[locationField] = mask(location)
	}
	timestamps := timestampPattern.FindAllString(string(body), -1)
	slices.Sort(timestamps)
	return response{key: key, status: resp.StatusCode, header: resp.Header, fields: fields, timestamps: strings.Join(timestamps, " "), processingTime: processingTime}
}

// String returns the status code and its standard text. The server's reason phrase is untrusted.
func (resp response) String() string {
	return strings.TrimSpace(fmt.Sprintf("%d %s", resp.status, http.StatusText(resp.status)))
}

// isSuccess reports whether the status code indicates that the write was applied.
func (resp response) isSuccess() bool {
	return resp.status/100 == 2 || resp.status == http.StatusSeeOther
}

// isInProgress reports whether the response may mean that an earlier request with the same key is
// still in progress. Adyen indicates this with 422 and Transient-Error: true.
func (resp response) isInProgress() bool {
	return resp.hasStatus(http.StatusConflict, http.StatusLocked, http.StatusTooEarly) ||
		resp.hasStatus(http.StatusUnprocessableEntity) && resp.isHeaderTrue("Transient-Error")
}

func (resp response) isRateLimited() bool { return resp.hasStatus(http.StatusTooManyRequests) }

// isRejection reports whether the status code is one that APIs return for key reuse.
func (resp response) isRejection() bool {
	return resp.hasStatus(http.StatusBadRequest, http.StatusConflict, http.StatusPreconditionFailed, http.StatusUnprocessableEntity)
}

func (resp response) hasReplayHeader() bool {
	return slices.ContainsFunc([]string{"Idempotent-Replayed", "Idempotency-Replayed", "X-Idempotent-Replayed", "X-Idempotency-Replayed"}, resp.isHeaderTrue)
}

func (resp response) hasStatus(statuses ...int) bool { return slices.Contains(statuses, resp.status) }

func (resp response) isHeaderTrue(header string) bool {
	return strings.EqualFold(resp.header.Get(header), "true")
}

// parseSecondsHeader parses header as an integer number of seconds. It returns 0 for a missing or
// malformed value.
func (resp response) parseSecondsHeader(header string) time.Duration {
	n, err := strconv.ParseUint(resp.header.Get(header), 10, 32)
	if err != nil {
		return 0
	}
	return time.Duration(n) * time.Second
}

// newUnexpectedStatusError returns the error for a status code that is unrelated to idempotency.
// requestLabel describes the request in the message.
func (resp response) newUnexpectedStatusError(requestLabel string) error {
	var hint string
	switch {
	case resp.hasStatus(http.StatusUnauthorized, http.StatusForbidden, http.StatusProxyAuthRequired):
		hint = ": check the credentials"
	case resp.hasStatus(http.StatusNotFound, http.StatusMethodNotAllowed):
		hint = ": check the URL and the method"
	case resp.isRateLimited():
		hint = ": try again later"
	case resp.status/100 == 3:
		hint = ": redirects are not followed, so use the final URL"
	case resp.status/100 == 5:
		hint = ", so its outcome is unknown"
	}
	return fmt.Errorf("%s returned %v%s", requestLabel, resp, hint)
}
