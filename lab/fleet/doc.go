// Package fleet runs a load scenario in real time: client processes send requests over loopback to
// a server that has an outage and is prone to metastable failure. Each call is then verified
// against the server's ledger.
//
// A small scenario runs by default. The full scenario has 50 processes, and one minute of load each
// for idem and go-retryablehttp:
//
//	go test ./lab/fleet -v -run FullScenario -full
//
// -seed determines the start time and process of each call. The libraries' jitter and the scheduler
// still vary between runs.
package fleet
