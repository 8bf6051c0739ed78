package services

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/gin-gonic/gin"
	"github.com/go-chi/chi/v5"
	"github.com/go-chi/chi/v5/middleware"
	"github.com/labstack/echo/v5"
	echomiddleware "github.com/labstack/echo/v5/middleware"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/pgtest"
	"github.com/idemhttp/idem/dedupe/postgres"
)

func init() { gin.SetMode(gin.ReleaseMode) }

// assertMiddlewareBehavior tests h, whose POST /orders/{item} must insert the item and then either
// fail in the way that the item names or respond 201 with JSON.
func assertMiddlewareBehavior(t *testing.T, store *dedupe.Store, h http.Handler) {
	s := startServer(t, h)
	first, repeated := s.post("/orders/tea"), s.post("/orders/tea")
	for _, r := range []postResult{first, repeated} {
		assert.Equal(t, http.StatusCreated, r.status)
		assert.Contains(t, r.header.Get("Content-Type"), "application/json")
		assert.JSONEq(t, `1`, r.body)
	}
	assert.False(t, first.isReplayed())
	assert.True(t, repeated.isReplayed())
	assert.Equal(t, http.StatusUnauthorized, s.postWithAuthorization("", "/orders/tea").status, "a replay also requires authentication")
	assert.False(t, s.postWithAuthorization("Bearer bob", "/orders/tea").isReplayed())

	for path, status := range map[string]int{
		"/orders/declined": 402, "/orders/no-status": 500, "/orders/panic": 500, "/orders/late-error": 500, "/unknown-route": 404,
		"/orders/empty": 204,
	} {
		assert.Equal(t, status, s.post(path).status, path)
	}
	assert.Equal(t, "tea tea empty", listItems(t, store))
}

func TestChi(t *testing.T) {
	store := newShopStore(t)
	r := chi.NewRouter()
	r.Use(middleware.Recoverer, authenticate, store.Middleware(accountID))
	r.Route("/orders", func(r chi.Router) {
		r.Post("/{item}", func(w http.ResponseWriter, r *http.Request) {
			item := chi.URLParam(r, "item")
			id, err := insertOrder(r.Context(), item)
			assert.NoError(t, err)
			switch item {
			case "declined":
				w.WriteHeader(http.StatusPaymentRequired)
			case "no-status":
			case "panic":
				panic("boom")
			case "late-error":
				w.WriteHeader(http.StatusCreated)
				w.WriteHeader(http.StatusInternalServerError)
			case "empty":
				w.WriteHeader(http.StatusNoContent)
			default:
				w.Header().Set("Content-Type", "application/json")
				w.WriteHeader(http.StatusCreated)
				fmt.Fprint(w, id)
			}
		})
	})
	assertMiddlewareBehavior(t, store, r)
}

func TestServeMux(t *testing.T) {
	store, mux := newShopStore(t), http.NewServeMux()
	mux.HandleFunc("POST /{path}", func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, dedupe.TxFrom(r.Context()).Active()) })
	isLogin := func(r *http.Request) bool { return r.URL.Path == "/login" }
	handler := authenticate(store.Middleware(accountID, dedupe.WithSkip(isLogin))(mux))
	s := startServer(t, handler)
	assert.Equal(t, "false", s.post("/login").body)
	assert.Equal(t, "true", s.post("/orders").body)
}

