package recipes

import (
	"context"
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

func newOAuth2Client(origin string, config *clientcredentials.Config) *http.Client {
	tokenClient := idem.NewClient(idem.NoKeys(), idem.WithSafeToRepeat())
	return idem.NewClient(idem.KeysHonoredBy(origin), idem.WithTokens(origin, func(ctx context.Context) (string, time.Time, error) {
		token, err := config.Token(context.WithValue(ctx, oauth2.HTTPClient, tokenClient))
		if err != nil {
			return "", time.Time{}, err
		}
		return token.Type() + " " + token.AccessToken, token.Expiry, nil
	}))
}

// startTokenServer starts a server that issues token-1, token-2 and so on, each valid for one hour.
func startTokenServer(t *testing.T, faults *idemtest.Faults) *clientcredentials.Config {
	var tokenCount atomic.Int64
	server := startServer(t, faults.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		newJSONHandler(fmt.Sprintf(`{"access_token": "token-%d", "expires_in": 3600}`, tokenCount.Add(1))).ServeHTTP(w, r)
	})))
	return &clientcredentials.Config{ClientID: "shop", TokenURL: server.URL, AuthStyle: oauth2.AuthStyleInHeader}
}

func TestOAuth2TokenIsCachedUntilRejected(t *testing.T) {
	var headers headerLog
	api := idemtest.NewAPI(nil)
	server := startServer(t, headers.record("Authorization", idemtest.Script(idemtest.Pass(), idemtest.Status(http.StatusUnauthorized)).Handler(api)))
	client := newOAuth2Client(server.URL, startTokenServer(t, idemtest.Script(idemtest.Status(http.StatusServiceUnavailable))))

	for range 2 {
		_, err := sendPost(t.Context(), client, server.URL)
		require.NoError(t, err)
	}

	assert.Equal(t, []string{"Bearer token-1", "Bearer token-1", "Bearer token-2"}, headers.snapshot())
	assert.Equal(t, 2, api.Effects())
}

func TestOAuth2TokenRequestDoesNotInheritCallOptions(t *testing.T) {
	server := startServer(t, idemtest.NewAPI(nil))
	var reports []idem.Report
	ctx := idem.NewContext(t.Context(), idem.WithOperation("pay", "order-1"), idem.WithDone(func(r idem.Report) { reports = append(reports, summarizeReport(r)) }))

	_, err := sendPost(ctx, newOAuth2Client(server.URL, startTokenServer(t, idemtest.Script())), server.URL)

	require.NoError(t, err)
	assert.Equal(t, []idem.Report{{Key: payKey[0], Attempts: 1, Outcome: idem.Applied}}, reports)
}

func TestOAuth2RejectedCredentials(t *testing.T) {
	api := idemtest.NewAPI(nil)
	server := startServer(t, api)
	rejections := idemtest.Always(idemtest.Status(http.StatusUnauthorized))
	client := newOAuth2Client(server.URL, startTokenServer(t, rejections))

	report, err := sendPost(t.Context(), client, server.URL)

	var retrieveErr *oauth2.RetrieveError
	require.ErrorAs(t, err, &retrieveErr)
	assert.Equal(t, idem.NotApplied, report.Outcome)
	assert.Equal(t, 1, rejections.Requests())
	assert.Zero(t, api.Effects())
}

func TestOAuth2TokenIsNotSentOnCrossOriginRedirect(t *testing.T) {
	var headers headerLog
	otherServer := startServer(t, headers.record("Authorization", newJSONHandler(`{}`)))
	server := startServer(t, http.RedirectHandler(otherServer.URL, http.StatusSeeOther))

	_, err := sendPost(t.Context(), newOAuth2Client(server.URL, startTokenServer(t, idemtest.Script())), server.URL)

	require.NoError(t, err)
	assert.Equal(t, []string{""}, headers.snapshot())
}

// oauth2.Transport as the base gets its tokens where idem cannot see them.
func TestOAuth2TransportAsBase(t *testing.T) {
	unavailable := idemtest.Status(http.StatusServiceUnavailable)
	for name, test := range map[string]struct {
		faults           *idemtest.Faults
		expectedAttempts int
		expectedOutcome  idem.Outcome
	}{
		"wrong secret":      {idemtest.Always(idemtest.Status(http.StatusUnauthorized)), 1, idem.Unknown},
		"transient failure": {idemtest.Script(unavailable, unavailable, unavailable, idemtest.LoseReply()), 5, idem.Applied},
	} {
		t.Run(name, func(t *testing.T) {
			server := startServer(t, idemtest.NewAPI(nil))
			base := &oauth2.Transport{Source: startTokenServer(t, test.faults).TokenSource(t.Context())}
			client := idem.NewClient(idem.KeysHonoredBy(server.URL), idem.WithBase(base), shortBackoff)

			report, _ := sendPost(t.Context(), client, server.URL)

			assert.Equal(t, test.expectedOutcome, report.Outcome)
			assert.Equal(t, test.expectedAttempts, test.faults.Requests())
		})
	}
}
