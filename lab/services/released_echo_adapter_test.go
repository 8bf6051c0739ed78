package services

import (
	"net/http"

	"github.com/labstack/echo/v5"
)

// adaptToEcho is the adapter that programs copied from the manual of release 63d7575. It must keep
// working. New programs use dedupeecho.
func adaptToEcho(deduplicate func(http.Handler) http.Handler) echo.MiddlewareFunc {
	return func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c *echo.Context) (unhandledErr error) {
			response, request := c.Response(), c.Request()
			defer c.SetResponse(response)
			defer c.SetRequest(request)
			deduplicate(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if w == response { // a read, which is not buffered
					unhandledErr = next(c)
					return
				}
				c.SetRequest(r)
				c.SetResponse(echo.NewResponse(w, c.Logger()))
				if err := next(c); err != nil {
					c.SetResponse(echo.NewResponse(w, c.Logger())) // overrides an earlier success status
					c.Echo().HTTPErrorHandler(c, err)
				}
			})).ServeHTTP(response, request)
			return unhandledErr
		}
	}
}
