package recipes

import (
	"errors"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

// newWebhookClient returns a client that connects through guardedDialer, whose Control function is to
// reject private addresses.
func newWebhookClient(guardedDialer *net.Dialer) *http.Client {
	client := idem.NewClient(idem.NoKeys(), idem.WithSafeToRepeat(), idem.WithAttemptTimeout(15*time.Second),
		idem.WithTransportConfig(func(t *http.Transport) { t.Proxy, t.DialContext = nil, guardedDialer.DialContext }))
	client.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return client
}

// signEachAttempt signs in the Standard Webhooks scheme, with the time of each attempt.
func signEachAttempt(signer *standardwebhooks.Webhook, eventID string) idem.Option {
	return idem.WithBeforeAttempt(func(req *http.Request) error {
		payload, err := io.ReadAll(req.Body)
		if err != nil {
			return err
		}
		now := time.Now()
		signature, err := signer.Sign(eventID, now, payload)
		req.Header.Set("Webhook-Id", eventID)
		req.Header.Set("Webhook-Timestamp", strconv.FormatInt(now.Unix(), 10))
		req.Header.Set("Webhook-Signature", signature)
		return err
	})
}

func newSigner(t *testing.T) *standardwebhooks.Webhook {
	signer, err := standardwebhooks.NewWebhookRaw([]byte(strings.Repeat("k", 32)))
	require.NoError(t, err)
	return signer
}

// newReceiver returns a handler that responds with 401 unless the signature is valid and recent.
func newReceiver(signer *standardwebhooks.Webhook) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if payload, err := io.ReadAll(r.Body); err != nil || signer.Verify(payload, r.Header) != nil {
			w.WriteHeader(http.StatusUnauthorized)
		}
	})
}

func TestWebhookIsRedeliveredWithSameID(t *testing.T) {
	var eventIDs headerLog
	signer := newSigner(t)
	server := startServer(t, eventIDs.record("Webhook-Id", idemtest.Script(idemtest.Status(500), idemtest.LoseReply()).Handler(newReceiver(signer))))

	report, err := sendPost(idem.NewContext(t.Context(), signEachAttempt(signer, "evt-1"), shortBackoff), newWebhookClient(new(net.Dialer)), server.URL)

	require.NoError(t, err)
	assert.Equal(t, idem.Applied, report.Outcome)
	assert.Equal(t, []string{"evt-1", "evt-1", "evt-1"}, eventIDs.snapshot())
}

func TestWebhookSignatureIsFreshAfterLongWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		signer := newSigner(t)
		faults := idemtest.Script(idemtest.Stall(time.Hour), idemtest.Status(503).WithHeader("Retry-After", "600"))
		ctx := idem.NewContext(t.Context(), signEachAttempt(signer, "evt-1"), idem.WithMaxWait(time.Hour),
			idem.WithBase(idemtest.InMemory(t, faults.Handler(newReceiver(signer)))))

		report, err := sendPost(ctx, newWebhookClient(new(net.Dialer)), "https://customer.example.com/hook")

		require.NoError(t, err)
		assert.Equal(t, idem.Report{Attempts: 3, Outcome: idem.Applied}, summarizeReport(report))
		assert.InDelta(t, 615, report.Took.Seconds(), 5)
	})
}

func TestWebhookToRejectedAddressFailsAtOnce(t *testing.T) {
	errPrivateAddress, counter := errors.New("private address"), idemtest.Script()
	server := startServer(t, counter.Handler(http.NotFoundHandler()))
	dialer := &net.Dialer{Control: func(_, _ string, _ syscall.RawConn) error { return errPrivateAddress }}

	report, err := sendPost(t.Context(), newWebhookClient(dialer), server.URL)

	require.ErrorIs(t, err, errPrivateAddress)
	assert.Equal(t, idem.Report{Attempts: 1, Outcome: idem.NotApplied}, summarizeReport(report))
	assert.Zero(t, counter.Requests())
}

func TestWebhookRedirectIsNotFollowed(t *testing.T) {
	counter := idemtest.Script()
	other := startServer(t, counter.Handler(http.NotFoundHandler()))
	server := startServer(t, http.RedirectHandler(other.URL, http.StatusTemporaryRedirect))

	report, err := sendPost(t.Context(), newWebhookClient(new(net.Dialer)), server.URL)

	require.NoError(t, err)
	assert.Equal(t, http.StatusTemporaryRedirect, report.Status)
	assert.Zero(t, counter.Requests())
}