// After the subrouter has run, the path in chi's route context is "/refund". Re-executing the same
// request would therefore invoke the other handler.
func TestChiDeadlockDoesNotRerouteRequest(t *testing.T) {
	store := newShopStore(t)
	_, err := store.DB().Exec(`CREATE TABLE stock AS VALUES ('pay'), ('refund')`)
	require.NoError(t, err)
	var bothLocked sync.WaitGroup
	bothLocked.Add(2)
	var seenItems sync.Map

	r := chi.NewRouter()
	r.Use(authenticate, store.Middleware(accountID))
	r.Post("/{item}", func(w http.ResponseWriter, r *http.Request) {
		_, _ = insertOrder(r.Context(), "wrong-route")
		w.WriteHeader(http.StatusCreated)
	})
	r.Route("/orders", func(r chi.Router) {
		r.Post("/{item}", func(w http.ResponseWriter, r *http.Request) {
			ctx, item := r.Context(), chi.URLParam(r, "item")
			tx := dedupe.TxFrom(ctx).Unguarded()
			_, firstErr := tx.ExecContext(ctx, `SELECT FROM stock WHERE column1 = $1 FOR UPDATE`, item)
			if _, isRetry := seenItems.LoadOrStore(item, true); !isRetry {
				bothLocked.Done()
				bothLocked.Wait()
			}
			_, secondErr := tx.ExecContext(ctx, `SELECT FROM stock FOR UPDATE`)
			if _, err := insertOrder(ctx, "right-route"); errors.Join(firstErr, secondErr, err) != nil {
				w.WriteHeader(http.StatusInternalServerError)
			}
			w.WriteHeader(http.StatusCreated)
		})
	})

	s, paths := startServer(t, r), []string{"/orders/pay", "/orders/refund"}
	var posts sync.WaitGroup
	results := make([]postResult, len(paths))
	for i, path := range paths {
		posts.Go(func() { results[i] = s.post(path) })
	}
	posts.Wait()
	assert.ElementsMatch(t, []int{201, 503}, []int{results[0].status, results[1].status})
	assert.Equal(t, "1", results[0].header.Get("Retry-After")+results[1].header.Get("Retry-After"))
	for _, path := range paths {
		assert.Equal(t, http.StatusCreated, s.post(path).status)
	}
	assert.Equal(t, "right-route right-route", listItems(t, store))
}

func handleEchoOrder(c *echo.Context) error {
	id, err := insertOrder(c.Request().Context(), c.Param("item"))
	if err != nil {
		return err
	}
	switch c.Param("item") {
	case "declined":
		return echo.NewHTTPError(http.StatusPaymentRequired, "declined")
	case "no-status":
		return nil
	case "panic":
		panic("boom")
	case "late-error":
		return errors.Join(c.JSON(http.StatusCreated, id), io.ErrUnexpectedEOF)
	case "empty":
		return c.NoContent(http.StatusNoContent)
	}
	return c.JSON(http.StatusCreated, id)
}

func TestReleasedEchoAdapter(t *testing.T) {
	store := newShopStore(t)
	e := echo.New()
	e.Use(echomiddleware.Recover(), echo.WrapMiddleware(authenticate), adaptToEcho(store.Middleware(accountID)))
	e.POST("/orders/:item", handleEchoOrder)
	assertMiddlewareBehavior(t, store, e)
}

func TestEchoWrapMiddlewareRollsBackOnError(t *testing.T) {
	store := newShopStore(t)
	e := echo.New()
	e.Use(echo.WrapMiddleware(authenticate), echo.WrapMiddleware(store.Middleware(accountID)))
	e.POST("/orders/:item", handleEchoOrder)
	s := startServer(t, e)
	assert.Equal(t, http.StatusInternalServerError, s.post("/orders/declined").status)
	assert.Equal(t, http.StatusCreated, s.post("/orders/tea").status)
	assert.Equal(t, "tea", listItems(t, store))
}

func authenticateGin(c *gin.Context) {
	if r := withAccount(c.Request); r != nil {
		c.Request = r
	} else {
		c.AbortWithStatus(http.StatusUnauthorized)
	}
}

func handleGinOrder(c *gin.Context) {
	id, err := insertOrder(c.Request.Context(), c.Param("item"))
	if err != nil {
		_ = c.AbortWithError(http.StatusInternalServerError, err)
		return
	}
	switch c.Param("item") {
	case "declined":
		c.JSON(http.StatusPaymentRequired, "declined")
	case "no-status":
	case "panic":
		panic("boom")
	case "late-error":
		c.JSON(http.StatusCreated, id)
		c.Status(http.StatusInternalServerError)
	case "empty":
		c.Status(http.StatusNoContent)
	default:
		c.JSON(http.StatusCreated, id)
	}
}

func TestReleasedGinAdapter(t *testing.T) {
	store := newShopStore(t)
	g := gin.New()
	g.Use(gin.Recovery(), authenticateGin, adaptToGin(store.Middleware(accountID)))
	g.POST("/orders/:item", handleGinOrder)
	assertMiddlewareBehavior(t, store, g)
}

