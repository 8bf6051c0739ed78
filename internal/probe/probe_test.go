package probe_test

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/internal/probe"
)

// newPlan starts a server for h. It returns a plan that targets the server, and the server's request
// count.
func newPlan(t *testing.T, h http.Handler, configure func(*probe.Target)) (probe.Plan, *atomic.Int32) {
	t.Helper()
	requestCount := new(atomic.Int32)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		requestCount.Add(1)
		h.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	u, err := url.Parse(server.URL + "/charges")
	require.NoError(t, err)
	target := probe.Target{URL: u, Body: []byte(`{"amount":1}`), OtherBody: []byte(`{"amount":2}`), RetryTimeout: 20 * time.Millisecond}
	if configure != nil {
		configure(&target)
	}
	plan, err := probe.NewPlan(target)
	require.NoError(t, err)
	return plan, requestCount
}

// A scenario is one test case. expected has one character per check: P (pass), F (fail) or ?
// (inconclusive).
type scenario struct {
	server         http.Handler
	configure      func(*probe.Target)
	expected       string
	expectedDetail string
}

func runScenarios(t *testing.T, scenarios map[string]scenario) {
	t.Parallel()
	for name, s := range scenarios {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			plan, requestCount := newPlan(t, s.server, s.configure)
			report := plan.Run(t.Context())

			var actual, details strings.Builder
			for _, f := range report.Findings {
				actual.WriteString(map[probe.Verdict]string{probe.Pass: "P", probe.Fail: "F", probe.Inconclusive: "?"}[f.Verdict])
				details.WriteString(f.Detail + "\n")
			}
			assert.Equal(t, s.expected, actual.String(), details.String())
			assert.Contains(t, details.String(), s.expectedDetail)
			assert.Equal(t, s.expected == "PPPP", report.Verdict() == probe.Pass)
			assert.Equal(t, strings.Contains(s.expected, "F"), report.Verdict() == probe.Fail)
			assert.Equal(t, int(requestCount.Load()), report.RequestCount)
			assert.LessOrEqual(t, report.RequestCount, plan.MaxRequests)
		})
	}
}

func newIdempotentAPIWithResponse(status int, body string) http.Handler {
	return idemtest.NewAPI(respondWith(status, body))
}

func ignoreField(field string) func(*probe.Target) {
	return func(t *probe.Target) { t.Ignore = []string{field} }
}

func TestIdempotentAPIsPass(t *testing.T) {
	redirectHandler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		http.Redirect(w, r, "/charges/"+rand.Text(), http.StatusSeeOther)
	})
	api := newIdempotentAPI()
	earlyHintsHandler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.WriteHeader(http.StatusEarlyHints)
		api.ServeHTTP(w, r)
	})
	const envelopeTemplate = `{"data":$body,"meta":{"requestId":"$random","served_at":$n,"note":"at 2027-01-04T10:00:00.$nZ"}}`
	runScenarios(t, map[string]scenario{
		"sequential IDs":                         {server: idemtest.NewAPI(nil), expected: "PPPP", expectedDetail: `identified by "id"`},
		"random IDs":                             {server: newIdempotentAPI(), expected: "PPPP"},
		"XML":                                    {server: newIdempotentAPIWithResponse(200, `<charge><id>$random</id></charge>`), expected: "PPPP"},
		"only a Location":                        {server: idemtest.NewAPI(redirectHandler), expected: "PPPP", expectedDetail: "Location header"},
		"regenerated request IDs and timestamps": {server: wrapInEnvelope(envelopeTemplate, idemtest.NewAPI(nil)), expected: "PPPP", expectedDetail: `by "data.id"`},
		"an ignored field":                       {server: wrapInEnvelope(`{"data":$body,"via":{"pod":$n}}`, newIdempotentAPI()), configure: ignoreField(" Via"), expected: "PPPP"},
		"200 for a replay":                       {server: newAPIWithReplayStatus(201, 200), expected: "PPPP"},
		"1xx before the final response":          {server: earlyHintsHandler, expected: "PPPP"},
		"an empty body":                          {server: newIdempotentAPI(), configure: func(t *probe.Target) { t.Body = nil }, expected: "PPPP"},
		"400 for another body":                   {server: replaceStatus(422, respondWith(400, ""), newIdempotentAPI()), expected: "PPPP", expectedDetail: "rejected with 400"},
		"409 for another body":                   {server: replaceStatus(422, respondWith(409, ""), newIdempotentAPI()), expected: "PPPP", expectedDetail: "rejected with 409"},
		"a single 429":                           {server: routeMatching(func(keyNumber, attempt int) bool { return keyNumber == 2 && attempt == 1 }, respondWith(429, ""), newIdempotentAPI()), expected: "PPPP"},
	})
}

