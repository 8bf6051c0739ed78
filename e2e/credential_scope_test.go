package e2e_test

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

func TestPerCredentialKeyIsNotRetriedWithNewCredential(t *testing.T) {
	contract := keys.Custom(keys.API{Hosts: []string{"*"}, PerCredential: true})
	rotateCredential := func(r *http.Request) {
		r.Header.Set("Authorization", fmt.Sprint("Bearer ", idem.AttemptNumber(r.Context())))
	}
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		for name, withRotation := range map[string]func(*testServer) idem.Option{
			"by a hook": func(*testServer) idem.Option { return newHookFromAttempt(1, rotateCredential) },
			"by a wrapper": func(server *testServer) idem.Option {
				return idem.WithBase(roundTripperFunc(func(r *http.Request) (*http.Response, error) {
					r = r.Clone(r.Context())
					rotateCredential(r)
					return server.base.RoundTrip(r)
				}))
			},
		} {
			server := startServer(t, proto, injectFaults(dropResponse))
			result := doPost(t.Context(), server.newClient(contract, withRotation(server)), server.URL)
			result.requireError(t, idem.Unknown)
			require.ErrorContains(t, result.err, "credential", name)
			assert.Equal(t, 1, server.requestCount(), name)

			server = startServer(t, proto, injectFaults(dropResponse))
			doPost(t.Context(), server.newClient(contract, withRotation(server)), server.URL, "Authorization", "Bearer 1").requireError(t, idem.Unknown)
			assert.Equal(t, 1, server.requestCount(), name)

			server = startServer(t, proto, serveInSequence(abortAfterBytes(3, echoHandler), echoHandler))
			doPost(t.Context(), server.newClient(contract, withRotation(server)), server.URL).requireTruncatedBody(t, []byte("payload"))

			server = startServer(t, proto, injectFaults(idemtest.Status(429)))
			doPost(t.Context(), server.newClient(contract, withRotation(server)), server.URL).requireStatus(t, 200, idem.Applied)
		}
		server := startServer(t, proto, injectFaults(dropResponse))
		doPost(t.Context(), server.newClient(contract), server.URL, "Authorization", "static").requireStatus(t, 200, idem.Applied)

		server = startServer(t, proto, injectFaults(dropResponse))
		staticCredentialBase := roundTripperFunc(func(r *http.Request) (*http.Response, error) {
			r = r.Clone(r.Context())
			r.Header.Set("Authorization", "static")
			return server.base.RoundTrip(r)
		})
		doPost(t.Context(), server.newClient(contract, idem.WithBase(staticCredentialBase)), server.URL).requireStatus(t, 200, idem.Applied)
	})
}

// A handler may apply a write without reading the body (an order cancellation, for example),
// so the request header must not be sent either.
func TestRequestHeaderIsNotSentWithNewCredential(t *testing.T) {
	contract := keys.Custom(keys.API{Hosts: []string{"*"}, PerCredential: true})
	forEachProtocol(t, func(t *testing.T, proto protocol) {
		for range 10 {
			server := startServer(t, proto, injectFaults(dropResponse))
			client := server.newClient(contract, idem.WithBase(roundTripperFunc(func(r *http.Request) (*http.Response, error) {
				r = r.Clone(r.Context())
				r.Header.Set("Authorization", keys.Random())
				return server.base.RoundTrip(r)
			})))
			doPost(t.Context(), client, server.URL).requireError(t, idem.Unknown)
			doPost(t.Context(), server.newClient(contract), server.URL).requireStatus(t, 200, idem.Applied) // any leaked request header would arrive before this request
			assert.Equal(t, 2, server.requestCount())
		}
	})
}

func TestCredentialIsCheckedWhenWrapperChangesHost(t *testing.T) {
	server := startServer(t, http1, injectFaults(dropResponse))
	rotatingBase := roundTripperFunc(func(r *http.Request) (*http.Response, error) {
		r = r.Clone(r.Context())
		r.Host = "bücher.test"
		r.Header.Set("Authorization", keys.Random())
		return server.base.RoundTrip(r)
	})
	contract := keys.Custom(keys.API{Hosts: []string{"*"}, PerCredential: true})
	doPost(t.Context(), server.newClient(contract, idem.WithBase(rotatingBase)), server.URL).requireError(t, idem.Unknown)
	assert.Equal(t, 1, server.requestCount())
}
