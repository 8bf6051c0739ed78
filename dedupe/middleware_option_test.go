package dedupe_test

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idemhttp/idem/dedupe"
)

func TestWithKeyHeader(t *testing.T) {
	t.Parallel()
	a := newApp(t, newSQLite(t))
	s := a.startServer(a.handleCreate, dedupe.WithKeyHeader(" x-request-id "))
	post := func(key string) testResponse {
		req := s.newRequest(http.MethodPost, "/", "", "x")
		req.Header.Set("X-Request-Id", key)
		return s.doRequest(req)
	}

	assertProblem(t, s.post("k", "x"), http.StatusBadRequest, "X-Request-Id is missing")
	assertProblem(t, post(`"`), http.StatusBadRequest, "X-Request-Id is malformed")
	assert.Equal(t, http.StatusCreated, post("k").status)
	assert.True(t, post("k").isReplayed())
	assert.True(t, a.startServer(a.handleCreate).post("k", "x").isReplayed(), "the key does not depend on its header")
	assert.PanicsWithError(t, `dedupe: WithKeyHeader: "a:" is not a valid header name`, func() { a.Middleware(getCaller, dedupe.WithKeyHeader("a:")) })
}

func TestWithSkip(t *testing.T) {
	t.Parallel()
	a := newApp(t, newSQLite(t))
	skipPath := func(path string) dedupe.MiddlewareOption {
		return dedupe.WithSkip(func(r *http.Request) bool { return r.URL.Path == path })
	}
	s := a.startServer(func(w http.ResponseWriter, r *http.Request) {
		assert.False(t, dedupe.TxFrom(r.Context()).Active())
		assert.NoError(t, http.NewResponseController(w).Flush())
	}, skipPath("/login"), skipPath("/search"))

	for _, path := range []string{"/login", "/search"} {
		req := s.newRequest(http.MethodPost, path, "", "x")
		req.Header.Del("Caller")
		r := s.doRequest(req)
		assert.Equal(t, http.StatusOK, r.status)
		assert.Empty(t, r.header.Get("Idempotency-Retention"))
	}
	assertProblem(t, s.post("", "x"), http.StatusBadRequest, "missing")
	assert.PanicsWithError(t, "dedupe: WithSkip: the function is nil", func() { a.Middleware(getCaller, dedupe.WithSkip(nil)) })
}
