package operation

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"

	"github.com/idemhttp/idem/classify"
	"github.com/idemhttp/idem/internal/failover"
	"github.com/idemhttp/idem/internal/origin"
	"github.com/idemhttp/idem/keys"
)

var (
	errNoStableKey = errors.New("not sent, since a write with WithOperation, WithKey or WithFirstSent needs a key that " +
		"survives a rerun; make sure that it has a name or key and that the contract lists its server, or use WithSafeToRepeat or WithReadOnly")
	errLostKey = errors.New("redirect not followed, since the key is lost: a wrapper has replaced Response.Request")
)

// SendParams describe an attempt that may be sent.
type SendParams struct {
	// API is nil unless the request has a key that the server honors.
	API *keys.API
	// Key is the idempotency key on the request, if any.
	Key string
	// IsRepeatable says that a second copy of the request could not apply a write twice.
	IsRepeatable bool

	url      *url.URL
	tokenKey uint64 // as in a record
}

// UnmatchableETag makes a conditional write fail with 412, unless it is redirected.
const UnmatchableETag = `"idem-issued-by-another-origin"`

// Admit sets the idempotency key on req, which must otherwise be final, and returns an error if req
// may not be sent. hasToken says that its Authorization is from idem.WithTokens. After a success, call
// [Operation.RecordSend] or [Operation.Withdraw].
func (o *Operation) Admit(req *http.Request, hasToken bool) (params SendParams, err error) {
	if o.isRead {
		return SendParams{IsRepeatable: true}, nil
	}
	api := o.lookupAPI(req.URL)
	o.mu.Lock()
	defer o.mu.Unlock()
	params = SendParams{API: api, url: req.URL, IsRepeatable: o.isIdempotent || api != nil}
	params.Key, err = o.setCheckedKey(req.Header, api)
	if err != nil {
		return params, err
	}
	if issuer := o.settings.ETagOrigin; issuer.Host != "" && o.settings.Groups.Between(issuer, origin.Of(req.URL)) != failover.Replicas {
		req.Header.Set("If-Match", UnmatchableETag)
	}
	if hasToken && api != nil && api.PerCredential {
		params.tokenKey = hashTokenKey(req.Header.Get("Authorization"), params.Key)
	}

	if o.settings.Name == nil {
		return params, o.checkAttempt(req, params, o.summarizeEarlierCalls())
	}
	return params, o.settings.Name.sends.reserve(func(earlier sendSummary) (destination, error) {
		err := o.checkAttempt(req, params, earlier.merge(o.record.earlierRun))
		return o.newDestination(req.URL, api), err
	})
}

// checkAttempt returns an error if sending req could apply the write twice.
func (o *Operation) checkAttempt(req *http.Request, params SendParams, earlier sendSummary) error {
	err := o.checkSend(req.URL, params.API, 0, 0, &earlier)
	if err != nil || params.API == nil || !params.API.PerCredential {
		return err
	}
	if err := o.checkTokenOfRerun(params.tokenKey, &earlier); err != nil {
		return err
	}
	return o.checkCredential("admitted", req.Header.Get("Authorization"), 0, &earlier)
}

func (o *Operation) lookupAPI(u *url.URL) *keys.API {
	if u == o.request.URL {
		return o.api
	}
	return o.settings.Contract.Lookup(o.request.Method, u)
}

// setCheckedKey sets the key in h and returns it, or returns why it is unusable at api.
func (o *Operation) setCheckedKey(h http.Header, api *keys.API) (string, error) {
	isFirstAttempt := o.record.attemptCount == 0
	header := o.key.setHeader(h, api)
	if isFirstAttempt {
		o.record.sentKey = header.value // for the report, even if the attempt is not sent
	}

	needsStableKey := o.settings.Name != nil || !o.settings.FirstSent.IsZero()
	switch {
	case o.isOrphaned && api != nil && header.isRandom:
		return "", errLostKey
	case needsStableKey && !o.isIdempotent && (api == nil || header.isRandom):
		return "", errNoStableKey
	case api != nil && api.MaxKeyLength > 0 && !header.isRandom && len(unquote(header.value)) > api.MaxKeyLength:
		if isFirstAttempt && !o.isOrphaned {
			o.record.history = classify.History{} // an earlier run cannot have sent this key either
		}
		return "", fmt.Errorf("not sent, since its key is longer than the server's limit of %d bytes", api.MaxKeyLength)
	}
	return header.value, nil
}
