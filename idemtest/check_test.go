package idemtest_test

import (
	"fmt"
	"io"
	"net/http"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idemhttp/idem/idemtest"
)

// A checkRecorder is a testing.TB that records the failures that Check reports.
type checkRecorder struct {
	testing.TB
	failures []string
}

func (r *checkRecorder) Errorf(format string, args ...any) {
	r.failures = append(r.failures, fmt.Sprintf(format, args...))
}

func (r *checkRecorder) Fatalf(format string, args ...any) {
	r.Errorf(format, args...)
	runtime.Goexit()
}

func collectCheckFailures(t *testing.T, h http.Handler, e idemtest.Endpoint) string {
	r := &checkRecorder{TB: t}
	var wg sync.WaitGroup
	wg.Go(func() { idemtest.Check(r, h, e) })
	wg.Wait()
	return strings.Join(r.failures, "\n")
}

func TestChargesHonorKeys(t *testing.T) {
	api := idemtest.NewAPI(nil) // your handler goes here
	idemtest.Check(t, api, idemtest.Endpoint{
		Path:      "/charges",
		Header:    http.Header{"Authorization": {"Bearer test"}},
		Body:      `{"amount": 42}`,
		OtherBody: `{"amount": 43}`,
		Effects:   api.Effects,
	})
}

func TestCheckAppliesEightWritesWithEndpointSettings(t *testing.T) {
	api := idemtest.NewAPI(nil)
	mux := http.NewServeMux()
	mux.HandleFunc("PATCH /orders/7", func(w http.ResponseWriter, r *http.Request) {
		assert.Equal(t, "notify=no", r.URL.RawQuery)
		assert.Equal(t, "Bearer test", r.Header.Get("Authorization"))
		assert.Equal(t, "application/json", r.Header.Get("Content-Type"))
		assert.Regexp(t, `^".{36}"$`, r.Header.Get("X-Key"))
		r.Header.Set("Idempotency-Key", r.Header.Get("X-Key"))
		api.ServeHTTP(w, r)
	})
	idemtest.Check(t, mux, idemtest.Endpoint{
		Method: "patch", Path: "orders/7?notify=no", Header: http.Header{"authorization": {"Bearer test"}},
		Body: `{"n":1}`, OtherBody: `{"n":2}`, KeyHeader: "x-key", QuoteKey: true,
	})
	assert.Equal(t, 8, api.Effects())
}

func TestCheckUsesEffectCountWhenResponsesHaveNoID(t *testing.T) {
	var effects atomic.Int32
	handler := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		effects.Add(1)
		fmt.Fprint(w, `{"ok":true}`)
	})
	e := idemtest.Endpoint{Body: "n=1", OtherBody: "n=2"}
	assert.Contains(t, collectCheckFailures(t, idemtest.NewAPI(handler), e), "inconclusive: a retry returns the original result")

	e.Effects = func() int { return int(effects.Load()) }
	assert.Empty(t, collectCheckFailures(t, idemtest.NewAPI(handler), e))
	assert.Contains(t, collectCheckFailures(t, handler, e), "effect count increased by 6, expected 3")

	e.Effects = func() int { return 0 }
	assert.Contains(t, collectCheckFailures(t, idemtest.NewAPI(handler), e), "effect count increased by 0")
}

func TestCheckCountsEffectAppliedAfterResponse(t *testing.T) {
	api, lateEffectCount := idemtest.NewAPI(nil), 0
	var mu sync.Mutex
	h := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Length", "8") // lets the client finish before the handler returns
		api.ServeHTTP(w, r)
		assert.NoError(t, http.NewResponseController(w).Flush())
		_, _ = io.Copy(io.Discard, r.Body)
		<-r.Context().Done()
		mu.Lock()
		defer mu.Unlock()
		lateEffectCount++
	})
	failures := collectCheckFailures(t, h, idemtest.Endpoint{Body: "n=1", OtherBody: "n=2", Effects: func() int { return lateEffectCount }})
	assert.Contains(t, failures, "fail: a retry returns the original result, a new key a new one: the effect count increased by 6")
}

func TestCheckRejectsInvalidArguments(t *testing.T) {
	for expected, e := range map[string]idemtest.Endpoint{
		"OtherBody is empty":        {Body: "n=1"},
		"has the same content":      {Body: `{"a":1,"b":2}`, OtherBody: `{"b": 2, "a": 1}`},
		"Path must be":              {Path: "https://api.example.com/charges", OtherBody: "n=2"},
		"GET is not a write method": {Method: "get", OtherBody: "n=2"},
	} {
		api := idemtest.NewAPI(nil)
		assert.Contains(t, collectCheckFailures(t, api, e), expected)
		assert.Zero(t, api.Effects())
	}
	assert.Contains(t, collectCheckFailures(t, nil, idemtest.Endpoint{}), "the handler is nil")
}
