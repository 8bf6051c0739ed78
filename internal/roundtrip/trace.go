package roundtrip

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http/httptrace"
	"net/textproto"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/idemhttp/idem/classify"
)

var errLostConnection = fmt.Errorf("connection closed or stream reset before a response: %w", io.ErrUnexpectedEOF)

// maxInterimResponses limits 1xx responses, which net/http stops doing once Got1xxResponse is set.
const maxInterimResponses = 1000

// A trace follows one request through httptrace, as the state machine of [sendState]. It collects
// the proof that the request was never sent, and aborts it when net/http starts to send it again.
type trace struct {
	hooks    httptrace.ClientTrace
	exchange *Exchange
	// resendProvesUnsent says that net/http resends this request on HTTP/1 only if it wrote no byte.
	resendProvesUnsent bool

	mu sync.Mutex
	// state holds a sendState. It is written under mu, and read without mu for each header field.
	state atomic.Uint32
	// isShared says that another request under the same context, such as a dialer's, has overlapped
	// this one. Both fire the same hooks, so connection events prove nothing from then on.
	isShared bool
	summary  traceSummary // valid in the stopped state

	address      string     // of the requested connection
	current      connection // of the latest send
	latestConn   net.Conn   // the last one handed out, perhaps for a resend that was stopped
	newConn      *newConnection
	sendCount    int
	interimCount int
	currentHost  string    // the Host or :authority of the latest send
	writtenHosts [2]string // the first and the last
	resendCount  int       // writes to one of writtenHosts
}

func (t *trace) init(e *Exchange) {
	t.exchange = e
	t.hooks.GetConn, t.hooks.GotConn, t.hooks.WroteHeaderField = t.onGetConn, t.onGotConn, t.onHeaderField
	if e.req.URL.Scheme == "https" {
		t.hooks.TLSHandshakeDone = t.onHandshakeDone
	}
	if !IsPlainTransport(e.opts.Base) { // only a wrapper can send again after a response
		t.hooks.GotFirstResponseByte, t.hooks.Got1xxResponse = t.onResponse, t.onInterimResponse
	}
}

func (t *trace) getState() sendState  { return sendState(t.state.Load()) }
func (t *trace) setState(s sendState) { t.state.Store(uint32(s)) }

func (t *trace) onGetConn(address string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch state := t.getState(); {
	case state == idle:
		t.address = address
		t.setState(connecting)
	case state == responded, t.sendCount > 0 && !t.current.isNetHTTP:
		t.address = address
	case address != t.address && !state.isFinal():
		// Behind a proxy, one request asks for the proxy's address and then for the server's.
		host, _, _ := net.SplitHostPort(address)
		t.isShared = t.isShared || !strings.EqualFold(host, t.exchange.req.URL.Hostname()) || strings.HasPrefix(t.address, host+":")
	}
	t.stopResend()
}

func (t *trace) onHandshakeDone(_ tls.ConnectionState, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch state := t.getState(); {
	case state == connecting && err != nil:
		t.setState(handshakeFailed)
	case state == handshakeFailed && err == nil:
		t.setState(connecting)
	}
}

func (t *trace) onGotConn(info httptrace.GotConnInfo) {
	e := t.exchange
	var newConn *newConnection
	if info.Reused {
		awaitNewConnection(e.ctx, info.Conn, e.opts.IsRepeatable)
	} else {
		newConn = registerNewConnection(info.Conn)
	}

	t.mu.Lock()
	defer t.mu.Unlock()
	t.stopResend()
	t.latestConn = info.Conn
	if t.getState().isFinal() || t.isShared {
		return
	}
	t.setState(connected)
	t.sendCount++
	t.newConn, t.currentHost = newConn, ""
	t.current = connection{conn: info.Conn, isNetHTTP: IsPlainTransport(e.opts.Base) || isSocket(info.Conn), wasIdle: info.WasIdle}
}

// stopResend aborts a request that asks for another connection although its last one gave no response.
// A wrapper may still fall back from another kind of transport, such as HTTP/3, unless that could
// apply a write twice.
func (t *trace) stopResend() {
	state, c := t.getState(), &t.current
	if state != connected && state != written || t.isShared {
		return
	}
	if !isSocket(c.conn) && (state == connected || !c.isNetHTTP && t.exchange.opts.IsRepeatable) {
		return
	}
	t.stop(t.hasWrittenNothing() || c.protocol == http1 && t.resendProvesUnsent)
	t.exchange.Abort(errLostConnection)
}

// hasWrittenNothing trusts the absence of header events only from net/http, which reports every field.
func (t *trace) hasWrittenNothing() bool { return t.getState() == connected && t.current.isNetHTTP }

// onHeaderField runs on net/http's goroutine, before any byte of the request is sent.
func (t *trace) onHeaderField(name string, values []string) {
	switch {
	case len(values) > 0 && name == "Host":
		t.startWrite(http1, values[0])
	case len(values) > 0 && name == ":authority":
		t.startWrite(http2, values[0])
	case t.getState() < written:
		t.markWritten()
	}
	if t.exchange.opts.CheckAuthorization != nil && len(values) > 0 && strings.EqualFold(name, "Authorization") {
		t.checkAuthorization(values[0])
	}
}

