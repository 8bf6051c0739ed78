package dedupegin_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/dedupegin"
	"github.com/idemhttp/idem/dedupe/internal/adaptertest"
)

func TestMain(m *testing.M) {
	gin.SetMode(gin.ReleaseMode)
	gin.DefaultErrorWriter = io.Discard
	adaptertest.Main(m)
}

var errDeclined = errors.New("declined")

func authenticate(c *gin.Context) { c.Set("account", c.GetHeader("Caller")) }

func getAccountID(c *gin.Context) string { return c.GetString("account") }

func writeEffect(c *gin.Context) { adaptertest.WriteEffect(c.Request.Context()) }

func createOrder(c *gin.Context) { c.String(http.StatusCreated, "created") }

func renderErrors(c *gin.Context) {
	c.Next()
	if err := c.Errors.Last(); err != nil {
		c.JSON(http.StatusPaymentRequired, gin.H{"error": err.Error()})
	}
}

func renderErrorStatus(c *gin.Context) {
	c.Next()
	if status := c.Writer.Status(); !c.Writer.Written() && status >= http.StatusBadRequest {
		c.String(status, "rendered")
	}
}

// handlers respond after writeEffect has run.
var handlers = map[string]gin.HandlerFunc{
	"/json": func(c *gin.Context) {
		var order struct{ Item string }
		if c.BindJSON(&order) == nil {
			c.Header("Location", "/orders/1")
			c.JSON(http.StatusCreated, order)
		}
	},
	"/nothing":        func(*gin.Context) {},
	"/status":         func(c *gin.Context) { c.Status(http.StatusAccepted); c.Header("X-Late", "set") },
	"/no-content":     func(c *gin.Context) { c.AbortWithStatus(http.StatusNoContent) },
	"/redirect":       func(c *gin.Context) { c.Redirect(http.StatusSeeOther, "/orders/1") },
	"/changed-status": func(c *gin.Context) { c.Status(http.StatusBadRequest); createOrder(c) },
	"/flush":          func(c *gin.Context) { createOrder(c); c.Writer.Flush(); _, _ = c.Writer.WriteString("!") },
	"/deadline": func(c *gin.Context) {
		c.JSON(http.StatusOK, http.NewResponseController(c.Writer).SetWriteDeadline(time.Time{}) == nil)
	},

	"/rejection":        func(c *gin.Context) { c.JSON(http.StatusConflict, "no") },
	"/missing-return":   func(c *gin.Context) { c.JSON(http.StatusConflict, "no"); createOrder(c) },
	"/error-status":     func(c *gin.Context) { c.Status(http.StatusGone) },
	"/abort-with-error": func(c *gin.Context) { _ = c.AbortWithError(http.StatusForbidden, errDeclined) },
	"/status-and-error": func(c *gin.Context) { c.Status(http.StatusForbidden); _ = c.Error(errDeclined) },
	"/bind":             func(c *gin.Context) { _ = c.BindJSON(new(int)) },
	"/panic":            func(*gin.Context) { panic("boom") },

	"/error":         func(c *gin.Context) { c.Header("Retry-After", "7"); _ = c.Error(errDeclined) },
	"/created-error": func(c *gin.Context) { c.Status(http.StatusCreated); _ = c.Error(errDeclined) },

	"/render-error": func(c *gin.Context) { c.JSON(http.StatusCreated, make(chan int)) },
	"/abort":        func(c *gin.Context) { c.Abort() },
	"/late-error":   func(c *gin.Context) { c.Header("Location", "/orders/1"); createOrder(c); _ = c.Error(errDeclined) },
	"/late-status":  func(c *gin.Context) { createOrder(c); c.Status(http.StatusInternalServerError) },
	"/late-panic":   func(c *gin.Context) { createOrder(c); panic("boom") },

	"/failed-statement": func(c *gin.Context) { adaptertest.FailStatement(c.Request.Context()); createOrder(c) },
	"/large":            func(c *gin.Context) { c.Data(http.StatusOK, "text/plain", make([]byte, 2<<20)) },
	"/store-refusal":    func(c *gin.Context) { dedupe.StoreRefusal(c.Request.Context()); c.JSON(http.StatusConflict, "no") },
	"/commit-refusal":   func(c *gin.Context) { dedupe.CommitRefusal(c.Request.Context()); c.JSON(http.StatusConflict, "no") },
	"/commit-error":     func(c *gin.Context) { dedupe.CommitRefusal(c.Request.Context()); _ = c.Error(errDeclined) },
}

func startServer(t *testing.T, middleware ...gin.HandlerFunc) adaptertest.Server {
	engine := gin.New()
	engine.HandleMethodNotAllowed = true
	engine.Use(gin.Recovery(), authenticate).Use(middleware...)
	engine.GET("/read", createOrder)
	for path, handler := range handlers {
		engine.POST(path, writeEffect, handler)
	}
	return adaptertest.StartServer(t, engine)
}

