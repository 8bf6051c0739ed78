// Package crash kills the ledger with SIGKILL while the idem client creates charges, and then
// verifies every charge and receipt. It also kills the orders service, and compares its orders with
// the provider's charges.
//
// The default kill count is small. For the long run:
//
//	go test ./lab/crash -v -kills 50
//
// -seed determines the time and target process of each kill. Which requests a kill interrupts still
// depends on the scheduler.
package crash
