package e2e_test

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"time"

	"github.com/hashicorp/go-retryablehttp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

// This file tests RoundTripper middleware that wraps idem or that idem wraps.

// wrapWithPathPrefix wraps base in a RoundTripper that prepends /v1 to the path of each request.
func wrapWithPathPrefix(base http.RoundTripper) http.RoundTripper {
	return roundTripperFunc(func(r *http.Request) (*http.Response, error) {
		r = r.Clone(r.Context())
		r.URL.Path = "/v1" + r.URL.Path
		return base.RoundTrip(r)
	})
}

func TestNestedTransportsDoNotMultiplyAttempts(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		server := startServer(t, proto, injectAlways(serviceUnavailable))
		inner := server.newClient(keyed, idem.WithBeforeAttempt(func(r *http.Request) error {
			r.Header.Set("Signature", "inner")
			return nil
		}))
		outer := idem.NewClient(keyed, shortBackoff, idem.WithMaxAttempts(3), idem.WithBase(wrapWithPathPrefix(inner.Transport)))
		result := doPost(t.Context(), outer, server.URL)
		assert.Equal(t, idem.Report{Key: server.requireSameKey(t, 3), Attempts: 3}, summarizeReport(result.Report))
		assert.Equal(t, []string{"inner", "inner", "inner"}, server.headerValues("Signature"))
		doGet(t.Context(), outer, server.URL)
		assert.Equal(t, 6, server.requestCount())
	})
}

func TestHooksOfInnerTransport(t *testing.T) {
	server := startServer(t, http1, injectFaults(dropResponse, newRedirectFault(307, "/b")))
	readBodyHook := idem.WithBeforeAttempt(func(r *http.Request) error {
		body, err := io.ReadAll(r.Body)
		r.Header.Set("Read", r.Header.Get("Read")+string(body))
		return err
	})
	outer := idem.NewClient(keyed, shortBackoff, idem.WithBase(server.newClient(unkeyed, readBodyHook, readBodyHook).Transport))
	doPost(t.Context(), outer, server.URL).requireStatus(t, 200, idem.Applied)
	doRequest(outer, newRequest(t.Context(), "POST", server.URL, createTempFile(t, []byte("payload")))).requireStatus(t, 200, idem.Applied)
	assert.Equal(t, slices.Repeat([]string{"payloadpayload"}, 4), server.headerValues("Read"))

	failingHook := idem.WithBeforeAttempt(func(*http.Request) error { return assert.AnError })
	result := doPost(t.Context(), idem.NewClient(keyed, idem.WithBase(server.newClient(keyed, failingHook).Transport)), server.URL)
	result.requireError(t, idem.NotApplied)
	assert.Equal(t, 1, result.Attempts)
}

func TestWrapperAroundIdemAsDefaultTransportRunsOnce(t *testing.T) {
	server := startServer(t, http1, echoHandler)
	setDefaultTransport(t, wrapWithPathPrefix(idem.NewTransport(keyed)))
	doPost(t.Context(), http.DefaultClient, server.URL+"/charges").requireStatus(t, 200, idem.Applied)
	assert.Equal(t, "/v1/charges", server.requests[0].URL.Path)
}

func TestWrapperMutatesRequestHeader(t *testing.T) {
	for _, method := range []string{"GET", "PUT", "POST"} {
		server := startServer(t, http1, injectFaults(idemtest.Status(429), idemtest.Status(429)))
		mutatingBase := roundTripperFunc(func(r *http.Request) (*http.Response, error) {
			r.Header.Add("Via", "wrapper")
			return server.base.RoundTrip(r)
		})
		doRequest(server.newClient(unkeyed, idem.WithBase(mutatingBase)), newRequest(t.Context(), method, server.URL, nil, "Via", "caller")).requireStatus(t, 200, idem.Applied)
		assert.Equal(t, []string{"caller", "wrapper"}, server.requests[2].Header["Via"], method)
	}
}

func TestWrapperReplacesResponseRequest(t *testing.T) {
	wrapWithRequestReset := func(innerClient *http.Client) *http.Client {
		return &http.Client{Transport: roundTripperFunc(func(r *http.Request) (*http.Response, error) {
			resp, err := innerClient.Transport.RoundTrip(r)
			if err == nil {
				resp.Request = r
			}
			return resp, err
		})}
	}
	server := startServer(t, http1, injectFaults(dropResponse, newRedirectFault(307, "/b")))
	doPost(t.Context(), wrapWithRequestReset(server.newClient(keyed)), server.URL).requireError(t, idem.Unknown)
	server.requireSameKey(t, 2)

	for _, callerKey := range []string{"", "caller-key"} {
		unlistedServer := startServer(t, http1, echoHandler)
		server = startServer(t, http1, injectFaults(dropResponse, newRedirectFault(307, unlistedServer.URL)))
		contract := map[string]keys.Contract{"": idem.KeysHonoredBy(server.URL), "caller-key": unkeyed}[callerKey]
		result := doPost(t.Context(), wrapWithRequestReset(server.newClient(contract)), server.URL, keyHeader, callerKey)
		assert.Zero(t, unlistedServer.requestCount(), "an indeterminate write must not reach an origin outside the contract")
		result.requireError(t, idem.Unknown)
	}

	server = startServer(t, http1, injectFaults(newRedirectFault(307, "/b")))
	doPost(t.Context(), wrapWithRequestReset(server.newClient(unkeyed)), server.URL).requireBody(t, []byte("payload"))
}

