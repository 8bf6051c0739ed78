package e2e_test

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
)

// A callResult holds the Report of a call and its response, with the body read to EOF or an error.
type callResult struct {
	idem.Report
	status  int
	body    string
	err     error
	readErr error
	elapsed time.Duration
}

func doRequest(client *http.Client, req *http.Request) callResult {
	start := time.Now()
	resp, err := client.Do(req)
	result := callResult{err: err}
	if err == nil {
		body, readErr := io.ReadAll(resp.Body)
		resp.Body.Close()
		result.status, result.body, result.readErr = resp.StatusCode, string(body), readErr
	}
	result.Report, result.elapsed = idem.Inspect(resp, err), time.Since(start)
	return result
}

func newRequest(ctx context.Context, method, url string, body io.Reader, header ...string) *http.Request {
	req, err := http.NewRequestWithContext(ctx, method, url, body)
	if err != nil {
		panic(err)
	}
	for pair := range slices.Chunk(header, 2) {
		req.Header.Add(pair[0], pair[1])
	}
	return req
}

func doPost(ctx context.Context, client *http.Client, url string, header ...string) callResult {
	return doRequest(client, newRequest(ctx, http.MethodPost, url, strings.NewReader("payload"), header...))
}

func doGet(ctx context.Context, client *http.Client, url string, header ...string) callResult {
	return doRequest(client, newRequest(ctx, http.MethodGet, url, nil, header...))
}

func (r callResult) requireStatus(t *testing.T, status int, outcome idem.Outcome) {
	t.Helper()
	require.NoError(t, r.err)
	require.Equal(t, status, r.status)
	require.Equal(t, outcome.String(), r.Outcome.String())
}

func (r callResult) requireError(t *testing.T, outcome idem.Outcome) {
	t.Helper()
	require.Error(t, r.err)
	require.Equal(t, outcome.String(), r.Outcome.String(), "%v", r.err)
}

// requireBody requires the response body to equal expected. It does not print the bodies, which may be large.
func (r callResult) requireBody(t *testing.T, expected []byte) {
	t.Helper()
	require.NoError(t, r.err)
	require.NoError(t, r.readErr)
	require.Len(t, []byte(r.body), len(expected), "length")
	if r.body != string(expected) {
		t.Fatal("the response body differs from the expected bytes")
	}
}

// summarizeReport returns r with only Key, Attempts, Outcome and Replayed set.
func summarizeReport(r idem.Report) idem.Report {
	return idem.Report{Key: r.Key, Attempts: r.Attempts, Outcome: r.Outcome, Replayed: r.Replayed}
}

// requireTruncatedBody requires the response body to be a proper prefix of expected, followed by a read error.
func (r callResult) requireTruncatedBody(t *testing.T, expected []byte) {
	t.Helper()
	require.NoError(t, r.err)
	require.Error(t, r.readErr)
	require.Less(t, len(r.body), len(expected))
	require.True(t, bytes.HasPrefix(expected, []byte(r.body)), "the response body is not a prefix of the expected bytes")
}