// The middleware gets only gin's writer, which does not reveal c.Errors.
func TestReleasedGinAdapterLogsOneWarning(t *testing.T) {
	var log strings.Builder
	store, err := dedupe.Open(t.Context(), postgres.URL(pgtest.URL(t)), dedupe.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
	require.NoError(t, err)
	g := gin.New()
	g.Use(authenticateGin, adaptToGin(store.Middleware(accountID))).POST("/:item", func(c *gin.Context) { c.Status(http.StatusCreated) })
	s := startServer(t, g)
	assert.Equal(t, http.StatusCreated, s.post("/tea").status)
	assert.Equal(t, http.StatusCreated, s.post("/coffee").status)
	s.Close()
	require.NoError(t, store.Close())
	assert.Equal(t, 1, strings.Count(log.String(), "dedupegin.Middleware"))
}

// wrappedGinWriter hides the connection's deadlines, as a compressing writer may.
type wrappedGinWriter struct{ gin.ResponseWriter }

// newMisconfiguredGin returns an engine whose adapter does not replace c.Writer. Each of paths
// inserts an order and then writes a success response in a different way.
func newMisconfiguredGin(store *dedupe.Store) (_ *gin.Engine, paths []string) {
	deduplicate := store.Middleware(accountID)
	g := gin.New()
	g.Use(gin.RecoveryWithWriter(io.Discard), authenticateGin, func(c *gin.Context) {
		if c.Query("wrapped") != "" {
			c.Writer = wrappedGinWriter{c.Writer}
		}
		deduplicate(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			c.Request = r
			c.Next()
		})).ServeHTTP(c.Writer, c.Request)
		c.Abort()
	})
	g.POST("/orders/:item", handleGinOrder)

	largeBody := strings.Repeat("x", 1<<20)
	for path, respond := range map[string]gin.HandlerFunc{
		"/small":   func(c *gin.Context) { c.JSON(http.StatusCreated, 1) },
		"/large":   func(c *gin.Context) { c.JSON(http.StatusCreated, largeBody) },
		"/sized":   func(c *gin.Context) { c.Data(http.StatusCreated, "text/plain", []byte(largeBody)) },
		"/flushed": func(c *gin.Context) { c.Status(http.StatusNoContent); c.Writer.Flush() },
		"/panic":   func(c *gin.Context) { c.JSON(http.StatusCreated, 1); panic("boom") },
	} {
		g.POST(path, func(c *gin.Context) { _, _ = insertOrder(c.Request.Context(), path) }, respond)
		paths = append(paths, path)
	}
	return g, paths
}

func TestGinWriteBypassingBufferRollsBackAndAborts(t *testing.T) {
	store := newShopStore(t)
	g, paths := newMisconfiguredGin(store)
	s := startServer(t, g)
	assert.Equal(t, http.StatusInternalServerError, s.post("/orders/empty").status, "gin had sent nothing yet")
	for _, path := range paths {
		assert.Zero(t, s.post(path).status, path)
		assert.Zero(t, s.post(path+"?wrapped=1").status, "%s, wrapped", path)
	}
	assert.Empty(t, listItems(t, store))
}

func TestGinWriteBypassingBufferAbortsHTTP2Response(t *testing.T) {
	store := newShopStore(t)
	g, paths := newMisconfiguredGin(store)
	server := httptest.NewUnstartedServer(g)
	server.EnableHTTP2 = true
	server.StartTLS()
	defer server.Close()
	for _, path := range paths {
		r := testServer{server}.post(path)
		require.Error(t, r.err, "%s: %d", path, r.status)
	}
	assert.Empty(t, listItems(t, store))
}

func TestReadsAreNotBuffered(t *testing.T) {
	deduplicate := newShopStore(t).Middleware(accountID)
	const rawResponse = "HTTP/1.1 204 No Content\r\n\r\n"
	hijack := func(w http.ResponseWriter) error {
		conn, _, err := http.NewResponseController(w).Hijack()
		if err == nil {
			defer conn.Close()
			_, err = io.WriteString(conn, rawResponse)
		}
		return err
	}
	g, e := gin.New(), echo.New()
	g.Use(adaptToGin(deduplicate)).GET("/", func(c *gin.Context) { assert.NoError(t, hijack(c.Writer)) })
	e.Use(adaptToEcho(deduplicate))
	e.GET("/", func(c *echo.Context) error {
		return errors.Join(c.NoContent(http.StatusNoContent), io.ErrUnexpectedEOF)
	})
	e.GET("/error", func(*echo.Context) error { return echo.ErrForbidden })
	for url, status := range map[string]int{startServer(t, g).URL: 204, startServer(t, e).URL: 204, startServer(t, e).URL + "/error": 403} {
		resp, err := http.Get(url)
		require.NoError(t, err)
		resp.Body.Close()
		assert.Equal(t, status, resp.StatusCode)
	}
}
