package idemtest

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"testing"

	"github.com/idemhttp/idem/internal/probe"
)

// An Endpoint describes the write that [Check] sends. The handler must accept it any number of times,
// each with a new key.
type Endpoint struct {
	// Method is POST by default.
	Method string

	// Path may have a query. The default is "/".
	Path string

	// Header is sent with every request. The default Content-Type is application/json for a JSON body,
	// and application/x-www-form-urlencoded otherwise.
	Header http.Header

	// Body and OtherBody are two valid request bodies with different content. OtherBody is required.
	Body, OtherBody string

	// KeyHeader is Idempotency-Key by default.
	KeyHeader string

	// QuoteKey sends keys in double quotes, as the IETF draft specifies.
	QuoteKey bool

	// Ignore lists response fields that may differ in a replayed response, such as "meta.server".
	// Timestamps and request IDs are ignored automatically.
	Ignore []string

	// Effects, if not nil, returns the number of applied writes, such as a row count. It is called
	// only while no handler is running. It detects duplicate effects that are not visible in
	// responses. Without it, each response must contain the ID of the created resource.
	Effects func() int
}

// Check tests that h honors idempotency keys at e:
//
//   - A retry returns the original result, and a new key returns a new result.
//   - Concurrent duplicates are applied once.
//   - A retry after a disconnect returns the original result.
//   - Key reuse with a different body is rejected.
//
// An inconclusive check also fails the test, and reports the cause. Check applies eight writes. It
// serves h on a loopback socket, so it cannot run inside synctest.Test. The idemcheck command runs the
// same checks against a running API.
func Check(t testing.TB, h http.Handler, e Endpoint) {
	t.Helper()
	if h == nil {
		t.Fatalf("idemtest.Check: the handler is nil")
	}
	// The lock makes e.Effects wait for handlers that outlive a client disconnect.
	var handlerLock sync.RWMutex
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		handlerLock.RLock()
		defer handlerLock.RUnlock()
		h.ServeHTTP(w, r)
	}))
	defer server.Close()

	if countEffects := e.Effects; countEffects != nil {
		e.Effects = func() int {
			handlerLock.Lock()
			defer handlerLock.Unlock()
			return countEffects()
		}
	}
	plan, err := e.buildPlan(server.URL)
	if err != nil {
		t.Fatalf("idemtest.Check: %v", err)
	}
	for _, f := range plan.Run(t.Context()).Findings {
		report := t.Errorf
		if f.Verdict == probe.Pass {
			report = t.Logf
		}
		report("%v: %s: %s", f.Verdict, f.Description, f.Detail)
	}
}

func (e Endpoint) buildPlan(serverURL string) (probe.Plan, error) {
	u, err := url.Parse(serverURL + "/" + strings.TrimPrefix(strings.TrimSpace(e.Path), "/"))
	if err != nil || strings.Contains(u.Path, "://") {
		return probe.Plan{}, errors.New("Endpoint.Path must be a path such as /charges")
	}
	if e.OtherBody == "" {
		return probe.Plan{}, errors.New("Endpoint.OtherBody is empty: set it to a second valid body")
	}
	return probe.NewPlan(probe.Target{
		Method:    e.Method,
		URL:       u,
		Header:    e.Header,
		Body:      []byte(e.Body),
		OtherBody: []byte(e.OtherBody),
		KeyHeader: e.KeyHeader,
		QuoteKey:  e.QuoteKey,
		Ignore:    e.Ignore,
		Effects:   e.Effects,
	})
}
