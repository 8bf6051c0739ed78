package dedupe_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
)

func TestKeyReusedForAnotherRequest(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		mux := http.NewServeMux()
		mux.Handle("/v1/", http.StripPrefix("/v1", a.wrapHandler(a.handleCreate)))
		mux.Handle("/v2/", http.StripPrefix("/v2", a.wrapHandler(a.handleCreate)))
		s := newServer(t, mux)
		require.Equal(t, http.StatusCreated, s.doRequest(s.newRequest("POST", "/v1/a?n=1", "k", "x")).status)

		for _, req := range []*http.Request{
			s.newRequest("PUT", "/v1/a?n=1", "k", "x"),
			s.newRequest("POST", "/v1/b?n=1", "k", "x"),
			s.newRequest("POST", "/v2/a?n=1", "k", "x"),
			s.newRequest("POST", "/v1/a?n=2", "k", "x"),
			s.newRequest("POST", "/v1/a%3Fn=1", "k", "x"),
			s.newRequest("POST", "/v1/a?n=1", "k", "y"),
			s.newRequest("POST", "/v1/a?n=1x", "k", ""),
		} {
			r := s.doRequest(req)
			assertProblem(t, r, http.StatusUnprocessableEntity, "already used")
			assert.False(t, r.isReplayed())
		}
		assert.True(t, s.doRequest(s.newRequest("POST", "/v1/a?n=1", "k", "x")).isReplayed())
		assert.Equal(t, []string{"x"}, a.listEffects())
	})
}

func TestKeySyntax(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		s := a.startServer(a.handleCreate)
		assertProblem(t, s.post("", "x"), http.StatusBadRequest, "missing")
		assertProblem(t, s.post(`"open`, "x"), http.StatusBadRequest, "closing quote")
		assertProblem(t, s.post(strings.Repeat("k", 256), "x"), http.StatusBadRequest, "limit is 255")
		duplicateHeader := s.newRequest("POST", "/", "a", "x")
		duplicateHeader.Header.Add("Idempotency-Key", "b")
		assertProblem(t, s.doRequest(duplicateHeader), http.StatusBadRequest, "2 times")
		assert.Zero(t, a.runCount.Load())

		longest := strings.Repeat("k", 255)
		assert.False(t, s.post(longest, "x").isReplayed())
		assert.True(t, s.post(`"`+longest+`"`, "x").isReplayed())
		assert.False(t, s.post(strings.ToUpper(longest), "x").isReplayed(), "keys are opaque")
	})
}

func TestKeyParametersAreIgnored(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		s := a.startServer(a.handleCreate)
		assert.Equal(t, http.StatusCreated, s.post(`"k";v=1`, "x").status)
		for _, key := range []string{`k`, `"k"`, `"k";v=2;flag`, `"k"; a="x;\",y";b=:AQ==:;c=?0;d=@1;e=%"%c3%a9";*f=-1.5;g=a/b`, `"k" ; V = 1`} {
			assert.True(t, s.post(key, "x").isReplayed(), key)
		}
		for _, key := range []string{`"k";`, `"k";v=`, `"k";v="open`, `"k";v=1, "other"`, `"k"v=1`} {
			assertProblem(t, s.post(key, "x"), http.StatusBadRequest, "not a list of parameters")
		}
		assert.False(t, s.post(`k;v=1`, "y").isReplayed(), "a bare key has no parameters")
		assert.Equal(t, []string{"x", "y"}, a.listEffects())
	})
}

func TestOptionalKey(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		s := a.startServer(a.handleCreate, dedupe.WithOptionalKey())
		for range 2 {
			assert.Equal(t, http.StatusCreated, s.post("", "bare").status)
			assert.Equal(t, http.StatusCreated, s.post("k", "keyed").status)
		}
		assertProblem(t, s.post(`""`, "x"), http.StatusBadRequest, "empty")
		assert.Equal(t, []string{"bare", "bare", "keyed"}, a.listEffects())
	})
}

func TestKeysAreScopedByCaller(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		s := a.startServer(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, "for ", getCaller(r)) })
		postAsCaller := func(scope, key string) testResponse {
			req := s.newRequest("POST", "/", key, "x")
			req.Header.Set("Caller", scope)
			return s.doRequest(req)
		}
		for range 2 {
			assert.Equal(t, "for ab", postAsCaller("ab", "c").body)
			assert.Equal(t, "for a", postAsCaller("a", "bc").body)
			assert.Equal(t, "for bob", postAsCaller("bob", "c").body)
		}
		assertProblem(t, postAsCaller("", "c"), http.StatusForbidden, "not identified")
		assert.EqualValues(t, 3, a.runCount.Load())
	})
}

