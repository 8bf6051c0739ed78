package e2e_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

// A tokenError holds the response of a token endpoint, as oauth2.RetrieveError does.
type tokenError struct{ Response *http.Response }

func (e *tokenError) Error() string { return "token endpoint: " + e.Response.Status }

// withTokenWrapper sets a base that makes a request to tokenServer before each request to server. It
// makes that request under the attempt's context if isTraced, and errorFormat formats its failure.
func withTokenWrapper(server, tokenServer *testServer, isTraced bool, errorFormat string) idem.Option {
	return idem.WithBase(roundTripperFunc(func(r *http.Request) (*http.Response, error) {
		ctx := context.Background()
		if isTraced {
			ctx = r.Context()
		}
		resp, err := tokenServer.base.RoundTrip(newRequest(ctx, "POST", "https://tokens.test", nil))
		if err == nil {
			resp.Body.Close()
			if resp.StatusCode == http.StatusOK {
				return server.base.RoundTrip(r)
			}
		}
		return nil, fmt.Errorf(errorFormat, cmp.Or[error](err, &tokenError{resp}))
	}))
}

func TestWrapperErrorFromTokenEndpoint(t *testing.T) {
	const wrapped, textOnly = "fetching a token: %w", "fetching a token: %v"
	wrongSecret := idemtest.Status(http.StatusUnauthorized)
	outage := []idemtest.Fault{serviceUnavailable, serviceUnavailable, serviceUnavailable, serviceUnavailable}
	rejections := slices.Repeat([]idemtest.Fault{wrongSecret}, 4)
	alwaysRetry := idem.WithRetryRule(func(a idem.Attempt) (idem.Decision, error) {
		if a.Err != nil {
			return idem.Retry, nil
		}
		return idem.NoOpinion, nil
	})
	for name, test := range map[string]struct {
		faults           []idemtest.Fault
		errorFormat      string
		option           idem.Option
		expectedAttempts int
		expectedReason   idem.Reason
	}{
		"wrong secret":               {[]idemtest.Fault{wrongSecret}, wrapped, idem.Option{}, 1, idem.ReasonPermanent},
		"wrong secret, with a rule":  {[]idemtest.Fault{wrongSecret}, wrapped, alwaysRetry, 2, idem.ReasonSuccess},
		"outage":                     {outage, wrapped, idem.Option{}, 5, idem.ReasonSuccess},
		"lost responses":             {[]idemtest.Fault{dropResponse, dropResponse, dropResponse, dropResponse}, wrapped, idem.Option{}, 5, idem.ReasonSuccess},
		"outage, as text":            {outage, textOnly, idem.Option{}, 5, idem.ReasonSuccess},
		"opaque":                     {rejections, textOnly, idem.Option{}, 3, idem.ReasonNoAttempts},
		"opaque, and brief":          {rejections[:2], textOnly, idem.Option{}, 3, idem.ReasonSuccess},
		"opaque, with a rule":        {rejections, textOnly, alwaysRetry, 5, idem.ReasonSuccess},
		"opaque, with more attempts": {rejections, textOnly, idem.WithMaxAttempts(5), 5, idem.ReasonSuccess},
	} {
		for _, isTraced := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s, traced %t", name, isTraced), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					server, tokenServer := startInMemoryServer(t, echoHandler), startInMemoryServer(t, injectFaults(test.faults...))
					client := idem.NewClient(keyed, test.option, withTokenWrapper(server, tokenServer, isTraced, test.errorFormat))

					result := doPost(t.Context(), client, server.URL)

					assert.Equal(t, test.expectedAttempts, tokenServer.requestCount())
					assert.Equal(t, test.expectedReason, result.Reason)
					if test.expectedReason != idem.ReasonSuccess {
						result.requireError(t, idem.Unknown)
					}
				})
			})
		}
	}
}

func TestRetryAfterOfTokenEndpointIsHonored(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server, tokenServer := startInMemoryServer(t, echoHandler), startInMemoryServer(t, injectFaults(newRetryAfterFault(429, "5")))

		doGet(t.Context(), idem.NewClient(keyed, withTokenWrapper(server, tokenServer, false, "%w")), server.URL).requireStatus(t, 200, idem.Applied)

		assert.GreaterOrEqual(t, tokenServer.requestIntervals()[0], 5*time.Second)
	})
}

