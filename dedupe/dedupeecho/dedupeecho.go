// Package dedupeecho is dedupe's idempotency middleware for Echo v5.
//
//	e.Use(middleware.Recover(), authenticate, dedupeecho.Middleware(store, getAccountID))
//
// A handler writes through dedupe.TxFrom(c.Request().Context()).
package dedupeecho

import (
	"cmp"
	"errors"
	"net/http"

	"github.com/labstack/echo/v5"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/internal/adapter"
)

// Middleware is [dedupe.Store.Middleware] for Echo. getScope returns the authenticated
// caller. A request that matches no route passes through.
//
// A handler that returns an error is rolled back, and the error goes on to outer middleware and
// the HTTPErrorHandler. If the handler has also written a success response, that is discarded. A
// handler that writes nothing and returns nil commits, with status 200.
//
// After [dedupe.StoreRefusal] or [dedupe.CommitRefusal], the response is needed before the
// transaction ends, so Middleware passes the error to the HTTPErrorHandler itself. If the result
// is a 4xx, it is stored and outer middleware gets no error.
//
// Middleware panics if getScope is nil or an option is invalid.
func Middleware(store *dedupe.Store, getScope func(*echo.Context) string, opts ...dedupe.MiddlewareOption) echo.MiddlewareFunc {
	if getScope == nil {
		panic(errors.New("dedupeecho: Middleware: getScope is nil"))
	}
	core := adapter.NewCore(store.Middleware, opts)
	return func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c *echo.Context) error {
			if core.IsSkipped(c.Request()) || isUnknownRoute(c.RouteInfo()) {
				return next(c)
			}
			scope := getScope(c)
			var handlerErr error
			isHandlerResponse := core.Serve(c.Response(), c.Request(), scope, func(buffer adapter.Buffer, r *http.Request) {
				handlerErr = callHandler(c, next, buffer, r)
			})
			if !isHandlerResponse {
				return nil // outer middleware must not append the handler's error to another response
			}
			return handlerErr
		}
	}
}

func isUnknownRoute(route echo.RouteInfo) bool {
	return route.Method == echo.RouteNotFound || route.Name == echo.NotFoundRouteName || route.Name == echo.MethodNotAllowedRouteName
}

// callHandler runs handler with r and buffer, and returns the error for outer middleware.
func callHandler(c *echo.Context, handler echo.HandlerFunc, buffer adapter.Buffer, r *http.Request) error {
	defer c.SetResponse(c.Response())
	defer c.SetRequest(c.Request())
	response := echo.NewResponse(bufferWriter{buffer}, c.Logger())
	response.Status = http.StatusOK
	c.SetResponse(response)
	c.SetRequest(r)

	err := handler(c)
	switch {
	case err == nil:
		buffer.WriteHeader(http.StatusOK) // no effect if the handler has written a status
		return nil
	case response.Committed && response.Status >= http.StatusBadRequest:
		return err
	case !response.Committed && buffer.StoresRefusal():
		c.Echo().HTTPErrorHandler(c, err)
		if response.Committed && response.Status/100 == 4 {
			return nil
		}
	}
	buffer.Withhold(cmp.Or(echo.StatusCode(err), http.StatusInternalServerError))
	return err
}

// A bufferWriter ignores Flush, since Echo panics if a writer does not support it.
type bufferWriter struct{ http.ResponseWriter }

func (w bufferWriter) Flush()                      {}
func (w bufferWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
