package e2e_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"
	"time"
	"uuid"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

func TestKeyIsStableAcrossFaults(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		server := startServer(t, proto, injectFaults(dropResponse, stallForever, idemtest.Status(500)))
		req := newRequest(t.Context(), "POST", server.URL, strings.NewReader("payload"))
		result := doRequest(server.newClient(keyed, idem.WithAttemptTimeout(500*time.Millisecond)), req)

		result.requireStatus(t, 200, idem.Applied)
		assert.Equal(t, "payload", result.body)
		assert.Equal(t, idem.Report{Key: server.requireSameKey(t, 4), Attempts: 4, Outcome: idem.Applied}, summarizeReport(result.Report))
		assert.EqualValues(t, 4, uuid.MustParse(result.Key)[6]>>4, "UUID version")
		assert.Empty(t, req.Header, "the caller's request")
		assert.NotEqual(t, result.Key, doPost(t.Context(), server.newClient(keyed), server.URL).Key)
	})
}

func TestRetryByStatusCode(t *testing.T) {
	table := []struct {
		statuses       []int
		keyed, unkeyed bool // whether the status is retried under each contract
		outcome        idem.Outcome
	}{
		{[]int{421, 425, 429}, true, true, idem.NotApplied},
		{[]int{408, 499, 500, 502, 503, 504, 599}, true, false, idem.Unknown},
		{[]int{400, 401, 403, 404, 409, 412, 422, 501, 505, 511}, false, false, idem.NotApplied},
	}
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		for _, row := range table {
			for _, status := range row.statuses {
				for contract, isRetried := range map[*keys.Contract]bool{&keyed: row.keyed, &unkeyed: row.unkeyed} {
					server := startServer(t, proto, injectFaults(idemtest.Status(status)))
					result := doPost(t.Context(), server.newClient(*contract), server.URL)
					if isRetried {
						result.requireStatus(t, 200, idem.Applied)
					} else {
						result.requireStatus(t, status, row.outcome)
					}
					assert.Equal(t, result.Attempts, server.requestCount(), status)
				}
			}
		}
	})
}

func TestUnkeyedWriteIsNotRetried(t *testing.T) {
	faults := map[string]idemtest.Fault{
		"drop": dropResponse, "timeout": stallForever, "504": idemtest.Status(504), "503 with Retry-After": newRetryAfterFault(503, "0"),
		"409 with Retry-After": newRetryAfterFault(409, "0"), "X-Should-Retry": serviceUnavailable.WithHeader("X-Should-Retry", "true"),
	}
	alwaysRetry := idem.WithRetryRule(func(idem.Attempt) (idem.Decision, error) { return idem.Retry, nil })
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		for name, fault := range faults {
			server := startServer(t, proto, injectFaults(fault))
			result := doPost(t.Context(), server.newClient(idem.KeysHonoredBy("other.test"), alwaysRetry, idem.WithAttemptTimeout(500*time.Millisecond)), server.URL)
			assert.Equal(t, idem.Report{Attempts: 1}, summarizeReport(result.Report), name)
			assert.Equal(t, []string{""}, server.headerValues(keyHeader), name)
		}
		server := startServer(t, proto, echoHandler)
		doPost(t.Context(), server.newClient(unkeyed, alwaysRetry), server.URL).requireStatus(t, 200, idem.Unknown)
		assert.Equal(t, 1, server.requestCount())
	})
}

func TestIdempotentMethodsAreRetriedWithoutKey(t *testing.T) {
	for method, repeatable := range map[string]bool{
		"GET": true, "HEAD": true, "OPTIONS": true, "TRACE": true, "QUERY": true, "PUT": true, "DELETE": true,
		"POST": false, "PATCH": false, "MERGE": false,
	} {
		server := startServer(t, http1, injectFaults(dropResponse, passThrough, dropResponse))
		result := doRequest(server.newClient(unkeyed), newRequest(t.Context(), method, server.URL, nil))
		assert.Equal(t, repeatable, result.err == nil, method)
	}
	server := startServer(t, http1, injectFaults(dropResponse))
	doPost(idem.NewContext(t.Context(), idem.WithSafeToRepeat()), server.newClient(unkeyed), server.URL).requireStatus(t, 200, idem.Applied)
}

