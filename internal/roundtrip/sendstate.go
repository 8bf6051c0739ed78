package roundtrip

// A sendState is the state of a request's trace.
//
//	idle → connecting → connected → written → responded
//	           ↕            ↑                     │
//	    handshakeFailed     └─────────────────────┘ a wrapper sends another request
//
// Each of these can become returned or stopped, which are final.
type sendState uint32

const (
	idle            sendState = iota // no hook has fired
	connecting                       // the transport has requested a connection
	handshakeFailed                  // the same, and its last TLS handshake failed
	connected                        // it has a connection, and has written nothing on it
	written                          // it has begun to write the header
	responded                        // the first byte of a response has arrived
	returned                         // the base has returned a response
	stopped                          // the request has failed or was aborted, and must write nothing more
)

func (s sendState) isFinal() bool { return s == returned || s == stopped }

// A sendProgress is how far a failed request got.
type sendProgress uint8

const (
	untraced      sendProgress = iota // no hook fired, so nothing is known
	notConnected                      // it requested a connection and got none
	notWritten                        // it got a connection, and provably wrote nothing
	sentOnce                          // it may have reached the server, on one connection
	maybeSentMore                     // an earlier or concurrent send may have reached the server
)

// A traceSummary is what a trace shows about a failed request.
type traceSummary struct {
	connection
	progress sendProgress
	// isTunneling says that the request was waiting for a proxy's response to CONNECT.
	isTunneling bool
	// isOtherHostOnly says that a wrapper got a response from another host, and wrote nothing to the request's.
	isOtherHostOnly bool
	// wasVetoed says that Options.CheckAuthorization stopped the request.
	wasVetoed bool
}
