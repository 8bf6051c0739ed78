package tus_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/tus"
)

// A handlerTransport serves requests in memory, so that tests can use a fake clock.
type handlerTransport http.HandlerFunc

func (h handlerTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	recorder := httptest.NewRecorder()
	h(recorder, req)
	if req.Body != nil {
		_, _ = io.Copy(io.Discard, req.Body)
		req.Body.Close()
	}
	resp := recorder.Result()
	resp.Request = req
	return resp, nil
}

func TestFailedUploadReportsItsCause(t *testing.T) {
	for name, test := range map[string]struct {
		location, offset, retryAfter, expectedError string
		patchStatus, expectedPatches                int
		minDuration                                 time.Duration
	}{
		"no progress":        {"/1", "0", "", "no progress beyond offset 0 in 10 attempts", 503, 10, 20 * time.Second},
		"discarded content":  {"/1", "0", "", "without storing it", 204, 10, 0},
		"Retry-After":        {"/1", "0", "60", "status 429", 429, 10, 10 * time.Minute},
		"long Retry-After":   {"/1", "0", "3600", "exceeds 5m0s", 429, 1, 0},
		"client error":       {"/1", "0", "", "status 413", 413, 1, 0},
		"completion failure": {"/1", "4", "", "status 500", 500, 1, 0},
		"invalid offset":     {"/1", "5", "", `Upload-Offset "5"`, 409, 1, 0},
		"missing Location":   {"", "0", "", "no valid Location", 204, 0, 0},
		"TLS downgrade":      {"http://127.0.0.1/1", "0", "", `scheme "http"`, 204, 0, 0},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				patchCount, start := 0, time.Now()
				client := idem.NewClient(idem.NoKeys(), idem.WithBase(handlerTransport(func(w http.ResponseWriter, r *http.Request) {
					w.Header().Set("Location", test.location)
					w.Header().Set("Upload-Offset", test.offset)
					if r.Method == http.MethodPatch {
						patchCount++
						w.Header().Set("Retry-After", test.retryAfter)
						w.WriteHeader(test.patchStatus)
					}
				})))
				_, err := tus.Upload(t.Context(), client, strings.NewReader("data"), 4, tus.Config{Endpoint: "https://127.0.0.1/"})
				require.ErrorContains(t, err, test.expectedError)
				require.Equal(t, test.expectedPatches, patchCount)
				require.GreaterOrEqual(t, time.Since(start), test.minDuration)
			})
		})
	}
}

func TestInvalidConfigSendsNothing(t *testing.T) {
	const endpoint = "https://127.0.0.1/"
	client := idem.NewClient(idem.NoKeys(), idem.WithBase(handlerTransport(func(http.ResponseWriter, *http.Request) {
		t.Error("unexpected request")
	})))
	for expectedError, config := range map[string]tus.Config{
		"not an absolute":      {Endpoint: "/files"},
		"contains credentials": {Endpoint: "https://user:secret@127.0.0.1/"},
		"StallTimeout":         {Endpoint: endpoint, StallTimeout: -1},
		"Metadata key":         {Endpoint: endpoint, Metadata: map[string]string{"a,b": ""}},
		"both URL and SHA256":  {Endpoint: endpoint, State: tus.State{URL: endpoint}},
	} {
		_, err := tus.Upload(t.Context(), client, strings.NewReader("data"), 4, config)
		require.ErrorContains(t, err, expectedError)
	}
}

func TestEmptyUploadIsRetriedOnlyAfterNoEffect(t *testing.T) {
	for status, expectedRequests := range map[int]int{http.StatusTooManyRequests: 2, http.StatusBadGateway: 1} {
		synctest.Test(t, func(t *testing.T) {
			requestCount := 0
			client := idem.NewClient(idem.KeysHonoredBy("*"), idem.WithBase(handlerTransport(func(w http.ResponseWriter, _ *http.Request) {
				w.Header().Set("Location", "/1")
				if requestCount++; requestCount == 1 {
					w.WriteHeader(status)
				}
			})))
			_, err := tus.Upload(t.Context(), client, strings.NewReader(""), 0, tus.Config{Endpoint: "https://127.0.0.1/"})
			require.Equal(t, expectedRequests, requestCount)
			require.Equal(t, expectedRequests == 2, err == nil, "error: %v", err)
		})
	}
}

func TestQueryOfHookIsNotSentAfterRedirectAtAnotherOrigin(t *testing.T) {
	var queries []string
	addToken := idem.WithBeforeAttempt(func(req *http.Request) error {
		req.URL.RawQuery += "&token=secret"
		return nil
	})
	client := idem.NewClient(idem.NoKeys(), addToken, idem.WithBase(handlerTransport(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPost {
			w.Header().Set("Location", "https://127.0.0.1:8443/1?signature=1")
			return
		}
		queries = append(queries, r.URL.RawQuery)
		w.Header().Set("Upload-Offset", "4")
		if r.URL.Path == "/1" {
			http.Redirect(w, r, "/2?signature=2", http.StatusTemporaryRedirect)
		}
	})))
	_, err := tus.Upload(t.Context(), client, strings.NewReader("data"), 4, tus.Config{Endpoint: "https://127.0.0.1/"})
	require.NoError(t, err)
	require.Equal(t, []string{"signature=1", "signature=2"}, queries)
}
