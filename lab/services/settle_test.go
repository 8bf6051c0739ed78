package services

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/dedupe"
)

// settleOutcome queries the API for the result of a write whose outcome is Unknown.
func settleOutcome(client *http.Client, api, key string, firstSent time.Time) (result dedupe.Result, err error) {
	resp, err := client.PostForm(api+"/settle", url.Values{"key": {key}, "first_sent": {firstSent.Format(time.RFC3339Nano)}})
	if err != nil {
		return result, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return result, fmt.Errorf("settle: %s", resp.Status) // still unknown: retry later
	}
	err = json.NewDecoder(resp.Body).Decode(&result)
	return result, err
}

func TestClientSettlesAnUnknownOutcome(t *testing.T) {
	store := newShopStore(t)
	mux := http.NewServeMux()
	mux.Handle("POST /settle", authenticate(store.SettleHandler(accountID)))
	mux.Handle("/", newSqlcHandler(store))

	// The gateway adds the client's credentials. It drops one order's response, and delays another
	// order's request.
	delayedRequests := make(chan *http.Request, 1)
	api := startServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r.Header.Set("Authorization", "Bearer alice")
		switch r.URL.Path {
		case "/pgx/lost-response":
			mux.ServeHTTP(httptest.NewRecorder(), r)
		case "/pgx/delayed":
			delayedRequests <- r.Clone(t.Context())
		default:
			mux.ServeHTTP(w, r)
			return
		}
		w.WriteHeader(http.StatusGatewayTimeout)
	}))

	client := idem.NewClient(idem.KeysHonoredBy(api.URL), idem.WithMaxAttempts(1))
	keys, start := make(map[dedupe.State]string), time.Now()
	for path, expected := range map[string]dedupe.State{"/pgx/lost-response": dedupe.Applied, "/pgx/delayed": dedupe.Void} {
		firstSent := time.Now()
		resp, err := client.Post(api.URL+path, "", http.NoBody)
		require.NoError(t, err)
		resp.Body.Close()
		report := idem.Inspect(resp, err)
		require.Equal(t, idem.Unknown, report.Outcome)

		result, err := settleOutcome(client, api.URL, report.Key, firstSent)
		require.NoError(t, err)
		assert.Equal(t, expected, result.State)
		keys[expected] = report.Key
	}

	lateResponse := httptest.NewRecorder()
	mux.ServeHTTP(lateResponse, <-delayedRequests)
	assert.Equal(t, http.StatusGone, lateResponse.Code)
	assert.Equal(t, "lost-response", listItems(t, store))

	// Once its key is purged, the write that was applied is not reported as void.
	_, err := store.DB().Exec(`UPDATE dedupe_keys SET expires_at = 0 WHERE expires_at IS NOT NULL`)
	require.NoError(t, err)
	_, err = store.Purge(t.Context())
	require.NoError(t, err)
	result, err := settleOutcome(client, api.URL, keys[dedupe.Applied], start)
	require.NoError(t, err)
	assert.Equal(t, dedupe.Unknown, result.State)
}
