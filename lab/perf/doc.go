// Package perf measures idem beside go-retryablehttp, failsafe-go and rehttp:
// in retry storms on a virtual clock, and in the time that each adds to a call.
// The script "run" in this folder makes the figures of docs/performance.md.
package perf