// newAPIWithReplayStatus returns an idempotent API that responds with firstStatus, and replays with
// replayStatus.
func newAPIWithReplayStatus(firstStatus, replayStatus int) http.HandlerFunc {
	api := newIdempotentAPIWithResponse(firstStatus, `{"id":$n}`)
	return func(w http.ResponseWriter, r *http.Request) {
		recorder := recordResponse(api, r)
		if recorder.Header().Get("Idempotent-Replayed") != "" {
			recorder.Code = replayStatus
		}
		writeResponse(w, recorder)
	}
}

func TestRetryCheck(t *testing.T) {
	useBodyAsKey := func(_, body string) (string, string) { return body, body }
	runScenarios(t, map[string]scenario{
		"keys ignored":                            {server: newSequentialIDHandler(), expected: "F???", expectedDetail: `second result that differs in "id"`},
		"keys ignored, text body":                 {server: respondWith(200, "created $random"), expected: "F???"},
		"keys ignored and echoed":                 {server: respondWith(201, `{"id":$n,"key":"$key"}`), expected: "F???"},
		"keys ignored, replay header set":         {server: routeMatching(isRetry, withHeader("Idempotent-Replayed", "true", newRandomIDHandler()), newRandomIDHandler()), expected: "F???"},
		"a constant body":                         {server: respondWith(200, `{"ok":true}`), expected: "????", expectedDetail: "no response field identifies"},
		"no body":                                 {server: respondWith(204, ""), expected: "????"},
		"only an echo of the key":                 {server: respondWith(200, `{"id":"$key","ref":"x$KEY"}`), expected: "????"},
		"only a request ID":                       {server: respondWith(200, `{"ok":true,"request_id":"$random"}`), expected: "????"},
		"only a coarse clock":                     {server: respondWith(200, `{"tick":$slow}`), expected: "????"},
		"only a round-robin server ID":            {server: respondWith(200, `{"server":$odd}`), expected: "????"},
		"only a replayed timestamp":               {server: newIdempotentAPIWithResponse(200, `{"created":$n}`), expected: "????"},
		"an ID and a changing balance":            {server: wrapInEnvelope(`{"data":$body,"balance":$n}`, newIdempotentAPI()), expected: "????", expectedDetail: `differs in "balance"`},
		"deduplicates by body":                    {server: stripHeaders(rewriteKeyAndBody(useBodyAsKey, newIdempotentAPI())), expected: "????", expectedDetail: "deduplicates by body"},
		"deduplicates by body, replay header set": {server: rewriteKeyAndBody(useBodyAsKey, newIdempotentAPI()), expected: "F???", expectedDetail: "marked as a replay"},
		"evicts an older key":                     {server: routeMatching(func(keyNumber, attempt int) bool { return keyNumber == 1 && attempt > 1 }, newRandomIDHandler(), newIdempotentAPI()), expected: "F???"},
		"409 for every retry":                     {server: routeMatching(isRetry, respondWith(409, ""), newRandomIDHandler()), expected: "F???", expectedDetail: "409 Conflict instead of the original result"},
		"400 for every retry":                     {server: routeMatching(isRetry, respondWith(400, ""), newRandomIDHandler()), expected: "F???"},
		"500 for every retry":                     {server: routeMatching(isRetry, respondWith(500, ""), newRandomIDHandler()), expected: "????"},
		"a body that is accepted only once":       {server: routeMatching(func(keyNumber, _ int) bool { return keyNumber > 1 }, respondWith(409, ""), newIdempotentAPI()), expected: "????", expectedDetail: "more than once"},
		"an oversized response":                   {server: respondWith(200, strings.Repeat("x", 2<<20)), expected: "????", expectedDetail: "limit of 1 MiB"},
	})
}

