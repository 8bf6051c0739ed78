package e2e_test

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

// A tokenIssuer issues the access tokens "Bearer secret-1", "Bearer secret-2" and so on. Each
// fetch takes one second. Tokens with a serial number up to revokedCount are revoked.
type tokenIssuer struct {
	lifetime                  time.Duration
	issuedCount, revokedCount atomic.Int64
}

func (i *tokenIssuer) fetchToken(ctx context.Context) (string, time.Time, error) {
	time.Sleep(time.Second)
	var expires time.Time
	if i.lifetime > 0 {
		expires = time.Now().Add(i.lifetime)
	}
	return fmt.Sprint("Bearer secret-", i.issuedCount.Add(1), "\n"), expires, ctx.Err()
}

func (i *tokenIssuer) newOption() idem.Option { return idem.WithTokens("HTTP://a.test/", i.fetchToken) }

func (i *tokenIssuer) requireValidToken(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var serial int64
		_, _ = fmt.Sscanf(r.Header.Get("Authorization"), "Bearer secret-%d", &serial)
		if serial <= i.revokedCount.Load() {
			injectAlways(idemtest.Status(401)).ServeHTTP(w, r)
			return
		}
		next.ServeHTTP(w, r)
	})
}

func TestAccessTokens(t *testing.T) {
	runWithFakeClock(t, "are cached until they expire", func(t *testing.T) {
		issuer, server := &tokenIssuer{lifetime: time.Hour}, startOrigins(t)
		client, req := server.newClient(keyed, issuer.newOption()), newRequest(t.Context(), "GET", urlA, nil)
		for _, delay := range []time.Duration{0, 59 * time.Minute, time.Minute} {
			time.Sleep(delay)
			doRequest(client, req)
		}
		assert.Equal(t, []string{"Bearer secret-1", "Bearer secret-1", "Bearer secret-2"}, server.headerValues("Authorization"))
		assert.Empty(t, req.Header)
	})
	runWithFakeClock(t, "100 concurrent calls share one refresh, even if one times out", func(t *testing.T) {
		issuer, api := &tokenIssuer{}, idemtest.NewAPI(nil)
		var logOutput bytes.Buffer
		logger := slog.New(slog.NewTextHandler(&logOutput, &slog.HandlerOptions{Level: slog.LevelDebug}))
		client := startOrigins(t, issuer.requireValidToken(api)).newClient(unkeyed, issuer.newOption(), idem.WithMaxAttempts(1), idem.WithLogger(logger))
		doGet(t.Context(), client, urlA)
		issuer.revokedCount.Store(1)

		var calls sync.WaitGroup
		calls.Go(func() {
			result := doPost(newTimeoutContext(t, time.Second/2), client, urlA)
			assert.Equal(t, idem.NotApplied, result.Outcome)
			assert.ErrorIs(t, result.err, context.DeadlineExceeded)
		})
		synctest.Wait()
		for range 100 {
			calls.Go(func() { assert.Equal(t, idem.Applied, doPost(t.Context(), client, urlA).Outcome) })
		}
		calls.Wait()
		issuer.revokedCount.Store(2)
		for range 100 {
			calls.Go(func() { assert.Equal(t, 201, doPost(t.Context(), client, urlA).status) })
		}
		calls.Wait()
		assert.EqualValues(t, 3, issuer.issuedCount.Load())
		assert.Equal(t, 200, api.Effects())
		assert.NotContains(t, logOutput.String(), "secret")
	})
	runWithFakeClock(t, "a server that rejects every token causes one refresh", func(t *testing.T) {
		issuer, server := &tokenIssuer{}, startOrigins(t, injectAlways(idemtest.Status(401)))
		client := server.newClient(keyed, issuer.newOption())
		result := doPost(t.Context(), client, urlA)
		result.requireStatus(t, 401, idem.NotApplied)
		assert.Equal(t, 5, result.Attempts)
		assert.Equal(t, idem.ReasonRefused, result.Reason)
		for range 100 {
			doPost(t.Context(), client, urlA)
		}
		assert.EqualValues(t, 2, issuer.issuedCount.Load())
	})
	runWithFakeClock(t, "a failed fetch fails the call and is not cached", func(t *testing.T) {
		server, values := startOrigins(t), []string{"", "a\r\nInjected: secret", "panic", "good"}
		client := server.newClient(keyed, idem.WithTokens(urlA, func(context.Context) (value string, _ time.Time, err error) {
			value, values = values[0], values[1:]
			if value == "panic" {
				panic(value)
			}
			return value, time.Time{}, map[string]error{"": assert.AnError}[value]
		}))
		for _, expected := range []string{assert.AnError.Error(), "control character", "panicked"} {
			result := doPost(t.Context(), client, urlA)
			result.requireError(t, idem.NotApplied)
			require.ErrorContains(t, result.err, expected)
			assert.NotContains(t, result.err.Error(), "secret")
			time.Sleep(time.Second)
		}
		doPost(t.Context(), client, urlA).requireStatus(t, 200, idem.Applied)
	})
	runWithFakeClock(t, "a blocked fetch times out", func(t *testing.T) {
		issuer := &tokenIssuer{}
		client := startOrigins(t).newClient(keyed, idem.WithTokens(urlA, func(context.Context) (string, time.Time, error) {
			if issuer.revokedCount.Add(1) == 1 {
				<-t.Context().Done()
			}
			return "token", time.Time{}, nil
		}))
		require.ErrorIs(t, doGet(t.Context(), client, urlA).err, context.DeadlineExceeded)
		time.Sleep(time.Second)
		doGet(t.Context(), client, urlA).requireStatus(t, 200, idem.Applied)
	})
	runWithFakeClock(t, "the fetch may use the same client and does not inherit call options", func(t *testing.T) {
		server := startOrigins(t)
		var client *http.Client
		client = server.newClient(keyed, idem.WithTokens(urlA, func(ctx context.Context) (string, time.Time, error) {
			result := doPost(ctx, client, urlA+"/token")
			return result.body, time.Time{}, result.err
		}))
		doPost(idem.NewContext(t.Context(), idem.WithKey("k")), client, urlA).requireStatus(t, 200, idem.Applied)
		assert.Equal(t, []string{"", "payload"}, server.headerValues("Authorization"))
		assert.NotEqual(t, "k", server.headerValues(keyHeader)[0])
	})
	runWithFakeClock(t, "are sent only to the origin and its group", func(t *testing.T) {
		server := startOrigins(t, injectFaults(serviceUnavailable, newRedirectFault(307, "http://d.test"), newRedirectFault(307, urlB)), echoHandler, injectFaults(newRedirectFault(307, urlA)))
		client := server.newClient(keyed, new(tokenIssuer).newOption(), idem.WithReplicas(urlA, urlB))
		for _, url := range []string{urlA, urlA, urlA, urlC, "http://a.test:81"} {
			doPost(t.Context(), client, url)
		}
		doPost(t.Context(), client, urlA, "Authorization", "caller-token")
		doPost(idem.NewContext(t.Context(), idem.WithBeforeAttempt(func(r *http.Request) error {
			r.URL.Host, r.Host = "d.test", ""
			return nil
		})), client, urlA)
		const token = "Bearer secret-1"
		assert.Equal(t, "abadabcaaad", server.hostSequence())
		assert.Equal(t, []string{token, token, token, "", token, token, "", "", "", "caller-token", ""}, server.headerValues("Authorization"))

		server = startOrigins(t, injectFaults(newRedirectFault(307, urlB)))
		client = server.newClient(keyed, idem.WithTokens("a.test", new(tokenIssuer).fetchToken), idem.WithReplicas("a.test", urlB))
		doPost(t.Context(), client, "https://a.test")
		assert.Equal(t, []string{token, ""}, server.headerValues("Authorization"))
	})
}

