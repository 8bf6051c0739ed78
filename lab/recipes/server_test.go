package recipes

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/idemhttp/idem"
)

// shortBackoff keeps a test on the real clock from waiting for the retry budget.
var shortBackoff = idem.WithBackoff(time.Millisecond, time.Millisecond)

func startServer(t *testing.T, h http.Handler) *httptest.Server {
	server := httptest.NewServer(h)
	t.Cleanup(server.Close)
	return server
}

func newJSONHandler(body string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_, _ = io.WriteString(w, body)
	})
}

// A headerLog records the value of one header for each request.
type headerLog struct {
	mu     sync.Mutex
	values []string
}

func (l *headerLog) record(name string, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		l.mu.Lock()
		l.values = append(l.values, r.Header.Get(name))
		l.mu.Unlock()
		next.ServeHTTP(w, r)
	})
}

func (l *headerLog) snapshot() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.values)
}

// sendPost sends a POST to url and drains the response body.
func sendPost(ctx context.Context, client *http.Client, url string) (idem.Report, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url, strings.NewReader("amount=42"))
	if err != nil {
		return idem.Report{}, err
	}
	resp, err := client.Do(req)
	if err == nil {
		defer resp.Body.Close()
		_, err = io.Copy(io.Discard, resp.Body)
	}
	return idem.Inspect(resp, err), err
}

// summarizeReport returns r with only Key, Attempts, Outcome and Replayed set.
func summarizeReport(r idem.Report) idem.Report {
	return idem.Report{Key: r.Key, Attempts: r.Attempts, Outcome: r.Outcome, Replayed: r.Replayed}
}
