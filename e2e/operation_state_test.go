package e2e_test

import (
	"context"
	"net/http"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

func TestOperationNameNestedByLoopFailsBeforeSending(t *testing.T) {
	for name, nestName := range map[string]func(ctx context.Context, id string) context.Context{
		"directly": func(ctx context.Context, id string) context.Context { return withOperationName(ctx, "charge", id) },
		"through a step": func(ctx context.Context, id string) context.Context {
			return withOperationName(withOperationName(ctx, "charge", id), "pay")
		},
		"through a key": func(ctx context.Context, id string) context.Context {
			return idem.NewContext(ctx, idem.WithKey(id), idem.WithOperation("charge"))
		},
	} {
		runWithFakeClock(t, name, func(t *testing.T) {
			server := startOrigins(t)
			client, ctx := server.newClient(keyed), nestName(t.Context(), "0")
			doPost(ctx, client, urlA).requireStatus(t, 200, idem.Applied)
			for id := 1; id < 4; id++ {
				ctx = nestName(ctx, strconv.Itoa(id))
				result := doPost(ctx, client, urlA)
				result.requireError(t, idem.Unknown)
				require.ErrorContains(t, result.err, `inside another name that starts with "charge"`)
			}
			assert.Equal(t, 1, server.requestCount())
			doGet(ctx, client, urlA).requireStatus(t, 200, idem.Applied)
		})
	}
}

func TestOuterKeyIsPartOfOperationName(t *testing.T) {
	runWithFakeClock(t, "keys", func(t *testing.T) {
		client := startOrigins(t).newClient(keyed)
		sendKey := func(opts ...idem.Option) string {
			return doPost(idem.NewContext(t.Context(), opts...), client, urlA).Key
		}
		pay := idem.WithOperation("pay")
		assert.Equal(t, keys.Derive("a", "pay"), sendKey(idem.WithKey("a"), pay))
		assert.Equal(t, keys.Derive("b", "pay"), sendKey(idem.WithKey("a"), idem.WithKey("b"), pay))
		assert.Equal(t, keys.Derive("order", "1", "a", "pay"), sendKey(idem.WithOperation("order", "1"), idem.WithKey("a"), pay))
		assert.Equal(t, "a", sendKey(pay, idem.WithKey("a")))
	})
}

func TestOperationNameResetsSafeToRepeat(t *testing.T) {
	for name, option := range map[string]idem.Option{"WithOperation": idem.WithOperation("mail"), "WithKey": idem.WithKey("mail")} {
		runWithFakeClock(t, name, func(t *testing.T) {
			server, safeToRepeat := startOrigins(t, injectFaults(dropResponse)), idem.WithSafeToRepeat()
			require.ErrorContains(t, doPost(idem.NewContext(idem.NewContext(t.Context(), safeToRepeat), option), server.newClient(unkeyed), urlA).err, "needs a key")
			require.ErrorContains(t, doPost(idem.NewContext(t.Context(), option), server.newClient(unkeyed, safeToRepeat), urlA).err, "needs a key")
			assert.Zero(t, server.requestCount())
			doPost(idem.NewContext(t.Context(), safeToRepeat, option), server.newClient(unkeyed), urlA).requireStatus(t, 200, idem.Applied)
			doPost(idem.NewContext(idem.NewContext(t.Context(), option), safeToRepeat), server.newClient(unkeyed), urlA).requireStatus(t, 200, idem.Applied)
		})
	}
}

func TestOperationRecordsOriginOfIndeterminateWrite(t *testing.T) {
	singleAttempt := idem.WithMaxAttempts(1)
	runWithFakeClock(t, "a later redirect is not followed", func(t *testing.T) {
		server, ctx := startOrigins(t, injectFaults(dropResponse, newRedirectFault(307, urlB))), withOperationName(t.Context(), "charge")
		doPost(ctx, server.newClient(keyed, singleAttempt), urlA).requireError(t, idem.Unknown)
		result := doPost(ctx, server.newClient(keyed, singleAttempt), urlA)
		result.requireError(t, idem.Unknown)
		assert.Equal(t, urlA, result.Origin)
		doPost(ctx, server.newClient(idem.KeysHonoredBy("*"), singleAttempt), urlA).requireStatus(t, 200, idem.Applied)
		assert.Equal(t, "aaa", server.hostSequence())
	})
	runWithFakeClock(t, "a later redirect to a replica is followed", func(t *testing.T) {
		server, ctx := startOrigins(t, injectFaults(dropResponse, newRedirectFault(307, urlB))), withOperationName(t.Context(), "charge")
		client := server.newClient(keyed, singleAttempt, replicas)
		doPost(ctx, client, urlA).requireError(t, idem.Unknown)
		doPost(ctx, client, urlA).requireStatus(t, 200, idem.Applied)
	})
	runWithFakeClock(t, "an earlier redirect is repeated", func(t *testing.T) {
		server, ctx := startOrigins(t, injectFaults(newRedirectFault(307, urlB)), injectFaults(dropResponse)), withOperationName(t.Context(), "charge")
		client := server.newClient(keyed, singleAttempt)
		doPost(ctx, client, urlA, "Authorization", "secret").requireError(t, idem.Unknown)
		doPost(ctx, client, urlA, "Authorization", "secret").requireBody(t, []byte("payload"))
		assert.Equal(t, "abb", server.hostSequence())
		assert.Equal(t, []string{"secret", "", ""}, server.headerValues("Authorization"))
	})
	runWithFakeClock(t, "a concurrent call", func(t *testing.T) {
		server, ctx := startOrigins(t, injectFaults(idemtest.Stall(time.Second), newRedirectFault(307, urlB))), withOperationName(t.Context(), "charge")
		client := server.newClient(keyed)
		var first sync.WaitGroup
		first.Go(func() { doPost(ctx, client, urlA) })
		synctest.Wait()
		doPost(ctx, client, urlA).requireError(t, idem.Unknown)
		first.Wait()
		assert.Equal(t, "aa", server.hostSequence())
	})
	runWithFakeClock(t, "a hook chooses another origin", func(t *testing.T) {
		server, ctx := startOrigins(t, injectFaults(dropResponse)), withOperationName(t.Context(), "charge")
		doPost(ctx, server.newClient(keyed, singleAttempt, rewriteHostToA), urlB).requireError(t, idem.Unknown)
		doPost(ctx, server.newClient(keyed, singleAttempt), urlB).requireError(t, idem.Unknown)
		assert.Equal(t, "a", server.hostSequence())
	})
	runWithFakeClock(t, "a rejection does not pin the origin", func(t *testing.T) {
		server, ctx := startOrigins(t, injectFaults(idemtest.Status(401), newRedirectFault(307, urlB))), withOperationName(t.Context(), "charge")
		doPost(ctx, server.newClient(keyed), urlA).requireStatus(t, 401, idem.Unknown)
		doPost(ctx, server.newClient(keyed), urlA).requireStatus(t, 200, idem.Applied)
	})
	runWithFakeClock(t, "WithFirstRun does not clear an indeterminate outcome", func(t *testing.T) {
		server, ctx := startOrigins(t, injectFaults(dropResponse, idemtest.Status(401))), withOperationName(t.Context(), "charge")
		doPost(idem.NewContext(ctx, idem.WithFirstRun()), server.newClient(keyed, singleAttempt), urlA).requireError(t, idem.Unknown)
		doPost(idem.NewContext(ctx, idem.WithFirstRun()), server.newClient(keyed, singleAttempt), urlA).requireStatus(t, 401, idem.Unknown)
	})
}

func TestOperationRecordsFirstSendTime(t *testing.T) {
	for name, opts := range map[string][]idem.Option{
		"WithOperation":         {idem.WithOperation("charge")},
		"WithKey":               {idem.WithKey("k")},
		"a later WithFirstSent": {idem.WithKey("k"), idem.WithFirstSent(time.Date(2100, 1, 1, 0, 0, 0, 0, time.UTC))},
	} {
		runWithFakeClock(t, name, func(t *testing.T) {
			server, start := startOrigins(t, injectAlways(dropResponse)), time.Now()
			client, ctx := server.newClient(keyed, idem.WithMaxAttempts(1)), idem.NewContext(t.Context(), opts...)
			for range 2 {
				doPost(ctx, client, urlA).requireError(t, idem.Unknown)
				time.Sleep(12 * time.Hour)
			}
			var expired *idem.KeyExpiredError
			require.ErrorAs(t, doPost(ctx, client, urlA).err, &expired)
			assert.True(t, start.Equal(expired.FirstSent))
			assert.Equal(t, 2, server.requestCount())
		})
	}
}

func TestRerunRequiresOriginalAccessToken(t *testing.T) {
	contract, singleAttempt := keys.Custom(keys.API{Hosts: []string{"*"}, PerCredential: true}), idem.WithMaxAttempts(1)
	for name, sendWithKey := range map[string]func(ctx context.Context, client *http.Client, key string) callResult{
		"WithKey": func(ctx context.Context, client *http.Client, key string) callResult {
			return doPost(idem.NewContext(ctx, idem.WithKey(key)), client, urlA)
		},
		"header": func(ctx context.Context, client *http.Client, key string) callResult {
			return doPost(ctx, client, urlA, keyHeader, key)
		},
	} {
		runWithFakeClock(t, name, func(t *testing.T) {
			server, tokens := startOrigins(t, injectAlways(dropResponse)), &tokenIssuer{lifetime: time.Hour}
			client := server.newClient(contract, tokens.newOption(), singleAttempt)
			key := doPost(t.Context(), client, urlA).Key
			sendWithKey(t.Context(), client, key).requireError(t, idem.Unknown)
			require.Equal(t, key, server.requireSameKey(t, 2), "the token is still the same")

			time.Sleep(time.Hour)
			restartedClient := server.newClient(contract, tokens.newOption(), singleAttempt)
			for _, client := range []*http.Client{client, restartedClient} {
				result := sendWithKey(t.Context(), client, key)
				result.requireError(t, idem.Unknown)
				require.ErrorContains(t, result.err, "WithFirstRun")
				assert.Equal(t, key, result.Key)
			}
			require.Equal(t, 2, server.requestCount())

			sendWithKey(idem.NewContext(t.Context(), idem.WithFirstRun()), restartedClient, "new")
			doPost(t.Context(), restartedClient, urlA, keyHeader, key, "Authorization", "Bearer secret-1")
			assert.Equal(t, 4, server.requestCount())
		})
	}
	runWithFakeClock(t, "an operation that was not applied may use a new token", func(t *testing.T) {
		client := startOrigins(t, injectFaults(idemtest.Status(429))).newClient(contract, (&tokenIssuer{lifetime: time.Hour}).newOption(), singleAttempt)
		ctx := idem.NewContext(t.Context(), idem.WithOperation("pay"), idem.WithFirstRun())
		doPost(ctx, client, urlA).requireStatus(t, 429, idem.NotApplied)
		time.Sleep(time.Hour)
		doPost(ctx, client, urlA).requireStatus(t, 200, idem.Applied)
	})
}

func TestClientRecordsIndeterminateWrites(t *testing.T) {
	singleAttempt := idem.WithMaxAttempts(1)
	runWithFakeClock(t, "for a rerun under a new context", func(t *testing.T) {
		server := startOrigins(t, injectFaults(dropResponse, newRedirectFault(307, urlB)))
		client := server.newClient(keyed, singleAttempt)
		key := doPost(t.Context(), client, urlA).Key
		rerun := func() callResult { return doPost(idem.NewContext(t.Context(), idem.WithKey(key)), client, urlA) }
		rerun().requireError(t, idem.Unknown)
		time.Sleep(25 * time.Hour)
		var expired *idem.KeyExpiredError
		require.ErrorAs(t, rerun().err, &expired)
		assert.Equal(t, "aa", server.hostSequence())
		doPost(t.Context(), client, urlC, keyHeader, key).requireStatus(t, 200, idem.Applied)
	})
	runWithFakeClock(t, "until they have an outcome", func(t *testing.T) {
		client := startOrigins(t, injectFaults(dropResponse)).newClient(keyed, singleAttempt)
		doPost(withOperationName(t.Context(), "daily"), client, urlA).requireError(t, idem.Unknown)
		for range 2 {
			doPost(withOperationName(t.Context(), "daily"), client, urlA).requireStatus(t, 200, idem.Applied)
			time.Sleep(25 * time.Hour)
		}
	})
	runWithFakeClock(t, "although another account succeeds with the same key", func(t *testing.T) {
		client := startOrigins(t, injectFaults(dropResponse, dropResponse)).newClient(keyed, singleAttempt)
		charge := func(account string) callResult {
			return doPost(withOperationName(t.Context(), "invoice"), client, urlA, "Authorization", account)
		}
		charge("first").requireError(t, idem.Unknown)
		charge("second").requireError(t, idem.Unknown)
		charge("second").requireStatus(t, 200, idem.Applied)
		time.Sleep(25 * time.Hour)
		var expired *idem.KeyExpiredError
		require.ErrorAs(t, charge("first").err, &expired)
		require.ErrorAs(t, charge("first, with a new token").err, &expired)
	})
	runWithFakeClock(t, "including the redirect chain", func(t *testing.T) {
		server := startOrigins(t, injectFaults(newRedirectFault(308, "/charges/"), newRedirectFault(307, urlB)), injectFaults(dropResponse))
		client := server.newClient(keyed, singleAttempt)
		doPost(withOperationName(t.Context(), "charge"), client, urlA).requireError(t, idem.Unknown)
		doPost(withOperationName(t.Context(), "charge"), client, urlA).requireStatus(t, 200, idem.Applied)
		assert.Equal(t, "aabb", server.hostSequence())
	})
	runWithFakeClock(t, "including a credential set by a hook", func(t *testing.T) {
		server := startOrigins(t, injectFaults(dropResponse))
		rotate := newRequestHook(func(r *http.Request) { r.Header.Set("Authorization", keys.Random()) })
		client := server.newClient(keys.Custom(keys.API{Hosts: []string{"*"}, PerCredential: true}), singleAttempt, rotate)
		doPost(t.Context(), client, urlA, keyHeader, doPost(t.Context(), client, urlA).Key).requireError(t, idem.Unknown)
		assert.Equal(t, 1, server.requestCount())
	})
}

func TestFirstRunOfNamedOperation(t *testing.T) {
	runWithFakeClock(t, "a concurrent call may have applied it", func(t *testing.T) {
		client := startOrigins(t, injectFaults(newRetryAfterFault(429, "1"), passThrough, idemtest.Status(401))).newClient(keyed)
		ctx := idem.NewContext(t.Context(), idem.WithOperation("charge"), idem.WithFirstRun())
		time.AfterFunc(time.Second/2, func() { doPost(ctx, client, urlA) })
		doPost(ctx, client, urlA).requireStatus(t, 401, idem.Unknown)
	})
	runWithFakeClock(t, "a key that no server has stored does not expire", func(t *testing.T) {
		client := startOrigins(t, injectFaults(idemtest.Status(401))).newClient(keyed)
		ctx := idem.NewContext(t.Context(), idem.WithOperation("charge"), idem.WithFirstRun())
		doPost(ctx, client, urlA).requireStatus(t, 401, idem.NotApplied)
		time.Sleep(25 * time.Hour)
		doPost(ctx, client, urlA).requireStatus(t, 200, idem.Applied)
	})
	runWithFakeClock(t, "a nested transport has the tokens", func(t *testing.T) {
		contract := keys.Custom(keys.API{Hosts: []string{"*"}, PerCredential: true})
		inner := startOrigins(t).newClient(contract, new(tokenIssuer).newOption())
		doPost(t.Context(), idem.NewClient(contract, idem.WithBase(inner.Transport)), urlA).requireStatus(t, 200, idem.Applied)
	})
}
