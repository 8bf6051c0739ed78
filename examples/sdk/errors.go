package sdk

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/url"

	"github.com/idemhttp/idem"
)

// An Error describes a failed call. For a charge, its Outcome determines the next step:
//
//   - [idem.NotApplied]: no charge was created.
//   - [idem.Unknown]: the charge may exist. Resend it with Key and the same access token
//     within 24 hours.
//   - [idem.Applied]: the charge exists, but the response could not be read. Resending it
//     with Key replays that response.
type Error struct {
	idem.Report
	// Err is a [*Problem] if the response status was not 2xx.
	Err error
}

func (e *Error) Error() string {
	// The message of an error from the HTTP client already includes the outcome.
	if _, isURLError := errors.AsType[*url.Error](e.Err); isURLError || e.Read {
		return fmt.Sprintf("ledger: %v", e.Err)
	}
	return fmt.Sprintf("ledger: outcome %v: %v", e.Outcome, e.Err)
}

// Unwrap returns Err.
func (e *Error) Unwrap() error { return e.Err }

// A Problem is a response with a status other than 2xx.
type Problem struct {
	Status int    `json:"status"`
	Detail string `json:"detail"`
}

func (p *Problem) Error() string {
	return fmt.Sprintf("status %d: %q", p.Status, cmp.Or(p.Detail, http.StatusText(p.Status)))
}