func TestResponseIsTheSameAsWithoutDedupe(t *testing.T) {
	for name, outer := range map[string][]gin.HandlerFunc{"no renderer": nil, "errors": {renderErrors}, "statuses": {renderErrorStatus}} {
		t.Run(name, func(t *testing.T) {
			adaptertest.ForEachStore(t, func(t *testing.T, store adaptertest.Store) {
				plain, deduplicated := startServer(t, outer...), startServer(t, append(outer, dedupegin.Middleware(store.Store, getAccountID))...)
				for _, path := range []string{"/json", "/nothing", "/status", "/no-content", "/redirect", "/changed-status", "/flush", "/deadline"} {
					store.AssertSameResponse(plain, deduplicated, path, true)
				}
				failingPaths := []string{"/rejection", "/missing-return", "/error-status", "/abort-with-error", "/status-and-error", "/bind", "/panic", "/unknown", "/read"}
				if name == "errors" {
					failingPaths = append(failingPaths, "/error", "/created-error", "/render-error", "/commit-error")
				}
				for _, path := range failingPaths {
					store.AssertSameResponse(plain, deduplicated, path, false)
				}
			})
		})
	}
}

// Without dedupe, each of these handlers gives its client a success.
func TestRollbackIsNeverReportedAsSuccess(t *testing.T) {
	adaptertest.ForEachStore(t, func(t *testing.T, store adaptertest.Store) {
		plain, deduplicated := startServer(t), startServer(t, dedupegin.Middleware(store.Store, getAccountID))
		for _, path := range []string{"/error", "/created-error", "/render-error", "/abort", "/late-error", "/late-status", "/late-panic"} {
			assert.Equal(t, "ok", plain.Post(path).Summarize(), path)
			response := deduplicated.Post(path)
			assert.Equal(t, "500 ", response.Summarize(), path)
			assert.Empty(t, response.Header.Get("Location"), path)
		}
		rendering := startServer(t, renderErrors, dedupegin.Middleware(store.Store, getAccountID))
		assert.Equal(t, `402 {"error":"declined"}`, rendering.Post("/late-error").Summarize())
		assert.Zero(t, store.DeleteEffects())
	})
}

func TestOuterMiddlewareDoesNotAppendToAProblem(t *testing.T) {
	store := adaptertest.OpenSQLiteStore(t)
	server := startServer(t, renderErrors, dedupegin.Middleware(store.Store, getAccountID))
	for _, path := range []string{"/large", "/failed-statement"} {
		response := server.Post(path)
		assert.Equal(t, http.StatusInternalServerError, response.Status, path)
		assert.Regexp(t, `^\{"status":500,.*\}\n$`, response.Body, path)
	}
	assert.Zero(t, store.DeleteEffects())
}

func TestRefusalIsStored(t *testing.T) {
	adaptertest.ForEachStore(t, func(t *testing.T, store adaptertest.Store) {
		plain, deduplicated := startServer(t), startServer(t, dedupegin.Middleware(store.Store, getAccountID))
		store.AssertSameResponse(plain, deduplicated, "/commit-refusal", true)
		assert.Equal(t, "conflict", deduplicated.Post("/store-refusal").Summarize())
		assert.Equal(t, "replay", deduplicated.Post("/store-refusal").Summarize())
		assert.Zero(t, store.DeleteEffects())
	})
}

func TestScopeAndKey(t *testing.T) {
	store := adaptertest.OpenSQLiteStore(t)
	isSkipped := func(r *http.Request) bool { return r.URL.Path == "/status" }
	server := startServer(t, dedupegin.Middleware(store.Store, getAccountID, dedupe.WithKeyHeader("X-Request-Id"), dedupe.WithSkip(isSkipped)))
	for _, c := range []struct {
		method, path, caller, key string
		expectedStatus            int
	}{
		{"POST", "/json", "alice", "k", 201}, {"POST", "/json", "alice", "k", 201}, {"POST", "/json", "bob", "k", 201},
		{"POST", "/nothing", "alice", "k", 422}, {"POST", "/json", "", "k", 403}, {"POST", "/json", "alice", "", 400},
		{"POST", "/status", "", "", 202}, {"GET", "/read", "", "", 201}, {"POST", "/unknown", "", "", 404}, {"POST", "/read", "", "", 405},
	} {
		assert.Equal(t, c.expectedStatus, server.Send(c.method, c.path, http.Header{"Caller": {c.caller}, "X-Request-Id": {c.key}}).Status, c)
	}
	assert.Equal(t, 2, store.DeleteEffects())
}

func TestErrorOfOuterMiddlewareDoesNotRollBack(t *testing.T) {
	store := adaptertest.OpenSQLiteStore(t)
	addError := func(c *gin.Context) { _ = c.Error(errDeclined) }
	store.AssertSameResponse(startServer(t, addError), startServer(t, addError, dedupegin.Middleware(store.Store, getAccountID)), "/json", true)
}

