// Package recipes tests idem with real third-party libraries against loopback servers.
// docs/libraries.md and docs/testing.md quote these tests.
package recipes
