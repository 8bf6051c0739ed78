package classify

import (
	"compress/flate"
	"compress/gzip"
	"context"
	"crypto/tls"
	"errors"
	"net"
)

// A SendState is how far a request provably got. The type of an error never proves that nothing was
// sent, since a failed dial may be net/http's second. That takes evidence from httptrace.
type SendState uint8

// The send states.
const (
	MaybeSent    SendState = iota // the server may have received the request
	NotConnected                  // no connection was established
	Unprocessed                   // a closing connection rejected the request unread
	Invalid                       // the client rejected the request before sending it
)

// A Failure is what the caller knows about an attempt without a response, apart from its error.
// The zero value assumes the worst.
type Failure struct {
	SendState SendState
	// ContextErr is the error of the call's context, if that has ended.
	ContextErr error
	// HasTimedOut says that the caller's own attempt timeout canceled the attempt.
	HasTimedOut bool
	// IsPermanent says that the same request would fail again, whatever the type of the error.
	IsPermanent bool
	// WasHostReached says that the host has been reached before, so a DNS "not found" is temporary.
	WasHostReached bool
}

// Error classifies an attempt that failed with err.
func Error(err error, f Failure) Classification {
	c := Classification{Effect: NoEffect, Reason: ReasonNotSent}
	if f.SendState == MaybeSent {
		c.Effect, c.Reason = MaybeApplied, ReasonNoResponse
	}
	switch {
	case f.ContextErr != nil:
		c.Reason = ReasonCallEnded
		if errors.Is(f.ContextErr, context.DeadlineExceeded) && f.SendState != Invalid {
			c.Health = HealthTimeout
		}
	case f.IsPermanent || f.SendState == Invalid || isPermanent(err, f.WasHostReached):
		c.Reason = ReasonPermanent
		if f.SendState == NotConnected {
			c.Health = HealthUnreachable
		}
	case f.HasTimedOut:
		c.IsRetryable, c.Health = true, HealthTimeout
	case f.SendState == Unprocessed:
		c.IsRetryable, c.IsUnprocessed = true, true
	default:
		c.IsRetryable, c.Health = true, HealthUnavailable
	}
	return c
}

func isPermanent(err error, wasHostReached bool) bool {
	if dnsErr, ok := errors.AsType[*net.DNSError](err); ok {
		return dnsErr.IsNotFound && !wasHostReached // a name can vanish briefly while a service moves
	}
	if recordErr, ok := errors.AsType[tls.RecordHeaderError](err); ok {
		return recordErr.Conn != nil // set only for the first record, so the server does not speak TLS
	}
	_, isBadCertificate := errors.AsType[*tls.CertificateVerificationError](err)
	_, isBadAddress := errors.AsType[*net.AddrError](err)
	return isBadCertificate || isBadAddress
}

// BodyError classifies a failure to read the body of a successful response. It adds nothing to what
// the status has shown about the write.
func BodyError(err error) Classification {
	_, isCorrupt := errors.AsType[flate.CorruptInputError](err)
	isCorrupt = isCorrupt || errors.Is(err, gzip.ErrChecksum) || errors.Is(err, gzip.ErrHeader)
	return Classification{IsRetryable: !isCorrupt, Effect: NoEffect, Reason: ReasonBodyFailed}
}
