package property_test

import (
	"io"
	"net/http"
	"net/http/cookiejar"
	"net/url"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

// newClient returns a client without state, as in a new process.
func newClient(sim *simulation) *http.Client {
	options := append(buildPolicyOptions(sim), buildOriginOptions(sim)...)
	client := idem.NewClient(buildContract(&sim.Servers), append(options, buildHooks(sim)...)...)
	if sim.Client.HasJar {
		jar, _ := cookiejar.New(nil) // it never fails
		client.Jar = checkedJar{Jar: jar, sim: sim}
	}
	return client
}

func buildContract(servers *serverConfig) keys.Contract {
	api := keys.API{Header: servers.KeyHeader, Retention: retention, PerCredential: servers.PerCredential}
	switch servers.KeyCoverage {
	case noHosts:
		return idem.NoKeys()
	case allButExternal:
		api.Hosts = []string{primary, secondary}
	case listedHosts:
		api.Hosts = allHosts
	case wildcard:
		api.Hosts = []string{"*"}
	}
	return keys.Custom(api)
}

func buildPolicyOptions(sim *simulation) []idem.Option {
	c := sim.Client
	var base http.RoundTripper = sim.network.transport
	if c.RefusalSeed != 0 {
		base = idemtest.Random(c.RefusalSeed, 0.3, idemtest.Refuse()).Transport(base)
	}
	options := []idem.Option{idem.WithBase(base), idem.WithHedging(c.HedgeDelay)}
	if c.MaxAttempts > 0 {
		options = append(options, idem.WithMaxAttempts(c.MaxAttempts))
	}
	if c.AttemptTimeout > 0 {
		options = append(options, idem.WithAttemptTimeout(c.AttemptTimeout))
	}
	if c.BodyLimit > 0 {
		options = append(options, idem.WithBodyLimit(c.BodyLimit))
	}
	if c.HasRetryRule {
		options = append(options, idem.WithRetryRule(func(a idem.Attempt) (idem.Decision, error) {
			if a.Err != nil || a.Response.StatusCode >= 400 {
				return idem.Retry, nil
			}
			return idem.NoOpinion, nil
		}))
	}
	return options
}

func buildOriginOptions(sim *simulation) (options []idem.Option) {
	servers := &sim.Servers
	switch servers.Group {
	case replicas:
		options = append(options, idem.WithReplicas(servers.originOf(primary), servers.originOf(secondary)))
	case fallbacks:
		options = append(options, idem.WithFallbacks(servers.originOf(primary), servers.originOf(secondary)))
	case noGroup:
	}
	if servers.Credentials == accessTokens {
		options = append(options, idem.WithTokens(servers.originOf(primary), sim.issuer.newTokenFetcher(primary)))
	}
	if servers.HasExternalTokens {
		options = append(options, idem.WithTokens(servers.originOf(external), sim.issuer.newTokenFetcher(external)))
	}
	return options
}

// originalHostKey is the context key for the host in the URL of the caller's request.
type originalHostKey struct{}

func buildHooks(sim *simulation) (options []idem.Option) {
	addHook := func(hook func(*http.Request)) {
		options = append(options, idem.WithBeforeAttempt(func(req *http.Request) error {
			hook(req)
			return nil
		}))
	}
	if hook := sim.Client.URLHook; hook.Host != "" {
		addHook(func(req *http.Request) {
			if idem.AttemptNumber(req.Context()) >= hook.FirstAttempt {
				rewriteRequestHost(req, hook.Host, &sim.Servers)
			}
		})
	}
	if kind := sim.Servers.Credentials; kind == hookCredential || kind == rotatingHookCredential {
		addHook(func(req *http.Request) {
			// After a redirect away from primary the hook does not check the host, because idem documents
			// that it removes the hook's headers.
			isHostChosenByCaller := req.Response == nil || sim.Client.URLHook.Host != "" || req.Context().Value(originalHostKey{}) != primary
			switch {
			case isHostChosenByCaller && !sim.Servers.mayReceiveCredential(req.URL.Host, primary):
			case kind == hookCredential:
				req.Header.Set("Authorization", staticCredential)
			default:
				req.Header.Set("Authorization", sim.issuer.rotateCredential())
			}
		})
	}
	if sim.Client.HasBodyHook {
		addHook(func(req *http.Request) {
			if req.Body != nil {
				_, _ = io.CopyN(io.Discard, req.Body, 100)
			}
		})
	}
	return options
}

// rewriteRequestHost sets the destination of req to host. A hook that changes the host is
// responsible for credentials, so it also removes the headers that host must not receive.
func rewriteRequestHost(req *http.Request, host string, servers *serverConfig) {
	if servers.groupOf(host) != servers.groupOf(req.URL.Host) {
		req.Header.Del("Cookie")
	}
	if !servers.mayReceiveCredential(host, primary) {
		req.Header.Del("Authorization")
	}
	origin, _ := url.Parse(servers.originOf(host))
	req.URL.Scheme, req.URL.Host, req.Host = origin.Scheme, host, ""
}