func TestOnlyWritesGetAKey(t *testing.T) {
	for method, expected := range map[string]bool{"GET": false, "QUERY": false, "PUT": true, "DELETE": true, "PATCH": true, "MERGE": true} {
		server := startServer(t, http1, echoHandler)
		doRequest(server.newClient(keyed), newRequest(t.Context(), method, server.URL, nil))
		assert.Equal(t, expected, server.headerValues(keyHeader)[0] != "", method)
	}
}

func TestRefusedDial(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		server := startServer(t, proto, echoHandler)
		server.dialsToRefuse.Store(1)
		result := doPost(t.Context(), server.newClient(unkeyed), server.URL)
		result.requireStatus(t, 200, idem.Applied)
		assert.Equal(t, "payload", result.body)
		assert.Equal(t, 1, server.requestCount())

		server = startServer(t, proto, echoHandler)
		server.dialsToRefuse.Store(100)
		result = doPost(t.Context(), server.newClient(keyed), server.URL)
		result.requireError(t, idem.NotApplied)
		require.ErrorIs(t, result.err, syscall.ECONNREFUSED)
		assert.Equal(t, 10, result.Attempts)
		assert.False(t, os.IsTimeout(result.err))
	})
}

func TestIndeterminateOutcomePersistsAcrossAttempts(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		var server *testServer
		server = startServer(t, proto, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			server.dialsToRefuse.Store(100)
			injectAlways(dropResponse).ServeHTTP(w, r)
		}))
		server.base.DisableKeepAlives = true
		result := doPost(t.Context(), server.newClient(keyed), server.URL)
		result.requireError(t, idem.Unknown)
		require.ErrorIs(t, result.err, syscall.ECONNREFUSED)
		assert.Equal(t, server.requireSameKey(t, 1), result.Key)
		assert.Equal(t, result.Report, idem.Inspect(nil, fmt.Errorf("charging: %w", result.err)))
	})
}

func TestOutcomeAfterLostResponse(t *testing.T) {
	declineContract := keys.Custom(keys.API{Hosts: []string{"*"}, Declines: []int{402}})
	newReplayedFault := func(status int) idemtest.Fault {
		return idemtest.Status(status).WithHeader("Idempotent-Replayed", "true")
	}
	for name, tc := range map[string]struct {
		contract keys.Contract
		method   string
		next     idemtest.Fault
		status   int
		outcome  idem.Outcome
	}{
		"rejection":                 {keyed, "POST", idemtest.Status(400), 400, idem.Unknown},
		"replayed 4xx":              {keyed, "POST", newReplayedFault(400), 400, idem.NotApplied},
		"replayed 5xx":              {keyed, "POST", newReplayedFault(500), 500, idem.Unknown},
		"decline":                   {declineContract, "POST", idemtest.Status(402), 402, idem.NotApplied},
		"plain 402":                 {keyed, "POST", idemtest.Status(402), 402, idem.Unknown},
		"not found":                 {unkeyed, "DELETE", idemtest.Status(404), 404, idem.Unknown},
		"gone":                      {keyed, "DELETE", idemtest.Status(410), 410, idem.Unknown},
		"conflict":                  {unkeyed, "PUT", idemtest.Status(409), 409, idem.Unknown},
		"precondition":              {unkeyed, "PUT", idemtest.Status(412), 412, idem.Unknown},
		"Stripe-Should-Retry false": {keyed, "POST", serviceUnavailable.WithHeader("Stripe-Should-Retry", "false"), 503, idem.Unknown},
	} {
		t.Run(name, func(t *testing.T) {
			forEachProtocol(t, func(t *testing.T, proto protocol) {
				server := startServer(t, proto, injectFaults(dropResponse, tc.next))
				result := doRequest(server.newClient(tc.contract), newRequest(t.Context(), tc.method, server.URL, nil))
				result.requireStatus(t, tc.status, tc.outcome)
				assert.Equal(t, strings.HasPrefix(name, "replayed"), result.Replayed)
			})
		})
	}
}

