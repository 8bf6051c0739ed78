package property_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/keys"
)

// A call is the result of one run.
type call struct {
	operation *operation
	runIndex  int
	endedAt   time.Time
	report    idem.Report
	status    int // 0 if there was no response
	body      []byte
	readErr   error

	requestBody  *closeCountingBody // nil if it has no Close
	isRedirected bool               // http.Client followed a redirect
}

func (c *call) id() string { return formatCallID(c.operation, c.runIndex) }

// runProgram runs the operations of w concurrently, on one client, and returns their calls.
func runProgram(t *testing.T, sim *simulation) []*call {
	client := newClient(sim)
	calls := make([][]*call, len(sim.Operations))
	var running sync.WaitGroup
	for i, op := range sim.Operations {
		c := &caller{t: t, sim: sim, operation: op, client: client, origin: sim.Servers.originOf(primary)}
		running.Go(func() { calls[i] = c.runOperation() })
	}
	running.Wait()
	return slices.Concat(calls...)
}

// A caller runs one operation and its reruns, following the documented usage of idem.
type caller struct {
	t         *testing.T
	sim       *simulation
	operation *operation

	client       *http.Client
	hasRestarted bool
	firstSent    time.Time
	origin       string
	reportedKey  string // idempotency key for the reruns of an anonymous write
}

func (c *caller) runOperation() (calls []*call) {
	var ctx context.Context
	for i, r := range c.operation.runs {
		time.Sleep(r.Delay)
		switch r.Scope {
		case firstRun:
			c.firstSent = time.Now()
		case newProcess:
			c.client, c.hasRestarted = newClient(c.sim), true
		case sameContext, newContext:
		}
		if r.Scope != sameContext || c.reportedKey != "" {
			ctx = c.buildContext(r.Scope == firstRun)
		}
		result := c.makeCall(ctx, i)
		calls = append(calls, result)
		if !c.prepareRerun(result.report) {
			break
		}
	}
	return calls
}

// prepareRerun reports whether the documentation allows another run after report. An operation
// with a caller-supplied key may always be rerun, as after a crash that lost the report.
func (c *caller) prepareRerun(report idem.Report) bool {
	op := c.operation
	switch {
	case op.Kind == read, op.KeySource != anonymous, c.reportedKey != "", report.Outcome == idem.NotApplied:
		return true
	case op.Kind == update, report.Outcome == idem.Applied, report.Key == "":
		return false
	}
	c.reportedKey = report.Key
	if report.Origin != "" {
		c.origin = report.Origin
	}
	return true
}

func (c *caller) buildContext(isFirstRun bool) context.Context {
	op, ctx := c.operation, c.t.Context()
	if op.HasOuterSafeToRepeat {
		ctx = idem.NewContext(ctx, idem.WithSafeToRepeat())
	}
	for _, option := range c.listKeyOptions() {
		ctx = idem.NewContext(ctx, option)
	}
	if op.Kind == idempotentWrite && op.Method == http.MethodPost {
		ctx = idem.NewContext(ctx, idem.WithSafeToRepeat())
	}
	if op.HasFirstRun && isFirstRun {
		ctx = idem.NewContext(ctx, idem.WithFirstRun())
	}
	if op.HasFirstSent && (op.KeySource != anonymous || c.reportedKey != "") {
		ctx = idem.NewContext(ctx, idem.WithFirstSent(c.firstSent))
	}
	return ctx
}

// listIdentityOptions returns one option for each context, from the outermost.
func (c *caller) listKeyOptions() []idem.Option {
	id := c.operation.ID
	key, name, step := idem.WithKey("key-"+id), idem.WithOperation("order", id), idem.WithOperation("pay")
	switch c.operation.KeySource {
	case anonymous:
		if c.reportedKey != "" {
			return []idem.Option{idem.WithKey(c.reportedKey)}
		}
	case headerKey:
	case hookKey:
		return []idem.Option{idem.WithBeforeAttempt(func(req *http.Request) error {
			req.Header.Set(keys.DefaultHeader, "key-"+id)
			return nil
		})}
	case explicitKey:
		return []idem.Option{key}
	case operationName:
		return []idem.Option{name}
	case nameInName:
		return []idem.Option{name, step}
	case nameInKey:
		return []idem.Option{key, step}
	case keyInName:
		return []idem.Option{step, key}
	case chainedName:
		if c.hasRestarted {
			return []idem.Option{name}
		}
		return []idem.Option{idem.WithOperation("order", "previous"), name}
	}
	return nil
}

