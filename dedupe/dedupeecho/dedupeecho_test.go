package dedupeecho_test

import (
	"errors"
	"io"
	"log/slog"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/labstack/echo/v5"
	"github.com/labstack/echo/v5/middleware"
	"github.com/stretchr/testify/assert"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/dedupeecho"
	"github.com/idemhttp/idem/dedupe/internal/adaptertest"
)

func TestMain(m *testing.M) { adaptertest.Main(m) }

var errDeclined = errors.New("declined")

func authenticate(next echo.HandlerFunc) echo.HandlerFunc {
	return func(c *echo.Context) error {
		c.Set("account", c.Request().Header.Get("Caller"))
		return next(c)
	}
}

func getAccountID(c *echo.Context) string { return c.Get("account").(string) }

func writeEffect(next echo.HandlerFunc) echo.HandlerFunc {
	return func(c *echo.Context) error {
		adaptertest.WriteEffect(c.Request().Context())
		return next(c)
	}
}

func createOrder(c *echo.Context) error { return c.String(http.StatusCreated, "created") }

func renderErrors(next echo.HandlerFunc) echo.HandlerFunc {
	return func(c *echo.Context) error {
		if err := next(c); err != nil {
			return c.String(http.StatusTeapot, "rendered: "+err.Error())
		}
		return nil
	}
}

// addHeaderBeforeWrite sets a header from a hook of the outer response, as session middleware does.
func addHeaderBeforeWrite(next echo.HandlerFunc) echo.HandlerFunc {
	return func(c *echo.Context) error {
		response, err := echo.UnwrapResponse(c.Response())
		if err != nil {
			return err
		}
		response.Before(func() { response.Header().Set("X-Hook", "ran") })
		return next(c)
	}
}

// handlers respond after writeEffect has run.
var handlers = map[string]echo.HandlerFunc{
	"/json": func(c *echo.Context) error {
		var order struct{ Item string }
		if err := c.Bind(&order); err != nil {
			return err
		}
		c.Response().Header().Set("Location", "/orders/1")
		return c.JSON(http.StatusCreated, order)
	},
	"/items/:item": func(c *echo.Context) error { return c.String(http.StatusOK, c.Param("item")+c.QueryParam("q")) },
	"/nothing":     func(*echo.Context) error { return nil },
	"/no-content":  func(c *echo.Context) error { return c.NoContent(http.StatusNoContent) },
	"/redirect":    func(c *echo.Context) error { return c.Redirect(http.StatusSeeOther, "/orders/1") },
	"/flush": func(c *echo.Context) error {
		return errors.Join(createOrder(c), http.NewResponseController(c.Response()).Flush())
	},

	"/rejection":     func(c *echo.Context) error { return c.JSON(http.StatusConflict, "no") },
	"/written-error": func(c *echo.Context) error { return errors.Join(c.JSON(http.StatusConflict, "no"), errDeclined) },
	"/http-error":    func(*echo.Context) error { return echo.NewHTTPError(http.StatusPaymentRequired, "declined") },
	"/error":         func(c *echo.Context) error { c.Response().Header().Set("Retry-After", "7"); return errDeclined },
	"/render-error":  func(c *echo.Context) error { return c.JSON(http.StatusCreated, make(chan int)) },
	"/bind":          func(c *echo.Context) error { return c.Bind(new(int)) },
	"/commit-error":  func(c *echo.Context) error { dedupe.CommitRefusal(c.Request().Context()); return errDeclined },
	"/panic":         func(*echo.Context) error { panic("boom") },

	"/late-error": func(c *echo.Context) error {
		c.Response().Header().Set("Location", "/orders/1")
		return errors.Join(createOrder(c), errDeclined)
	},
	"/late-panic": func(c *echo.Context) error { _ = createOrder(c); panic("boom") },

	"/failed-statement": func(c *echo.Context) error { adaptertest.FailStatement(c.Request().Context()); return createOrder(c) },
	"/large":            func(c *echo.Context) error { return c.Blob(http.StatusOK, "text/plain", make([]byte, 2<<20)) },
	"/store-refusal":    func(c *echo.Context) error { dedupe.StoreRefusal(c.Request().Context()); return echo.ErrForbidden },
	"/commit-refusal":   func(c *echo.Context) error { dedupe.CommitRefusal(c.Request().Context()); return echo.ErrForbidden },
}

