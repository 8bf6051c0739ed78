package property_test

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"time"

	"github.com/idemhttp/idem/keys"
)

// maxCallDuration is the timeout of every call, because a stalled body that cannot be resumed blocks forever.
const maxCallDuration = time.Hour

type generator struct{ *rand.Rand }

func (g generator) pick[T any](choices ...T) T { return choices[g.IntN(len(choices))] }

func (g generator) oneIn(n int) bool { return g.IntN(n) == 0 }

func generateScenario(seed uint64) *scenario {
	g := generator{rand.New(rand.NewPCG(seed, 1))}
	s := &scenario{Servers: g.drawServers(), Client: g.drawClient()}
	template := g.drawOperation() // a program often runs the same code for several operations
	for i := range 1 + g.IntN(3) {
		op := g.pick(template, template, g.drawOperation())
		op.ID, op.runs = fmt.Sprint("op", i), g.drawRuns()
		excludeUnsafeReruns(s, &op)
		s.Operations = append(s.Operations, &op)
	}
	return s
}

func (g generator) drawServers() serverConfig {
	c := serverConfig{
		Protocol:             g.pick(http1, http1, http1TLS, http2, http2),
		Group:                g.pick(noGroup, replicas, fallbacks),
		IsSecondaryPlaintext: g.oneIn(8),
		KeyCoverage:          g.pick(noHosts, allButExternal, listedHosts, listedHosts, wildcard),
		KeyHeader:            g.pick(keys.DefaultHeader, keys.DefaultHeader, "Request-Id"),
		PerCredential:        g.oneIn(3),
		Credentials:          g.pick(noCredentials, accessTokens, accessTokens, accessTokens, callerCredential, hookCredential, rotatingHookCredential),
		HasExternalTokens:    g.oneIn(6),
		TokenLifetime:        g.pick(0, 20*time.Second, 5*time.Minute),
		TokenFetchDuration:   g.pick(0, 0, 2*time.Second),
		FailingTokenFetch:    g.pick(0, 0, 0, 1+g.IntN(3)),
		ResponseSize:         g.pick(0, 4000, 100_000),
		ETag:                 g.pick("", `"v1"`),
	}
	if g.oneIn(4) {
		c.Outage = outage{
			Host:     g.pick(primary, primary, secondary, external),
			Kind:     g.pick(dialRefused, dialTimeout, unavailable),
			Duration: g.pick(50*time.Millisecond, 3*time.Second, 2*time.Minute),
		}
	}
	return c
}

func (g generator) drawClient() clientConfig {
	c := clientConfig{
		HasJar:         g.oneIn(2),
		HasBodyHook:    g.oneIn(4),
		HasRetryRule:   g.oneIn(4),
		MaxAttempts:    g.pick(0, 0, 1+g.IntN(4)),
		AttemptTimeout: g.pick(0, time.Second),
		HedgeDelay:     g.pick(0, time.Second),
		BodyLimit:      g.pick(0, 0, 1+g.Int64N(10_000)),
		RefusalSeed:    g.pick(0, 0, 0, g.Uint64()),
	}
	if g.oneIn(5) {
		c.URLHook = urlHook{Host: g.pick(allHosts...), FirstAttempt: g.pick(1, 1, 2, 3)}
	}
	return c
}

func (g generator) drawKeySource() keySource {
	return g.pick(anonymous, anonymous, anonymous, anonymous, headerKey, hookKey, explicitKey, explicitKey, operationName, operationName,
		nameInName, nameInKey, keyInName, chainedName)
}

