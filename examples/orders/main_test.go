package main

import (
	"bufio"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe/mysqltest"
	"github.com/idemhttp/idem/dedupe/pgtest"
)

func TestMain(m *testing.M) {
	defer mysqltest.Stop()
	pgtest.Main(m)
}

// startShop runs a shop until the test ends, and returns the URL of its orders endpoint.
func startShop(t *testing.T, db, provider string) string {
	out, in := io.Pipe()
	done := make(chan error, 1)
	go func() {
		err := run(t.Context(), config{addr: "127.0.0.1:0", db: db, provider: provider}, in)
		in.CloseWithError(err)
		done <- err
	}()
	t.Cleanup(func() { assert.NoError(t, <-done) })
	line, err := bufio.NewReader(out).ReadString('\n')
	require.NoError(t, err)
	return strings.TrimSpace(strings.TrimPrefix(line, "listening on ")) + "/orders"
}

func sendRequest[T order | []order](t *testing.T, method, url, token, key, body string) (status int, decoded T) {
	req := httptest.NewRequestWithContext(t.Context(), method, url, strings.NewReader(body))
	req.RequestURI, req.Close = "", true
	req.Header = http.Header{"Authorization": {"Bearer " + token}, "Idempotency-Key": {key}}
	resp, err := http.DefaultClient.Do(req)
	if assert.NoError(t, err) {
		defer resp.Body.Close()
		status = resp.StatusCode
		assert.NoError(t, json.NewDecoder(resp.Body).Decode(&decoded))
	}
	return status, decoded
}

var databases = map[string]func(*testing.T) string{
	"sqlite":   func(t *testing.T) string { return filepath.Join(t.TempDir(), "orders.db") },
	"postgres": func(t *testing.T) string { return pgtest.URL(t) },
	"mysql":    func(t *testing.T) string { return mysqltest.URL(t) },
}

func TestOrdersArePaidOrDeclinedOnce(t *testing.T) {
	for name, db := range databases {
		t.Run(name, func(t *testing.T) {
			url := startShop(t, db(t), "")
			status, paid := sendRequest[order](t, "POST", url, "alice", "1", `{"amount": 42}`)
			assert.Equal(t, http.StatusCreated, status)
			assert.Equal(t, "paid", paid.State)
			assert.NotEmpty(t, paid.Charge)
			_, replayed := sendRequest[order](t, "POST", url, "alice", "1", `{"amount": 42}`)
			assert.Equal(t, paid, replayed)

			status, declined := sendRequest[order](t, "POST", url, "alice", "2", `{"amount": 10001}`)
			assert.Equal(t, http.StatusPaymentRequired, status)
			assert.Equal(t, order{ID: declined.ID, Amount: 10001, State: "declined"}, declined)
			status, _ = sendRequest[order](t, "POST", url, "alice", "3", `{"amount": 0}`)
			assert.Equal(t, http.StatusBadRequest, status)

			_, orders := sendRequest[[]order](t, "GET", url, "alice", "", "")
			assert.Equal(t, []order{paid, declined}, orders)
			_, orders = sendRequest[[]order](t, "GET", url, "bob", "", "")
			assert.Equal(t, []order{}, orders)
		})
	}
}

func TestOrderIsPendingUntilProviderResponds(t *testing.T) {
	var url string
	ready := make(chan struct{})
	provider := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		<-ready
		var charge chargeRequest
		assert.NoError(t, json.NewDecoder(r.Body).Decode(&charge))
		assert.Equal(t, "/v1/charges", r.URL.Path)
		assert.NotEmpty(t, r.Header.Get("Idempotency-Key"))
		_, orders := sendRequest[[]order](t, "GET", url, "alice", "", "")
		assert.Equal(t, []order{{ID: charge.Order, Amount: charge.Amount, State: "pending"}}, orders)
		w.WriteHeader(http.StatusCreated)
		_, _ = io.WriteString(w, `{"id": "ch_1"}`)
	}))
	defer provider.Close()
	url = startShop(t, filepath.Join(t.TempDir(), "orders.db"), " "+provider.URL+"/v1/ ")
	close(ready)

	_, paid := sendRequest[order](t, "POST", url, "alice", "1", `{"amount": 7}`)
	assert.Equal(t, order{ID: paid.ID, Amount: 7, State: "paid", Charge: "ch_1"}, paid)
}

func TestPermanentRejectionFailsTheOrder(t *testing.T) {
	for name, db := range databases {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			statuses := []int{400, 403, 404, 422, 501, 401, 400} // the last two are for one order
			var requestCount atomic.Int64
			provider := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				w.WriteHeader(statuses[min(int(requestCount.Add(1)), len(statuses))-1])
			}))
			defer provider.Close()
			url := startShop(t, db(t), provider.URL)
			for _, key := range []string{"1", "2", "3", "4", "5", "6"} {
				status, failed := sendRequest[order](t, "POST", url, "alice", key, `{"amount": 7}`)
				require.Equal(t, http.StatusFailedDependency, status)
				assert.Equal(t, order{ID: failed.ID, Amount: 7, State: "failed"}, failed)
			}
			assert.EqualValues(t, len(statuses), requestCount.Load())
		})
	}
}

func TestProviderMustBeAURL(t *testing.T) {
	assert.ErrorContains(t, run(t.Context(), config{provider: "127.0.0.1:9"}, io.Discard), "-provider must be")
}

func TestOrderIDIsTheSameInADatabaseThatLostTheOrder(t *testing.T) {
	var ids []string
	for range 2 {
		_, paid := sendRequest[order](t, "POST", startShop(t, filepath.Join(t.TempDir(), "orders.db"), ""), "alice", "1", `{"amount": 7}`)
		require.Equal(t, "paid", paid.State)
		ids = append(ids, paid.ID)
	}
	assert.Equal(t, ids[0], ids[1])
}