func TestSafeMethodsPassThrough(t *testing.T) {
	t.Parallel()
	a := newApp(t, newSQLite(t))
	s := a.startServer(func(w http.ResponseWriter, r *http.Request) {
		assert.ErrorContains(t, writeEffect(r.Context(), "x"), "no transaction")
		assert.NoError(t, http.NewResponseController(w).Flush())
	})
	for _, method := range []string{"GET", "HEAD", "OPTIONS", "TRACE", "QUERY"} {
		for _, key := range []string{"", "k", "k", `"`} {
			assert.Equal(t, http.StatusOK, s.doRequest(s.newRequest(method, "/", key, "")).status)
		}
	}
	assert.EqualValues(t, 20, a.runCount.Load())
	for _, method := range []string{"POST", "PUT", "PATCH", "DELETE", "PURGE"} {
		assertProblem(t, s.doRequest(s.newRequest(method, "/", "", "")), http.StatusBadRequest, "missing")
	}
}

func TestRequestSizeLimit(t *testing.T) {
	t.Parallel()
	a := newApp(t, newSQLite(t))
	s := a.startServer(a.handleCreate, dedupe.WithMaxRequestBytes(10))
	assert.Equal(t, http.StatusCreated, s.post("fits", "0123456789").status)

	chunked := s.newRequest("POST", "/", "k", "0123456789x")
	chunked.ContentLength = -1
	assertProblem(t, s.doRequest(chunked), http.StatusRequestEntityTooLarge, "10 bytes")

	// An oversized Content-Length must be rejected without reading the body.
	stalled, sender := io.Pipe()
	defer sender.Close()
	declared := s.newRequest("POST", "/", "k", "")
	declared.Body, declared.ContentLength = stalled, 1<<30
	assertProblem(t, s.doRequest(declared), http.StatusRequestEntityTooLarge, "10 bytes")
	assert.EqualValues(t, 1, a.runCount.Load())
}

func TestSlowUploadHoldsNoConnection(t *testing.T) {
	t.Parallel()
	a := newApp(t, newSQLite(t))
	s := a.startServer(a.handleCreate)
	body, sender := io.Pipe()
	slow := s.newRequest("POST", "/", "slow", "")
	slow.Body, slow.ContentLength = body, -1
	done := runAsync(func() error { _, err := s.tryRequest(slow); return err })
	_, err := sender.Write([]byte("half"))
	require.NoError(t, err)

	assert.Equal(t, http.StatusCreated, s.post("quick", "quick").status)
	sender.CloseWithError(io.ErrUnexpectedEOF)
	require.Error(t, done())
	s.Close()
	assert.Equal(t, []string{"quick"}, a.listEffects(), "half a request is not run")
}

func TestUploadThatTimesOut(t *testing.T) {
	t.Parallel()
	a := newApp(t, newSQLite(t))
	s := newServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		assert.NoError(t, http.NewResponseController(w).SetReadDeadline(time.Now()))
		a.wrapHandler(a.handleCreate).ServeHTTP(w, r)
	}))
	body, sender := io.Pipe()
	defer sender.Close()
	req := s.newRequest("POST", "/", "k", "")
	req.Body, req.ContentLength = body, 1<<19
	assertProblem(t, s.doRequest(req), http.StatusRequestTimeout, "in time")
}

func TestBodyReadByOuterMiddleware(t *testing.T) {
	t.Parallel()
	a := newApp(t, newSQLite(t))
	inner := a.wrapHandler(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.FormValue("amount")) })
	s := newServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r.FormValue("csrf")
		_, _ = io.Copy(io.Discard, r.Body)
		inner.ServeHTTP(w, r)
	}))
	postForm := func(body string) testResponse {
		req := s.newRequest("POST", "/", "k", body)
		req.Header.Set("Content-Type", "application/x-www-form-urlencoded")
		return s.doRequest(req)
	}
	assert.Equal(t, "1", postForm("amount=1").body)
	assert.True(t, postForm("amount=1").isReplayed())
	assertProblem(t, postForm("amount=2"), http.StatusUnprocessableEntity, "already used")
	assertProblem(t, s.post("other", "{}"), http.StatusInternalServerError, "read the request body before")
}

func TestMiddlewareAppliedTwice(t *testing.T) {
	t.Parallel()
	a := newApp(t, newSQLite(t))
	assertProblem(t, a.startServer(a.wrapHandler(a.handleCreate).ServeHTTP).post("k", "x"), http.StatusInternalServerError, "twice")
	assert.Contains(t, a.log.String(), "twice")
}
