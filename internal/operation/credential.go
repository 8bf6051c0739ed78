package operation

import (
	"fmt"
	"hash/maphash"
	"maps"

	"github.com/idemhttp/idem/classify"
)

// This file is for keys.API.PerCredential, where a new Authorization header would apply a write again.

var (
	errCredentialChanged = fmt.Errorf("%w: the server stores keys for each credential, and the credential has changed", classify.ReasonUnsafe)
	errCredentialUnknown = fmt.Errorf("%w: the server stores keys for each credential, and an earlier run may have used this key with another "+
		"access token; use WithFirstRun if the key is new, or set the earlier run's Authorization header on the request", classify.ReasonUnsafe)
)

var hashSeed = maphash.MakeSeed()

// NeedsSameCredential reports whether the next attempt needs the Authorization header of the last.
func (o *Operation) NeedsSameCredential() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.record.api != nil && o.record.api.PerCredential && o.mayHaveApplied(0)
}

// CheckAuthorization returns an error if an attempt in flight must not be written with this header.
// host distinguishes the attempt from a request that a wrapper makes elsewhere, such as for a token.
func (o *Operation) CheckAuthorization(host, authorization string) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.checkCredential("written to "+host, authorization, 1, new(o.summarizeEarlierCalls()))
}

// checkTokenOfRerun returns an error if a rerun has an access token that an earlier run may not have had.
func (o *Operation) checkTokenOfRerun(tokenKey uint64, earlier *sendSummary) error {
	if tokenKey == 0 || !o.record.history.IsRerun() || earlier.isComplete || o.isIdempotent || o.settings.IsNested {
		return nil
	}
	if !o.settings.Journal.hasTokenKey(tokenKey) {
		return errCredentialUnknown
	}
	return nil
}

// checkCredential compares authorization with what earlier attempts had at the same checkpoint, and
// records it. excludedCount is 1 if the attempt is already in flight.
func (o *Operation) checkCredential(checkpoint, authorization string, excludedCount int, earlier *sendSummary) error {
	hash := maphash.String(hashSeed, authorization)
	if bound, ok := earlier.bound.credentials[checkpoint]; ok && hash != bound && !o.isIdempotent {
		return errCredentialChanged
	}
	if last, ok := o.record.credentials[checkpoint]; ok && hash != last && o.mayHaveApplied(excludedCount) {
		if !o.isIdempotent {
			return errCredentialChanged
		}
		o.record.hasUnkeyedAttempt = true
	}
	credentials := map[string]uint64{} // a copy, since earlier hops and the send log share the map
	maps.Copy(credentials, o.record.credentials)
	credentials[checkpoint], o.record.credentials = hash, credentials
	return nil
}
