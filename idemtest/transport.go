package idemtest

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"syscall"
)

// Transport returns base with the faults injected. Pass it to idem.WithBase.
func (f *Faults) Transport(base http.RoundTripper) http.RoundTripper {
	return &faultTransport{faults: f, base: base}
}

type faultTransport struct {
	faults *Faults
	base   http.RoundTripper
}

func (t *faultTransport) CloseIdleConnections() {
	(&http.Client{Transport: t.base}).CloseIdleConnections()
}

func (t *faultTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	fault := t.faults.nextFault()
	if fault.kind == faultRefuseConnection {
		return nil, simulateRefusedConnection(req)
	}
	if fault.skipHandler {
		switch fault.kind {
		case faultTruncateUpload:
			fault.readPartialUpload(req)
		case faultRejectUpload:
		default:
			drainAndClose(req.Body)
			return fault.buildInjectedResult(req)
		}
		if req.Body != nil {
			req.Body.Close()
		}
		return fault.buildInjectedResult(req)
	}

	resp, err := t.base.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	switch fault.kind {
	case faultDropConnection, faultStatus:
		drainAndClose(resp.Body)
		return fault.buildInjectedResult(req)
	case faultStallResponse:
		if !fault.waitForDelay(req) {
			resp.Body.Close()
			return nil, req.Context().Err()
		}
	case faultTruncateBody, faultStallBody:
		resp.Body = &truncatingReader{ReadCloser: resp.Body, remainingBytes: fault.byteLimit, blockAtLimit: fault.kind == faultStallBody, ctx: req.Context()}
	default:
	}
	return resp, nil
}

// buildInjectedResult returns the response or error that replaces the server's response.
func (f Fault) buildInjectedResult(req *http.Request) (*http.Response, error) {
	if f.kind == faultDropConnection || f.kind == faultTruncateUpload {
		return nil, io.ErrUnexpectedEOF
	}
	recorder := httptest.NewRecorder()
	f.writeStatusResponse(recorder)
	resp := recorder.Result()
	resp.Request = req
	return resp, nil
}

// simulateRefusedConnection reproduces a failed dial in net/http: it calls the GetConn trace hook but
// not GotConn, and closes req.Body.
func simulateRefusedConnection(req *http.Request) error {
	if trace := httptrace.ContextClientTrace(req.Context()); trace != nil && trace.GetConn != nil {
		trace.GetConn(req.URL.Host)
	}
	if req.Body != nil {
		req.Body.Close()
	}
	return &net.OpError{Op: "dial", Net: "tcp", Err: syscall.ECONNREFUSED}
}

// A truncatingReader reads up to remainingBytes of a response body. It then returns
// io.ErrUnexpectedEOF or, with blockAtLimit, blocks until ctx is canceled.
type truncatingReader struct {
	io.ReadCloser
	remainingBytes int64 // negative once the limit is exceeded
	blockAtLimit   bool
	ctx            context.Context
}

func (r *truncatingReader) Read(p []byte) (int, error) {
	if r.remainingBytes < 0 {
		if r.blockAtLimit {
			<-r.ctx.Done()
			return 0, r.ctx.Err()
		}
		return 0, io.ErrUnexpectedEOF
	}
	n, err := r.ReadCloser.Read(p)
	r.remainingBytes -= int64(n)
	if r.remainingBytes < 0 {
		return n + int(r.remainingBytes), nil
	}
	return n, err
}
