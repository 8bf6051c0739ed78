package roundtrip

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"

	"github.com/idemhttp/idem/classify"
)

// describeFailure combines the text of err with what the trace showed. See Result for malformedDetail.
func describeFailure(err error, summary traceSummary) (f classify.Failure, malformedDetail string) {
	switch summary.progress {
	case notConnected:
		f.SendState = classify.NotConnected
	case notWritten:
		f.SendState = classify.Unprocessed
	case untraced, sentOnce, maybeSentMore:
	}

	provenState := f.SendState
	kind, malformedDetail := matchErrorText(err)
	switch kind {
	case invalidRequest:
		provenState, f.IsPermanent = classify.Invalid, true
	case wrongBodyLength:
		f.IsPermanent = true
	case rejectedHandshake: // TLS 1.3 rejects a client after it has begun to write
		provenState, f.IsPermanent = classify.NotConnected, true
	case closingConnection:
		provenState = classify.Unprocessed
	case malformedResponse:
	case unknownText:
		f.IsPermanent = isDeliberate(err, summary)
	}
	if summary.progress != maybeSentMore { // an error proves nothing about an earlier send
		f.SendState = provenState
	}
	return f, malformedDetail
}

// isDeliberate reports whether a proxy, a dialer or the caller's own check has rejected the request.
func isDeliberate(err error, summary traceSummary) bool {
	if status, ok := errors.AsType[tunnelError](err); ok {
		return !isTransientStatus(int(status))
	}
	switch {
	case summary.wasVetoed:
		return true
	case summary.progress != notConnected:
		return false
	case isNetworkError(err):
		return isControlError(err)
	case summary.isTunneling:
		return isTunnelDenied(err)
	}
	return true // from a dialer or a certificate pin
}

func isNetworkError(err error) bool {
	_, isNetError := errors.AsType[net.Error](err)
	return isNetError || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
}

// isControlError reports whether the Control function of a net.Dialer has rejected an address. The dialer
// wraps that error as it does the system's, which are all of type net.Error.
func isControlError(err error) bool {
	opErr, ok := errors.AsType[*net.OpError](err)
	if !ok || opErr.Op != "dial" || isNetworkError(opErr.Err) || errors.Is(opErr.Err, context.Canceled) {
		return false
	}
	_, isResolved := opErr.Addr.(*net.TCPAddr)
	return isResolved
}

// A tunnelError is the status with which a proxy rejected CONNECT.
type tunnelError int

func (e tunnelError) Error() string {
	return fmt.Sprintf("the proxy responded to CONNECT with %d %s", int(e), http.StatusText(int(e)))
}

func isTransientStatus(status int) bool {
	return status >= 500 || status == http.StatusTooManyRequests || status == http.StatusRequestTimeout
}

// isProxyFuncError reports whether err came from the base's Proxy function. Such an error has no
// type, but the function can be called again to compare.
func isProxyFuncError(base http.RoundTripper, req *http.Request, err error) bool {
	t, ok := base.(*http.Transport)
	if !ok || t.Proxy == nil {
		return false
	}
	_, proxyErr := t.Proxy(req)
	return proxyErr != nil && proxyErr.Error() == err.Error()
}

// wrapSchemeMismatch adds http.ErrSchemeMismatch, as http.Client does for an error that is not wrapped.
func wrapSchemeMismatch(err error) error {
	if record, ok := errors.AsType[tls.RecordHeaderError](err); ok && string(record.RecordHeader[:]) == "HTTP/" {
		return fmt.Errorf("%w: %w", http.ErrSchemeMismatch, err)
	}
	return err
}

func isTimeout(err error) bool {
	cause, ok := errors.AsType[net.Error](err)
	return ok && cause.Timeout()
}
