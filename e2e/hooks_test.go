package e2e_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
)

func TestBeforeAttempt(t *testing.T) {
	sign := idem.WithBeforeAttempt(func(r *http.Request) error {
		copied, err := r.GetBody()
		if err != nil {
			return err
		}
		body, err := io.ReadAll(copied)
		r.Header.Add("Signature", fmt.Sprint(idem.AttemptNumber(r.Context()), " ", len(r.Header.Get(keyHeader)), " ", string(body)))
		r.Header.Del(keyHeader)
		time.Sleep(time.Minute)
		return err
	})
	runWithFakeClock(t, "signs each attempt, outside its timeout", func(t *testing.T) {
		server := startInMemoryServer(t, injectFaults(serviceUnavailable))
		req := newRequest(t.Context(), "POST", server.URL, strings.NewReader("payload"))
		doRequest(server.newClient(keyed, sign, idem.WithAttemptTimeout(time.Second)), req).requireBody(t, []byte("payload"))
		assert.Equal(t, []string{"1 36 payload", "2 36 payload"}, server.headerValues("Signature"))
		server.requireSameKey(t, 2)
		assert.Empty(t, req.Header)
	})
	for failingAttempt, outcome := range map[int]idem.Outcome{1: idem.NotApplied, 2: idem.Unknown} {
		server := startServer(t, http1, injectFaults(serviceUnavailable))
		body := &closeCountingBody{Reader: strings.NewReader("payload")}
		result := doRequest(server.newClient(keyed, idem.WithBeforeAttempt(func(r *http.Request) error {
			return map[int]error{failingAttempt: assert.AnError}[idem.AttemptNumber(r.Context())]
		})), newRequest(t.Context(), "POST", server.URL, body))
		result.requireError(t, outcome)
		require.ErrorIs(t, result.err, assert.AnError)
		assert.Equal(t, failingAttempt-1, result.Attempts)
		assert.EqualValues(t, 1, body.closeCount.Load())
	}
}
