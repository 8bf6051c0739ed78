// Package operation holds what makes the attempts and redirect hops of a call one logical write: its
// idempotency key, and what is known about its effect. It alone answers whether a request may be sent
// to a given origin now.
package operation

import (
	"cmp"
	"net/http"
	"net/url"
	"sync"
	"time"

	"github.com/idemhttp/idem/classify"
	"github.com/idemhttp/idem/internal/failover"
	"github.com/idemhttp/idem/keys"
)

// Settings are what a client and a call's context say about an operation.
type Settings struct {
	Scope
	Contract keys.Contract
	Groups   failover.Groups
	Journal  *Journal

	IsSafeToRepeat, IsReadOnly bool
	// IsNested says that an outer idem transport makes the retries, and checks that they are safe.
	IsNested bool
}

// An Operation is one redirect hop of a call. It is safe for concurrent use.
type Operation struct {
	settings *Settings
	request  *http.Request // as the transport received it
	api      *keys.API     // that covers request, or nil

	isRead bool
	// isIdempotent says that the write may be repeated even without a key.
	isIdempotent bool
	// followsWrite says that this hop is a read to which a write was redirected.
	followsWrite bool
	// isOrphaned says that this hop follows a redirect, but its previous hop cannot be found.
	isOrphaned bool

	mu            sync.Mutex
	key           key
	record        record
	inFlightCount int
}

// A record is the state that a redirect carries to the next hop.
type record struct {
	firstWrite   *http.Request // the first hop that is a write
	firstSent    time.Time     // of the first keyed attempt
	attemptCount int
	history      classify.History
	isReplayed   bool
	// hasUnkeyedAttempt says that a server could not have recognized some attempt as a repeat of another.
	hasUnkeyedAttempt bool
	// isJournaled says that the journal now has an entry for the key.
	isJournaled bool
	// earlierRun is the journal's entry when the call began, or nil.
	earlierRun *sendSummary

	// These describe the latest attempt.
	sentKey  string
	api      *keys.API
	url      *url.URL
	tokenKey uint64 // its entry for Journal.tokenKeys, or 0
	// credentials has hashes of its Authorization header, as idem saw it and as it was written.
	credentials map[string]uint64
}

// Init makes o the operation of req. If req follows a redirect, previous is that of the previous hop,
// or nil if that cannot be found.
func (o *Operation) Init(req *http.Request, previous *Operation, s *Settings) {
	o.settings, o.request = s, req
	o.isRead = classify.IsSafe(req.Method) || s.IsReadOnly && req.Method == http.MethodPost
	o.isIdempotent = s.IsSafeToRepeat || classify.IsIdempotent(req.Method)
	if previous != nil {
		o.inherit(previous)
	} else if req.Response != nil {
		o.assumePreviousHop(req.Response.Request)
	}
	if !o.isRead {
		o.api = s.Contract.Lookup(req.Method, req.URL)
		o.record.firstWrite = cmp.Or(o.record.firstWrite, req)
		o.chooseKey()
	}
}

// inherit continues the write of the previous hop. Its outcome stays that of the write, whatever
// happens to a read that it leads to.
func (o *Operation) inherit(previous *Operation) {
	previous.mu.Lock()
	defer previous.mu.Unlock()
	if previous.isRead && !previous.followsWrite {
		o.record.attemptCount = previous.record.attemptCount
		return
	}
	o.record, o.key, o.followsWrite = previous.record, previous.key, o.isRead
}

// assumePreviousHop fills in the record of an orphaned hop. If previous, which may be nil, could be
// retried, then an attempt before the redirected one may have applied the write.
func (o *Operation) assumePreviousHop(previous *http.Request) {
	r := &o.record
	o.isOrphaned, o.followsWrite = true, o.isRead
	r.history.MarkRerun()
	if o.isRead {
		return
	}
	r.url = &url.URL{}
	if previous != nil && previous.URL != nil {
		r.url, r.api = previous.URL, o.settings.Contract.Lookup(previous.Method, previous.URL)
	}
	if r.api != nil || r.url.Host == "" {
		r.history.Record(classify.MaybeApplied)
	}
}

// chooseKey takes the key from the operation's name or the caller's header, if there is one.
func (o *Operation) chooseKey() {
	s := o.settings
	switch {
	case s.Name == nil:
		o.adoptCallerKey(findCallerKey(o.request.Header, o.api))
		if !s.FirstSent.IsZero() && !o.key.isStable() && s.FirstRun == nil {
			o.record.history.MarkRerun()
		}
	case !o.key.isStable():
		o.key = key{value: s.Name.Key(), source: fromName}
		if !s.Name.sends.beginCall(s.FirstRun.claim(s.Name.Key())) {
			o.markRerun()
		}
	}
}

// adoptCallerKey makes value the key, unless it is empty or the key is already stable. A header can
// turn out to be a key late, when a hook or a redirect leads to a server that reads it.
func (o *Operation) adoptCallerKey(value string) {
	if value == "" || o.key.isStable() {
		return
	}
	o.key = key{value: unquote(value), source: fromCaller}
	if !o.settings.FirstRun.claim(value) {
		o.markRerun()
	}
}

// markRerun records that an earlier run may have used the key, and looks up where that went.
func (o *Operation) markRerun() {
	r := &o.record
	r.history.MarkRerun()
	if o.settings.IsNested {
		return
	}
	id := newWriteID(r.firstWrite, o.key.value)
	if entry := o.settings.Journal.findIndeterminate(id); entry != nil {
		r.earlierRun, r.isJournaled = &entry.summary, id.matches(*entry)
		if r.firstWrite.Header.Get("Authorization") != "" {
			r.earlierRun.bound.credentials = nil // another account may use the same key
		}
	}
}

// IsRead reports whether the request only reads.
func (o *Operation) IsRead() bool { return o.isRead }

// AttemptCount returns the number of attempts sent, on all hops.
func (o *Operation) AttemptCount() int {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.record.attemptCount
}
