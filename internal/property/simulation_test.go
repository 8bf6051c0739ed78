package property_test

import (
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"time"

	"github.com/idemhttp/idem/idemtest"
)

// callHeader identifies the call that a request belongs to, independently of its idempotency key.
const callHeader = "Test-Call"

// A simulation holds the simulated servers of one scenario.
type simulation struct {
	*scenario
	t       *testing.T
	log     *eventLog
	start   time.Time
	network *network
	issuer  *credentialIssuer
	stores  map[string]*store

	mu       sync.Mutex
	requests []request
}

// A request is the record of one request that reached a server.
type request struct {
	operation *operation
	runIndex  int
	host      string
	method    string
	key       string
	header    http.Header
}

func newSimulation(t *testing.T, s *scenario, log *eventLog) *simulation {
	sim := &simulation{scenario: s, t: t, log: log, start: time.Now(), stores: map[string]*store{}}
	log.start = sim.start
	for _, host := range allHosts {
		name := s.Servers.storeOf(host)
		sim.stores[name] = newStore(name, &s.Servers, log)
	}
	sim.issuer = &credentialIssuer{servers: &s.Servers, log: log, stop: t.Context().Done(), expiries: map[string]time.Time{}}
	sim.network = newNetwork(t, sim)
	return sim
}

func (w *simulation) hasOutage(host string, kind outageKind) bool {
	o := w.Servers.Outage
	return o.Host == host && o.Kind == kind && time.Since(w.start) < o.Duration
}

// waitForWrites returns once the writes that outlived their calls have taken effect.
func (w *simulation) waitForWrites() {
	for _, s := range w.stores {
		s.inFlightWrites.Wait()
	}
}

func (w *simulation) listRequests() []request {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.requests
}

// recordRequest stores r, and returns its record and the next fault of its call.
func (w *simulation) recordRequest(r *http.Request) (request, fault) {
	var operationIndex int
	record := request{host: r.Host, method: r.Method, key: r.Header.Get(w.Servers.KeyHeader), header: r.Header.Clone()}
	if _, err := fmt.Sscanf(r.Header.Get(callHeader), "op%d/%d", &operationIndex, &record.runIndex); err != nil {
		panic(fmt.Errorf("parsing the %s header: %w", callHeader, err))
	}
	record.operation = w.Operations[operationIndex]

	w.mu.Lock()
	defer w.mu.Unlock()
	faults := record.operation.runs[record.runIndex].Faults
	requestIndex := len(filterRequests(w.requests, record.operation, record.runIndex))
	w.requests = append(w.requests, record)
	switch {
	case w.hasOutage(r.Host, unavailable):
		return record, fault{name: "Outage(503)", injected: idemtest.Status(http.StatusServiceUnavailable)}
	case requestIndex < len(faults):
		return record, faults[requestIndex]
	}
	return record, fault{}
}

func filterRequests(requests []request, op *operation, runIndex int) (matches []request) {
	for _, r := range requests {
		if r.operation == op && r.runIndex == runIndex {
			matches = append(matches, r)
		}
	}
	return matches
}

// ServeHTTP is the gateway of every host: it applies the request's fault around serveAPI.
func (w *simulation) ServeHTTP(rw http.ResponseWriter, r *http.Request) {
	record, f := w.recordRequest(r)
	w.log.printf("%s %s %s%s%s %v", r.Header.Get(callHeader), r.Method, r.Host, r.URL.Path,
		formatHeaders(r.Header, w.Servers.KeyHeader, "Authorization", "Cookie", "If-Match", "Range"), f)
	if w.Client.HasJar {
		http.SetCookie(rw, &http.Cookie{Name: "session", Value: r.Host, Path: "/"})
	}
	if f.revokesTokens {
		w.issuer.revokeTokens()
	}
	if f.hasConcurrentWrite {
		w.stores[w.Servers.storeOf(r.Host)].appendToDocument("other")
	}

	api := http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) { w.serveAPI(rw, r, record, f.workDuration) })
	if f.redirect.status == 0 {
		idemtest.Always(f.injected).Handler(api).ServeHTTP(rw, r)
		return
	}
	if f.redirect.isAfterEffect {
		response := httptest.NewRecorder()
		api(response, r)
		if response.Code != http.StatusOK {
			maps.Copy(rw.Header(), response.Header())
			rw.WriteHeader(response.Code)
			_, _ = response.Body.WriteTo(rw)
			return
		}
	}
	_, _ = io.Copy(io.Discard, r.Body)
	rw.Header().Set("Location", f.redirect.buildLocation(&w.Servers, r))
	rw.WriteHeader(f.redirect.status)
}

func (w *simulation) serveAPI(rw http.ResponseWriter, r *http.Request, record request, workDuration time.Duration) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	checkRequestBody(w.t, record, r, body)

	s := w.stores[w.Servers.storeOf(r.Host)]
	switch {
	case !w.issuer.isAuthorized(r):
		w.log.printf("%s   unauthorized", r.Header.Get(callHeader))
		rw.WriteHeader(http.StatusUnauthorized)
	case r.Method == http.MethodGet:
		s.serveRead(rw, r, record.operation)
	default:
		s.serveWrite(rw, record, body, workDuration)
	}
}