func TestWrongSecretDoesNotOpenCircuit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server, tokenServer := startInMemoryServer(t, echoHandler), startInMemoryServer(t, injectAlways(idemtest.Status(401)))
		client := server.newClientWithDefaults(keyed, idem.WithFailFast())
		tenantCtx := idem.NewContext(t.Context(), withTokenWrapper(server, tokenServer, false, "%w"))

		for range 50 {
			var cause *tokenError
			require.ErrorAs(t, doGet(tenantCtx, client, server.URL).err, &cause)
		}

		doGet(t.Context(), client, server.URL).requireStatus(t, 200, idem.Applied)
	})
}

// A wrapper that drops the context leaves no trace events, even though it sends the request.
func TestWrapperErrorAfterUntracedSendIsUnknown(t *testing.T) {
	for _, wrapperErr := range []error{assert.AnError, &tokenError{&http.Response{StatusCode: http.StatusUnauthorized}}, &tokenError{&http.Response{StatusCode: http.StatusTooManyRequests}}} {
		server := startServer(t, http1, echoHandler)
		client := idem.NewClient(unkeyed, shortBackoff, idem.WithBase(roundTripperFunc(func(r *http.Request) (*http.Response, error) {
			resp, err := server.base.RoundTrip(r.Clone(t.Context()))
			require.NoError(t, err)
			resp.Body.Close()
			return nil, wrapperErr
		})))

		doPost(t.Context(), client, server.URL).requireError(t, idem.Unknown)

		assert.Equal(t, 1, server.requestCount())
	}
}

func TestAddressRejectedByDialerControlIsNotRetried(t *testing.T) {
	server := startServer(t, http1, echoHandler)
	for controlErr, expectedAttempts := range map[error]int{assert.AnError: 1, syscall.EADDRNOTAVAIL: 3} {
		dialer := &net.Dialer{Control: func(_, _ string, _ syscall.RawConn) error { return controlErr }}
		client := idem.NewClient(keyed, shortBackoff, idem.WithMaxAttempts(3), idem.WithTransportConfig(func(base *http.Transport) { base.DialContext = dialer.DialContext }))

		result := doPost(t.Context(), client, server.URL)

		result.requireError(t, idem.NotApplied)
		require.ErrorIs(t, result.err, controlErr)
		assert.Equal(t, expectedAttempts, result.Attempts, controlErr)
	}
}

// withFailingBase sets a base that fires no trace events, returns each of errs, and then responds with 200.
func withFailingBase(errs ...error) idem.Option {
	return idem.WithBase(roundTripperFunc(func(*http.Request) (*http.Response, error) {
		if len(errs) == 0 {
			return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
		}
		err := errs[0]
		errs = errs[1:]
		return nil, err
	}))
}

func TestUntypedNetworkErrorOfBaseGetsAllAttempts(t *testing.T) {
	for _, err := range []error{
		errors.New(`oauth2: cannot fetch token: Post "https://tokens.test": dial tcp 127.0.0.1:443: connect: connection refused`),
		errors.New(`oauth2: cannot fetch token: Post "https://tokens.test": EOF`),
		errors.New("lookup tokens.test: server misbehaving"),
		errors.New("token endpoint: 503 Service Unavailable"),
		errors.New("stream error: stream ID 1; INTERNAL_ERROR; received from peer"),
		errors.New("http2: Transport received Server's graceful shutdown GOAWAY"),
		errors.New("http: server closed idle connection"),
		errors.New("timeout"),
		bodyReadError{&http.Response{StatusCode: http.StatusOK}},
	} {
		synctest.Test(t, func(t *testing.T) {
			client := idem.NewClient(keyed, withFailingBase(slices.Repeat([]error{err}, 4)...))

			assert.NoError(t, doGet(t.Context(), client, "https://api.test").err)
		})
	}
}

// A bodyReadError holds a response whose body was truncated.
type bodyReadError struct{ Response *http.Response }

func (bodyReadError) Error() string { return "cannot read the response body" }
func (bodyReadError) Unwrap() error { return io.ErrUnexpectedEOF }

func TestOnlyConsecutiveOpaqueErrorsEndCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := idem.NewClient(keyed, withFailingBase(assert.AnError, assert.AnError, io.EOF, assert.AnError))

		assert.NoError(t, doGet(t.Context(), client, "https://api.test").err)
	})
}

func TestOpaqueErrorsDoNotPreventFailover(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := idem.NewClient(unkeyed, idem.WithReplicas("https://a.test", "https://b.test", "https://c.test", "https://d.test"),
			withFailingBase(assert.AnError, assert.AnError, assert.AnError))

		assert.NoError(t, doGet(t.Context(), client, "https://a.test").err)
	})
}
