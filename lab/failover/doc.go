// Package failover kills and suspends replicas of examples/ledger that share one PostgreSQL
// database, under load, and verifies every charge against the ledger.
//
//	go test ./lab/failover -v -rounds 20
package failover
