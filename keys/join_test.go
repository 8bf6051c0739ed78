package keys_test

import (
	"net/http"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

func newAPI(host string, paths ...string) keys.API {
	return keys.API{Hosts: []string{host}, Paths: paths}
}

func TestJoinSelectsMoreSpecificContractInEitherOrder(t *testing.T) {
	const payouts = "https://h/v1/payouts"
	for name, c := range map[string]struct {
		general, specific keys.API
		target            string
	}{
		"path and path":                {newAPI("h", "/v1/"), newAPI("h", "/v1/payouts"), payouts},
		"path and base URL":            {newAPI("https://h", "/v1/"), newAPI(payouts), payouts},
		"path and schemeless base URL": {newAPI("h", "/v1/"), newAPI("h/v1/payouts"), payouts},
		"base URL and path":            {newAPI("https://h/v1"), newAPI("h", "/v1/payouts"), payouts},
		"base URL and base URL":        {newAPI("https://h/v1"), newAPI("h/v1/payouts"), payouts},
		"default port and path":        {newAPI("h:443"), newAPI(payouts), payouts},
		"subtree and exact path":       {newAPI(payouts), newAPI("h", "/v1/payouts"), payouts},
		"root path and scheme":         {newAPI("h", "/"), newAPI("https://h"), payouts},
		"wildcard and literal segment": {newAPI("h", "/v1/*"), newAPI("h", "/v1/payouts"), payouts},
		"nested subtrees":              {newAPI("h", "/v1/"), newAPI("h", "/v1/payouts/"), payouts + "/7"},
		"unmatched longer path":        {newAPI("h", "/v1/", "/v1/a/b/c"), newAPI("h", "/", "/v1/payouts"), payouts},
		"base URL within its Paths":    {newAPI("h", "/v1/*/"), newAPI("h/v1/payouts", "/v1/"), payouts + "/7"},
		"wildcard hosts":               {newAPI("*", "/v1/"), newAPI("*", "/v1/payouts"), payouts},
		"host precedes path":           {newAPI("*", "/v1/payouts"), newAPI("h"), payouts},
		"custom port precedes path":    {newAPI("h", "/v1/payouts"), newAPI("h:8443"), "https://h:8443/v1/payouts"},
		"port and scheme":              {newAPI("h:8443"), newAPI("https://h:8443"), "https://h:8443/v1"},
		"methods":                      {newAPI("h"), keys.API{Hosts: []string{"h"}, Methods: []string{"POST"}}, payouts},
	} {
		t.Run(name, func(t *testing.T) {
			c.general.Header, c.specific.Header = "General", "Specific"
			general, specific := keys.Custom(c.general), keys.Custom(c.specific)
			require.NotNil(t, lookupAPI(t, general, c.target))

			assert.Equal(t, "Specific", lookupAPI(t, keys.Join(general, specific), c.target).Header)
			assert.Equal(t, "Specific", lookupAPI(t, keys.Join(specific, general), c.target).Header)
		})
	}
}

func TestJoinSelectsEarlierOfEqualContracts(t *testing.T) {
	first, second := newAPI("h", "/v1/"), newAPI("h", "/v1/")
	first.Header = "First"

	assert.Equal(t, "First", lookupAPI(t, keys.Join(keys.Custom(first), keys.Custom(second)), "https://h/v1/a").Header)
}

func TestJoinedContractAppliesRetriedWriteOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		specific := newAPI("h", "/v1/payouts")
		specific.Header = "Payout-Key"
		payouts := endpoint{target: "https://h/v1/payouts", header: specific.Header, contract: func() keys.Contract {
			return keys.Join(keys.Custom(newAPI("h", "/v1/")), keys.Custom(specific))
		}}
		server, client := payouts.startServer(t, idemtest.LoseReply())

		report, err := payouts.sendWrite(t, client)

		require.NoError(t, err)
		assert.Equal(t, idem.Applied, report.Outcome)
		assert.Equal(t, http.StatusOK, report.Status)
		assert.Equal(t, 1, server.effectCount())
	})
}
