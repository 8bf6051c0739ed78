package recipes

import (
	"context"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/time/rate"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

func newRateLimitedClient(contract keys.Contract, limiter *rate.Limiter) *http.Client {
	return idem.NewClient(contract, idem.WithBeforeAttempt(func(req *http.Request) error {
		return limiter.Wait(req.Context())
	}))
}

func TestLimiterCountsEveryAttempt(t *testing.T) {
	faults := idemtest.Script(idemtest.LoseReply(), idemtest.Pass(), idemtest.LoseReply())
	server := startServer(t, faults.Handler(idemtest.NewAPI(nil)))
	client := newRateLimitedClient(idem.KeysHonoredBy(server.URL), rate.NewLimiter(rate.Every(time.Hour), 3))
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()

	report, err := sendPost(ctx, client, server.URL)
	require.NoError(t, err)
	assert.Equal(t, 2, report.Attempts)

	report, err = sendPost(ctx, client, server.URL)
	require.ErrorContains(t, err, "would exceed context deadline")
	assert.Equal(t, idem.Unknown, report.Outcome, "the response to the last permitted attempt was lost")

	report, err = sendPost(ctx, client, server.URL)
	require.ErrorContains(t, err, "would exceed context deadline")
	assert.Equal(t, idem.NotApplied, report.Outcome)
	assert.Equal(t, 3, faults.Requests())
}
