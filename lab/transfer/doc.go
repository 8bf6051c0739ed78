// Package transfer sends a large file through the idem client: with five truncations, to verify its
// checksum and the heap usage, and without faults, to compare throughput with net/http.
//
// The default file size is 32 MiB, twice the heap limit. For 1 GiB:
//
//	go test ./lab/transfer -v -timeout 30m -mib 1024
//	go test ./lab/transfer -timeout 30m -mib 1024 -run '^$' -bench . -benchtime 41x
package transfer
