package recipes

import (
	"bufio"
	"errors"
	"io"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

// rejectMisleadingStatus turns a 4xx into a 502 if an earlier attempt may have applied the write. The
// proxy's client has not seen that attempt, and would conclude from the 4xx that nothing happened.
func rejectMisleadingStatus(resp *http.Response) error {
	report := idem.Inspect(resp, nil)
	if resp.StatusCode/100 == 4 && !report.Read && report.Attempts > 1 && report.Outcome == idem.Unknown {
		return errors.New("an earlier attempt may have applied the write")
	}
	return nil
}

func newReverseProxy(backend *url.URL, contract keys.Contract) *httputil.ReverseProxy {
	return &httputil.ReverseProxy{
		Rewrite:        func(r *httputil.ProxyRequest) { r.SetURL(backend) },
		Transport:      idem.NewTransport(contract, idem.WithMaxWait(5*time.Second)),
		ModifyResponse: rejectMisleadingStatus,
	}
}

// startReverseProxy returns the URL of a proxy in front of handler.
func startReverseProxy(t *testing.T, contract keys.Contract, handler http.Handler) string {
	backend, err := url.Parse(startServer(t, handler).URL)
	require.NoError(t, err)
	return startServer(t, newReverseProxy(backend, contract)).URL
}

func TestReverseProxyRetries(t *testing.T) {
	keyed, loseReply := idem.KeysHonoredBy("127.0.0.1"), idemtest.LoseReply()
	for name, test := range map[string]struct {
		contract        keys.Contract
		method, key     string
		bodySize        int
		faults          []idemtest.Fault
		expectedStatus  int
		expectedEffects int
	}{
		"keyed by the proxy":         {keyed, "POST", "", 10, []idemtest.Fault{loseReply}, 201, 1},
		"keyed by its client":        {keyed, "POST", "key-1", 10, []idemtest.Fault{loseReply}, 201, 1},
		"over the body limit":        {keyed, "POST", "", 2 << 20, []idemtest.Fault{loseReply}, 502, 1},
		"key outside the contract":   {idem.NoKeys(), "POST", "key-1", 10, []idemtest.Fault{loseReply}, 502, 1},
		"rejected":                   {keyed, "POST", "key-1", 10, []idemtest.Fault{idemtest.Status(400)}, 400, 0},
		"rejected after it applied":  {keyed, "POST", "", 10, []idemtest.Fault{loseReply, idemtest.Status(401)}, 502, 1},
		"read that fails, then 404s": {keyed, "GET", "", 0, []idemtest.Fault{idemtest.Status(503), idemtest.Status(404)}, 404, 0},
	} {
		t.Run(name, func(t *testing.T) {
			var sentKeys headerLog
			api := idemtest.NewAPI(nil)
			proxyURL := startReverseProxy(t, test.contract, sentKeys.record(keys.DefaultHeader, idemtest.Script(test.faults...).Handler(api)))
			req, err := http.NewRequestWithContext(t.Context(), test.method, proxyURL, strings.NewReader(strings.Repeat("x", test.bodySize)))
			require.NoError(t, err)
			if test.key != "" {
				req.Header.Set(keys.DefaultHeader, test.key)
			}

			resp, err := http.DefaultClient.Do(req)

			require.NoError(t, err)
			defer resp.Body.Close()
			assert.Equal(t, test.expectedStatus, resp.StatusCode)
			assert.Equal(t, test.expectedEffects, api.Effects())
			if test.key != "" {
				assert.Subset(t, []string{test.key}, sentKeys.snapshot())
			}
		})
	}
}

func TestReverseProxyResumesDownload(t *testing.T) {
	data := strings.Repeat("0123456789", 20_000)
	proxyURL := startReverseProxy(t, idem.NoKeys(), idemtest.Script(idemtest.CutBody(100_000)).Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("ETag", `"v1"`)
		http.ServeContent(w, r, "data.txt", time.Time{}, strings.NewReader(data))
	})))

	resp, err := http.Get(proxyURL)
	require.NoError(t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)

	require.NoError(t, err)
	assert.Equal(t, data, string(body))
}

func TestReverseProxyFlushesEventStream(t *testing.T) {
	proxyURL := startReverseProxy(t, idem.NoKeys(), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		_, _ = io.WriteString(w, "data: first\n\n")
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	}))

	resp, err := http.Get(proxyURL)
	require.NoError(t, err)
	defer resp.Body.Close()
	line, err := bufio.NewReader(resp.Body).ReadString('\n')

	require.NoError(t, err)
	assert.Equal(t, "data: first\n", line)
}

func TestReverseProxyRetriesWebSocketHandshake(t *testing.T) {
	proxyURL := startReverseProxy(t, idem.NoKeys(), idemtest.Script(idemtest.Status(503)).Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if conn, err := websocket.Accept(w, r, nil); err == nil {
			defer func() { _ = conn.CloseNow() }()
			kind, message, _ := conn.Read(t.Context())
			_ = conn.Write(t.Context(), kind, message)
		}
	})))

	conn, _, err := websocket.Dial(t.Context(), proxyURL, nil) //nolint:bodyclose // the connection owns the body
	require.NoError(t, err)
	defer func() { _ = conn.CloseNow() }()
	require.NoError(t, conn.Write(t.Context(), websocket.MessageText, []byte("ping")))
	_, message, err := conn.Read(t.Context())

	require.NoError(t, err)
	assert.Equal(t, "ping", string(message))
}
