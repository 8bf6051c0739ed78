package e2e_test

import (
	"context"
	"crypto/tls"
	"io"
	"net/http"
	"net/url"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
)

func TestTransportConfigKeepsConnectionPool(t *testing.T) {
	const concurrency = 30
	var arrivals sync.WaitGroup
	server := startServer(t, http1, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		arrivals.Done()
		arrivals.Wait() // each request of a round occupies its own connection
		_, _ = io.WriteString(w, "ok")
	}))
	client := idem.NewClient(keyed, idem.WithTransportConfig(func(base *http.Transport) { base.DialContext = server.base.DialContext }))

	for range 4 {
		arrivals.Add(concurrency)
		var calls sync.WaitGroup
		for range concurrency {
			calls.Go(func() { assert.Equal(t, "ok", doGet(t.Context(), client, server.URL).body) })
		}
		calls.Wait()
	}
	// net/http's default pool would need 114. On a slow machine, net/http may also discard a few.
	dialCount := server.dialCount.Load()
	assert.Less(t, dialCount, int64(2*concurrency))

	client.CloseIdleConnections()
	arrivals.Add(1)
	doGet(t.Context(), client, server.URL).requireStatus(t, 200, idem.Applied)
	assert.Equal(t, dialCount+1, server.dialCount.Load())
}

func TestTransportConfigSetsTLSAndKeepsHTTP2(t *testing.T) {
	server := startServer(t, http2, injectFaults(dropResponse))
	trustServer := idem.WithTransportConfig(func(base *http.Transport) {
		base.TLSClientConfig = &tls.Config{RootCAs: server.base.TLSClientConfig.RootCAs}
	})

	doPost(t.Context(), idem.NewClient(keyed, shortBackoff, trustServer), server.URL).requireStatus(t, 200, idem.Applied)

	server.requireSameKey(t, 2)
	assert.Equal(t, 2, server.requests[0].ProtoMajor)
	doPost(t.Context(), idem.NewClient(keyed), server.URL).requireError(t, idem.NotApplied) // other clients are unaffected
}

func TestTransportConfigIsNotBypassedByDefaultTransport(t *testing.T) {
	proxy, server := startServer(t, http1, echoHandler), startServer(t, http1, echoHandler)
	proxyURL, err := url.Parse(proxy.URL)
	require.NoError(t, err)
	useProxy := idem.WithTransportConfig(func(base *http.Transport) { base.Proxy = http.ProxyURL(proxyURL) })
	earlierClient := idem.NewClient(keyed, useProxy)
	setDefaultTransport(t, wrapWithClone(server.base))

	for _, client := range []*http.Client{earlierClient, idem.NewClient(keyed, useProxy)} {
		doPost(t.Context(), client, server.URL).requireStatus(t, 200, idem.Applied)
	}

	assert.Equal(t, 2, proxy.requestCount())
	assert.Zero(t, server.requestCount())
}

func TestTransportConfigsRunOnceInOrderOnCopyOfDefaultTransport(t *testing.T) {
	replacement := &http.Transport{MaxConnsPerHost: 1}
	setDefaultTransport(t, replacement)
	var limits []int
	doubleLimit := idem.WithTransportConfig(func(base *http.Transport) {
		base.MaxConnsPerHost *= 2
		limits = append(limits, base.MaxConnsPerHost)
	})

	client := idem.NewClient(keyed, doubleLimit, doubleLimit)
	doGet(t.Context(), client, startServer(t, http1, echoHandler).URL).requireStatus(t, 200, idem.Applied)

	assert.Equal(t, []int{2, 4}, limits)
	assert.Equal(t, 1, replacement.MaxConnsPerHost)
}

func TestInvalidTransportConfigFailsUnsent(t *testing.T) {
	server := startServer(t, http1, echoHandler)
	valid := idem.WithTransportConfig(func(*http.Transport) {})
	for expected, test := range map[string]struct {
		ctx    context.Context
		client *http.Client
	}{
		"WithTransportConfig: got nil":         {t.Context(), idem.NewClient(keyed, idem.WithTransportConfig(nil))},
		"WithUploadProgress: got nil":          {t.Context(), idem.NewClient(keyed, idem.WithUploadProgress(nil))},
		"WithTransportConfig: is for a client": {idem.NewContext(t.Context(), valid), idem.NewClient(keyed)},
		"which WithBase replaces":              {t.Context(), server.newClient(keyed, valid)},
	} {
		result := doPost(test.ctx, test.client, server.URL)
		result.requireError(t, idem.NotApplied)
		require.ErrorContains(t, result.err, expected)
	}
	assert.Zero(t, server.requestCount())
}