func TestConflictWhileTheFirstAttemptRuns(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		server := startServer(t, proto, injectFaults(stallForever, idemtest.Status(409), idemtest.Status(201)))
		doPost(t.Context(), server.newClient(keyed, idem.WithAttemptTimeout(500*time.Millisecond)), server.URL).requireStatus(t, 201, idem.Applied)
		server.requireSameKey(t, 3)
	})
}

func TestCallerSuppliedKey(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		server := startServer(t, proto, injectFaults(dropResponse, passThrough, idemtest.Status(401)))
		doPost(t.Context(), server.newClient(keyed), server.URL, keyHeader, "caller-key").requireStatus(t, 200, idem.Applied)
		doPost(t.Context(), server.newClient(keyed), server.URL, keyHeader, "caller-key").requireStatus(t, 401, idem.Unknown)
		assert.Equal(t, "caller-key", server.requireSameKey(t, 3))

		server = startServer(t, proto, echoHandler)
		server.dialsToRefuse.Store(100)
		result := doPost(t.Context(), server.newClient(keyed), server.URL, keyHeader, "caller-key")
		result.requireError(t, idem.Unknown)
		assert.Equal(t, "caller-key", result.Key)
		doPost(t.Context(), server.newClient(keyed), server.URL, "X-Idempotency-Key", "caller-key").requireError(t, idem.Unknown)
	})
	t.Run("the header name is case-insensitive", func(t *testing.T) {
		server := startServer(t, http1, injectFaults(dropResponse))
		req := newRequest(t.Context(), "POST", server.URL, nil)
		req.Header["idempotency-key"] = []string{"caller-key"}
		doRequest(server.newClient(keyed), req).requireStatus(t, 200, idem.Applied)
		assert.Equal(t, []string{"caller-key"}, server.requests[1].Header.Values(keyHeader))
	})
	t.Run("a blank key is ignored", func(t *testing.T) {
		server := startServer(t, http1, injectFaults(dropResponse))
		doPost(t.Context(), server.newClient(unkeyed), server.URL, keyHeader, "").requireError(t, idem.Unknown)
		assert.Len(t, doPost(t.Context(), server.newClient(keyed), server.URL, keyHeader, " ").Key, 36)
	})
}

func TestCustomContract(t *testing.T) {
	server := startServer(t, http1, injectFaults(dropResponse, idemtest.Status(422).WithHeader("Transient-Error", "true"), serviceUnavailable))
	contract := keys.Custom(keys.API{Hosts: []string{server.URL}, Header: "request-id", Quoted: true, RetryHeader: "transient-error", RetryOnlyIfAsked: true})
	result := doPost(t.Context(), server.newClient(contract), server.URL)
	result.requireStatus(t, 503, idem.Unknown)
	assert.Regexp(t, `^"[-0-9a-f]{36}"$`, result.Key)
	assert.Equal(t, []string{result.Key, result.Key, result.Key}, server.headerValues("Request-Id"))
	assert.Equal(t, []string{"", "", ""}, server.headerValues(keyHeader))
}

