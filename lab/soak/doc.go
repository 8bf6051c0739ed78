// Package soak creates charges in the ledger through toxiproxy, which resets, delays and truncates
// connections, and then verifies each reported outcome against the ledger.
//
// A short soak runs with the other tests. For the long one:
//
//	go test ./lab/soak -v -timeout 30m -operations 100000
package soak
