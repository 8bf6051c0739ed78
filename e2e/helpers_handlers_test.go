package e2e_test

import (
	"bytes"
	"io"
	"net/http"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/idemhttp/idem/idemtest"
)

var echoHandler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	_, _ = w.Write(body)
})

// injectFaults applies one fault to each request, in order, in front of echoHandler.
func injectFaults(faults ...idemtest.Fault) http.Handler {
	return idemtest.Script(faults...).Handler(echoHandler)
}

func injectAlways(fault idemtest.Fault) http.Handler {
	return idemtest.Always(fault).Handler(echoHandler)
}

// serveInSequence serves request i with handlers[i], and all further requests with the last handler.
func serveInSequence(handlers ...http.Handler) http.Handler {
	var requestCount atomic.Int64
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		handlers[min(int(requestCount.Add(1)), len(handlers))-1].ServeHTTP(w, r)
	})
}

func newRetryAfterFault(status int, value string) idemtest.Fault {
	return idemtest.Status(status).WithHeader("Retry-After", value)
}

var (
	dropResponse       = idemtest.LoseReply()
	stallForever       = idemtest.Stall(24 * time.Hour)
	serviceUnavailable = idemtest.Status(http.StatusServiceUnavailable)
	passThrough        = idemtest.Pass()
)

// serveFile serves data with support for Range requests. It sets the ETag header unless etag is empty.
func serveFile(data []byte, etag string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if etag != "" {
			w.Header().Set("ETag", etag)
		}
		http.ServeContent(w, r, "data.bin", time.Time{}, bytes.NewReader(data))
	})
}

// serveBytes responds with status and data, ignoring any Range header. header holds name-value
// pairs; an empty value deletes the header.
func serveBytes(status int, data []byte, header ...string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		w.Header().Set("Content-Length", strconv.Itoa(len(data)))
		for i := 0; i < len(header); i += 2 {
			w.Header().Set(header[i], header[i+1])
			if header[i+1] == "" {
				w.Header().Del(header[i])
			}
		}
		w.WriteHeader(status)
		_, _ = w.Write(data)
	})
}

func abortAfterBytes(byteCount int64, handler http.Handler) http.Handler {
	return idemtest.Always(idemtest.CutBody(byteCount)).Handler(handler)
}

func stallAfterBytes(byteCount int64, handler http.Handler) http.Handler {
	return idemtest.Always(idemtest.StallBody(byteCount)).Handler(handler)
}

// respondAfter reads the request body and responds with status 201 after duration.

func respondAfter(duration time.Duration) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		select {
		case <-time.After(duration):
			w.WriteHeader(http.StatusCreated)
		case <-r.Context().Done():
		}
	})
}

func newRedirectFault(status int, location string) idemtest.Fault {
	return idemtest.Status(status).WithHeader("Location", location)
}
