// Package uploads tests package tus against tusd's handler, on HTTP/1.1 and HTTP/2.
//
//	go test ./lab/uploads -run TestLargeUpload -v -upload-mib 1024
//	go test ./lab/uploads -run '^$' -bench . -upload-mib 1024
package uploads
