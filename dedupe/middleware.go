package dedupe

import (
	"database/sql"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/idemhttp/idem/dedupe/internal/adapter"
)

// Middleware returns middleware that commits a handler's writes once for each
// caller and Idempotency-Key. The handler writes through [TxFrom]. Requests
// with a safe method pass through unmodified, and have no transaction.
//
// scope names the authenticated caller, such as by an account id that outlives
// its tokens. Callers with the same scope can see each other's responses.
// An empty scope is rejected with 403; a service with one caller returns a
// constant. Authentication, compression and logging belong outside.
//
// A status of 2xx, or 301 to 303, commits, and only then is the response sent. Retries
// get a replay, without cookies, marked "Idempotent-Replayed: true". Any other status,
// no response at all, or a panic rolls back and leaves the key unused; but see
// [StoreRefusal] and [CommitRefusal]. The handler's context ignores a client disconnect
// and is canceled at the timeout. After a deadlock or a serialization failure, the
// client gets 503 with Retry-After.
//
// In gRPC, gRPC-Web and Connect streams, an error inside a 200 counts as the
// HTTP status that Connect gives its code. It rolls back, and is sent unchanged.
//
// For routes with other options, call Middleware again. All share their keys. For gin,
// Echo and grpc-go, use the modules dedupegin, dedupeecho and dedupegrpc.
//
// Middleware panics if scope is nil or an option is invalid.
func (s *Store) Middleware(scope func(*http.Request) string, opts ...MiddlewareOption) func(http.Handler) http.Handler {
	if scope == nil {
		panic(errors.New("dedupe: Middleware: the scope function is nil"))
	}
	m := &middleware{
		store:            s,
		keyHeader:        keyHeader,
		timeout:          s.timeout,
		retention:        24 * time.Hour,
		maxRequestBytes:  1 << 20,
		maxResponseBytes: 1 << 20,
	}
	for _, opt := range opts {
		if err := opt(m); err != nil {
			panic(err)
		}
	}
	return func(next http.Handler) http.Handler { return &wrappedHandler{m, scope, next} }
}

// A wrappedHandler is a net/http handler behind a middleware.
type wrappedHandler struct {
	*middleware
	getScope func(*http.Request) string
	next     http.Handler
}

func (h *wrappedHandler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if h.IsSkipped(r) {
		h.next.ServeHTTP(w, r)
		return
	}
	h.Serve(w, r, h.getScope(r), func(buffer adapter.Buffer, r *http.Request) {
		ginWriter, isGin := w.(adapter.GinWriter)
		if !isGin {
			h.next.ServeHTTP(buffer, r)
			return
		}
		h.ginWarning.Do(func() {
			h.store.logger().Warn("dedupe: Store.Middleware cannot see the errors of gin handlers, " +
				"and commits after c.Error: use dedupegin.Middleware for them")
		})
		adapter.DetectBypass(ginWriter, func() { h.next.ServeHTTP(buffer, r) }) // a bypass leaves buffer empty, which rolls back
	})
}

// A middleware holds the settings of one call of [Store.Middleware]. It implements [adapter.Core].
type middleware struct {
	store      *Store
	ginWarning sync.Once

	keyHeader        string
	skipFuncs        []func(*http.Request) bool
	timeout          time.Duration
	isolation        sql.IsolationLevel
	allowReruns      bool
	fingerprint      func(*http.Request) (string, error) // nil for the default
	retention        time.Duration
	optionalKey      bool
	maxRequestBytes  int64
	maxResponseBytes int64
}

func (m *middleware) IsSkipped(r *http.Request) bool {
	return isSafeMethod(r.Method) || slices.ContainsFunc(m.skipFuncs, func(skip func(*http.Request) bool) bool { return skip(r) })
}

func (m *middleware) Serve(w http.ResponseWriter, r *http.Request, scope string, handle adapter.Handler) (isHandlerResponse bool) {
	w.Header().Set(retentionHeader, strconv.FormatInt(int64(m.retention/time.Second), 10))
	x := &exchange{middleware: m, handle: handle, w: w, req: &request{Request: r, scope: scope}}
	x.serve()
	return x.resp != nil && x.resp.isSent
}

func (m *middleware) AllowsReruns() bool { return m.allowReruns }

// A MiddlewareOption changes a setting of [Store.Middleware].
type MiddlewareOption func(*middleware) error