func TestBypassOfTheBufferRollsBack(t *testing.T) {
	store, engine := adaptertest.OpenSQLiteStore(t), gin.New()
	engine.POST("/forward/:path", authenticate, dedupegin.Middleware(store.Store, getAccountID), func(c *gin.Context) {
		c.Request.URL.Path = "/" + c.Param("path")
		engine.HandleContext(c)
	})
	paths := []string{"/json", "/rejection", "/status", "/nothing"}
	for _, path := range paths {
		engine.POST(path, writeEffect, handlers[path])
	}
	server := adaptertest.StartServer(t, engine)
	for _, path := range paths {
		req, err := http.NewRequest(http.MethodPost, server.URL+"/forward"+path, strings.NewReader("{}"))
		require.NoError(t, err)
		req.Header = http.Header{"Caller": {"alice"}, "Idempotency-Key": {path}}
		_, err = server.Client().Do(req)
		require.Error(t, err, path)
	}
	server.Close() // waits for the handlers
	assert.Zero(t, store.DeleteEffects())
}

// A deferredWriter holds the body until the handlers have returned or panicked.
type deferredWriter struct {
	gin.ResponseWriter
	body bytes.Buffer
}

func (w *deferredWriter) Write(p []byte) (int, error) { return w.body.Write(p) }

// deferBody behaves as gin-contrib/gzip does with a body that is below its minimum length.
func deferBody(c *gin.Context) {
	w := &deferredWriter{ResponseWriter: c.Writer}
	c.Header("Content-Encoding", "gzip")
	c.Writer = w
	defer func() {
		c.Writer = w.ResponseWriter
		c.Header("Content-Encoding", "")
		_, _ = c.Writer.Write(w.body.Bytes())
	}()
	c.Next()
}

func TestOuterMiddlewareThatDefersTheBody(t *testing.T) {
	store := adaptertest.OpenSQLiteStore(t)
	plain, deduplicated := startServer(t, deferBody), startServer(t, deferBody, dedupegin.Middleware(store.Store, getAccountID))
	store.AssertSameResponse(plain, deduplicated, "/json", true)
	assert.Equal(t, "ok", plain.Post("/panic").Summarize())
	assert.Equal(t, "500 ", deduplicated.Post("/panic").Summarize())
	assert.Zero(t, store.DeleteEffects())
}

func TestGinContextCarriesTheTransaction(t *testing.T) {
	adaptertest.ForEachStore(t, func(t *testing.T, store adaptertest.Store) {
		engine := gin.New()
		engine.Use(authenticate, dedupegin.Middleware(store.Store, getAccountID))
		engine.POST("/decline", func(c *gin.Context) {
			adaptertest.WriteEffect(c)
			dedupe.CommitRefusal(c)
			c.Status(http.StatusPaymentRequired)
		})
		engine.POST("/pool", func(c *gin.Context) {
			ctx, cancel := context.WithTimeout(c, 10*time.Second)
			defer cancel()
			_, err := store.DB().ExecContext(ctx, `INSERT INTO effects VALUES (1)`)
			assert.ErrorContains(t, err, "TxFrom")
		})
		server := adaptertest.StartServer(t, engine)

		assert.Equal(t, "402 ", server.Post("/decline").Summarize())
		assert.Equal(t, "replay", server.Post("/decline").Summarize())
		assert.Equal(t, 1, store.DeleteEffects())
		assert.Equal(t, http.StatusInternalServerError, server.Post("/pool").Status)
		assert.Zero(t, store.DeleteEffects())
	})
}

func TestConcurrentDuplicates(t *testing.T) {
	adaptertest.ForEachStore(t, func(t *testing.T, store adaptertest.Store) {
		store.AssertConcurrentDuplicates(func(onRequest func()) func() string {
			server := startServer(t, dedupegin.Middleware(store.Store, getAccountID), func(*gin.Context) { onRequest() })
			return func() string { return server.Post("/json").Summarize() }
		})
	})
}

func TestInvalidArgumentsPanic(t *testing.T) {
	store := adaptertest.OpenSQLiteStore(t)
	assert.PanicsWithError(t, "dedupegin: Middleware: getScope is nil", func() { dedupegin.Middleware(store.Store, nil) })
	assert.Panics(t, func() { dedupegin.Middleware(store.Store, getAccountID, dedupe.WithReruns()) })
}

func BenchmarkMiddleware(b *testing.B) {
	adaptertest.BenchmarkBesidePlain(b, func(s adaptertest.Store) func(string) {
		store, engine := s.Store, gin.New()
		engine.Use(gin.Recovery(), authenticate, dedupegin.Middleware(store, getAccountID))
		engine.POST("/orders", writeEffect, createOrder)
		return adaptertest.NewSender(b, engine)
	})
}