func TestErrorsAreInconclusiveEvenIfReplayed(t *testing.T) {
	scenarios := make(map[string]scenario)
	for _, status := range []int{301, 302, 307, 308, 400, 401, 402, 403, 404, 405, 409, 422, 429, 500, 503} {
		scenarios[fmt.Sprint(status)] = scenario{
			server:         withHeader("Location", "/elsewhere", respondWith(status, `{"id":"$key"}`)),
			expected:       "????",
			expectedDetail: fmt.Sprint("the first request returned ", status),
		}
	}
	runScenarios(t, scenarios)
}

func TestConcurrentCheck(t *testing.T) {
	overrideDuplicates := func(override http.Handler) http.Handler {
		return routeMatching(isConcurrentDuplicate, override, newIdempotentAPI())
	}
	timestampHandler := respondWith(http.StatusCreated, "2027-01-04T10:00:00.$nZ")
	derivedIDHandler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, `{"id":"%x","made":%q}`, sha256.Sum256([]byte(getKey(r))), recordResponse(timestampHandler, r).Body)
	})
	runScenarios(t, map[string]scenario{
		"IDs derived from the key":  {server: deduplicateWithoutLock(false, derivedIDHandler), expected: "P?PF", expectedDetail: "different timestamps"},
		"check-then-act race":       {server: deduplicateWithoutLock(false, newRandomIDHandler()), expected: "PFPF", expectedDetail: "a concurrent duplicate returned a second result"},
		"a hidden duplicate effect": {server: deduplicateWithoutLock(true, newSequentialIDHandler()), expected: "P?PF", expectedDetail: "skipped a sequence number"},
		"409":                       {server: overrideDuplicates(respondWith(409, "")), expected: "PPPP"},
		"a transient 422":           {server: overrideDuplicates(withHeader("Transient-Error", "true", respondWith(422, ""))), expected: "PPPP"},
		"a non-transient 422":       {server: overrideDuplicates(respondWith(422, "")), expected: "P?PP"},
		"500":                       {server: overrideDuplicates(respondWith(500, "")), expected: "P?PP", expectedDetail: "its outcome is unknown"},
		"429":                       {server: overrideDuplicates(respondWith(429, "")), expected: "P?PP", expectedDetail: "rate limit"},
		"200 without a result":      {server: overrideDuplicates(respondWith(200, "{}")), expected: "P?PP", expectedDetail: `without "id"`},
		"connection closed":         {server: overrideDuplicates(idemtest.Always(idemtest.LoseRequest()).Handler(newRandomIDHandler())), expected: "P?PP"},
	})
}

func TestDisconnectCheck(t *testing.T) {
	overrideRetries := func(override http.Handler) http.Handler {
		return routeMatching(isRetryAfterDisconnect, override, newIdempotentAPI())
	}
	runScenarios(t, map[string]scenario{
		"key not stored":                              {server: dropKeyOnDisconnect(newRandomIDHandler(), true), expected: "PPFP", expectedDetail: "after the disconnect returned a second result"},
		"key not stored, no response":                 {server: dropKeyOnDisconnect(newRandomIDHandler(), false), expected: "PP?P", expectedDetail: "outcome of the disconnected request is unknown"},
		"key not stored, no response, sequential IDs": {server: dropKeyOnDisconnect(newSequentialIDHandler(), false), expected: "PP?P", expectedDetail: "skipped a sequence number"},
		"no response, replay header":                  {server: dropResponseOnDisconnect(newIdempotentAPI()), expected: "PPPP", expectedDetail: "marked as a replay"},
		"no response, sequential IDs":                 {server: dropResponseOnDisconnect(stripHeaders(idemtest.NewAPI(nil))), expected: "PPPP", expectedDetail: "skipped no sequence number"},
		"no response, random IDs, no replay header":   {server: dropResponseOnDisconnect(stripHeaders(newIdempotentAPI())), expected: "PP?P"},
		"temporarily in progress":                     {server: routeMatching(func(keyNumber, attempt int) bool { return keyNumber == disconnectKeyNumber && attempt == 2 }, respondWith(409, ""), newIdempotentAPI()), expected: "PPPP"},
		"permanently in progress":                     {server: overrideRetries(respondWith(409, "")), expected: "PPFP"},
		"Retry-After exceeds the timeout":             {server: overrideRetries(withHeader("Retry-After", "3600", respondWith(409, ""))), expected: "PP?P"},
		"replays the cancellation error":              {server: overrideRetries(withHeader("Idempotent-Replayed", "true", respondWith(500, ""))), expected: "PPFP", expectedDetail: "replayed 500"},
	})
}

