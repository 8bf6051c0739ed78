package e2e_test

import (
	"io"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

// respondWithText responds with status and body.
func respondWithText(status int, body string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(status)
		_, _ = io.WriteString(w, body)
	})
}

func TestApplicationSpecificResponseClassification(t *testing.T) {
	rule := idem.WithRetryRule(func(a idem.Attempt) (idem.Decision, error) {
		if a.Err != nil {
			return idem.NoOpinion, nil
		}
		body, err := io.ReadAll(a.Response.Body)
		return map[string]idem.Decision{"applied": idem.StopApplied, "declined": idem.StopDeclined, "retry": idem.RetryNotApplied}[string(body)], err
	})
	interpretingContract := keys.Custom(keys.API{Hosts: []string{"*"}, Interpret: func(resp *http.Response) keys.Meaning {
		body, _ := io.ReadAll(resp.Body)
		return map[string]keys.Meaning{"applied": keys.Applied, "declined": keys.Declined, "retry": keys.TryAgain}[string(body)]
	}})
	dropHandler := injectAlways(dropResponse)
	for _, tc := range []struct {
		name      string
		responses []http.Handler
		body      string
		outcome   idem.Outcome
		needsKey  bool
	}{
		{"a 200 with errors", []http.Handler{respondWithText(200, "declined")}, "declined", idem.NotApplied, false},
		{"a 200 with a transient error", []http.Handler{respondWithText(200, "retry"), echoHandler}, "payload", idem.Applied, false},
		{"overloaded", []http.Handler{respondWithText(529, "retry"), respondWithText(400, "bad")}, "bad", idem.NotApplied, false},
		{"an exhausted quota", []http.Handler{respondWithText(429, "declined")}, "declined", idem.NotApplied, false},
		{"already created", []http.Handler{dropHandler, respondWithText(409, "applied")}, "applied", idem.Applied, true},
		{"a decline by the application resolves an indeterminate outcome", []http.Handler{dropHandler, respondWithText(200, "declined")}, "declined", idem.NotApplied, true},
		{"a decline by a gateway stays indeterminate", []http.Handler{dropHandler, respondWithText(429, "declined")}, "declined", idem.Unknown, true},
		{"an unprocessed retry stays indeterminate", []http.Handler{dropHandler, respondWithText(529, "retry"), respondWithText(400, "bad")}, "bad", idem.Unknown, true},
	} {
		runWithFakeClock(t, tc.name, func(t *testing.T) {
			for i, contract := range []keys.Contract{interpretingContract, keyed, unkeyed} {
				if i == 2 && tc.needsKey {
					break
				}
				server := startInMemoryServer(t, serveInSequence(tc.responses...))
				result := doPost(t.Context(), server.newClient(contract, []idem.Option{{}, rule, rule}[i]), server.URL)
				result.requireBody(t, []byte(tc.body))
				assert.Equal(t, tc.outcome, result.Outcome, i)
				assert.Len(t, tc.responses, result.Attempts, i)
			}
		})
	}
	runWithFakeClock(t, "without a key, a decline does not resolve an earlier attempt", func(t *testing.T) {
		server := startInMemoryServer(t, serveInSequence(dropHandler, respondWithText(200, "declined")))
		doRequest(server.newClient(unkeyed, rule), newRequest(t.Context(), "PUT", server.URL, nil)).requireStatus(t, 200, idem.Unknown)
	})
	runWithFakeClock(t, "an exhausted quota does not throttle calls", func(t *testing.T) {
		server := startInMemoryServer(t, respondWithText(429, "declined"))
		client := server.newClient(unkeyed, rule)
		for range 20 {
			assert.Zero(t, doPost(t.Context(), client, server.URL).elapsed)
		}
	})
	runWithFakeClock(t, "a rule cannot set the outcome of an attempt without a response", func(t *testing.T) {
		for _, decision := range []idem.Decision{idem.StopApplied, idem.StopDeclined, idem.RetryNotApplied} {
			server := startInMemoryServer(t, dropHandler)
			doPost(t.Context(), server.newClient(unkeyed, idem.WithRetryRule(func(idem.Attempt) (idem.Decision, error) { return decision, nil })), server.URL).requireError(t, idem.Unknown)
			assert.Equal(t, 1, server.requestCount())
		}
	})
	runWithFakeClock(t, "Stop preserves the outcome from the contract", func(t *testing.T) {
		server := startInMemoryServer(t, respondWithText(409, "applied"))
		doPost(t.Context(), server.newClient(interpretingContract, idem.WithRetryRule(func(idem.Attempt) (idem.Decision, error) { return idem.Stop, nil })), server.URL).requireStatus(t, 409, idem.Applied)
	})
}

