package recipes

import (
	"context"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/stripe/stripe-go/v85"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

// stripe-go sets an idempotency key on every POST, even to the OAuth host, where an authorization
// code is single-use.
func TestStripeKeyOutsideThePresetIsNotTrusted(t *testing.T) {
	var headers headerLog
	server := httptest.NewTLSServer(headers.record(keys.DefaultHeader, idemtest.Script(idemtest.LoseReply()).Handler(newJSONHandler(`{}`))))
	t.Cleanup(server.Close)
	base := server.Client().Transport.(*http.Transport)
	base.TLSClientConfig.ServerName = "127.0.0.1" // matches the server's certificate
	base.DialContext = func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, server.Listener.Addr().String())
	}

	_, err := newStripeClient("sk_test", idem.WithBase(base)).OAuth.Create(t.Context(), &stripe.OAuthTokenParams{Code: stripe.String("ac_1")})

	require.Error(t, err)
	assert.Equal(t, idem.Unknown, idem.Inspect(nil, err).Outcome)
	require.Len(t, headers.snapshot(), 1)
	assert.NotEmpty(t, headers.snapshot()[0], "the SDK's key is forwarded")
}
