package transport

import (
	"cmp"
	"context"
	"maps"
	"net/http"
	"time"

	"github.com/idemhttp/idem/classify"
	"github.com/idemhttp/idem/internal/operation"
	"github.com/idemhttp/idem/internal/replay"
	"github.com/idemhttp/idem/internal/roundtrip"
)

// Hooks are the user's functions. Concurrent calls may run them concurrently.
type Hooks struct {
	// Rules are as for idem.WithRetryRule. The last is asked first.
	Rules []func(Attempt) (Decision, error)
	// BeforeAttempt is as for idem.WithBeforeAttempt.
	BeforeAttempt []func(*http.Request) error
	// Observers are as for idem.WithObserver.
	Observers []func(Attempt)
	// UploadProgress is as for idem.WithUploadProgress.
	UploadProgress []func(sent, total int64)

	// Send, Queue and Done are as in idem.Trace.
	Send  []func(*http.Request) (onEnd func(Attempt))
	Queue []func(*http.Request) (onDequeue func())
	Done  []func(*http.Request, Report, error)
}

// An Attempt describes one finished attempt to a hook. idem.Attempt documents its fields, with Latency
// as Took and Delay as Wait.
type Attempt struct {
	Number   int
	Request  *http.Request
	Response *http.Response
	Err      error
	Latency  time.Duration
	Key      string
	Outcome  classify.Outcome
	Retry    bool
	Reason   classify.Reason
	Delay    time.Duration
}

func (a *attempt) describe(cl *classify.Classification, state operation.State) Attempt {
	return Attempt{
		Number: a.number, Request: a.reportedRequest, Response: a.result.Response, Err: a.result.Err, Latency: a.result.Latency,
		Key: state.Key, Outcome: state.Outcome, Retry: cl.IsRetryable, Reason: cl.Reason,
	}
}

// startAll calls each hook with req, and returns their results that are not nil.
func startAll[End func() | func(Attempt)](hooks []func(*http.Request) End, req *http.Request) (ends []End) {
	for _, hook := range hooks {
		if end := hook(req); end != nil {
			ends = append(ends, end)
		}
	}
	return ends
}

func (h *Hooks) runSend(req *http.Request) []func(Attempt) { return startAll(h.Send, req) }

func (h *Hooks) runQueue(req *http.Request) (onDequeue func()) {
	ends := startAll(h.Queue, req)
	return func() {
		for _, end := range ends {
			end()
		}
	}
}

// runBeforeAttempt lets the hooks change the URL and the header of req, which is an attempt's copy.
// After a cross-origin redirect, what they add is dropped, since it may be a credential.
func (h *Hooks) runBeforeAttempt(ctx context.Context, req *http.Request, body *replay.Body, isCrossOrigin bool) error {
	edited := req.WithContext(ctx)
	edited.URL, edited.Header = new(*req.URL), req.Header.Clone()
	edited.Trailer = nil // the caller may be filling it in
	preview := body.Preview(ctx)
	defer preview.Close()
	for _, hook := range h.BeforeAttempt {
		if roundtrip.HasBody(req) {
			edited.Body, edited.GetBody = preview.OpenLazily(), preview.Open
		}
		if err := hook(edited); err != nil {
			req.URL = cmp.Or(edited.URL, req.URL) // the caller may have set a key for that server
			return hookError{err}
		}
	}

	// The URL and the header are copied, since a hook may have assigned ones that it shares.
	u := new(*edited.URL)
	if isCrossOrigin {
		u.RawQuery, u.User = req.URL.RawQuery, req.URL.User
		if u.Host == req.URL.Host {
			edited.Host = req.Host
		}
		maps.DeleteFunc(req.Header, func(name string, _ []string) bool { return edited.Header[name] == nil })
	} else {
		clear(req.Header)
		maps.Copy(req.Header, edited.Header.Clone())
	}
	req.URL, req.Host = u, edited.Host
	return nil
}
