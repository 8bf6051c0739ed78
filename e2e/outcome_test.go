package e2e_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

// A proxy can return 408 or 499 after the server has applied the write.

func TestTimeoutStatusIsIndeterminate(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		for _, status := range []int{408, 499} {
			statusAfterEffect := idemtest.StatusAfterEffect(status)
			for _, method := range []string{"POST", "PATCH"} {
				server := startServer(t, proto, injectAlways(statusAfterEffect))
				doRequest(server.newClient(unkeyed), newRequest(t.Context(), method, server.URL, nil)).requireStatus(t, status, idem.Unknown)
				assert.Equal(t, 1, server.requestCount())
			}
			server := startServer(t, proto, injectFaults(statusAfterEffect, idemtest.Status(400)))
			doPost(t.Context(), server.newClient(keyed), server.URL).requireStatus(t, 400, idem.Unknown)

			server = startServer(t, proto, injectFaults(statusAfterEffect.WithHeader("Idempotent-Replayed", "true")))
			doPost(t.Context(), server.newClient(keyed), server.URL).requireStatus(t, status, idem.Unknown)
		}
	})
}

func TestKeyOutsideContractIsForwardedWithoutRetry(t *testing.T) {
	for _, header := range []string{keyHeader, "X-Idempotency-Key"} {
		forEachBodyAndWrapper(t, func(t *testing.T, body string, wrap func(http.RoundTripper) http.RoundTripper) {
			server := startServerWithIdleConns(t, 3, injectAlways(dropResponse))
			result := doRequest(server.newClient(keys.Stripe(), idem.WithBase(wrap(server.base))), newRequest(t.Context(), "POST", server.URL, strings.NewReader(body), header, "sdk"))
			assert.Equal(t, idem.Report{Key: "sdk", Attempts: 1}, summarizeReport(result.Report))
			assert.Equal(t, []string{"sdk"}, server.headerValues(header))
		})
	}
	server := startServer(t, http1, injectFaults(dropResponse))
	doPost(t.Context(), server.newClient(unkeyed, idem.WithSafeToRepeat()), server.URL, keyHeader, "sdk").requireStatus(t, 200, idem.Applied)
	assert.Equal(t, "sdk", server.requireSameKey(t, 2))
}

func TestGRPCStatusDeterminesOutcome(t *testing.T) {
	serveStatusInTrailer := func(status string) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "application/grpc+proto")
			w.(http.Flusher).Flush()
			w.Header().Set(http.TrailerPrefix+"Grpc-Status", status)
		})
	}
	for name, tc := range map[string]struct {
		response http.Handler
		outcome  idem.Outcome
	}{
		"error in the header":  {serveBytes(200, nil, "Grpc-Status", "14"), idem.Unknown},
		"OK in the header":     {serveBytes(200, nil, "Grpc-Status", "0", "Content-Type", "application/grpc"), idem.Applied},
		"error in the trailer": {serveStatusInTrailer("13"), idem.Unknown},
		"OK in the trailer":    {serveStatusInTrailer("0"), idem.Applied},
		"in the body":          {serveBytes(200, []byte("frames"), "Content-Type", "application/connect+json"), idem.Unknown},
	} {
		t.Run(name, func(t *testing.T) {
			forEachProtocol(t, func(t *testing.T, proto protocol) {
				server := startServer(t, proto, tc.response)
				doPost(t.Context(), server.newClient(keyed), server.URL).requireStatus(t, 200, tc.outcome)
				assert.Equal(t, 1, server.requestCount())
			})
		})
	}
}

func TestNotFoundAfterIndeterminateDeleteIsUnknown(t *testing.T) {
	server := startServer(t, http1, injectFaults(idemtest.Status(502), idemtest.Status(404)))
	doRequest(server.newClient(unkeyed), newRequest(t.Context(), "DELETE", server.URL, nil)).requireStatus(t, 404, idem.Unknown)

	runWithFakeClock(t, "nor after a timeout", func(t *testing.T) {
		server := startInMemoryServer(t, injectFaults(stallForever, idemtest.Status(404)))
		doRequest(server.newClient(unkeyed, idem.WithAttemptTimeout(time.Second)), newRequest(t.Context(), "DELETE", server.URL, nil)).requireStatus(t, 404, idem.Unknown)
	})
}

// errgroup cancels its context with the first error as the cause, so the error of one call can
// appear in the error chain of another.
func TestErrorOfAnotherCallDoesNotAffectOutcome(t *testing.T) {
	otherCallErr := doPost(t.Context(), idem.NewClient(unkeyed), "gopher://"+closedAddress).err
	require.Equal(t, idem.NotApplied, idem.Inspect(nil, otherCallErr).Outcome)
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		ctx, cancel := context.WithCancelCause(t.Context())
		server := startServer(t, proto, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			_, _ = io.ReadAll(r.Body)
			cancel(errors.New("remote error: tls: handshake failure"))
			<-r.Context().Done()
		}))
		doPost(ctx, server.newClient(unkeyed), server.URL).requireError(t, idem.Unknown)

		ctx, cancel = context.WithCancelCause(t.Context())
		server = startServer(t, proto, stallAfterBytes(2, echoHandler))
		resp, err := server.newClient(keyed).Do(newRequest(ctx, "POST", server.URL, strings.NewReader("payload")))
		require.NoError(t, err)
		defer resp.Body.Close()
		cancel(otherCallErr)
		_, err = io.ReadAll(resp.Body)
		assert.Equal(t, idem.Applied, idem.Inspect(resp, err).Outcome)
		assert.NotEqual(t, idem.NotApplied, idem.Inspect(nil, err).Outcome)
	})

	server := startServer(t, http1, injectAlways(serviceUnavailable))
	failingHook := idem.WithBeforeAttempt(func(r *http.Request) error {
		return map[int]error{2: fmt.Errorf("fetching a token: %w", idem.ErrHostDown)}[idem.AttemptNumber(r.Context())]
	})
	require.ErrorContains(t, doGet(t.Context(), server.newClient(unkeyed, failingHook), server.URL).err, "fetching a token")
}

func TestRPCRateLimitIsIndeterminate(t *testing.T) {
	for _, header := range [][]string{
		{"Connect-Protocol-Version", "1"}, {"Twirp-Version", "v8"}, {"Content-Type", "application/proto"}, {"Content-Type", "application/grpc-web"},
	} {
		runWithFakeClock(t, header[0]+header[1], func(t *testing.T) {
			server := startOrigins(t, injectFaults(idemtest.StatusAfterEffect(429), newRetryAfterFault(429, "1"), passThrough, idemtest.StatusAfterEffect(429)))
			doPost(t.Context(), server.newClient(unkeyed), urlA, header...).requireStatus(t, 429, idem.Unknown)
			assert.Equal(t, 1, server.requestCount())
			doPost(t.Context(), server.newClient(unkeyed), urlA, header...).requireStatus(t, 200, idem.Applied)
			doPost(t.Context(), server.newClient(keyed), urlA, header...).requireStatus(t, 200, idem.Applied)
			server = startOrigins(t, injectAlways(idemtest.Status(429).WithHeader("Idempotent-Replayed", "true")))
			doPost(t.Context(), server.newClient(keyed), urlA, header...).requireStatus(t, 429, idem.Unknown)
		})
	}
}