func TestAccessTokensWithPerCredentialKeys(t *testing.T) {
	contract := keys.Custom(keys.API{Hosts: []string{"*"}, PerCredential: true})
	runWithFakeClock(t, "an indeterminate write is retried with its original token", func(t *testing.T) {
		issuer, server := &tokenIssuer{lifetime: time.Second}, startOrigins(t, injectFaults(newRetryAfterFault(503, "2")))
		doPost(t.Context(), server.newClient(contract, issuer.newOption()), urlA).requireStatus(t, 200, idem.Applied)
		assert.Equal(t, []string{"Bearer secret-1", "Bearer secret-1"}, server.headerValues("Authorization"))
	})
	runWithFakeClock(t, "an indeterminate write is not retried with a new token", func(t *testing.T) {
		issuer, server := &tokenIssuer{}, startOrigins(t, serveInSequence(injectAlways(dropResponse), injectAlways(idemtest.Status(401))))
		result := doPost(t.Context(), server.newClient(contract, issuer.newOption()), urlA)
		result.requireStatus(t, 401, idem.Unknown)
		assert.Equal(t, idem.ReasonUnsafe, result.Reason)
		assert.NotContains(t, server.headerValues("Authorization"), "Bearer secret-2")
	})
	runWithFakeClock(t, "a rerun is not sent with a new token", func(t *testing.T) {
		server := startOrigins(t, serveInSequence(injectAlways(dropResponse), injectAlways(idemtest.Status(401))))
		client, ctx := server.newClient(contract, new(tokenIssuer).newOption()), idem.NewContext(t.Context(), idem.WithOperation("pay"), idem.WithFirstRun())
		doPost(ctx, client, urlA).requireStatus(t, 401, idem.Unknown)
		doPost(ctx, client, urlA).requireError(t, idem.Unknown)
		assert.NotContains(t, server.headerValues("Authorization"), "Bearer secret-2")
	})
	runWithFakeClock(t, "a write is not sent to a replica with a new token from a wrapper", func(t *testing.T) {
		server := startOrigins(t, injectFaults(dropResponse))
		rotatingBase := roundTripperFunc(func(r *http.Request) (*http.Response, error) {
			r = r.Clone(r.Context())
			r.Header.Set("Authorization", keys.Random())
			return server.base.RoundTrip(r)
		})
		doPost(t.Context(), server.newClient(contract, replicas, idem.WithBase(rotatingBase)), urlA).requireError(t, idem.Unknown)
		synctest.Wait()
		assert.Equal(t, "a", server.hostSequence())
	})
}