func (c *caller) makeCall(ctx context.Context, runIndex int) *call {
	op := c.operation
	ctx, client := c.applyTimeout(ctx, op.runs[runIndex])
	result := &call{operation: op, runIndex: runIndex}
	req := c.buildRequest(ctx, result)
	client.CheckRedirect = func(_ *http.Request, via []*http.Request) error {
		result.isRedirected = true
		if len(via) >= 10 {
			return errors.New("stopped after 10 redirects") // as by default
		}
		return nil
	}

	var resp *http.Response
	var err error
	if op.Kind == update {
		resp, err = idem.Update(client, req, func(current []byte) ([]byte, error) {
			return []byte(appendEntry(string(current), op.ID)), nil
		})
	} else {
		resp, err = client.Do(req)
	}
	if err == nil {
		result.status = resp.StatusCode
		result.body, result.readErr = io.ReadAll(resp.Body)
		resp.Body.Close()
	}
	result.report, result.endedAt = idem.Inspect(resp, err), time.Now()
	c.sim.log.printf("%s RETURNED %v: status=%d key=%q origin=%q attempts=%d err=%v readErr=%v", result.id(),
		result.report.Outcome, result.status, result.report.Key, result.report.Origin, result.report.Attempts, err, result.readErr)
	return result
}

// applyTimeout does not cancel the context when the call returns, which would hide a leak.
func (c *caller) applyTimeout(ctx context.Context, r run) (context.Context, *http.Client) {
	client := *c.client
	ctx, cancel := context.WithCancel(ctx)
	c.t.Cleanup(cancel)
	switch {
	case r.TimeoutKind == clientTimeout:
		client.Timeout = r.Timeout
	case r.TimeoutKind == deadline:
		ctx, cancel = context.WithTimeout(ctx, r.Timeout)
		c.t.Cleanup(cancel)
	case r.Timeout == 0:
		cancel()
	default:
		time.AfterFunc(r.Timeout, cancel)
	}
	return ctx, &client
}

func (c *caller) buildRequest(ctx context.Context, result *call) *http.Request {
	op, servers := c.operation, &c.sim.Servers
	reader := bytes.NewReader(generateRequestBody(op))
	var body io.Reader = reader
	switch op.BodyKind {
	case oneShotBody:
		result.requestBody = &closeCountingBody{Reader: reader}
		body = result.requestBody
	case seekableBody:
		result.requestBody = &closeCountingBody{Reader: reader}
		body = closeCountingSeeker{result.requestBody, reader}
	case bytesBody:
	}

	req, err := http.NewRequestWithContext(ctx, op.Method, c.origin+"/resource", body)
	if err != nil {
		panic(err)
	}
	if op.HasContentLength {
		req.ContentLength = int64(op.BodySize)
	}
	req.Header.Set(callHeader, result.id())
	if op.KeySource == headerKey {
		req.Header.Set(keys.DefaultHeader, "key-"+op.ID)
	}
	if servers.Credentials == callerCredential && servers.mayReceiveCredential(req.URL.Host, primary) {
		req.Header.Set("Authorization", staticCredential)
	}
	return req.WithContext(context.WithValue(ctx, originalHostKey{}, req.URL.Host))
}

// generateRequestBody returns the same bytes for all operations of one size, so that a server
// cannot tell two operations apart if they get the same key.
func generateRequestBody(op *operation) []byte { return generateBytes("request", op.BodySize) }

// A closeCountingBody is a one-shot request body that counts calls to Close.
type closeCountingBody struct {
	io.Reader
	closeCount atomic.Int64
}

func (b *closeCountingBody) Close() error {
	b.closeCount.Add(1)
	return nil
}

type closeCountingSeeker struct {
	*closeCountingBody
	io.Seeker
}
