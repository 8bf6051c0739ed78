package roundtrip

import (
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"net/http/httptrace"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idemhttp/idem/classify"
)

// A scriptedBase fires hooks as a wrapper around net/http would, and then fails.
type scriptedBase struct {
	script func(*httptrace.ClientTrace)
	err    error
}

func (b scriptedBase) RoundTrip(req *http.Request) (*http.Response, error) {
	b.script(httptrace.ContextClientTrace(req.Context()))
	return nil, b.err
}

func TestRejectionProvesNothingAboutAnotherSend(t *testing.T) {
	writeRequest := func(hooks *httptrace.ClientTrace) {
		hooks.GetConn("api.test:443")
		hooks.GotConn(httptrace.GotConnInfo{Conn: new(net.TCPConn), Reused: true})
		hooks.WroteHeaderField(":authority", []string{"api.test"})
	}
	scriptsWithAnotherSend := map[string]func(*httptrace.ClientTrace){
		"after a response": func(hooks *httptrace.ClientTrace) {
			writeRequest(hooks)
			hooks.GotFirstResponseByte()
			hooks.GetConn("api.test:443")
		},
		"on the second write": func(hooks *httptrace.ClientTrace) {
			writeRequest(hooks)
			hooks.GotFirstResponseByte()
			writeRequest(hooks)
		},
		"while a dialer makes a request": func(hooks *httptrace.ClientTrace) {
			hooks.GetConn("api.test:443")
			hooks.GetConn("tokens.test:443")
			writeRequest(hooks)
		},
	}
	const certificateRequired = tls.AlertError(116)
	goAway := errors.New(cannotRetryPrefix + "http2: Transport received Server's graceful shutdown GOAWAY] after Request.Body was written")
	badHandshake := &net.OpError{Op: "remote error", Err: certificateRequired}
	for err, expected := range map[error]classify.SendState{goAway: classify.Unprocessed, badHandshake: classify.NotConnected} {
		getSendState := func(script func(*httptrace.ClientTrace)) classify.SendState {
			return sendRequest(t, scriptedBase{script, err}, "https://api.test", 0, nil).Failure.SendState
		}
		assert.Equal(t, expected, getSendState(writeRequest), err)
		for name, script := range scriptsWithAnotherSend {
			assert.Equal(t, classify.MaybeSent, getSendState(script), "%v, %s", err, name)
		}
	}
}
