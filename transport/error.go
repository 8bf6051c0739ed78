package transport

import (
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"strconv"

	"github.com/idemhttp/idem/classify"
	"github.com/idemhttp/idem/internal/origin"
)

// An Error is a call's failure together with its report.
type Error struct {
	Report Report
	Err    error
	// showsOrigin says that the report's origin may differ from the URL of the enclosing url.Error.
	showsOrigin bool
}

func (c *call) newError(err error) *Error {
	report, req := c.buildReport(), c.target.request
	return &Error{Report: report, Err: err, showsOrigin: req.Response != nil || report.Origin != origin.Of(req.URL).String()}
}

const originLabel, keyLabel = " at ", ", idempotency key "

func (e *Error) Error() string {
	r := &e.Report
	if r.Read {
		return fmt.Sprintf("idem: %v (attempts %d)", e.Err, r.Attempts)
	}
	var details string
	if e.showsOrigin {
		details = originLabel + r.Origin
	}
	if r.Key != "" {
		details += keyLabel + strconv.Quote(r.Key)
	}
	return fmt.Sprintf("idem: %v (attempts %d, outcome %v%s)", e.Err, r.Attempts, r.Outcome, details)
}

// Unwrap returns the cause.
func (e *Error) Unwrap() error { return e.Err }

// Timeout reports whether the cause is a timeout. url.Error calls it without unwrapping.
func (e *Error) Timeout() bool {
	var cause interface{ Timeout() bool }
	return errors.As(e.Err, &cause) && cause.Timeout()
}

// Temporary is the same as Timeout. It makes Error a net.Error.
func (e *Error) Temporary() bool { return e.Timeout() }

// reportPattern matches the end of an Error's text. Its groups are the attempt count, the outcome,
// the origin and the quoted key.
const reportPattern = ` \(attempts (\d+)(?:, outcome (unknown|not applied|applied)(?:` + originLabel + `([^\s",]+))?` +
	`(?:` + keyLabel + `("(?:[^"\\]|\\.)*"))?)?\)`

var (
	embeddedReport      = regexp.MustCompile(reportPattern)
	clientTimeoutReport = regexp.MustCompile(reportPattern + ` \(Client\.Timeout exceeded while awaiting headers\)$`)
)

// parseReport recovers what it can from an error that holds only the text of an Error. The outcome
// is trusted only if http.Client.Timeout made that text, since any other may quote several calls.
func parseReport(err error) Report {
	if urlErr, ok := errors.AsType[*url.Error](err); ok && urlErr.Err != nil {
		if match := clientTimeoutReport.FindStringSubmatch(urlErr.Err.Error()); match != nil {
			return parseTimeoutReport(match, urlErr.URL)
		}
	}
	var r Report
	for _, match := range embeddedReport.FindAllStringSubmatch(err.Error(), -1) {
		r.Origin = match[3] // the last match is the outermost, since a cause comes first
		r.Key, _ = strconv.Unquote(match[4])
	}
	return r
}

func parseTimeoutReport(match []string, requestURL string) Report {
	r := Report{Origin: match[3], Reason: classify.ReasonCallEnded}
	r.Attempts, _ = strconv.Atoi(match[1])
	r.Key, _ = strconv.Unquote(match[4])
	r.Read = match[2] == ""
	for _, outcome := range []classify.Outcome{classify.NotApplied, classify.Applied} {
		if outcome.String() == match[2] {
			r.Outcome = outcome
		}
	}
	if u, err := url.Parse(requestURL); err == nil && r.Origin == "" {
		r.Origin = origin.Of(u).String()
	}
	return r
}