func startServer(t *testing.T, outer ...echo.MiddlewareFunc) adaptertest.Server {
	e := echo.New()
	e.Logger = slog.New(slog.NewTextHandler(io.Discard, nil))
	e.Use(middleware.Recover(), authenticate)
	e.Use(outer...)
	e.GET("/read", createOrder)
	e.Group("/group", writeEffect) // registers a route of its own for unknown paths
	for path, handler := range handlers {
		e.POST(path, handler, writeEffect)
	}
	return adaptertest.StartServer(t, e)
}

func TestResponseIsTheSameAsWithoutDedupe(t *testing.T) {
	for name, outer := range map[string][]echo.MiddlewareFunc{"error handler": nil, "renderer": {renderErrors}} {
		t.Run(name, func(t *testing.T) {
			adaptertest.ForEachStore(t, func(t *testing.T, store adaptertest.Store) {
				plain, deduplicated := startServer(t, outer...), startServer(t, append(outer, dedupeecho.Middleware(store.Store, getAccountID))...)
				for _, path := range []string{"/json", "/items/tea?q=green", "/nothing", "/no-content", "/redirect", "/flush"} {
					store.AssertSameResponse(plain, deduplicated, path, true)
				}
				for _, path := range []string{"/rejection", "/written-error", "/http-error", "/error", "/render-error", "/bind", "/commit-error", "/panic", "/unknown", "/read"} {
					store.AssertSameResponse(plain, deduplicated, path, false)
				}
			})
		})
	}
}

func TestHooksOfTheOuterResponseRun(t *testing.T) {
	store := adaptertest.OpenSQLiteStore(t)
	plain, deduplicated := startServer(t, addHeaderBeforeWrite), startServer(t, addHeaderBeforeWrite, dedupeecho.Middleware(store.Store, getAccountID))
	store.AssertSameResponse(plain, deduplicated, "/json", true)
	store.AssertSameResponse(plain, deduplicated, "/error", false)
}

// Without dedupe, each of these handlers gives its client a success.
func TestRollbackIsNeverReportedAsSuccess(t *testing.T) {
	adaptertest.ForEachStore(t, func(t *testing.T, store adaptertest.Store) {
		plain, deduplicated := startServer(t), startServer(t, dedupeecho.Middleware(store.Store, getAccountID))
		for _, path := range []string{"/late-error", "/late-panic"} {
			assert.Equal(t, "ok", plain.Post(path).Summarize(), path)
			response := deduplicated.Post(path)
			assert.Equal(t, `500 {"message":"Internal Server Error"}`+"\n", response.Summarize(), path)
			assert.Empty(t, response.Header.Get("Location"), path)
		}
		assert.Zero(t, store.DeleteEffects())
	})
}

func TestOuterMiddlewareDoesNotAppendToAProblem(t *testing.T) {
	store := adaptertest.OpenSQLiteStore(t)
	server := startServer(t, renderErrors, dedupeecho.Middleware(store.Store, getAccountID))
	for _, path := range []string{"/large", "/failed-statement"} {
		response := server.Post(path)
		assert.Equal(t, http.StatusInternalServerError, response.Status, path)
		assert.Regexp(t, `^\{"status":500,.*\}\n$`, response.Body, path)
	}
	assert.Zero(t, store.DeleteEffects())
}

