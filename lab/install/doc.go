// Package install verifies that a program outside the checkout can install each module and
// command from a git URL. It tests the HEAD commit:
//
//	go test ./lab/install -install
package install