func TestOtherBodyCheck(t *testing.T) {
	api := newIdempotentAPI()
	rejectOtherBody := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.Contains(peekBody(r), "2") {
			w.WriteHeader(http.StatusUnprocessableEntity)
			return
		}
		api.ServeHTTP(w, r)
	})
	runScenarios(t, map[string]scenario{
		"bodies not compared":       {server: rewriteKeyAndBody(func(key, _ string) (string, string) { return key, "" }, newIdempotentAPI()), expected: "PPPF", expectedDetail: "does not compare bodies"},
		"body is part of the key":   {server: rewriteKeyAndBody(func(key, body string) (string, string) { return key + body, body }, newIdempotentAPI()), expected: "PPPF", expectedDetail: "second result"},
		"rejection deletes the key": {server: routeMatching(func(keyNumber, attempt int) bool { return keyNumber == 1 && attempt == 4 }, newRandomIDHandler(), newIdempotentAPI()), expected: "PPPF", expectedDetail: "after the rejection"},
		"an invalid other body":     {server: rejectOtherBody, expected: "PPP?", expectedDetail: "rejection is inconclusive"},
		"403":                       {server: replaceStatus(422, respondWith(403, ""), newIdempotentAPI()), expected: "PPP?"},
		"500":                       {server: replaceStatus(422, respondWith(500, ""), newIdempotentAPI()), expected: "PPP?"},
		"no other body":             {server: newIdempotentAPI(), configure: func(t *probe.Target) { t.OtherBody = nil }, expected: "PPP?"},
	})
}

func TestWriteCountEqualsAppliedWrites(t *testing.T) {
	for _, otherBody := range [][]byte{nil, []byte("amount=2")} {
		api := idemtest.NewAPI(nil)
		plan, _ := newPlan(t, api, func(t *probe.Target) { t.OtherBody = otherBody })
		plan.Run(t.Context())
		assert.Equal(t, plan.WriteCount, api.Effects())
	}
}

func TestRetriesDoNotExceedMaxRequests(t *testing.T) {
	api, requestCount := newIdempotentAPI(), atomic.Int32{}
	rateLimitOddRequests := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if requestCount.Add(1)%2 == 1 {
			w.WriteHeader(http.StatusTooManyRequests)
			return
		}
		api.ServeHTTP(w, r)
	})
	plan, _ := newPlan(t, rateLimitOddRequests, nil)
	assert.Equal(t, probe.Inconclusive, plan.Run(t.Context()).Verdict())
	assert.LessOrEqual(t, int(requestCount.Load()), plan.MaxRequests)
}

func TestRequestIsNotRetriedAfterLostResponse(t *testing.T) {
	faults := idemtest.Script(idemtest.Pass(), idemtest.LoseReply())
	plan, requestCount := newPlan(t, faults.Handler(newIdempotentAPI()), nil)
	assert.Equal(t, probe.Inconclusive, plan.Run(t.Context()).Verdict())
	assert.EqualValues(t, 2, requestCount.Load())
}

func TestUnresponsiveServerTimesOut(t *testing.T) {
	plan, _ := newPlan(t, runAfterDisconnect(newRandomIDHandler()), func(t *probe.Target) { t.Timeout = 300 * time.Millisecond })
	finding := plan.Run(t.Context()).Findings[0]
	assert.Equal(t, probe.Inconclusive, finding.Verdict)
	assert.Regexp(t, "within 300ms|timeout", finding.Detail)
}

func TestCancellationStopsRun(t *testing.T) {
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	blockingHandler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		interrupt()
		runAfterDisconnect(newRandomIDHandler())(w, r)
	})
	plan, _ := newPlan(t, routeMatching(func(keyNumber, _ int) bool { return keyNumber == firstConcurrentKeyNumber }, blockingHandler, newIdempotentAPI()), nil)
	report := plan.Run(ctx)
	assert.LessOrEqual(t, report.RequestCount, 11)
	for _, f := range report.Findings[1:] {
		assert.Equal(t, "the run was interrupted", f.Detail)
	}
}