func TestInProgressConflictIsNotADecline(t *testing.T) {
	server := startServer(t, http1, injectFaults(dropResponse, newRetryAfterFault(409, "0")))
	doPost(t.Context(), server.newClient(keys.Custom(keys.API{Hosts: []string{"*"}, Declines: []int{409}})), server.URL).requireStatus(t, 200, idem.Applied)
}

func TestCustomReplayHeader(t *testing.T) {
	server := startServer(t, http1, injectAlways(idemtest.Status(500).WithHeader("Was-Stored", "TRUE")))
	result := doPost(t.Context(), server.newClient(keys.Custom(keys.API{Hosts: []string{"*"}, ReplayHeader: " was-stored"})), server.URL)
	assert.True(t, result.Replayed)
	assert.Equal(t, 1, result.Attempts)
}

func TestRetryRule(t *testing.T) {
	retryOnLocked := idem.WithRetryRule(func(a idem.Attempt) (idem.Decision, error) {
		if a.Response == nil {
			return idem.NoOpinion, nil
		}
		defer a.Response.Body.Close()
		if prefix, _ := io.ReadAll(io.LimitReader(a.Response.Body, 6)); string(prefix) == "Locked" {
			return idem.Retry, nil
		}
		return idem.NoOpinion, nil
	})
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		server := startServer(t, proto, injectFaults(idemtest.Status(423), dropResponse, serviceUnavailable))
		result := doPost(t.Context(), server.newClient(keyed, retryOnLocked), server.URL)
		result.requireBody(t, []byte("payload"))
		assert.Equal(t, 4, result.Attempts)

		server = startServer(t, proto, injectAlways(idemtest.Status(423)))
		stopRule := idem.WithRetryRule(func(idem.Attempt) (idem.Decision, error) { return idem.Stop, nil })
		result = doPost(idem.NewContext(t.Context(), stopRule), server.newClient(keyed, retryOnLocked), server.URL)
		assert.Equal(t, 1, result.Attempts, "the per-call rule runs before the client's rule")

		failingRule := idem.WithRetryRule(func(idem.Attempt) (idem.Decision, error) { return idem.Retry, assert.AnError })
		result = doPost(t.Context(), server.newClient(keyed, failingRule), server.URL)
		result.requireError(t, idem.NotApplied)
		require.ErrorIs(t, result.err, assert.AnError)
	})
}

func TestRuleMayReadASlowBody(t *testing.T) {
	runWithFakeClock(t, "for longer than the default timeout", func(t *testing.T) {
		data := generateBytes(1, 100)
		server := startInMemoryServer(t, serveWithPause(data, 100*time.Second))
		doPost(t.Context(), server.newClientWithDefaults(keyed, idem.WithRetryRule(func(a idem.Attempt) (idem.Decision, error) {
			_, err := io.ReadAll(a.Response.Body)
			return idem.Stop, err
		})), server.URL).requireBody(t, data)
	})
}

func TestSuccessThatARuleRejectsIsNotApplied(t *testing.T) {
	retryOnErrorBody := idem.WithRetryRule(func(a idem.Attempt) (idem.Decision, error) {
		if body, _ := io.ReadAll(a.Response.Body); string(body) == "error" {
			return idem.Retry, nil
		}
		return idem.NoOpinion, nil
	})
	errorBodyHandler := serveBytes(200, []byte("error"))
	for _, tc := range []struct {
		next    http.Handler
		status  int
		outcome idem.Outcome
	}{{errorBodyHandler, 200, idem.Unknown}, {injectAlways(serviceUnavailable), 503, idem.Unknown}, {injectAlways(idemtest.Status(400)), 400, idem.Unknown}, {echoHandler, 200, idem.Applied}} {
		server := startServer(t, http1, serveInSequence(errorBodyHandler, tc.next))
		doPost(t.Context(), server.newClient(keyed, retryOnErrorBody), server.URL).requireStatus(t, tc.status, tc.outcome)
	}
}
