package transport

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"net/url"
	"sync"
	"time"

	"github.com/idemhttp/idem/classify"
	"github.com/idemhttp/idem/internal/origin"
)

// A Report describes the outcome and the attempts of a call. idem.Report documents its fields.
type Report struct {
	Key      string
	Attempts int
	Outcome  classify.Outcome
	Read     bool
	Replayed bool
	// AlwaysKeyed says that the server could recognize each attempt as a repeat of the others.
	AlwaysKeyed  bool
	Origin       string
	Status       int
	Reason       classify.Reason
	Took, Waited time.Duration
}

// Inspect returns the report of the call that returned resp and err. Either may be nil, and err may be
// wrapped. For a call that it cannot identify, the outcome is classify.Unknown.
func Inspect(resp *http.Response, err error) Report {
	// The response comes first, since an error from its body may be another call's. The URL tells it
	// from the response to another request that was made with the context of this one's.
	if c := findCall(resp); c != nil && resp.Request.URL == c.response.url {
		return c.buildReport()
	}
	if e, ok := errors.AsType[*Error](err); ok {
		return e.Report
	}
	if err != nil {
		return parseReport(err)
	}
	return Report{}
}

// reportState is the part of a call that other goroutines may read, through Inspect or a Done hook.
type reportState struct {
	startTime time.Time // of the first hop
	// stopContextWatch is set while the Done hooks wait for the end of the call's context.
	stopContextWatch func() bool
	doneOnce         sync.Once

	mu               sync.Mutex
	url              *url.URL
	reason           classify.Reason
	duration, waited time.Duration
	status           int32
	hasEnded         bool
	// isURLOfWrite says that url is that of the write which was redirected to this read.
	isURLOfWrite bool
}

// inheritReport continues the report of the previous hop.
func (c *call) inheritReport() {
	r, previous, isRead := &c.report, &c.previous.report, c.op.State().IsRead
	previous.mu.Lock()
	defer previous.mu.Unlock()
	r.startTime, r.waited, r.url = previous.startTime, previous.waited, c.target.request.URL
	if !isRead {
		r.url, r.isURLOfWrite = previous.url, c.op.IsRead()
	}
}

func (c *call) addWaitTime(d time.Duration) {
	c.report.mu.Lock()
	defer c.report.mu.Unlock()
	c.report.waited += d
}

// recordFinalAttempt records the attempt that ended the retry loop, and why it was the last.
func (c *call) recordFinalAttempt(result callResult) {
	r := &c.report
	r.mu.Lock()
	defer r.mu.Unlock()
	r.reason = result.reason
	if result.last == nil {
		return
	}
	r.status = int32(result.last.status())
	if !r.isURLOfWrite {
		r.url = result.last.reportedRequest.URL
	}
}

// stopClock records the duration of the call, once. A reason replaces that of the final attempt.
func (c *call) stopClock(reason classify.Reason) {
	r := &c.report
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.hasEnded {
		r.hasEnded, r.duration, r.reason = true, time.Since(r.startTime), cmp.Or(reason, r.reason)
	}
}

func (c *call) buildReport() Report {
	r, state := &c.report, c.op.State()
	r.mu.Lock()
	defer r.mu.Unlock()
	report := Report{
		Key: state.Key, Attempts: state.AttemptCount, Outcome: state.Outcome, Read: state.IsRead, Replayed: state.IsReplayed,
		AlwaysKeyed: state.IsAlwaysKeyed, Origin: origin.Of(r.url).String(), Status: int(r.status), Reason: r.reason, Took: r.duration, Waited: r.waited,
	}
	if !r.hasEnded {
		report.Took = time.Since(r.startTime)
	}
	return report
}

// runDoneHooksAtContextEnd covers a response body that is never closed.
func (c *call) runDoneHooksAtContextEnd() {
	if len(c.settings.Hooks.Done) > 0 {
		c.report.stopContextWatch = context.AfterFunc(c.ctx, func() {
			c.stopClock(classify.ReasonCallEnded)
			c.runDoneHooks(contextError(c.ctx))
		})
	}
}

// runDoneHooks returns when the Done hooks have run, on this goroutine or another.
func (c *call) runDoneHooks(err error) {
	if len(c.settings.Hooks.Done) == 0 {
		return
	}
	c.report.doneOnce.Do(func() {
		for _, hook := range c.settings.Hooks.Done {
			hook(c.target.request, c.buildReport(), err)
		}
	})
}
