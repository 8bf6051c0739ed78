package property_test

import (
	"bytes"
	"net/http"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idemhttp/idem"
)

// checkResourcesReleased runs as soon as the last call has returned.
func checkResourcesReleased(t *testing.T, sim *simulation, calls []*call) {
	synctest.Wait()
	for _, c := range calls {
		expected := int64(1)
		if c.isRedirected {
			expected++ // http.Client closes the body again before it follows a redirect
		}
		if body := c.requestBody; body != nil && body.closeCount.Load() != expected {
			t.Errorf("close count: %s closed its request body %d times, expected %d", c.id(), body.closeCount.Load(), expected)
		}
	}
	time.Sleep(100 * time.Millisecond) // net/http drains a closed response body for up to 50 ms
	sim.network.transport.CloseIdleConnections()
	synctest.Wait()
	if count := sim.network.openConnCount.Load(); count != 0 {
		t.Errorf("connection leak: %d connections are open", count)
	}
}

// checkLedger compares the calls with what the servers received and executed.
func checkLedger(t *testing.T, sim *simulation, calls []*call) {
	effects := map[*operation][]effect{}
	for _, s := range sim.stores {
		for _, e := range s.listEffects() {
			effects[e.operation] = append(effects[e.operation], e)
		}
	}
	for _, op := range sim.Operations {
		checkAtMostOneEffect(t, &sim.Servers, op, effects[op])
		checkDocument(t, op, effects[op])
	}
	for _, c := range calls {
		requests := filterRequests(sim.listRequests(), c.operation, c.runIndex)
		checkAttemptCount(t, c, requests)
		checkResponseBody(t, sim, c)
		if c.operation.Kind != read {
			checkOutcome(t, c, effects[c.operation])
			checkKeys(t, &sim.Servers, c, requests)
		}
	}
	for _, r := range sim.listRequests() {
		checkCredentials(t, &sim.Servers, r)
	}
}

// checkAtMostOneEffect counts the executions of an idempotent write in one store as one effect.
func checkAtMostOneEffect(t *testing.T, servers *serverConfig, op *operation, effects []effect) {
	var stores []string
	for _, e := range effects {
		if name := servers.storeOf(e.host); op.Kind != idempotentWrite || !slices.Contains(stores, name) {
			stores = append(stores, name)
		}
	}
	if len(stores) > 1 {
		t.Errorf("duplicate effect: %s (%s) was applied in %v", op.ID, op.Kind, stores)
	}
}

func checkDocument(t *testing.T, op *operation, effects []effect) {
	for _, e := range effects {
		if op.Kind == update && e.newDocument != appendEntry(e.oldDocument, op.ID) {
			t.Errorf("corrupted update: %s replaced %q with %q", op.ID, e.oldDocument, e.newDocument)
		}
	}
}

// checkOutcome compares the reported outcome with the ledger. NotApplied must also hold for the
// earlier runs, because it allows the caller to use a new key.
func checkOutcome(t *testing.T, c *call, effects []effect) {
	switch c.report.Outcome {
	case idem.Applied:
		if !slices.ContainsFunc(effects, func(e effect) bool { return !e.appliedAt.After(c.endedAt) }) {
			t.Errorf("false Applied: %s has no effect in the ledger", c.id())
		}
	case idem.NotApplied:
		if slices.ContainsFunc(effects, func(e effect) bool { return e.runIndex <= c.runIndex }) {
			t.Errorf("false NotApplied: %s has an effect in the ledger", c.id())
		}
	case idem.Unknown:
	}
}

func checkKeys(t *testing.T, servers *serverConfig, c *call, requests []request) {
	op := c.operation
	var sentKeys []string
	for _, r := range requests {
		switch {
		case r.method == http.MethodGet:
		case servers.honorsKeys(r.host):
			sentKeys = append(sentKeys, r.key)
		case op.KeySource == anonymous && c.runIndex == 0 && r.key != "":
			t.Errorf("unexpected key: %s sent %q to %s, which is outside the contract", c.id(), r.key, r.host)
		}
	}
	if slices.Contains(sentKeys, "") {
		t.Errorf("missing key: %s sent the keys %q", c.id(), sentKeys)
	}
	// Each round of an Update has a key of its own.
	if op.Kind != update && slices.ContainsFunc(sentKeys, func(key string) bool { return key != c.report.Key }) {
		t.Errorf("key mismatch: %s reported %q and sent %q", c.id(), c.report.Key, sentKeys)
	}
	// An unsent write also has a key, unless a hook set the key, which idem rejects.
	isKeyed := len(sentKeys) > 0 || op.KeySource != hookKey && servers.honorsKeys(external)
	if isKeyed && c.report.Outcome == idem.Unknown && c.report.Key == "" {
		t.Errorf("Unknown without a key: %s", c.id())
	}
}

func checkAttemptCount(t *testing.T, c *call, requests []request) {
	// The report of an Update omits its GETs, and after http.Client.Timeout a report may lack the attempt count.
	isCounted := c.operation.Kind != update && c.operation.runs[c.runIndex].TimeoutKind != clientTimeout
	if isCounted && c.report.Attempts < len(requests) {
		t.Errorf("attempt count: %s reported %d attempts for %d requests", c.id(), c.report.Attempts, len(requests))
	}
}

// checkRequestBody runs for each request body that a server has read to its end.
func checkRequestBody(t *testing.T, record request, r *http.Request, body []byte) {
	op := record.operation
	// A 301, 302 or 303 leads to a GET without a body.
	isBodyDropped := r.Method == http.MethodGet && len(body) == 0 && slices.ContainsFunc(op.runs[record.runIndex].Faults,
		func(f fault) bool { return f.redirect.status != 0 && !f.redirect.preservesMethod() })
	if op.Kind != update && !isBodyDropped && !bytes.Equal(body, generateRequestBody(op)) {
		t.Errorf("corrupted request: %s sent %d bytes that differ from its %d", r.Header.Get(callHeader), len(body), op.BodySize)
	}
}

// checkResponseBody expects the content of one store, or a prefix of it and an error.
func checkResponseBody(t *testing.T, sim *simulation, c *call) {
	if c.status != http.StatusOK || c.operation.Kind == update {
		return
	}
	for _, s := range sim.stores {
		if bytes.Equal(s.content, c.body) || c.readErr != nil && bytes.HasPrefix(s.content, c.body) {
			return
		}
	}
	t.Errorf("corrupted response: %s got %d bytes that match no store", c.id(), len(c.body))
}

// checkCredentials allows a credential at any host in its owner's group, because failover preserves headers.
func checkCredentials(t *testing.T, servers *serverConfig, r request) {
	for _, authorization := range r.header.Values("Authorization") {
		if !servers.mayReceiveCredential(r.host, parseCredentialOwner(authorization)) {
			t.Errorf("credential leak: %s received %q", servers.originOf(r.host), authorization)
		}
	}
	for _, cookie := range (&http.Request{Header: r.header}).Cookies() {
		if servers.groupOf(cookie.Value) != servers.groupOf(r.host) {
			t.Errorf("cookie leak: %s received a cookie of %s", r.host, cookie.Value)
		}
	}
}

// checkStoredCookie runs when the jar stores cookie for host. Only replicas share sessions.
func checkStoredCookie(sim *simulation, host string, cookie *http.Cookie) {
	if sim.Servers.storeOf(cookie.Value) != sim.Servers.storeOf(host) {
		sim.t.Errorf("misplaced cookie: the jar stored a cookie of %s for %s", cookie.Value, host)
	}
}
