package main

import (
	"bufio"
	"context"
	"database/sql/driver"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"modernc.org/sqlite"

	"github.com/idemhttp/idem/dedupe/pgtest"
	"github.com/idemhttp/idem/examples/internal/service"
)

const customerURL = "https://customer.example/webhooks"

func TestMain(m *testing.M) {
	// The outbox schedules calls by the database's clock. This makes SQLite's follow synctest's.
	sqlite.MustRegisterScalarFunction("unixepoch", 1, func(*sqlite.FunctionContext, []driver.Value) (driver.Value, error) {
		return float64(time.Now().UnixMicro()) / 1e6, nil
	})
	pgtest.Main(m)
}

type apiClient struct {
	t       *testing.T
	client  *http.Client
	baseURL string
}

func (c apiClient) sendRequest(method, path, token, body string) (status int, responseBody []byte) {
	req, err := http.NewRequestWithContext(c.t.Context(), method, c.baseURL+path, strings.NewReader(body))
	require.NoError(c.t, err)
	req.Header, req.Close = http.Header{"Authorization": {"Bearer " + token}, "Idempotency-Key": {"1"}}, true
	resp, err := c.client.Do(req)
	require.NoError(c.t, err)
	defer resp.Body.Close()
	responseBody, err = io.ReadAll(resp.Body)
	require.NoError(c.t, err)
	return resp.StatusCode, responseBody
}

// registerEndpoint returns the reference library's verifier for the account's secret.
func (c apiClient) registerEndpoint(token, url string) *standardwebhooks.Webhook {
	status, body := c.sendRequest("PUT", "/endpoint", token, `{"url": "`+url+`"}`)
	require.Equal(c.t, http.StatusOK, status, "%s", body)
	var registered endpoint
	require.NoError(c.t, json.Unmarshal(body, &registered))
	verifier, err := standardwebhooks.NewWebhook(registered.Secret)
	require.NoError(c.t, err)
	return verifier
}

func (c apiClient) createPayment(token string, amount int) (created payment) {
	status, body := c.sendRequest("POST", "/payments", token, `{"amount": `+strconv.Itoa(amount)+`}`)
	require.Equal(c.t, http.StatusAccepted, status, "%s", body)
	require.NoError(c.t, json.Unmarshal(body, &created))
	return created
}

type receivedRequest struct {
	path       string
	header     http.Header
	body       []byte
	receivedAt time.Time
}

// A receiver records requests, and responds with each of statuses in order, repeating the last.
type receiver struct {
	requests chan receivedRequest
	statuses []int
}

func newReceiver(statuses ...int) *receiver {
	return &receiver{requests: make(chan receivedRequest, 100), statuses: statuses}
}

func (rc *receiver) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body) // a truncated body fails signature verification
	w.Header().Set("Location", "/redirected")
	w.WriteHeader(rc.statuses[0])
	if len(rc.statuses) > 1 {
		rc.statuses = rc.statuses[1:]
	}
	rc.requests <- receivedRequest{r.URL.Path, r.Header, body, time.Now()}
}

func (rc *receiver) waitForRequest(t *testing.T, timeout time.Duration) receivedRequest {
	t.Helper()
	select {
	case request := <-rc.requests:
		return request
	case <-time.After(timeout):
		require.FailNow(t, "no request within "+timeout.String())
		return receivedRequest{}
	}
}

// An inMemoryService runs on httptest's in-memory network, for use in a synctest bubble.
type inMemoryService struct {
	apiClient
	api                                 *api
	providerTransport, webhookTransport http.RoundTripper
}

func newInMemoryService(t *testing.T, directory string, customer http.Handler) *inMemoryService {
	store, err := service.OpenStore(t.Context(), filepath.Join(directory, "webhooks.db"), "webhooks", schema)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, store.Close()) })
	a := newAPI(store, embeddedProviderURL)
	client := apiClient{t, httptest.NewTestServer(t, a.newHandler()).Client(), "http://service.example"}
	return &inMemoryService{client, a, newEmbeddedProvider(store), httptest.NewTestServer(t, customer).Client().Transport}
}

// startRelays runs the relays until stop is called or the test ends.
func (s *inMemoryService) startRelays() (stop func()) {
	ctx, cancel := context.WithCancel(s.t.Context())
	done := make(chan struct{})
	go func() {
		defer close(done)
		assert.NoError(s.t, s.api.runRelays(ctx, s.providerTransport, s.webhookTransport))
	}()
	stop = func() {
		cancel()
		<-done
	}
	s.t.Cleanup(stop)
	return stop
}

func (s *inMemoryService) requireBacklog(expectedPendingCount, expectedDeadLetterCount int64) {
	s.t.Helper()
	time.Sleep(2 * time.Second) // longer than the relay's poll interval
	backlog, err := s.api.store.Backlog(s.t.Context())
	require.NoError(s.t, err)
	require.Equal(s.t, expectedPendingCount, backlog.Calls, "pending calls")
	require.Equal(s.t, expectedDeadLetterCount, backlog.Undelivered, "dead letters")
}

// startService calls run until the test ends.
func startService(t *testing.T, c config) apiClient {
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
	return apiClient{t, http.DefaultClient, strings.TrimSpace(strings.TrimPrefix(line, "listening on "))}
}

