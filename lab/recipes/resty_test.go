package recipes

import (
	"net/http"
	"net/url"
	"testing"

	"github.com/go-resty/resty/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

func newRestyClient(baseURL string, proxyURL *url.URL) *resty.Client {
	useProxy := idem.WithTransportConfig(func(t *http.Transport) { t.Proxy = http.ProxyURL(proxyURL) })
	return resty.NewWithClient(idem.NewClient(idem.KeysHonoredBy(baseURL), useProxy)).SetBaseURL(baseURL)
}

func TestRestyRetriesThroughProxy(t *testing.T) {
	directRequests, api := idemtest.Script(), idemtest.NewAPI(nil)
	origin := startServer(t, directRequests.Handler(api))
	proxyURL, err := url.Parse(startServer(t, idemtest.Script(idemtest.LoseReply()).Handler(api)).URL)
	require.NoError(t, err)

	resp, err := newRestyClient(origin.URL, proxyURL).R().SetContext(t.Context()).SetBody(map[string]int{"amount": 42}).Post("/charges")

	require.NoError(t, err)
	assert.JSONEq(t, `{"id": 1}`, resp.String())
	report := idem.Inspect(resp.RawResponse, err)
	assert.Equal(t, idem.Applied, report.Outcome)
	assert.Equal(t, 2, report.Attempts)
	assert.Equal(t, 1, api.Effects())
	assert.Zero(t, directRequests.Requests())
}

// This is the reason that newRestyClient gives the proxy to idem.
func TestRestySetProxyIsIgnored(t *testing.T) {
	proxiedRequests, api := idemtest.Script(), idemtest.NewAPI(nil)
	origin, proxy := startServer(t, api), startServer(t, proxiedRequests.Handler(api))

	_, err := resty.NewWithClient(idem.NewClient(idem.NoKeys())).SetProxy(proxy.URL).R().Post(origin.URL)

	require.NoError(t, err)
	assert.Equal(t, 1, api.Effects())
	assert.Zero(t, proxiedRequests.Requests())
}