func TestResumedDownloadRefreshesTokenRepeatedly(t *testing.T) {
	runWithFakeClock(t, "revoked twice", func(t *testing.T) {
		data, issuer := generateBytes(1, 90_000), &tokenIssuer{}
		// The token is revoked during each partial response.
		truncatingHandler := idemtest.Script(idemtest.CutBody(30_000), idemtest.CutBody(30_000)).Handler(serveFile(data, `"v1"`))
		server := startOrigins(t, issuer.requireValidToken(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			issuer.revokedCount.Store(issuer.issuedCount.Load())
			truncatingHandler.ServeHTTP(w, r)
		})))
		doGet(t.Context(), server.newClient(keyed, issuer.newOption()), urlA).requireBody(t, data)
	})
}

func TestAccessTokenFailures(t *testing.T) {
	runWithFakeClock(t, "a failing fetch backs off", func(t *testing.T) {
		var fetchCount atomic.Int64
		start := time.Now()
		client := startOrigins(t).newClient(keyed, idem.WithTokens(urlA, func(context.Context) (string, time.Time, error) {
			fetchCount.Add(1)
			return "token", time.Time{}, map[bool]error{true: assert.AnError}[time.Since(start) < 10*time.Second]
		}))
		for range 1000 {
			require.ErrorIs(t, doPost(t.Context(), client, urlA).err, assert.AnError)
			time.Sleep(10 * time.Millisecond)
		}
		assert.LessOrEqual(t, fetchCount.Load(), int64(10))
		time.Sleep(5 * time.Second)
		doPost(t.Context(), client, urlA).requireStatus(t, 200, idem.Applied)
	})
	runWithFakeClock(t, "a token that arrives expired is used until a 401", func(t *testing.T) {
		tokens := &tokenIssuer{}
		client := startOrigins(t, tokens.requireValidToken(echoHandler)).newClient(keyed, idem.WithTokens(urlA, func(ctx context.Context) (string, time.Time, error) {
			value, _, err := tokens.fetchToken(ctx)
			return value, time.Now().Add(-time.Minute), err
		}))
		for i := range 20 {
			tokens.revokedCount.Store(int64(i / 10))
			doPost(t.Context(), client, urlA).requireStatus(t, 200, idem.Applied)
		}
		assert.EqualValues(t, 2, tokens.issuedCount.Load())
	})
	for name, deniedPath := range map[string]func(int) string{
		"one denied route":   func(int) string { return "/admin/" },
		"many denied routes": func(i int) string { return fmt.Sprint("/admin/", i) },
	} {
		runWithFakeClock(t, name+" and then a revocation", func(t *testing.T) {
			tokens, mux := &tokenIssuer{}, http.NewServeMux()
			mux.Handle("/", tokens.requireValidToken(echoHandler))
			mux.Handle("/admin/", injectAlways(idemtest.Status(401)))
			client := startOrigins(t, mux).newClient(keyed, tokens.newOption())
			var calls sync.WaitGroup
			for i := range 200 {
				if i%70 == 35 {
					tokens.revokedCount.Store(tokens.issuedCount.Load())
				}
				calls.Go(func() { assert.Equal(t, 401, doGet(t.Context(), client, urlA+deniedPath(i)).status) })
				calls.Go(func() { assert.Equal(t, 200, doGet(t.Context(), client, urlA+"/orders").status, i) })
				time.Sleep(101 * time.Millisecond)
			}
			calls.Wait()
			assert.LessOrEqual(t, tokens.issuedCount.Load(), int64(15))
		})
	}
	runWithFakeClock(t, "a new token takes a second to become valid", func(t *testing.T) {
		tokens, validFrom := &tokenIssuer{}, time.Now().Add(2*time.Second)
		server := startOrigins(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			if time.Now().Before(validFrom) {
				w.WriteHeader(http.StatusUnauthorized)
			}
		}))
		doPost(t.Context(), server.newClient(unkeyed, tokens.newOption()), urlA).requireStatus(t, 200, idem.Applied)
		assert.EqualValues(t, 1, tokens.issuedCount.Load())
	})
	runWithFakeClock(t, "short-lived tokens that are all rejected", func(t *testing.T) {
		client := startOrigins(t, injectAlways(idemtest.Status(401))).newClient(keyed, (&tokenIssuer{lifetime: time.Second}).newOption())
		result := doPost(t.Context(), client, urlA)
		result.requireStatus(t, 401, idem.NotApplied)
		assert.Less(t, result.elapsed, 15*time.Second)
	})
}
