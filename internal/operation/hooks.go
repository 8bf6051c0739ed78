package operation

import (
	"errors"
	"net/http"
	"slices"
	"strings"
)

// A key from a hook is unknown until the hook has run, so a rerun that fails earlier could
// not report that a previous run may have used it.
var errHookKey = errors.New("not sent, since a WithBeforeAttempt hook set an idempotency key; pass the key to WithKey instead")

// SetKeyForHooks sets the idempotency key on an attempt's request, so that hooks can sign it. Pass the
// result to [Operation.CheckKeyAfterHooks].
func (o *Operation) SetKeyForHooks(req *http.Request) KeyHeader {
	if o.isRead {
		return KeyHeader{}
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.key.setHeader(req.Header, o.lookupAPI(req.URL))
}

// CheckKeyAfterHooks returns an error if the hooks have set a key on req. It then restores the caller's
// key headers, because the hooks may have moved req to a server that uses another header.
func (o *Operation) CheckKeyAfterHooks(req *http.Request, before KeyHeader) error {
	if o.isRead {
		return nil
	}
	api := o.lookupAPI(req.URL)
	o.mu.Lock()
	defer o.mu.Unlock()
	var err error
	for name, values := range req.Header {
		if isKeyHeader(name, nil) || isKeyHeader(name, api) || isKeyHeader(name, o.api) {
			if slices.ContainsFunc(values, func(value string) bool { return o.isNewKey(name, value) }) {
				err = errHookKey
			}
		}
	}

	finalHeader, _, _ := findKeyHeader(req.Header, api)
	RemoveHeader(req.Header, before.name)
	RemoveHeader(req.Header, finalHeader)
	for name, values := range o.request.Header {
		if isSameHeader(name, before.name) || isSameHeader(name, finalHeader) {
			req.Header[name] = slices.Clip(values)
		}
	}
	o.adoptCallerKey(findCallerKey(o.request.Header, api))
	return err
}

// isNewKey reports whether value is neither the operation's key nor one that the caller's
// request has in the header name.
func (o *Operation) isNewKey(name, value string) bool {
	if strings.TrimSpace(value) == "" || unquote(value) == o.key.value {
		return false
	}
	for callerName, values := range o.request.Header {
		if isSameHeader(callerName, name) && slices.Contains(values, value) {
			return false
		}
	}
	return true
}