func TestWrapperValidatesResponseBody(t *testing.T) {
	validatingBase := roundTripperFunc(func(*http.Request) (*http.Response, error) {
		body := io.MultiReader(strings.NewReader("result"), iotest.ErrReader(assert.AnError))
		return &http.Response{StatusCode: http.StatusOK, ContentLength: 6, Body: io.NopCloser(iotest.DataErrReader(body))}, nil
	})
	require.ErrorIs(t, doGet(t.Context(), idem.NewClient(keyed, idem.WithBase(validatingBase)), apiURL).readErr, assert.AnError)
}

func TestReverseProxyDoesNotTrustInboundKey(t *testing.T) {
	server := startServer(t, http1, injectFaults(serviceUnavailable))
	target, _ := url.Parse(server.URL)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.Transport = server.newClient(unkeyed).Transport
	proxyServer := httptest.NewServer(proxy)
	defer proxyServer.Close()
	assert.Equal(t, 503, doPost(t.Context(), proxyServer.Client(), proxyServer.URL, keyHeader, "inbound-key").status)
	assert.Equal(t, "inbound-key", server.requireSameKey(t, 1))
}

// An HTTP request made by a dialer (DNS over HTTPS, for example) inherits the dial context, and
// so triggers the httptrace hooks of the outer attempt.
func TestDialerMakesHTTPRequest(t *testing.T) {
	t.Parallel()
	dns := startServer(t, http1, echoHandler)
	resolveHost := func(ctx context.Context) error { return doGet(ctx, &http.Client{Transport: dns.base}, dns.URL).err }

	t.Run("before the request", func(t *testing.T) {
		forEachProtocol(t, func(t *testing.T, proto protocol) {
			server := startServer(t, proto, injectFaults(passThrough, dropResponse))
			dial := server.base.DialContext
			server.base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
				if err := resolveHost(ctx); err != nil {
					return nil, err
				}
				return dial(ctx, network, addr)
			}
			doPost(t.Context(), server.newClient(unkeyed), server.URL).requireStatus(t, 200, idem.Applied)
			server.base.CloseIdleConnections()
			doPost(t.Context(), server.newClient(unkeyed), server.URL).requireError(t, idem.Unknown)
			assert.Equal(t, 2, server.requestCount())
		})
	})
	t.Run("while the request uses another connection that became idle", func(t *testing.T) {
		connInUse, dialStarted, arrived, resolved := make(chan struct{}), make(chan struct{}), make(chan struct{}), make(chan struct{})
		server := startServer(t, http1, serveInSequence(
			http.HandlerFunc(func(http.ResponseWriter, *http.Request) { close(connInUse); <-dialStarted }),
			http.HandlerFunc(func(http.ResponseWriter, *http.Request) { close(arrived); <-resolved }),
			echoHandler,
		))
		var dialCount atomic.Int64
		dial := server.base.DialContext
		server.base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			if dialCount.Add(1) == 2 {
				close(dialStarted)
				<-arrived
				_ = resolveHost(ctx)
				close(resolved)
			}
			return dial(ctx, network, addr)
		}
		go doGet(t.Context(), &http.Client{Transport: server.base}, server.URL)
		<-connInUse
		doPost(t.Context(), server.newClient(unkeyed), server.URL).requireStatus(t, 200, idem.Applied)
		assert.Equal(t, 2, server.requestCount())
	})
}

func TestNestedCallInWrapperUsesItsOwnPolicy(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		tokenServer := startServer(t, proto, injectFaults(serviceUnavailable, dropResponse))
		tokenClient := tokenServer.newClient(unkeyed, idem.WithSafeToRepeat())
		server := startServer(t, proto, echoHandler)
		server.dialsToRefuse.Store(1)
		base := roundTripperFunc(func(r *http.Request) (*http.Response, error) {
			if token := doPost(r.Context(), tokenClient, tokenServer.URL); token.status != http.StatusOK {
				return nil, assert.AnError
			}
			return server.base.RoundTrip(r)
		})
		result := doPost(t.Context(), server.newClient(unkeyed, idem.WithBase(base)), server.URL)
		assert.Equal(t, idem.Report{Attempts: 2, Outcome: idem.Applied}, summarizeReport(result.Report))
		assert.Equal(t, 4, tokenServer.requestCount())
	})
}