func (g generator) drawOperation() operation {
	op := operation{Kind: g.pick(read, write, write, write, write, idempotentWrite, update, update), KeySource: anonymous}
	switch op.Kind {
	case read:
		op.Method = http.MethodGet
	case write:
		op.Method, op.KeySource = g.pick(http.MethodPost, http.MethodPost, http.MethodPatch), g.drawKeySource()
		op.HasOuterSafeToRepeat = op.KeySource.isNamed() && g.oneIn(6)
	case idempotentWrite:
		op.Method, op.KeySource = g.pick(http.MethodPut, http.MethodDelete, http.MethodPost), g.drawKeySource()
	case update:
		op.Method = http.MethodPut
	}
	if op.Kind != update {
		op.BodyKind, op.BodySize = g.pick(bytesBody, bytesBody, oneShotBody, seekableBody), g.pick(0, 1, 5000, 100_000)
		op.HasContentLength, op.HasFirstRun, op.HasFirstSent = g.oneIn(2), g.oneIn(2), g.oneIn(4)
	}
	return op
}

func (g generator) drawRuns() []run {
	runs := []run{g.drawRun(firstRun, g.pick(0, 0, time.Second, time.Minute))}
	defaultScope := g.pick(sameContext, sameContext, newContext, newProcess)
	for range g.pick(0, 0, 1, 1, 2) {
		delay := g.pick(0, time.Second, time.Minute, 10*time.Minute, retention-time.Second, retention+time.Hour)
		runs = append(runs, g.drawRun(g.pick(defaultScope, defaultScope, g.pick(sameContext, newContext, newProcess)), delay))
	}
	return runs
}

func (g generator) drawRun(scope runScope, delay time.Duration) run {
	r := run{Scope: scope, Delay: delay, TimeoutKind: g.pick(cancellation, deadline), Timeout: maxCallDuration}
	if g.oneIn(3) {
		r.TimeoutKind = g.pick(cancellation, deadline, clientTimeout)
		r.Timeout = time.Duration(g.pick(0, g.IntN(100), g.IntN(3000), g.IntN(60_000))) * time.Millisecond
		if r.TimeoutKind == clientTimeout {
			r.Timeout += time.Millisecond // 0 would disable it
		}
	}
	// Most of the rules under test apply only once a write may have been applied.
	if g.oneIn(3) {
		r.Faults = append(r.Faults, loseResponse)
	}
	for range g.pick(g.IntN(3), g.IntN(7)) {
		r.Faults = append(r.Faults, g.drawFault())
	}
	return r
}

// excludeUnsafeReruns removes from op the cases that no client could make safe. Each needs a
// rerun that shares only its key with the earlier call. To know more than that, a client would
// have to store every key without limit, and across processes.
func excludeUnsafeReruns(s *scenario, op *operation) {
	if op.Kind == read || op.Kind == update {
		return // an Update is rerun only after NotApplied
	}
	servers, hook := &s.Servers, s.Client.URLHook
	if op.KeySource.isNamed() && !slices.ContainsFunc(op.runs[1:], func(r run) bool { return r.Scope != sameContext }) {
		return
	}

	// A server outside the contract ignores a key header, which idem only forwards.
	isKeyIgnored := (op.KeySource == headerKey || op.KeySource == hookKey) && !servers.honorsKeys(external)
	// The program's own hook chooses another key store on some attempts, or another credential.
	hookChangesStore := hook.FirstAttempt > 1 && (servers.storeOf(hook.Host) != primary || op.KeySource == anonymous)
	hookChangesCredential := servers.PerCredential && servers.Credentials == rotatingHookCredential
	if isKeyIgnored || hookChangesStore || hookChangesCredential {
		op.runs = op.runs[:1]
	}
	if len(op.runs) == 1 {
		return
	}

	// Only WithFirstSent can tell such a rerun that the key may have expired.
	op.HasFirstSent = op.HasFirstSent || slices.ContainsFunc(op.runs, func(r run) bool { return r.Delay > retention/2 })

	// A server redirects one of the calls to a key store that the other does not reach. The first
	// call of an anonymous write is exempt, since its rerun goes to the origin in its report.
	for i, r := range op.runs {
		if i > 0 || op.KeySource != anonymous {
			op.runs[i].Faults = slices.DeleteFunc(r.Faults, func(f fault) bool { return f.redirect.redirectsWriteToOtherStore(servers) })
		}
	}
}
