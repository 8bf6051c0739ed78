package probe_test

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idemhttp/idem/idemtest"
)

// The 1-based numbers of the first keys that the concurrent and disconnect checks use.
const (
	firstConcurrentKeyNumber = 4
	disconnectKeyNumber      = 7
)

func getKey(r *http.Request) string { return r.Header.Get("Idempotency-Key") }

// peekBody returns the request body, and resets r.Body so that it can be read again.
func peekBody(r *http.Request) string {
	body, _ := io.ReadAll(r.Body)
	r.Body = io.NopCloser(bytes.NewReader(body))
	return string(body)
}

// respondWith returns a handler that ignores keys and responds with status and the template body. $n
// expands to the request number, $odd to its parity, $slow to a coarse clock, $random to a random
// string, and $key and $KEY to the idempotency key.
func respondWith(status int, body string) http.HandlerFunc {
	var requestCount atomic.Int32
	return func(w http.ResponseWriter, r *http.Request) {
		n := requestCount.Add(1)
		w.WriteHeader(status)
		fmt.Fprint(w, strings.NewReplacer(
			"$n", fmt.Sprint(n), "$odd", fmt.Sprint(n%2), "$slow", fmt.Sprint(n/3), "$random", rand.Text(),
			"$key", getKey(r), "$KEY", strings.ToUpper(strings.ReplaceAll(getKey(r), "-", "")),
		).Replace(body))
	}
}

func newSequentialIDHandler() http.Handler { return respondWith(http.StatusCreated, `{"id":"ch_$n"}`) }
func newRandomIDHandler() http.Handler     { return respondWith(http.StatusCreated, `{"id":"$random"}`) }

func newIdempotentAPI() http.Handler { return idemtest.NewAPI(newRandomIDHandler()) }

func withHeader(name, value string, h http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set(name, value)
		h.ServeHTTP(w, r)
	}
}

func recordResponse(h http.Handler, r *http.Request) *httptest.ResponseRecorder {
	recorder := httptest.NewRecorder()
	h.ServeHTTP(recorder, r)
	return recorder
}

func writeResponse(w http.ResponseWriter, recorder *httptest.ResponseRecorder) {
	w.WriteHeader(recorder.Code)
	fmt.Fprint(w, recorder.Body)
}

// wrapInEnvelope substitutes h's response body for $body in the template envelope, which is expanded
// again for each request.
func wrapInEnvelope(envelope string, h http.Handler) http.HandlerFunc {
	envelopeHandler := respondWith(http.StatusOK, envelope)
	return func(w http.ResponseWriter, r *http.Request) {
		recorder := recordResponse(h, r)
		w.WriteHeader(recorder.Code)
		fmt.Fprint(w, strings.Replace(recordResponse(envelopeHandler, r).Body.String(), "$body", recorder.Body.String(), 1))
	}
}

// replaceStatus calls h, and responds with override instead if h returns status.
func replaceStatus(status int, override, h http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		recorder := recordResponse(h, r)
		if recorder.Code != status {
			writeResponse(w, recorder)
		} else {
			override.ServeHTTP(w, r)
		}
	}
}

// routeMatching routes a request to override if match returns true, and otherwise to h. keyNumber is
// the order in which the key was first seen, and attempt counts the requests with that key. Both are
// 1-based.
func routeMatching(match func(keyNumber, attempt int) bool, override, h http.Handler) http.HandlerFunc {
	var (
		mu            sync.Mutex
		keys          []string
		attemptsByKey = map[string]int{}
	)
	return func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		attemptsByKey[getKey(r)]++
		if attemptsByKey[getKey(r)] == 1 {
			keys = append(keys, getKey(r))
		}
		matched := match(slices.Index(keys, getKey(r))+1, attemptsByKey[getKey(r)])
		mu.Unlock()
		if matched {
			override.ServeHTTP(w, r)
		} else {
			h.ServeHTTP(w, r)
		}
	}
}

func isRetry(_, attempt int) bool { return attempt > 1 }
func isConcurrentDuplicate(keyNumber, attempt int) bool {
	return keyNumber == firstConcurrentKeyNumber && attempt > 1 && attempt <= 5
}
func isDisconnectedRequest(keyNumber, attempt int) bool {
	return keyNumber == disconnectKeyNumber && attempt == 1
}
func isRetryAfterDisconnect(keyNumber, attempt int) bool {
	return keyNumber == disconnectKeyNumber && attempt > 1
}

// rewriteKeyAndBody applies rewrite to each request's key and body before it calls h.
func rewriteKeyAndBody(rewrite func(key, body string) (string, string), h http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		key, body := rewrite(getKey(r), peekBody(r))
		r.Header.Set("Idempotency-Key", key)
		r.Body = io.NopCloser(strings.NewReader(body))
		h.ServeHTTP(w, r)
	}
}

// runAfterDisconnect calls h after the client disconnects, and closes the connection without a
// response.
func runAfterDisconnect(h http.Handler) http.HandlerFunc {
	return func(_ http.ResponseWriter, r *http.Request) {
		peekBody(r)
		<-r.Context().Done()
		recordResponse(h, r)
		panic(http.ErrAbortHandler)
	}
}

// deduplicateWithoutLock deduplicates with a check-then-act race. With hideDuplicate, a request that
// loses the race is still applied, but returns the first stored response.
func deduplicateWithoutLock(hideDuplicate bool, h http.Handler) http.HandlerFunc {
	var stored sync.Map
	return func(w http.ResponseWriter, r *http.Request) {
		if storedResponse, found := stored.Load(getKey(r)); found {
			writeResponse(w, storedResponse.(*httptest.ResponseRecorder))
			return
		}
		peekBody(r)
		time.Sleep(30 * time.Millisecond)
		recorder := recordResponse(h, r)
		first, _ := stored.LoadOrStore(getKey(r), recorder)
		if hideDuplicate {
			recorder = first.(*httptest.ResponseRecorder)
		}
		writeResponse(w, recorder)
	}
}

// dropKeyOnDisconnect applies the disconnected request without storing its key, like a server that
// stores keys using the canceled request context.
func dropKeyOnDisconnect(handler http.Handler, sendResponse bool) http.Handler {
	var disconnectHandler http.Handler = runAfterDisconnect(handler)
	if sendResponse {
		disconnectHandler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			peekBody(r)
			<-r.Context().Done()
			handler.ServeHTTP(w, r)
		})
	}
	return routeMatching(isDisconnectedRequest, disconnectHandler, idemtest.NewAPI(handler))
}

// dropResponseOnDisconnect lets api apply the disconnected request but sends no response, like a
// proxy.
func dropResponseOnDisconnect(api http.Handler) http.Handler {
	return routeMatching(isDisconnectedRequest, runAfterDisconnect(api), api)
}

// stripHeaders removes h's response headers, including Idempotent-Replayed.
func stripHeaders(h http.Handler) http.Handler { return wrapInEnvelope("$body", h) }
