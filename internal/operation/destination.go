package operation

import (
	"cmp"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/idemhttp/idem/classify"
	"github.com/idemhttp/idem/internal/failover"
	"github.com/idemhttp/idem/internal/origin"
	"github.com/idemhttp/idem/keys"
)

var (
	errStableKeyElsewhere = fmt.Errorf("%w: an earlier run may have used its key at the origin that the request names", classify.ReasonUnsafe)
	errOtherAPI           = fmt.Errorf("%w: the new URL is not known to share idempotency keys with the previous one", classify.ReasonUnsafe)
)

// A destination is where one attempt of a write went.
type destination struct {
	url *url.URL
	api *keys.API
	// redirect is the Location that led there from the origin of the caller's URL, or nil.
	redirect *url.URL
	// credentials is as in a record, and is never modified.
	credentials map[string]uint64
}

func (d destination) isSet() bool { return d.url != nil }

// newDestination describes an attempt of this hop at u, without keeping the path or the query of u.
func (o *Operation) newDestination(u *url.URL, api *keys.API) destination {
	to := destination{url: &url.URL{Scheme: strings.Clone(u.Scheme), Host: strings.Clone(u.Host)}, api: api, credentials: o.record.credentials}
	if o.request.Response == nil || o.isOrphaned {
		return to
	}
	// Repeating a redirect that passed through a third origin could give it credentials that http.Client had dropped.
	previous := o.request.Response.Request
	for hop := previous; hop.Response != nil && hop.Response.Request != nil; hop = hop.Response.Request {
		if origin.Of(hop.Response.Request.URL) != origin.Of(previous.URL) {
			return to
		}
	}
	to.redirect = o.request.URL
	return to
}

// summarizeEarlierCalls returns what the name and the journal know about other calls with the key.
func (o *Operation) summarizeEarlierCalls() sendSummary {
	return o.settings.Name.summarizeSends().merge(o.record.earlierRun)
}

// EarlierRedirect returns the URL to which an earlier call with the same key was redirected, if the
// write may have been applied there and so must not go to the request's own URL. Otherwise it returns nil.
func (o *Operation) EarlierRedirect() *url.URL {
	if o.isRead || !o.key.isStable() || o.request.Response != nil {
		return nil
	}
	bound := o.summarizeEarlierCalls().bound
	if bound.redirect == nil || o.checkRepeat(bound, o.request.URL, o.api) == nil {
		return nil
	}
	return bound.redirect
}