func TestRefusalIsStored(t *testing.T) {
	adaptertest.ForEachStore(t, func(t *testing.T, store adaptertest.Store) {
		plain, deduplicated := startServer(t), startServer(t, dedupeecho.Middleware(store.Store, getAccountID))
		store.AssertSameResponse(plain, deduplicated, "/commit-refusal", true)
		assert.Equal(t, http.StatusForbidden, deduplicated.Post("/store-refusal").Status)
		assert.Equal(t, "replay", deduplicated.Post("/store-refusal").Summarize())
		assert.Zero(t, store.DeleteEffects())
	})
}

func TestScopeAndKey(t *testing.T) {
	store := adaptertest.OpenSQLiteStore(t)
	isSkipped := func(r *http.Request) bool { return r.URL.Path == "/no-content" }
	server := startServer(t, dedupeecho.Middleware(store.Store, getAccountID, dedupe.WithKeyHeader("X-Request-Id"), dedupe.WithSkip(isSkipped)))
	for _, c := range []struct {
		method, path, caller, key string
		expectedStatus            int
	}{
		{"POST", "/json", "alice", "k", 201}, {"POST", "/json", "alice", "k", 201}, {"POST", "/json", "bob", "k", 201},
		{"POST", "/nothing", "alice", "k", 422}, {"POST", "/json", "", "k", 403}, {"POST", "/json", "alice", "", 400},
		{"POST", "/no-content", "", "", 204}, {"GET", "/read", "", "", 201},
		{"POST", "/unknown", "", "", 404}, {"POST", "/group/unknown", "", "", 404}, {"POST", "/read", "", "", 405},
	} {
		assert.Equal(t, c.expectedStatus, server.Send(c.method, c.path, http.Header{"Caller": {c.caller}, "X-Request-Id": {c.key}}).Status, c)
	}
	assert.Equal(t, 2, store.DeleteEffects())
}

func TestConcurrentDuplicates(t *testing.T) {
	adaptertest.ForEachStore(t, func(t *testing.T, store adaptertest.Store) {
		store.AssertConcurrentDuplicates(func(onRequest func()) func() string {
			server := startServer(t, dedupeecho.Middleware(store.Store, getAccountID), func(next echo.HandlerFunc) echo.HandlerFunc {
				return func(c *echo.Context) error { onRequest(); return next(c) }
			})
			return func() string { return server.Post("/json").Summarize() }
		})
	})
}

func TestRerunGetsTheOriginalRequestAndAnEmptyResponse(t *testing.T) {
	store, e := adaptertest.OpenPostgresStore(t), echo.New()
	var runCount atomic.Int64
	e.Use(renderErrors, authenticate, dedupeecho.Middleware(store.Store, getAccountID, dedupe.WithReruns()), writeEffect)
	e.POST("/orders/:id", func(c *echo.Context) error {
		var order struct {
			ID   string `param:"id"`
			Item string
		}
		if err := c.Bind(&order); err != nil {
			return err
		}
		c.Response().Header().Add("Order", order.ID)
		switch runCount.Add(1) {
		case 1:
			return adaptertest.FailSerialization(c.Request().Context())
		case 2:
			return c.String(http.StatusConflict, adaptertest.FailSerialization(c.Request().Context()).Error())
		}
		return c.String(http.StatusCreated, order.Item)
	})

	response := adaptertest.StartServer(t, e).Post("/orders/7")
	assert.Equal(t, http.StatusCreated, response.Status)
	assert.Equal(t, "tea", response.Body)
	assert.Equal(t, []string{"7"}, response.Header["Order"])
	assert.Equal(t, 1, store.DeleteEffects())
}

func TestNilScopePanics(t *testing.T) {
	assert.PanicsWithError(t, "dedupeecho: Middleware: getScope is nil", func() { dedupeecho.Middleware(nil, nil) })
}

func BenchmarkMiddleware(b *testing.B) {
	adaptertest.BenchmarkBesidePlain(b, func(s adaptertest.Store) func(string) {
		store, e := s.Store, echo.New()
		e.Use(middleware.Recover(), authenticate, dedupeecho.Middleware(store, getAccountID))
		e.POST("/orders", createOrder, writeEffect)
		return adaptertest.NewSender(b, e)
	})
}