// markWritten is for a transport that does not report the host as its first field.
func (t *trace) markWritten() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.getState() < written {
		t.setState(written)
		t.sendCount = max(t.sendCount, 1)
	}
}

func (t *trace) startWrite(p protocol, host string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	e, state := t.exchange, t.getState()
	if state == returned || t.isShared && host != t.currentHost && !t.isOwnHost(host) {
		return // another request's
	}
	// On a shared trace, only a second write shows a resend.
	if t.isShared && host == t.currentHost && state != stopped && (state != responded || !e.opts.IsRepeatable) {
		t.stop(false)
		e.Abort(errLostConnection)
	}
	if t.getState() == stopped {
		t.preventWrite(p)
		return
	}
	t.setState(written)
	t.currentHost, t.sendCount = host, max(t.sendCount, 1)
	if slices.Contains(t.writtenHosts[:], host) {
		t.resendCount++
	}
	t.writtenHosts = [2]string{cmp.Or(t.writtenHosts[0], host), host}
	t.current.protocol, t.current.isNetHTTP = p, t.current.isNetHTTP || p == http1
	t.newConn.recordWrite(p)
}

// preventWrite closes the connection on which a stopped request is being written. HTTP/1 writes before
// it checks the context. HTTP/2 checks first, so it gets here only by a race, and closing also fails
// the other streams. That is done only to keep an outcome true, or to prevent a duplicate.
func (t *trace) preventWrite(p protocol) {
	isReportedUnsent := t.summary.progress == notWritten
	if p == http1 || isReportedUnsent || t.isShared && !t.exchange.opts.IsRepeatable {
		closeNow(t.latestConn, p == http1 && t.current.protocol == http1 || isReportedUnsent && t.current.isNetHTTP && !isQUIC(t.latestConn))
	}
}

func (t *trace) checkAuthorization(value string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	host := t.currentHost
	if t.isOwnHost(host) {
		host = ""
	}
	if err := t.exchange.opts.CheckAuthorization(host, value); err != nil {
		t.stop(false)
		t.summary.wasVetoed = true
		t.exchange.Abort(err)
		// Only closing can stop the header now, and a handler may act on the header alone.
		closeNow(t.latestConn, !isQUIC(t.latestConn))
	}
}

func (t *trace) isOwnHost(host string) bool {
	req := t.exchange.req
	return strings.EqualFold(host, cmp.Or(req.Host, req.URL.Host))
}

func (t *trace) onResponse() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.getState().isFinal() {
		t.summary.progress = maybeSentMore
	} else {
		t.setState(responded)
	}
}

// onInterimResponse undoes onResponse on HTTP/2, which may still resend after a 1xx.
func (t *trace) onInterimResponse(int, textproto.MIMEHeader) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.getState() == responded && t.current.protocol == http2 {
		t.setState(written)
	}
	t.interimCount++
	if t.interimCount > maxInterimResponses {
		return errors.New("too many 1xx responses")
	}
	return nil
}

// stop enters the stopped state, and summarizes the state before it. isUnsent says that the latest
// send provably wrote nothing.
func (t *trace) stop(isUnsent bool) {
	state := t.getState()
	if state == stopped {
		return
	}
	t.summary = traceSummary{connection: t.current, progress: sentOnce}
	t.summary.isOtherHostOnly = state == responded && !slices.ContainsFunc(t.writtenHosts[:], t.isOwnHost)
	switch {
	case state == idle:
		t.summary.progress = untraced
	case t.isShared, t.sendCount > 1, state == responded:
		t.summary.progress = maybeSentMore
	case t.sendCount == 0:
		u := t.exchange.req.URL
		t.summary.progress = notConnected
		t.summary.isTunneling = u.Scheme == "https" && state == connecting && !strings.EqualFold(t.address, dialAddress(u))
	case isUnsent:
		t.summary.progress = notWritten
	}
	t.setState(stopped)
}

// recordSuccess ends the trace of a request that got a response.
func (t *trace) recordSuccess() (conn connection, wasResent bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.getState() != stopped {
		t.setState(returned)
	}
	t.newConn.recordResponse()
	return t.current, t.resendCount > 0
}

// recordFailure ends the trace of a request that failed. wasCanceled says that HTTP/2 may have returned without
// waiting for its writer. Reporting such a request as unsent may then cost the connection, which only
// the outcome of a write justifies.
func (t *trace) recordFailure(wasCanceled bool) traceSummary {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.stop(t.hasWrittenNothing() && (!wasCanceled || !classify.IsSafe(t.exchange.req.Method)))
	return t.summary
}

// hasWritten reports whether any request was written under the trace.
func (t *trace) hasWritten() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.getState() >= written || t.writtenHosts[0] != ""
}

func (t *trace) getConnection() connection {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.current
}

func (t *trace) isConnecting() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return (t.getState() == connecting || t.getState() == handshakeFailed) && !t.isShared
}