// WithRetention keeps each key for at least d after its first use. Responses
// publish it, in seconds, as Idempotency-Retention. The default is 24 hours.
func WithRetention(d time.Duration) MiddlewareOption {
	return func(m *middleware) error {
		m.retention = d
		return checkMinimum("WithRetention", d, time.Second)
	}
}

// WithOptionalKey accepts requests without a key. They run in a transaction, but are not
// deduplicated. By default they get 400.
func WithOptionalKey() MiddlewareOption {
	return func(m *middleware) error {
		m.optionalKey = true
		return nil
	}
}

// WithKeyHeader takes the key from the request header name, in place of Idempotency-Key.
// A key is the same key in whichever header it arrives.
func WithKeyHeader(name string) MiddlewareOption {
	return func(m *middleware) error {
		m.keyHeader = http.CanonicalHeaderKey(strings.TrimSpace(name))
		if !httpguts.ValidHeaderFieldName(m.keyHeader) {
			return fmt.Errorf("dedupe: WithKeyHeader: %q is not a valid header name", name)
		}
		return nil
	}
}

// WithSkip passes a request through if skip returns true for it, as if it had a safe method:
// it needs no scope and no key, its response is not buffered, and it has no transaction.
// skip must not read the body. If the option is repeated, one true result is enough.
func WithSkip(skip func(*http.Request) bool) MiddlewareOption {
	return func(m *middleware) error {
		m.skipFuncs = append(m.skipFuncs, skip)
		if skip == nil {
			return errors.New("dedupe: WithSkip: the function is nil")
		}
		return nil
	}
}

// WithRouteTimeout is [WithTimeout] for the routes behind one middleware.
func WithRouteTimeout(d time.Duration) MiddlewareOption {
	return func(m *middleware) error {
		m.timeout = d
		return checkMinimum("WithRouteTimeout", d, time.Millisecond)
	}
}

// WithIsolation sets the isolation level: read committed, repeatable read or
// serializable. The default is the connection's. SQLite is always serializable.
func WithIsolation(level sql.IsolationLevel) MiddlewareOption {
	return func(m *middleware) error {
		m.isolation = level
		switch level {
		case sql.LevelDefault, sql.LevelReadCommitted, sql.LevelRepeatableRead, sql.LevelSerializable:
			return nil
		}
		return fmt.Errorf("dedupe: WithIsolation: %v is not Read Committed, Repeatable Read or Serializable", level)
	}
}

// WithReruns runs a handler up to 8 times if its transaction ends in a deadlock or a
// serialization failure. Use it only if everything inside the middleware can serve one
// request twice. Plain handlers, [http.ServeMux] and the handlers behind dedupeecho and
// dedupegrpc can. The routers of chi and gin cannot: they keep routing state in the
// request, and a second run may match another route.
func WithReruns() MiddlewareOption {
	return func(m *middleware) error {
		m.allowReruns = true
		return nil
	}
}

// WithFingerprint defines request equality: two requests are equal if they have the same
// method and path, and fingerprint returns the same string for both. It gets its own
// copy of the request, and may read the body. If it returns an error, the request is
// compared byte for byte.
//
// By default the query and the body are compared: the query, and JSON,
// URL-encoded and multipart bodies, by their content.
func WithFingerprint(fingerprint func(*http.Request) (string, error)) MiddlewareOption {
	return func(m *middleware) error {
		m.fingerprint = fingerprint
		if fingerprint == nil {
			return errors.New("dedupe: WithFingerprint: the function is nil")
		}
		return nil
	}
}

// WithMaxRequestBytes limits the request body to n bytes. A larger one gets 413. A body
// over 256 KiB is buffered in a temporary file. The default is 1 MiB.
func WithMaxRequestBytes(n int64) MiddlewareOption {
	return func(m *middleware) error {
		m.maxRequestBytes = n
		return checkMinimum("WithMaxRequestBytes", n, 1)
	}
}

// WithMaxResponseBytes limits the response body, which is buffered in memory and stored,
// to n bytes. Over the limit, the handler's Write fails, its transaction is rolled back
// and the client gets 500. The default is 1 MiB.
func WithMaxResponseBytes(n int64) MiddlewareOption {
	return func(m *middleware) error {
		m.maxResponseBytes = n
		return checkMinimum("WithMaxResponseBytes", n, 1)
	}
}