// CheckRetry returns an error unless the last attempt could be repeated after delay.
func (o *Operation) CheckRetry(delay time.Duration) error {
	if o.isRead {
		return nil
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.checkSend(o.record.url, o.record.api, delay, 0, new(o.summarizeEarlierCalls()))
}

// MaySendTo reports whether the request could be sent to u now.
func (o *Operation) MaySendTo(u *url.URL) bool { return o.maySendTo(u, 0) }

// MaySendToInstead is MaySendTo for the case that the attempt in flight turns out to be unsent.
func (o *Operation) MaySendToInstead(u *url.URL) bool { return o.maySendTo(u, 1) }

func (o *Operation) maySendTo(u *url.URL, excludedCount int) bool {
	if o.isRead {
		// An outer transport would not know that the response came from an origin with other data.
		return !o.settings.IsNested || o.relationOf(o.request.URL, u) != failover.Fallbacks
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.checkSend(u, o.lookupAPI(u), 0, excludedCount, new(o.summarizeEarlierCalls())) == nil
}

// CanFailOverIfIndeterminate reports whether the request could still go to another origin of a group
// with this relation after an attempt that may have been applied.
func (o *Operation) CanFailOverIfIndeterminate(relation failover.Relation) bool {
	return o.isRead || relation == failover.Replicas && (o.isIdempotent || o.api != nil)
}

// checkSend returns an error unless the write may be sent to u, which api covers, after delay. It
// ignores excludedCount of the attempts in flight. earlier describes the other calls with the key.
func (o *Operation) checkSend(u *url.URL, api *keys.API, delay time.Duration, excludedCount int, earlier *sendSummary) error {
	if o.settings.Groups != nil {
		if err := cmp.Or(o.checkStableKey(u, api), o.checkPrecondition(u)); err != nil {
			return err
		}
	}
	if o.mayHaveApplied(excludedCount) {
		if err := o.checkRepeat(destination{url: o.record.url, api: o.record.api}, u, api); err != nil {
			return err
		}
	}
	if earlier.bound.isSet() {
		if err := o.checkRepeat(earlier.bound, u, api); err != nil {
			return err
		}
	}
	for _, firstSent := range [...]*time.Time{&o.settings.FirstSent, &earlier.firstSent, &o.record.firstSent} {
		// Round(0) selects the wall clock, since the retention also runs while this machine sleeps.
		if api != nil && !firstSent.IsZero() && time.Since(firstSent.Round(0)) >= api.Retention-delay {
			return expiredError{&keys.ExpiredError{FirstSent: *firstSent, Retention: api.Retention}}
		}
	}
	return nil
}

// checkRepeat returns an error unless a write that may have been applied at from can be repeated at
// u, which api covers.
func (o *Operation) checkRepeat(from destination, u *url.URL, api *keys.API) error {
	switch {
	case o.relationOf(from.url, u) != failover.Replicas:
		return fmt.Errorf("%w: it may have been applied at %q, which is not a replica of %q", classify.ReasonUnsafe, origin.Of(from.url), origin.Of(u))
	case o.isIdempotent:
		return nil
	case api == nil && from.api == nil:
		return classify.ReasonUnsafe
	case !sharesKeys(from.url, u, from.api, api):
		return errOtherAPI
	}
	return nil
}

// checkStableKey keeps a write that an earlier run may have sent at the key store of the origin that
// the request names. An unrelated origin is a hook's or a server's choice, which every run shares.
func (o *Operation) checkStableKey(u *url.URL, api *keys.API) error {
	// With IsSafeToRepeat the key may be in the body, and with IsNested an outer transport may be retrying.
	s, named := o.settings, o.request.URL
	if s.FirstSent.IsZero() && !o.key.isStable() && !s.IsSafeToRepeat && !s.IsNested && !o.isOrphaned {
		return nil
	}
	relation := o.relationOf(named, u)
	if relation == failover.Fallbacks || o.relationOf(o.record.firstWrite.URL, u) == failover.Fallbacks {
		return errStableKeyElsewhere
	}
	isOtherReplica := relation == failover.Replicas && origin.Of(named) != origin.Of(u)
	if isOtherReplica && !o.isIdempotent && o.api != nil && !sharesKeys(named, u, o.api, api) {
		return errStableKeyElsewhere
	}
	return nil
}

// checkPrecondition keeps a conditional write from a fallback, whose resource could match by chance.
func (o *Operation) checkPrecondition(u *url.URL) error {
	if o.request.Header.Get("If-Match") == "" && o.request.Header.Get("If-Unmodified-Since") == "" {
		return nil
	}
	issuer := cmp.Or(o.settings.ETagOrigin, origin.Of(o.record.firstWrite.URL))
	if o.settings.Groups.Between(issuer, origin.Of(u)) == failover.Fallbacks {
		return fmt.Errorf("%w: its precondition is valid only at %q", classify.ReasonUnsafe, issuer)
	}
	return nil
}

// relationOf returns the relation of the origins of two URLs. from is nil if nothing was sent.
func (o *Operation) relationOf(from, to *url.URL) failover.Relation {
	if from == nil || from == to {
		return failover.Replicas
	}
	return o.settings.Groups.Between(origin.Of(from), origin.Of(to))
}

// sharesKeys reports whether a key sent to from, under the API a, is found at to, under b. The two
// URLs must be at one origin or at replicas.
func sharesKeys(from, to *url.URL, a, b *keys.API) bool {
	if a == nil || b == nil || a == b {
		return a == b
	}
	// Another client's contract has its own copy of an API.
	isSameScope := slices.Equal(a.Hosts, b.Hosts) && slices.Equal(a.Paths, b.Paths)
	return (isSameScope || origin.Of(from) != origin.Of(to)) &&
		a.Header == b.Header && a.Quoted == b.Quoted && a.PerCredential == b.PerCredential
}

// An expiredError wraps both the public error and the reason for the report.
type expiredError struct{ *keys.ExpiredError }

func (e expiredError) Unwrap() []error { return []error{e.ExpiredError, classify.ReasonKeyExpired} }
