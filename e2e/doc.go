// Package e2e holds the end-to-end tests of package idem. They use its public API against
// loopback servers, or against in-memory servers under testing/synctest.
package e2e
