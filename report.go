package idem

import (
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/idemhttp/idem/classify"
	"github.com/idemhttp/idem/internal/operation"
	"github.com/idemhttp/idem/keys"
	"github.com/idemhttp/idem/transport"
)

// Inspect reports on the call that returned resp and err. Either may be nil, and err may be wrapped.
// For a call that it cannot identify, the outcome is [Unknown]. An error that http.Client.Timeout has
// flattened to text keeps its Key, Attempts, Outcome and Origin.
func Inspect(resp *http.Response, err error) Report {
	return convertReport(transport.Inspect(resp, err))
}

// A Report describes the outcome and the attempts of a call.
type Report struct {
	// Key is the idempotency key as it was sent, or "" if the call had none.
	Key string
	// Attempts is at least the number of requests that servers received, counting redirects, hedges and
	// the requests that have resumed the response body so far.
	Attempts int
	// Outcome is that of the write, not of a GET that a redirect led to.
	Outcome Outcome
	// Read says that the call only read, so that its outcome does not matter.
	Read bool
	// Replayed says that the server marked its response as a stored one.
	Replayed bool
	// Origin is the scheme and host of the last attempt, or of the request if nothing was sent. Like
	// Outcome, it is the write's. Status is that of the last response, or 0. Resuming the body changes neither.
	Origin string
	Status int
	// Reason says why there was no further attempt, or why the response body failed.
	Reason Reason
	// Took is the time from the first hop until the end of the response body, or until now. Waited is
	// the part of it spent in backoff or in a queue.
	Took, Waited time.Duration
}

func convertReport(r transport.Report) Report {
	return Report{
		Key: r.Key, Attempts: r.Attempts, Outcome: Outcome(r.Outcome), Read: r.Read, Replayed: r.Replayed,
		Origin: r.Origin, Status: r.Status, Reason: Reason(r.Reason), Took: r.Took, Waited: r.Waited,
	}
}

// An Attempt describes one finished attempt to a rule or an observer.
type Attempt struct {
	// Number counts from 1, across redirects and resumed bodies.
	Number int
	// Request is the caller's request, with the URL that it was sent to. It must not be modified.
	Request *http.Request
	// Response is nil if Err is not. Only a rule may read its body.
	Response *http.Response
	Err      error
	// Took is the time until the response header or the error.
	Took time.Duration
	// Key and Outcome are those of the operation so far.
	Key     string
	Outcome Outcome
	// Retry and Reason are the decision. A rule sees the decision that applies if it returns NoOpinion.
	// Wait is the backoff before the retry.
	Retry  bool
	Reason Reason
	Wait   time.Duration
}

func convertAttempt(a transport.Attempt) Attempt {
	return Attempt{
		Number: a.Number, Request: a.Request, Response: a.Response, Err: a.Err, Took: a.Latency,
		Key: a.Key, Outcome: Outcome(a.Outcome), Retry: a.Retry, Reason: Reason(a.Reason), Wait: a.Delay,
	}
}

// An Outcome says whether a write took effect.
type Outcome uint8

const (
	// Unknown means that the write may have been applied. Send it again under the same key, or ask the
	// server. It is the zero value.
	Unknown = Outcome(classify.Unknown)
	// NotApplied means that no attempt took effect.
	NotApplied = Outcome(classify.NotApplied)
	// Applied means that the write took effect.
	Applied = Outcome(classify.Applied)
)

// String returns "unknown", "not applied" or "applied".
func (o Outcome) String() string { return classify.Outcome(o).String() }

// MarshalText returns the same text as String.
func (o Outcome) MarshalText() ([]byte, error) { return []byte(o.String()), nil }

// UnmarshalText parses that text, in any letter case, and with or without the space.
func (o *Outcome) UnmarshalText(text []byte) error {
	removeSeparators := strings.NewReplacer(" ", "", "_", "", "-", "").Replace
	for _, candidate := range []Outcome{Unknown, NotApplied, Applied} {
		if strings.EqualFold(removeSeparators(strings.TrimSpace(string(text))), removeSeparators(candidate.String())) {
			*o = candidate
			return nil
		}
	}
	return fmt.Errorf("idem: %q is not an outcome", text)
}

// A Reason says why an attempt is retried, or why a call has ended. Compare it with the constants,
// since its text is for logs and may change.
type Reason string

