// Package proxies tests idem behind real nginx and haproxy processes, on Linux. It verifies every
// reported outcome against the backend's ledger, while the proxy reloads and times out, and the
// backend closes connections and crashes.
//
// A test is skipped if its proxy is not installed, or fails if
// IDEM_REQUIRE_PROXIES is 1. For a long run:
//
//	go test ./lab/proxies -v -run Load -rounds 30
package proxies