func TestPermanentFailuresAreNotRetried(t *testing.T) {
	plaintextServer, tlsServer := startServer(t, http1, echoHandler), startServer(t, http2, echoHandler)
	mtlsServer := httptest.NewUnstartedServer(echoHandler)
	mtlsServer.TLS = &tls.Config{ClientAuth: tls.RequireAnyClientCert, MaxVersion: tls.VersionTLS12}
	mtlsServer.StartTLS()
	defer mtlsServer.Close()
	proxy := startServer(t, http1, injectAlways(idemtest.Status(407)))
	proxyURL, _ := url.Parse(proxy.URL)
	errPolicy := errors.New("forbidden by policy")
	errNoHost := &net.DNSError{Err: "no such host", IsNotFound: true}
	newFailingTransport := func(err error) *http.Transport {
		return &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) { return nil, err }}
	}

	for name, tc := range map[string]struct {
		base   http.RoundTripper
		url    string
		header []string
		cause  error
	}{
		"https to http":                 {base: tlsServer.base, url: strings.Replace(plaintextServer.URL, "http", "https", 1), cause: http.ErrSchemeMismatch},
		"client certificate":            {base: mtlsServer.Client().Transport, url: mtlsServer.URL},
		"unsupported scheme":            {base: plaintextServer.base, url: "gopher://" + closedAddress},
		"no host":                       {base: plaintextServer.base, url: "http:///path"},
		"invalid port":                  {base: plaintextServer.base, url: "http://127.0.0.1:99999"},
		"invalid header":                {base: plaintextServer.base, url: plaintextServer.URL, header: []string{"X", "a\nb"}},
		"invalid header, wrapped base":  {base: wrapWithClone(plaintextServer.base), url: plaintextServer.URL, header: []string{"X Y", "a"}},
		"illegal in HTTP/2":             {base: tlsServer.base, url: tlsServer.URL, header: []string{"Connection", "upgrade"}},
		"unknown host":                  {base: newFailingTransport(&net.OpError{Op: "dial", Err: errNoHost}), url: apiURL, cause: errNoHost},
		"dialer policy error":           {base: newFailingTransport(errPolicy), url: apiURL, cause: errPolicy},
		"proxy authentication required": {base: &http.Transport{Proxy: http.ProxyURL(proxyURL)}, url: tlsServer.URL},
		"proxy function":                {base: &http.Transport{Proxy: func(*http.Request) (*url.URL, error) { return nil, errPolicy }}, url: apiURL, cause: errPolicy},
	} {
		t.Run(name, func(t *testing.T) {
			result := doPost(t.Context(), idem.NewClient(keyed, shortBackoff, idem.WithBase(tc.base)), tc.url, tc.header...)
			result.requireError(t, idem.NotApplied)
			assert.Equal(t, 1, result.Attempts, result.err)
			if tc.cause != nil {
				require.ErrorIs(t, result.err, tc.cause)
			}
		})
	}

	t.Run("untrusted certificate", func(t *testing.T) {
		server := startServer(t, http2, echoHandler)
		server.base.TLSClientConfig.RootCAs = nil
		result := doPost(t.Context(), server.newClient(keyed), server.URL)
		result.requireError(t, idem.NotApplied)
		require.ErrorAs(t, result.err, new(*tls.CertificateVerificationError))
		assert.EqualValues(t, 1, server.dialCount.Load())
	})
	t.Run("transient failures are retried", func(t *testing.T) {
		proxyURL, _ := url.Parse(startServer(t, http1, injectAlways(serviceUnavailable)).URL)
		for _, base := range []*http.Transport{{Proxy: http.ProxyURL(proxyURL)}, newFailingTransport(&net.DNSError{IsTemporary: true}), newFailingTransport(io.EOF)} {
			result := doPost(t.Context(), idem.NewClient(unkeyed, shortBackoff, idem.WithBase(base), idem.WithMaxAttempts(3)), tlsServer.URL)
			result.requireError(t, idem.NotApplied)
			assert.Equal(t, 3, result.Attempts, result.err)
		}
	})
}

