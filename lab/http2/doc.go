// Package http2 tests the idem client against an HTTP/2 server that is scripted at the frame level,
// to produce what net/http's server does not: REFUSED_STREAM, a GOAWAY at a chosen stream,
// unresponsive streams and malformed headers.
//
// The results depend on net/http internals, so run these tests on each new Go release:
//
//	go test ./lab/http2
package http2