func TestWebhookIsSignedWithItsCustomersSecret(t *testing.T) {
	for name, createDatabase := range map[string]func(*testing.T) string{
		"sqlite":   func(t *testing.T) string { return filepath.Join(t.TempDir(), "webhooks.db") },
		"postgres": func(t *testing.T) string { return pgtest.URL(t) },
	} {
		t.Run(name, func(t *testing.T) {
			customer := newReceiver(http.StatusNoContent)
			server := httptest.NewServer(customer)
			defer server.Close()
			c := config{addr: "127.0.0.1:0", db: createDatabase(t)}
			require.NoError(t, c.allowedNetworks.addCIDR("127.0.0.1/32"))
			client := startService(t, c)
			// Both accounts use one URL, so the URL cannot select the secret.
			verifiers := map[string]*standardwebhooks.Webhook{
				"alice": client.registerEndpoint("alice", server.URL),
				"bob":   client.registerEndpoint("bob", server.URL),
			}

			for _, tc := range []struct {
				token, otherToken, expectedState string
				amount                           int
			}{{"alice", "bob", "succeeded", 42}, {"bob", "alice", "failed", cardLimit + 1}} {
				created := client.createPayment(tc.token, tc.amount)
				request := customer.waitForRequest(t, 30*time.Second)

				require.NoError(t, verifiers[tc.token].Verify(request.body, request.header))
				require.Error(t, verifiers[tc.otherToken].Verify(request.body, request.header))
				assert.NotContains(t, request.header, accountHeader)
				var received event
				require.NoError(t, json.Unmarshal(request.body, &received))
				assert.Equal(t, "payment."+tc.expectedState, received.Type)
				assert.Equal(t, payment{ID: created.ID, Amount: int64(tc.amount), State: tc.expectedState}, received.Data)
			}
		})
	}
}

func TestEveryNon2xxIsRetriedWithCurrentTimestamp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		statuses := []int{404, 307, 401, 410, 501, 200}
		customer := newReceiver(statuses...)
		s := newInMemoryService(t, t.TempDir(), customer)
		s.startRelays()
		verifier := s.registerEndpoint("alice", customerURL)
		s.createPayment("alice", 42)

		webhookIDs := map[string]bool{}
		for range statuses {
			request := customer.waitForRequest(t, 10*time.Minute)
			require.NoError(t, verifier.Verify(request.body, request.header))
			assert.Equal(t, strconv.FormatInt(request.receivedAt.Unix(), 10), request.header.Get("Webhook-Timestamp"))
			assert.Equal(t, "/webhooks", request.path)
			webhookIDs[request.header.Get("Webhook-Id")] = true
		}

		assert.Len(t, webhookIDs, 1)
		s.requireBacklog(0, 0)
	})
}

func TestWebhookIsRetriedForThreeDays(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		directory, customer := t.TempDir(), newReceiver(http.StatusNotFound)
		s := newInMemoryService(t, directory, customer)
		verifier := s.registerEndpoint("alice", customerURL)
		s.createPayment("alice", 42)
		stopRelays := s.startRelays()
		deadline := customer.waitForRequest(t, time.Minute).receivedAt.Add(72 * time.Hour)
		s.requireBacklog(1, 0)

		// Stopping the service avoids three days of polling.
		stopRelays()
		require.NoError(t, s.api.store.Close())
		time.Sleep(time.Until(deadline) - time.Minute)
		s = newInMemoryService(t, directory, customer)
		s.startRelays()

		request := customer.waitForRequest(t, time.Minute)
		require.NoError(t, verifier.Verify(request.body, request.header))
		s.requireBacklog(1, 0)
		time.Sleep(time.Until(deadline) + time.Minute)
		s.requireBacklog(0, 1)
	})
}

func TestProviderRejectionIsNeitherRetriedNorSigned(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		customer, provider := newReceiver(http.StatusOK), newReceiver(http.StatusBadRequest)
		s := newInMemoryService(t, t.TempDir(), customer)
		s.providerTransport = httptest.NewTestServer(t, provider).Client().Transport
		s.startRelays()
		s.registerEndpoint("alice", customerURL)

		s.createPayment("alice", 42)

		assert.NotContains(t, provider.waitForRequest(t, time.Minute).header, "Webhook-Signature")
		assert.Contains(t, string(customer.waitForRequest(t, time.Minute).body), `"payment.failed"`)
		assert.Empty(t, provider.requests)
		s.requireBacklog(0, 0)
	})
}

func TestChangingURLKeepsSecret(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		customer := newReceiver(http.StatusOK)
		s := newInMemoryService(t, t.TempDir(), customer)
		s.startRelays()
		verifier := s.registerEndpoint("alice", customerURL)

		s.registerEndpoint("alice", " HTTPS://Customer.example/v2 ")
		s.createPayment("alice", 42)

		request := customer.waitForRequest(t, time.Minute)
		assert.Equal(t, "/v2", request.path)
		assert.NoError(t, verifier.Verify(request.body, request.header))
	})
}

func TestInvalidURLRegistersNoEndpoint(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		customer := newReceiver(http.StatusOK)
		s := newInMemoryService(t, t.TempDir(), customer)
		s.startRelays()

		for _, url := range []string{
			"", "customer.example", "ftp://customer.example", "https://", "https://%ff.example", `\`,
			"https://" + strings.Repeat("a", 256), customerURL + strings.Repeat("a", maxEndpointRequestBytes),
		} {
			status, _ := s.sendRequest("PUT", "/endpoint", "alice", `{"url": "`+url+`"}`)
			assert.Equal(t, http.StatusBadRequest, status, url)
		}

		s.createPayment("alice", 42)
		s.requireBacklog(0, 0)
		assert.Empty(t, customer.requests)
	})
}