// net/http returns untyped errors for these requests, so this test detects changes to their messages.
func TestUntypedRequestErrorsAreNotRetried(t *testing.T) {
	for name, tc := range map[string]struct {
		protocol protocol
		corrupt  func(*http.Request)
	}{
		"trailer":           {http1, func(r *http.Request) { r.Trailer = http.Header{"A B": nil} }},
		"method":            {http1, func(r *http.Request) { r.Method = "A B" }},
		"control character": {http1, func(r *http.Request) { r.URL.RawQuery = "a\nb" }},
		"length, no body":   {http1, func(r *http.Request) { r.ContentLength = 5 }},
		"upgrade":           {http2, func(r *http.Request) { r.Header.Set("Upgrade", "other") }},
		"transfer encoding": {http2, func(r *http.Request) { r.Header.Set("Transfer-Encoding", "gzip") }},
		"oversized header":  {http2, func(r *http.Request) { r.Header.Set("Huge", strings.Repeat("x", 2<<20)) }},
	} {
		server := startServer(t, tc.protocol, echoHandler)
		client := server.newClient(keyed)
		doGet(t.Context(), client, server.URL) // the HTTP/2 client receives the server's SETTINGS
		if tc.protocol == http1 {
			// On a reused connection, net/http discards the error and retries on a new connection.
			client.CloseIdleConnections()
		}
		req := newRequest(t.Context(), "POST", server.URL, nil)
		tc.corrupt(req)
		result := doRequest(client, req)
		require.Error(t, result.err, name)
		assert.Equal(t, 1, result.Attempts, "%s: %v", name, result.err)
		assert.Equal(t, 1, server.requestCount(), name)
	}
}

func TestRequestBodyErrorIsNotRetried(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		server := startServer(t, proto, echoHandler)
		body := &closeCountingBody{Reader: io.MultiReader(strings.NewReader("start"), iotest.ErrReader(syscall.ECONNRESET))}
		result := doRequest(server.newClient(keyed), newRequest(t.Context(), "POST", server.URL, body))
		result.requireError(t, idem.Unknown)
		require.ErrorIs(t, result.err, syscall.ECONNRESET)
		assert.Equal(t, 1, result.Attempts)
		assert.EqualValues(t, 1, body.closeCount.Load())

		req := newRequest(t.Context(), "POST", server.URL, strings.NewReader("payload"))
		req.ContentLength = 3
		assert.Equal(t, 1, doRequest(server.newClient(keyed), req).Attempts, "longer than declared")
	})
}

func TestDialErrorWithoutTraceIsIndeterminate(t *testing.T) {
	untracedBase := roundTripperFunc(func(*http.Request) (*http.Response, error) {
		return nil, &net.OpError{Op: "dial", Err: syscall.ECONNREFUSED}
	})
	result := doPost(t.Context(), idem.NewClient(unkeyed, idem.WithBase(untracedBase)), apiURL)
	assert.Equal(t, idem.Report{Attempts: 1}, summarizeReport(result.Report))
}

func TestMalformedRequestGetsOneAttempt(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		protocols []protocol
		corrupt   func(*http.Request)
	}{
		"Host":          {[]protocol{http2}, func(r *http.Request) { r.Host = "a b" }},
		"IDN Host":      {[]protocol{http1, http2}, func(r *http.Request) { r.Host = "xn--\u00fc.test" }},
		"relative path": {[]protocol{http2}, func(r *http.Request) { r.URL.Path = "charges" }},
		"control byte":  {[]protocol{http1}, func(r *http.Request) { r.URL.RawQuery = "a\nb" }},
		"trailer key":   {[]protocol{http1, http2}, func(r *http.Request) { r.Trailer, r.ContentLength = http.Header{"Content-Length": nil}, -1 }},
	} {
		for _, proto := range tc.protocols {
			t.Run(name+" "+string(proto), func(t *testing.T) {
				server := startServer(t, proto, echoHandler)
				for _, base := range []http.RoundTripper{server.base, wrapWithClone(server.base)} {
					for _, contract := range []keys.Contract{keyed, unkeyed} {
						req := newRequest(t.Context(), "POST", server.URL, strings.NewReader("payload"))
						tc.corrupt(req)
						result := doRequest(server.newClient(contract, idem.WithBase(base)), req)
						result.requireError(t, idem.NotApplied)
						assert.Equal(t, 1, result.Attempts, result.err)
					}
				}
				assert.Zero(t, server.requestCount())
			})
		}
	}
}
