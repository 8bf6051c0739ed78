package keys_test

import (
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/keys"
)

func newHostContract(hostEntries ...string) keys.Contract {
	return keys.Custom(keys.API{Hosts: hostEntries})
}

// lookupAPI calls c.Lookup for target, which is "METHOD URL", or "URL" for a POST.
func lookupAPI(t *testing.T, c keys.Contract, target string) *keys.API {
	t.Helper()
	require.NoError(t, c.Err())
	method, rawURL, found := strings.Cut(target, " ")
	if !found {
		method, rawURL = "POST", target
	}
	u, err := url.Parse(rawURL)
	require.NoError(t, err)
	return c.Lookup(method, u)
}

func assertCoverage(t *testing.T, c keys.Contract, coveredTargets, uncoveredTargets []string) {
	t.Helper()
	for _, target := range coveredTargets {
		assert.NotNil(t, lookupAPI(t, c, target), target)
	}
	for _, target := range uncoveredTargets {
		assert.Nil(t, lookupAPI(t, c, target), target)
	}
}

func TestHostEntriesAreNormalized(t *testing.T) {
	for entry, expected := range map[string][2][]string{
		"API.Example.com.":  {{"https://api.example.com/x", "http://Api.Example.COM.:8080"}, {"https://example.com", "https://xapi.example.com", "https://api.example.com.evil.test"}},
		"host:443":          {{"https://host", "http://host:443"}, {"http://host", "https://host:8443"}},
		"*.example.com":     {{"https://a.example.com", "https://a.b.example.com"}, {"https://example.com", "https://notexample.com"}},
		"HTTPS://host/v1/":  {{"https://host/v1", "https://host:443/v1/a", "https://host//v1/a"}, {"http://host/v1", "https://host:8443/v1", "https://host/v10", "https://host/V1", "https://host/v1/../v2", "https://host"}},
		"host/v1/*":         {{"http://host:1/v1/a/b"}, {"http://host/v2"}},
		"http://host/a%20b": {{"http://host/a%20b/c"}, {"http://host/a"}},
		"::1":               {{"http://[::1]:80", "http://[0:0::1]"}, {"http://[::2]"}},
		"[::1]:8080":        {{"http://[::1]:8080"}, {"http://[::1]"}},
		"bücher.example":    {{"https://BÜCHER.example"}, {"https://bucher.example"}},
		"*":                 {{"https://anything", "DELETE http://127.0.0.1:1/x"}},
	} {
		t.Run(entry, func(t *testing.T) { assertCoverage(t, newHostContract(" "+entry+"\t"), expected[0], expected[1]) })
	}
}

func TestValidationErrorNamesInvalidField(t *testing.T) {
	for _, entry := range []string{"", " ", "a b", "a.com,b.com", "a..com", "*example.com", "a.*.com", "host:", "host:0", "host:99999", "host:http", "ftp://host", "https://", "/v1", ":8080", "host/a*", "."} {
		require.ErrorContains(t, newHostContract("valid", entry).Err(), `host 2, "`+entry+`"`)
	}
	for _, entry := range []string{"https://user:secret@host", "host/?token=secret"} {
		require.Error(t, newHostContract(entry).Err())
		assert.NotContains(t, newHostContract(entry).Err().Error(), "secret")
	}
	allHosts := []string{"*"}
	for expected, api := range map[string]keys.API{
		"no hosts":    {},
		"in Header":   {Hosts: allHosts, Header: "A: b"},
		"RetryHeader": {Hosts: allHosts, RetryOnlyIfAsked: true},
		"Methods":     {Hosts: allHosts, Methods: []string{""}},
		"Retention":   {Hosts: allHosts, Retention: -1},
		"Declines":    {Hosts: allHosts, Declines: []int{500}},
		"/a/{id}":     {Hosts: allHosts, Paths: []string{"/a/{id}"}},
	} {
		require.ErrorContains(t, keys.Join(keys.None(), keys.Custom(api)).Err(), expected)
	}
	require.Error(t, keys.Join().Err())
	require.Error(t, keys.Join(keys.Contract{}).Err())
}

func TestMethodsAndPaths(t *testing.T) {
	assertCoverage(t, keys.Custom(keys.API{Hosts: []string{"h"}, Methods: []string{" post"}, Paths: []string{"emails", "/orders/*/capture", "/tree/"}}),
		[]string{"http://h/emails", "http://h/orders/7/capture", "http://h/tree/a/b", "http://h/tree/"},
		[]string{"PUT http://h/emails", "http://h/emails/7/cancel", "http://h/orders/capture", "http://h/orders/7/8/capture", "http://h/tree", "http://h"})
}

func TestMostSpecificContractTakesPrecedence(t *testing.T) {
	joined := keys.Join(newHostContract("*"), newHostContract("*.mollie.com"), newHostContract("api.mollie.com"), keys.Mollie())
	assert.Equal(t, time.Hour, lookupAPI(t, joined, "https://api.mollie.com/v2/payments").Retention)
	assert.Equal(t, keys.DefaultRetention, lookupAPI(t, joined, "https://api.mollie.com/v1").Retention)
}

func TestPresetCoverage(t *testing.T) {
	assertCoverage(t, keys.Join(keys.Stripe(), keys.Adyen(), keys.Mollie()), []string{
		"https://api.stripe.com/v1/charges", "https://files.stripe.com/v1/files", "DELETE https://api.stripe.com/v2/core/accounts/1",
		"https://checkout-test.adyen.com/v71/payments", "https://abc-shop-checkout-live.adyenpayments.com/checkout/v71/payments",
		"https://checkout-test.adyen.com/v72/payments/PSP1/refunds", "https://api.mollie.com/v2/payments",
	}, []string{
		"DELETE https://api.stripe.com/v1/customers/1", "https://connect.stripe.com/oauth/token", "http://api.stripe.com/v1/charges",
		"PATCH https://checkout-test.adyen.com/v71/paymentLinks/1", "https://other.adyenpayments.com/",
		"https://checkout-test.adyen.com/v72/validateShopperId", "https://pal-test.adyen.com/pal/servlet/Payout/v68/payout",
		"https://abc-shop-pal-live.adyenpayments.com/pal/servlet/StoredValue/v46/load",
		"PATCH https://api.mollie.com/v2/payments/1", "https://api.mollie.com/oauth2/tokens",
	})
	assert.True(t, lookupAPI(t, keys.Mollie(), "https://api.mollie.com/v2/payments").PerCredential)
	assert.Equal(t, 30*24*time.Hour, lookupAPI(t, keys.Stripe(), "https://api.stripe.com/v2/x").Retention)
}

func FuzzContract(f *testing.F) {
	f.Add("https://*.example.com:8443/v1", "/orders/*/capture")
	f.Add("[::1]:80", "/")
	f.Fuzz(func(t *testing.T, host, path string) {
		c := keys.Custom(keys.API{Hosts: []string{host}, Paths: []string{path}})
		if c.Lookup("POST", &url.URL{Scheme: "https", Host: "unrelated.invalid", Path: path}) != nil {
			require.NoError(t, c.Err())
			require.Regexp(t, `(?i)\*|unrelated\.invalid|%`, host)
		}
	})
}

func TestReservedHeaderCannotCarryKey(t *testing.T) {
	for _, header := range []string{"Host", " content-length ", "Transfer-Encoding", "Connection", "TE", "Authorization"} {
		contract := keys.Custom(keys.API{Hosts: []string{"*"}, Header: header})
		require.ErrorContains(t, contract.Err(), "cannot carry an idempotency key", header)
	}
}
