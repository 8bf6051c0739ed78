package adaptertest

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A Server is a loopback HTTP server.
type Server struct {
	*httptest.Server
	t *testing.T
}

// StartServer serves h until the test ends.
func StartServer(t *testing.T, h http.Handler) Server {
	server := httptest.NewServer(h)
	t.Cleanup(server.Close)
	server.Client().CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return Server{server, t}
}

// A Response is an HTTP response. Its Header omits Date and the fields that dedupe adds.
type Response struct {
	Status     int
	Header     http.Header
	Body       string
	IsReplayed bool
}

// Post sends a request from the caller alice, with path as its idempotency key.
func (s Server) Post(path string) Response {
	return s.Send(http.MethodPost, path, http.Header{"Caller": {"alice"}, "Idempotency-Key": {path}})
}

// Send sends a request with a JSON body.
func (s Server) Send(method, path string, header http.Header) Response {
	req := httptest.NewRequestWithContext(s.t.Context(), method, s.URL+path, strings.NewReader(`{"item":"tea"}`))
	req.RequestURI, req.Header = "", header
	req.Header.Set("Content-Type", "application/json")
	resp, err := s.Client().Do(req)
	if !assert.NoError(s.t, err) { //nolint:testifylint // Send also runs outside the test's goroutine
		return Response{}
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	assert.NoError(s.t, err) //nolint:testifylint // as above
	isReplayed := resp.Header.Get("Idempotent-Replayed") == "true"
	for _, name := range []string{"Date", "Content-Length", "Idempotent-Replayed", "Idempotency-Retention"} {
		resp.Header.Del(name)
	}
	return Response{resp.StatusCode, resp.Header, string(body), isReplayed}
}

// Summarize describes r for [Store.AssertConcurrentDuplicates].
func (r Response) Summarize() string {
	switch {
	case r.IsReplayed:
		return "replay"
	case r.Status/100 == 2:
		return "ok"
	case r.Status == http.StatusConflict:
		return "conflict"
	}
	return strconv.Itoa(r.Status) + " " + r.Body
}

// AssertSameResponse checks that deduplicated responds to path as plain does, twice. If commits is
// true, the second response must be a replay and there must be one effect; otherwise there must be none.
func (s Store) AssertSameResponse(plain, deduplicated Server, path string, commits bool) {
	expected := plain.Post(path)
	assert.Equal(s.tb, expected, deduplicated.Post(path), path)
	expected.IsReplayed = commits
	assert.Equal(s.tb, expected, deduplicated.Post(path), "retry of %s", path)
	assert.Equal(s.tb, map[bool]int{true: 1}[commits], s.DeleteEffects(), "effects of %s", path)
}

// BenchmarkBesidePlain measures first requests and replays, on SQLite and without a network, through
// the net/http middleware and through an adapter. newSender returns a function that sends a request
// with key through the adapter, to a handler that calls [WriteEffect].
func BenchmarkBesidePlain(b *testing.B, newSender func(Store) func(key string)) {
	newPlainSender := func(s Store) func(string) {
		return NewSender(b, s.Middleware(func(*http.Request) string { return "alice" })(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			WriteEffect(r.Context())
			w.Header().Set("Content-Type", "text/plain")
			w.WriteHeader(http.StatusCreated)
			_, _ = io.WriteString(w, "created")
		})))
	}
	for _, mode := range []string{"first", "replay"} {
		run := func(name string, newSender func(Store) func(string)) {
			b.Run(mode+"/"+name, func(b *testing.B) {
				store := OpenSQLiteStore(b)
				send, keyCount := newSender(store), 1
				send("1")
				b.ReportAllocs()
				for b.Loop() {
					if mode == "first" {
						keyCount++
					}
					send(strconv.Itoa(keyCount))
				}
				require.Equal(b, keyCount, store.DeleteEffects())
			})
		}
		run("plain", newPlainSender)
		run("adapter", newSender)
	}
}

// NewSender returns a function that calls h with a POST to /orders, which must get status 201.
func NewSender(tb testing.TB, h http.Handler) func(key string) {
	return func(key string) {
		r, _ := http.NewRequest(http.MethodPost, "/orders", strings.NewReader(`{"item":"tea"}`)) // the arguments are valid
		r.Header = http.Header{"Caller": {"alice"}, "Idempotency-Key": {key}, "Content-Type": {"application/json"}}
		w := httptest.NewRecorder()
		h.ServeHTTP(w, r)
		if w.Code != http.StatusCreated {
			tb.Errorf("status %d: %s", w.Code, w.Body)
		}
	}
}
