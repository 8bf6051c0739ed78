package main

import (
	"bufio"
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe/mysqltest"
	"github.com/idemhttp/idem/dedupe/pgtest"
)

func TestMain(m *testing.M) {
	defer mysqltest.Stop()
	pgtest.Main(m)
}

func newTestConfig(db, webhook string) config {
	return config{addr: "127.0.0.1:0", db: db, webhook: webhook, webhookTimeout: time.Minute, webhookRetention: time.Hour}
}

// startLedger runs a ledger until the test ends, and returns the URL of its charges endpoint.
func startLedger(t *testing.T, c config) string {
	out, in := io.Pipe()
	done := make(chan error, 1)
	go func() {
		err := run(t.Context(), c, in)
		in.CloseWithError(err)
		done <- err
	}()
	t.Cleanup(func() { assert.NoError(t, <-done) })
	line, err := bufio.NewReader(out).ReadString('\n')
	require.NoError(t, err)
	return strings.TrimSpace(strings.TrimPrefix(line, "listening on ")) + "/charges"
}

func sendRequest(t *testing.T, method, url, authorization, key, body string) (status int, responseBody string) {
	req, err := http.NewRequestWithContext(t.Context(), method, url, strings.NewReader(body))
	require.NoError(t, err)
	req.Header.Set("Authorization", authorization)
	req.Header.Set("Idempotency-Key", key)
	resp, err := http.DefaultClient.Do(req)
	require.NoError(t, err)
	defer resp.Body.Close()
	content, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	return resp.StatusCode, string(content)
}

func TestChargesAreAppliedOnce(t *testing.T) {
	for name, newDB := range map[string]func(testing.TB) string{
		"sqlite":   func(tb testing.TB) string { return filepath.Join(tb.TempDir(), "my ledger #1.db") },
		"postgres": func(tb testing.TB) string { return strings.Replace(pgtest.URL(tb), "postgres:", "PostgreSQL:", 1) },
		"mysql":    func(tb testing.TB) string { return strings.Replace(mysqltest.URL(tb), "mysql:", " MySQL:", 1) },
	} {
		t.Run(name, func(t *testing.T) {
			receipts := make(chan string, 10)
			webhook := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				body, _ := io.ReadAll(r.Body)
				receipts <- string(body)
			}))
			t.Cleanup(webhook.Close)
			c := newTestConfig(newDB(t), webhook.URL)
			firstURL, secondURL := startLedger(t, c), startLedger(t, c)

			status, firstCharge := sendRequest(t, "POST", firstURL, "Bearer alice", "k", `{"amount": 42}`)
			assert.Equal(t, http.StatusCreated, status)
			assert.Regexp(t, `^{"id":"ch_\w+","amount":42}`, firstCharge)
			_, replayedCharge := sendRequest(t, "POST", secondURL, "bearer  alice", "k", `{"amount": 42}`)
			assert.Equal(t, firstCharge, replayedCharge)
			select {
			case receipt := <-receipts:
				assert.JSONEq(t, firstCharge, receipt)
			case <-time.After(20 * time.Second):
				t.Error("no receipt arrived")
			}

			_, listBody := sendRequest(t, "GET", firstURL, "Bearer bob", "", "")
			assert.JSONEq(t, `[]`, listBody)
			_, otherAccountCharge := sendRequest(t, "POST", firstURL, "Bearer bob", "k", `{"amount": 42}`)
			assert.NotEqual(t, firstCharge, otherAccountCharge)
			_, secondCharge := sendRequest(t, "POST", firstURL, "Bearer alice", "k2", `{"amount": 7}`)
			_, listBody = sendRequest(t, "GET", secondURL, "Bearer alice", "", "")
			assert.JSONEq(t, "["+firstCharge+","+secondCharge+"]", listBody)
		})
	}
}

func TestInvalidRequestsAreRejected(t *testing.T) {
	url := startLedger(t, newTestConfig(filepath.Join(t.TempDir(), "a.db"), ""))
	for _, authorization := range []string{"", "Bearer", "Basic YTpi"} {
		status, _ := sendRequest(t, "POST", url, authorization, "k", `{"amount": 1}`)
		assert.Equal(t, http.StatusUnauthorized, status)
	}
	for _, body := range []string{``, `{}`, `{"amount": -1}`, `{"amount": 1.5}`, `{"amount": "1"}`, `{"amount": 1} x`} {
		status, _ := sendRequest(t, "POST", url, "Bearer alice", "k", body)
		assert.Equal(t, http.StatusBadRequest, status, body)
	}
	_, listBody := sendRequest(t, "GET", url, "Bearer alice", "", "")
	assert.JSONEq(t, `[]`, listBody)
}

func TestInvalidFlagsAreRejected(t *testing.T) {
	db := filepath.Join(t.TempDir(), "a.db")
	require.ErrorContains(t, run(context.Background(), newTestConfig(db, "127.0.0.1/hook"), io.Discard), "-webhook")
	require.ErrorContains(t, run(context.Background(), newTestConfig("oracle://127.0.0.1/a", ""), io.Discard), "postgres://")
}
