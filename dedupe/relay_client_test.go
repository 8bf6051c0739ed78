package dedupe_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/keys"
)

// newPerCredentialClient returns an idem client for origin that makes one attempt for each
// call. Its first fetchFailureCount token fetches fail, and the others return a new token.
func newPerCredentialClient(origin, tokenPrefix string, fetchFailureCount int64) *http.Client {
	var fetchCount atomic.Int64
	contract := keys.Custom(keys.API{Hosts: []string{origin}, PerCredential: true})
	return idem.NewClient(contract, idem.WithMaxAttempts(1), idem.WithTokens(origin, func(context.Context) (string, time.Time, error) {
		number := fetchCount.Add(1)
		if number <= fetchFailureCount {
			return "", time.Time{}, errors.New("the token endpoint is unavailable")
		}
		return fmt.Sprint(tokenPrefix, number), time.Time{}, nil
	}))
}

func TestPerCredentialClientDeliversCalls(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		rc := newScriptedReceiver(t)
		a.startRelay(newPerCredentialClient(rc.URL, "token-", 1), time.Hour)
		// The first call also has the failed token fetch. The 401 makes the client resend with a new token.
		for _, script := range []string{"201", "500,201", "cut,201", "425,201", "401,425,201"} {
			assert.Equal(t, http.StatusCreated, a.sendForStatus(script, dedupe.Call{URL: rc.URL + "/" + script}), script)
		}
	})
}

func TestPerCredentialClientDoesNotResendAnIndeterminateCallWithAnotherToken(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		var newTokenRequestCount atomic.Int64
		rc := newReceiver(t, func(w http.ResponseWriter, r *http.Request, _ int) {
			if r.Header.Get("Authorization") == "old-1" {
				w.WriteHeader(http.StatusInternalServerError)
				return
			}
			newTokenRequestCount.Add(1)
		})
		id := a.mustEnqueue(dedupe.Call{URL: rc.URL})[0]
		stop := a.startRelay(newPerCredentialClient(rc.URL, "old-", 0), time.Hour)
		a.waitForRowCount("dedupe_outbox WHERE last_error LIKE 'status 500%'", 1)
		stop()

		stop = a.startRelay(newPerCredentialClient(rc.URL, "new-", 0), time.Hour)
		a.waitForRowCount("dedupe_outbox WHERE last_error LIKE '%another access token%'", 1)
		stop()
		a.ageCalls(time.Hour)
		a.startRelay(newPerCredentialClient(rc.URL, "new-", 0), time.Hour)
		assert.True(t, a.waitForDeadLetter().Expired)
		assert.Zero(t, newTokenRequestCount.Load())

		require.NoError(t, a.Requeue(t.Context(), id, dedupe.ReceiverAsked))
		a.waitForRowCount("dedupe_outbox", 0)
		assert.EqualValues(t, 1, newTokenRequestCount.Load())
	})
}

func TestRejectionAfterIdemClientRetryIsNotFinal(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		rc := newScriptedReceiver(t)
		a.startRelay(idem.NewClient(idem.KeysHonoredBy(rc.URL)), time.Hour)
		assert.Equal(t, http.StatusCreated, a.sendForStatus("indeterminate", dedupe.Call{URL: rc.URL + "/500,404,201"}))
		assert.Equal(t, http.StatusNotFound, a.sendForStatus("unprocessed", dedupe.Call{URL: rc.URL + "/425,404,201"}))
	})
}