// These reasons describe the result of an attempt.
const (
	ReasonSuccess     = Reason(classify.ReasonSuccess)       // a 2xx
	ReasonRedirect    = Reason(classify.ReasonRedirect)      // a 3xx
	ReasonRefused     = Reason(classify.ReasonClientError)   // a 4xx that has no reason of its own
	ReasonReplayed    = Reason(classify.ReasonReplayed)      // a stored failure, which a retry would get again
	ReasonServerError = Reason(classify.ReasonServerError)   // a 5xx, 408 or 499
	ReasonRateLimited = Reason(classify.ReasonRateLimited)   // a 429 or 529, or a 403 with a wait header
	ReasonRunning     = Reason(classify.ReasonStillRunning)  // a 409 while an earlier attempt may still be running
	ReasonRetryHeader = Reason(classify.ReasonRetryHeader)   // a header requests or forbids a retry
	ReasonNotSent     = Reason(classify.ReasonNotSent)       // the request provably never reached the server
	ReasonNoResponse  = Reason(classify.ReasonNoResponse)    // the request may have reached the server, and no response arrived
	ReasonPermanent   = Reason(classify.ReasonPermanent)     // a failure that a retry would repeat
	ReasonBodyBroke   = Reason(classify.ReasonBodyFailed)    // the response body failed or stalled
	ReasonRule        = Reason(classify.ReasonRule)          // a rule or the contract has overridden idem
	ReasonOutrun      = Reason(classify.ReasonLostHedge)     // a concurrent hedged attempt got its response first
	ReasonStaleToken  = Reason(classify.ReasonTokenRejected) // a 401, after which WithTokens renews the token
)

// These reasons stop a call, or a retry that could have helped.
const (
	ReasonCallEnded  = Reason(classify.ReasonCallEnded)     // the context has ended
	ReasonUnsafe     = Reason(classify.ReasonUnsafe)        // a retry could apply the write twice
	ReasonNoReplay   = Reason(classify.ReasonNotReplayable) // the request body failed, or cannot be read again
	ReasonNoAttempts = Reason(classify.ReasonNoAttempts)    // the attempts or the schedule are exhausted
	ReasonNoTime     = Reason(classify.ReasonNoTime)        // the wait would exceed the deadline or the wait limit
	ReasonKeyExpired = Reason(classify.ReasonKeyExpired)    // the server may no longer have the key
	ReasonHostDown   = Reason(classify.ReasonHostDown)      // see ErrHostDown
	ReasonQueueFull  = Reason(classify.ReasonQueueFull)     // see ErrQueueFull
	ReasonInvalid    = Reason(classify.ReasonInvalid)       // an option, the contract, the key or the name is invalid
	ReasonHookFailed = Reason(classify.ReasonHookFailed)    // a hook, a rule or a token fetch has failed
)

var (
	// ErrHostDown is the error of a call that was never sent, because the circuit breaker of its route
	// stayed open for as long as the call could wait, or because of [WithFailFast].
	ErrHostDown error = classify.ReasonHostDown
	// ErrQueueFull rejects a call that would have to wait, when the waiting calls already hold 400 MiB.
	ErrQueueFull error = classify.ReasonQueueFull
	// ErrOperationReused rejects a second, different write under one [WithOperation].
	ErrOperationReused = operation.ErrReused
)

// A KeyExpiredError stops a write whose key the server may no longer have. Its field FirstSent is when
// the write was first sent, and Retention is how long the contract says that the server stores a key.
// See [WithOperation] and [WithFirstSent].
type KeyExpiredError = keys.ExpiredError

// A HostState is a client's view of one host at one moment.
type HostState struct {
	// Down says that the host is failing, so that calls may wait for it or go to another origin.
	Down bool
	// Limited says that it has recently responded with a rate limit.
	Limited bool
	// Pace is the attempts a second that it received in the last few seconds, since it first failed.
	Pace float64
	// Waiting counts the calls that are in backoff or in a queue.
	Waiting int
}

// Snapshot returns the state of each host that is in a group, or has failed in the last two minutes.
// Any other host is healthy, and no call waits for it. rt is the Transport of a client from
// [NewClient], or the result of [NewTransport]. For any other it returns nil.
func Snapshot(rt http.RoundTripper) map[string]HostState {
	t, ok := rt.(*transport.Transport)
	if !ok {
		return nil
	}
	states := map[string]HostState{}
	for host, state := range t.Snapshot() {
		states[host] = HostState(state)
	}
	return states
}
