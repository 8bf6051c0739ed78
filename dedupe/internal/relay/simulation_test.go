package relay

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Simulated durations. The poll's is for each route that has calls.
const (
	statementDuration = 200 * time.Microsecond
	pollDuration      = 10 * time.Microsecond
	responseDuration  = 50 * time.Millisecond
)

// A simulation is an in-memory outbox and network, for a synctest bubble. Its statements
// take fake time, so a test's delays do not depend on the machine. It has no rollback.
type simulation struct {
	t        *testing.T
	notifier Notifier

	mu               sync.Mutex
	calls            map[Route][]*simulatedCall
	callCount        int
	deliveredCount   int
	outagePath       string // if set, every request is handled as if it had this path
	attemptCount     int
	inFlightCount    int
	maxInFlightCount int
}

// A simulatedCall implements the methods of [Call] for an HTTP call without a response handler.
type simulatedCall struct {
	Call
	id, url      string
	route        Route
	dueAt        time.Time
	attemptCount int
}

func (c *simulatedCall) DecodeRequest() (Request, error) {
	return Request{Method: http.MethodPost, URL: c.url}, nil
}

func newSimulation(t *testing.T) *simulation {
	return &simulation{t: t, calls: make(map[Route][]*simulatedCall)}
}

// startRelay runs a relay with dedupe's default settings until the test ends. A concurrency of 0 is the default.
func (s *simulation) startRelay(concurrency int) {
	config := &Config{
		Store: s, Notifier: &s.notifier, Client: &http.Client{Transport: s},
		Logger:    func() *slog.Logger { return slog.New(slog.DiscardHandler) },
		Retention: 24 * time.Hour, SendTimeout: 30 * time.Second, Concurrency: 16,
		InitialBackoff: time.Second, MaxBackoff: 10 * time.Minute,
		ComputeBackoff: func(failureCount int, initial, limit time.Duration) time.Duration {
			return min(initial<<(failureCount-1), limit)
		},
	}
	if concurrency > 0 {
		config.Concurrency, config.IsConcurrencyExact = concurrency, true
	}
	var running sync.WaitGroup
	running.Go(func() { Run(s.t.Context(), config) })
	s.t.Cleanup(running.Wait)
}

// enqueueCalls adds callsPerURL calls for each of urlCount URLs. format has one %d.
func (s *simulation) enqueueCalls(format string, urlCount, callsPerURL int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	routes := make(RouteSet)
	for index := range urlCount {
		parsed, err := url.Parse(fmt.Sprintf(format, index))
		require.NoError(s.t, err)
		route := Route("http://" + parsed.Host + " " + parsed.Path) // a bucket for each URL, so none collide
		routes[route] = struct{}{}
		for range callsPerURL {
			s.callCount++
			s.calls[route] = append(s.calls[route], &simulatedCall{id: strconv.Itoa(s.callCount), url: parsed.String(), route: route})
		}
	}
	s.notifier.Notify(routes)
}

// measureDelivery calls enqueueCalls, and returns the time until that many calls have been delivered, at most a minute.
func (s *simulation) measureDelivery(format string, urlCount, callsPerURL int) time.Duration {
	start, expectedCount := time.Now(), s.readCount(&s.deliveredCount)+urlCount*callsPerURL
	s.enqueueCalls(format, urlCount, callsPerURL)
	for s.readCount(&s.deliveredCount) < expectedCount && time.Since(start) < time.Minute {
		time.Sleep(10 * time.Millisecond)
	}
	return time.Since(start)
}

func (s *simulation) setOutage(path string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.outagePath = path
}

func (s *simulation) readCount(field *int) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return *field
}

// RoundTrip stalls for a path that starts with /stalled, and otherwise responds according to the path.
func (s *simulation) RoundTrip(r *http.Request) (*http.Response, error) {
	s.mu.Lock()
	s.attemptCount++
	s.inFlightCount++
	s.maxInFlightCount = max(s.maxInFlightCount, s.inFlightCount)
	path := cmp.Or(s.outagePath, r.URL.Path)
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.inFlightCount--
	}()

	if strings.HasPrefix(path, "/stalled") {
		<-r.Context().Done()
		return nil, r.Context().Err()
	}
	time.Sleep(responseDuration)
	resp := &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}
	switch {
	case path == "/unavailable":
		resp.StatusCode = http.StatusServiceUnavailable
	case strings.HasPrefix(path, "/rate-limited"):
		resp.StatusCode, resp.Header = http.StatusTooManyRequests, http.Header{"Retry-After": {"60"}}
	}
	return resp, nil
}

func (s *simulation) RunTransaction(ctx context.Context, run func(context.Context, Tx) error) error {
	tx := &simulatedTx{simulation: s, duration: 2 * statementDuration}
	s.mu.Lock()
	err := run(ctx, tx)
	s.mu.Unlock()
	time.Sleep(tx.duration)
	return err
}

func (*simulation) HasResponseHandler(string) bool { return false }

func (*simulation) RecoverPanic(_ context.Context, run func() error) error { return run() }

// A simulatedTx sums the durations of its statements.
type simulatedTx struct {
	*simulation
	duration time.Duration
}

func (c *simulatedCall) isDue() bool { return !c.dueAt.After(time.Now()) }

func (tx *simulatedTx) ListDueRoutes(context.Context) (routes []Route, err error) {
	for route, calls := range tx.calls {
		tx.duration += pollDuration
		if slices.ContainsFunc(calls, (*simulatedCall).isDue) {
			routes = append(routes, route)
		}
	}
	return routes, nil
}

func (tx *simulatedTx) AcquireLeases(_ context.Context, route Route, limit int, retryWindow time.Duration) (leases []*Lease, err error) {
	tx.duration += statementDuration
	for _, call := range tx.calls[route] {
		if len(leases) < limit && call.isDue() {
			call.dueAt = time.Now().Add(retryWindow) // the lease never expires
			leases = append(leases, &Lease{
				Call: call, ID: call.id, Method: http.MethodPost, URL: call.url,
				AttemptCount: call.attemptCount, RetryWindow: retryWindow, RetryUntil: call.dueAt,
			})
		}
	}
	return leases, nil
}

func (tx *simulatedTx) RecordResults(_ context.Context, results []Result) (deferred, deadLetters []Result, err error) {
	for _, result := range results {
		tx.duration += statementDuration
		call := result.Lease.Call.(*simulatedCall)
		call.dueAt, call.attemptCount = time.Now().Add(result.RetryDelay), max(call.attemptCount, result.AttemptCount)
		if result.Disposition == Delivered {
			tx.deliveredCount++
			tx.calls[call.route] = slices.DeleteFunc(tx.calls[call.route], func(other *simulatedCall) bool { return other == call })
		}
	}
	return nil, nil, nil
}

func (*simulatedTx) RenewLeases(context.Context, []*Lease) error    { return nil }
func (*simulatedTx) RenewRetention(context.Context, CallKind) error { return nil }

func (*simulatedTx) ReadMinRetention(context.Context, CallKind) (time.Duration, error) {
	return 24 * time.Hour, nil
}