func TestResponseToSecondRequestOfWrapperIsIndeterminate(t *testing.T) {
	for name, faults := range map[string][]idemtest.Fault{
		"redirected to a 429":        {newRedirectFault(303, "/next"), idemtest.Status(429)},
		"redirected to a 404":        {newRedirectFault(303, "/next"), idemtest.Status(404)},
		"redirected to a login page": {newRedirectFault(303, "/login"), passThrough},
		"retried":                    {idemtest.StatusAfterEffect(502), idemtest.Status(409)},
	} {
		server := startServer(t, http1, injectFaults(faults...))
		innerClient := retryablehttp.NewClient()
		innerClient.Logger, innerClient.RetryWaitMin = nil, time.Millisecond
		innerClient.CheckRetry = func(_ context.Context, resp *http.Response, _ error) (bool, error) {
			return resp.StatusCode == http.StatusBadGateway, nil
		}
		result := doPost(t.Context(), server.newClient(unkeyed, idem.WithBase(&retryablehttp.RoundTripper{Client: innerClient})), server.URL)
		assert.Equal(t, idem.Report{Attempts: 1}, summarizeReport(result.Report), name)
		assert.Equal(t, 2, server.requestCount(), name)
	}
}

func TestWrapperCanSignThroughGetBody(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		for name, newContext := range map[string]func(*http.Request) context.Context{
			"with the trace":    (*http.Request).Context,
			"without the trace": func(*http.Request) context.Context { return t.Context() },
		} {
			server := startServer(t, proto, injectFaults(passThrough, dropResponse))
			client := server.newClient(unkeyed, idem.WithBase(roundTripperFunc(func(r *http.Request) (*http.Response, error) {
				signature, _ := io.ReadAll(r.Body)
				r.Body.Close()
				body, err := r.GetBody()
				require.NoError(t, err)
				r = r.Clone(newContext(r))
				r.Body = body
				r.Header.Set("Signature", string(signature))
				return server.base.RoundTrip(r)
			})))
			doPost(t.Context(), client, server.URL).requireStatus(t, 200, idem.Applied)
			// net/http would resend a request with a key header when a reused connection closes.
			doPost(t.Context(), client, server.URL, keyHeader, "sdk").requireError(t, idem.Unknown)
			assert.Equal(t, []string{"payload", "payload"}, server.headerValues("Signature"), name)
		}
	})
}

func TestWrapperCannotResendThroughGetBody(t *testing.T) {
	server := startServer(t, http1, injectFaults(passThrough, serviceUnavailable))
	client := server.newClient(unkeyed, idem.WithBase(roundTripperFunc(func(r *http.Request) (*http.Response, error) {
		doGet(r.Context(), &http.Client{Transport: server.base}, server.URL+"/nonce")
		_, err := r.GetBody()
		require.NoError(t, err)
		resp, err := server.base.RoundTrip(r)
		_, resendErr := r.GetBody()
		require.Error(t, resendErr)
		return resp, err
	})))
	doPost(t.Context(), client, server.URL).requireStatus(t, 503, idem.Unknown)
}

func TestWrapperWithItsOwnContextCannotResendAnUnkeyedWrite(t *testing.T) {
	for _, proto := range []protocol{http1, http2} {
		server := startServer(t, proto, injectFaults(serviceUnavailable))
		retryOnce := roundTripperFunc(func(r *http.Request) (*http.Response, error) {
			resp, err := server.base.RoundTrip(r.Clone(t.Context()))
			body, bodyErr := r.GetBody()
			if err != nil || bodyErr != nil {
				return resp, err
			}
			resp.Body.Close()
			retry := r.Clone(t.Context())
			retry.Body = body
			return server.base.RoundTrip(retry)
		})
		doPost(t.Context(), idem.NewClient(unkeyed, idem.WithBase(retryOnce)), server.URL).requireStatus(t, 503, idem.Unknown)
		assert.Equal(t, 1, server.requestCount())
	}
}

func TestClientInAWrapperFollowsARedirectOfAnUnkeyedWrite(t *testing.T) {
	server := startServer(t, http1, injectFaults(newRedirectFault(307, "/moved")))
	inner := &http.Client{Transport: server.base}
	doPost(t.Context(), idem.NewClient(unkeyed, idem.WithBase(roundTripperFunc(inner.Do))), server.URL).requireStatus(t, 200, idem.Unknown)
}

func TestInvalidInnerTransportIsNotApplied(t *testing.T) {
	inner := idem.NewTransport(unkeyed, idem.WithMaxAttempts(0))
	doPost(t.Context(), idem.NewClient(unkeyed, idem.WithBase(inner)), apiURL).requireError(t, idem.NotApplied)
}
