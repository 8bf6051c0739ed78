package operation

import (
	"cmp"
	"time"

	"github.com/idemhttp/idem/classify"
)

// RecordSend counts an attempt that [Operation.Admit] has allowed with params, and that is sent now.
func (o *Operation) RecordSend(params *SendParams, now time.Time) {
	o.mu.Lock()
	defer o.mu.Unlock()
	r := &o.record
	r.attemptCount++
	o.inFlightCount++
	if o.isRead {
		return
	}
	r.api, r.url, r.sentKey, r.tokenKey = params.API, params.url, cmp.Or(params.Key, r.sentKey), params.tokenKey
	o.settings.FirstRun.claim(params.Key) // even a random key may come back as the caller's
	r.hasUnkeyedAttempt = r.hasUnkeyedAttempt || params.API == nil
	if params.API != nil && r.firstSent.IsZero() {
		r.firstSent = now
	}
}

// Withdraw undoes a successful [Operation.Admit] whose request is not sent after all.
func (o *Operation) Withdraw() {
	if name := o.settings.Name; name != nil && !o.isRead {
		name.sends.release(classify.NoEffect, nil)
	}
}

// RecordResult records the end of an attempt that was sent.
func (o *Operation) RecordResult(effect classify.Effect, isReplayed bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.inFlightCount--
	if !o.followsWrite {
		o.record.history.Record(effect)
		o.record.isReplayed = isReplayed
	}
	if o.isRead {
		return
	}
	if name := o.settings.Name; name != nil {
		name.sends.release(effect, o.record.credentials)
	}
	o.updateJournal(effect)
}

// RecordTrailerSuccess records a success that only the response's trailer has shown.
func (o *Operation) RecordTrailerSuccess() {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !o.followsWrite {
		o.record.history.Record(classify.Succeeded)
		o.updateJournal(classify.Succeeded)
	}
}

func (o *Operation) updateJournal(effect classify.Effect) {
	r, journal := &o.record, o.settings.Journal
	if r.tokenKey != 0 && (effect == classify.MaybeApplied || effect == classify.Succeeded) {
		journal.storeTokenKey(r.tokenKey)
	}
	isIndeterminate := r.history.Outcome() == classify.Unknown
	if r.api == nil || o.settings.IsNested || effect == classify.NoEffect || isIndeterminate == r.isJournaled {
		return
	}
	r.isJournaled = isIndeterminate
	id := newWriteID(r.firstWrite, r.sentKey)
	if isIndeterminate {
		journal.storeIndeterminate(id, sendSummary{firstSent: r.firstSent, bound: o.newDestination(r.url, r.api)}.merge(r.earlierRun))
	} else {
		journal.removeIndeterminate(id)
	}
}

// A State is what is known about an operation at one moment.
type State struct {
	Key          string
	AttemptCount int
	Outcome      classify.Outcome
	IsReplayed   bool
	// IsAlwaysKeyed says that the server could recognize each attempt as a repeat of the others.
	IsAlwaysKeyed bool
	// IsRead says that there is no write for Outcome to describe.
	IsRead bool
}

// State counts an attempt in flight as one that may have been applied.
func (o *Operation) State() State {
	o.mu.Lock()
	defer o.mu.Unlock()
	r := &o.record
	s := State{
		Key: r.sentKey, AttemptCount: r.attemptCount, Outcome: o.historyExcluding(0).Outcome(),
		IsReplayed: r.isReplayed, IsAlwaysKeyed: !r.hasUnkeyedAttempt, IsRead: o.isRead && !o.followsWrite,
	}
	if s.Key == "" && r.attemptCount == 0 && o.key.isStable() {
		s.Key = o.key.format(o.api) // an earlier run may have sent it
	}
	if s.Outcome == classify.NotApplied && !o.isRead && o.settings.Name.summarizeSends().bound.isSet() {
		s.Outcome = classify.Unknown // because of a concurrent call under the same name
	}
	return s
}

// StateAfter returns the state as it would be once an attempt in flight had ended with effect.
func (o *Operation) StateAfter(effect classify.Effect) State {
	s, h := o.State(), o.HistoryOfOthers()
	if !o.followsWrite {
		h.Record(effect)
	}
	s.Outcome = h.Outcome()
	return s
}

// HistoryOfOthers returns the history of all attempts except one in flight that is about to be recorded.
func (o *Operation) HistoryOfOthers() classify.History {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.historyExcluding(1)
}

// historyExcluding counts all but excludedCount of the attempts in flight as possibly applied.
func (o *Operation) historyExcluding(excludedCount int) classify.History {
	h := o.record.history
	if o.inFlightCount > excludedCount && !o.followsWrite {
		h.Record(classify.MaybeApplied)
	}
	return h
}

// mayHaveApplied reports whether an attempt of this call may have applied the write.
func (o *Operation) mayHaveApplied(excludedCount int) bool {
	return !o.settings.IsNested && o.historyExcluding(excludedCount).MayHaveApplied()
}
