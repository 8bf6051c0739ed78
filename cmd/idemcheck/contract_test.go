package main

import (
	goparser "go/parser"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/internal/probe"
	"github.com/idemhttp/idem/keys"
)

func newPlanForURL(text string) (probe.Plan, error) {
	u, err := parseURL(text)
	if err != nil {
		return probe.Plan{}, err
	}
	return probe.NewPlan(probe.Target{URL: u})
}

func TestContractSource(t *testing.T) {
	plan, err := newPlanForURL("https://api.example.com/charges/?mode=test")
	require.NoError(t, err)
	plan.QuoteKey = true
	assert.Equal(t, `// This covers the path with any query. Only one query was checked.
client := idem.NewClient(keys.Custom(keys.API{
	Hosts:     []string{"https://api.example.com"},
	Methods:   []string{"POST"},
	Paths:     []string{"/charges"},
	Quoted:    true,
	Retention: 5 * time.Minute, // not published: raise it to the value in the API's documentation
}))
`, generateContractSource(plan, 0))
	assert.Contains(t, generateContractSource(plan, 90*time.Minute), "90 * time.Minute,")
	assert.Contains(t, generateContractSource(plan, 61*time.Second), "61 * time.Second,")

	plan.URL.Path = "/orders/*"
	assert.Contains(t, generateContractSource(plan, 0), "No contract can match exactly")
}

// For any URL, the generated contract is valid Go, and covers that endpoint but no other method,
// subpath or subdomain.
func FuzzContract(f *testing.F) {
	for _, path := range []string{"", "/", "/a/", "/a/../b", "/a%2F", "/*", "/%2A", "/{id}", `/"})%0A`, "/é?x#y"} {
		f.Add("https://api.example.com" + path)
	}
	f.Fuzz(func(t *testing.T, text string) {
		plan, err := newPlanForURL(text)
		if err != nil {
			return
		}
		src := generateContractSource(plan, time.Hour)
		api, ok := buildExactAPI(plan)
		if !ok {
			assert.NotContains(t, src, "keys.Custom")
			return
		}
		_, call, _ := strings.Cut(src, "client := ")
		_, err = goparser.ParseExpr(call)
		require.NoError(t, err, src)

		contract, u := keys.Custom(api), plan.URL
		assert.NotNil(t, contract.Lookup("POST", u))
		assert.Nil(t, contract.Lookup("PUT", u))
		assert.Nil(t, contract.Lookup("POST", &url.URL{Scheme: u.Scheme, Host: u.Host, Path: u.Path + "/below"}))
		assert.Nil(t, contract.Lookup("POST", &url.URL{Scheme: u.Scheme, Host: "sub." + u.Host, Path: u.Path}))
	})
}
