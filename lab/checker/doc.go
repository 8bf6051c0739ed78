// Package checker runs the idemcheck binary against examples/ledger, and then runs a program that
// uses the contract that idemcheck prints.
package checker
