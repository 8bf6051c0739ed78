// Package dedupegin is dedupe's idempotency middleware for gin.
//
//	engine.Use(gin.Recovery(), authenticate, dedupegin.Middleware(store, getAccountID))
//
// A handler writes through dedupe.TxFrom(c.Request.Context()) or dedupe.TxFrom(c).
package dedupegin

import (
	"errors"
	"net/http"

	"github.com/gin-gonic/gin"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/internal/adapter"
)

var errBypassed = errors.New("dedupegin: rolled back because a handler replaced the buffered c.Writer with gin's own, as Engine.HandleContext does")

// Middleware is [dedupe.Store.Middleware] for the gin handlers that follow it. getScope
// returns the authenticated caller. A request that matches no route passes through.
//
// A handler that calls c.Error is rolled back, and so is one that aborts without a status.
// Unless it has set an error status, its response is discarded and the status is 500, which
// outer middleware can replace when it renders c.Errors. A handler that does none of that and
// writes nothing commits, with gin's default status of 200.
//
// Only what the handlers write is stored. With [dedupe.StoreRefusal] and [dedupe.CommitRefusal],
// the handler must therefore write the 4xx response itself.
//
// Middleware panics if getScope is nil or an option is invalid. [dedupe.WithReruns] is
// invalid, because gin cannot run a handler chain twice.
func Middleware(store *dedupe.Store, getScope func(*gin.Context) string, opts ...dedupe.MiddlewareOption) gin.HandlerFunc {
	if getScope == nil {
		panic(errors.New("dedupegin: Middleware: getScope is nil"))
	}
	core := adapter.NewCore(store.Middleware, opts)
	if core.AllowsReruns() {
		panic(errors.New("dedupegin: Middleware: WithReruns is not supported, because gin cannot run a handler chain twice"))
	}
	return func(c *gin.Context) {
		if c.FullPath() == "" || core.IsSkipped(c.Request) {
			return
		}
		scope := getScope(c)
		if c.IsAborted() { // getScope has rejected the request
			return
		}
		run := chainRun{c: c, outerErrorCount: len(c.Errors)}
		w := &clientWriter{ResponseWriter: c.Writer}
		switch isHandlerResponse := core.Serve(w, c.Request, scope, run.callHandlers); {
		case !isHandlerResponse:
			// Outer middleware must not append the handler's errors to another response.
			c.Errors = c.Errors[:min(run.outerErrorCount, len(c.Errors))]
			w.sendEmptyResponse()
			c.Abort()
		case run.isWithheld:
			c.Status(http.StatusInternalServerError)
		case run.writer.Written():
			w.sendEmptyResponse()
		}
	}
}

// A chainRun is one run of the handlers that follow the middleware.
type chainRun struct {
	c               *gin.Context
	outerErrorCount int // length of c.Errors before the run
	writer          bufferWriter
	isWithheld      bool
}

func (run *chainRun) callHandlers(buffer adapter.Buffer, r *http.Request) {
	c, w := run.c, &run.writer
	outerWriter, outerRequest := c.Writer, c.Request
	hasPanicked := true
	defer func() {
		c.Writer, c.Request = outerWriter, outerRequest
		c.Delete(adapter.RequestContextKey)
		if hasPanicked {
			// Deferred code, as in gin-contrib/gzip, can send the default 200 before recovery middleware runs.
			c.Status(http.StatusInternalServerError)
		}
	}()
	c.Set(adapter.RequestContextKey, r.Context())
	*w = bufferWriter{ResponseWriter: outerWriter, buffer: buffer, size: notWritten}
	c.Writer, c.Request = w, r
	outerStatus := outerWriter.Status()
	isBypassed := adapter.DetectBypass(outerWriter, c.Next) || outerWriter.Status() != outerStatus
	hasPanicked = false
	if isBypassed {
		_ = c.Error(errBypassed)
	}

	hasFailed := len(c.Errors) > run.outerErrorCount || c.IsAborted() && w.status == 0
	run.isWithheld = isBypassed || hasFailed && w.Status() < http.StatusBadRequest
	if run.isWithheld {
		buffer.Withhold(http.StatusInternalServerError)
	} else {
		buffer.WriteHeader(w.Status())
	}
}
