package failover

import (
	"net/url"
	"time"

	"github.com/idemhttp/idem/internal/origin"
	"github.com/idemhttp/idem/internal/upstream"
)

// A Selector chooses the origins for the attempts of one call. It is not safe for concurrent use.
type Selector struct {
	table      *upstream.Table
	relation   Relation
	candidates []Candidate // the origin that the request names, and then the others in order
	current    *Candidate
	isAllowed  func(*url.URL) bool
	isPinned   bool // to current
	// redirectTarget is the failed origin to which the last response redirected the call, or nil.
	redirectTarget *Candidate
}

// NewSelector returns the Selector of a request for u, or nil if its origin is in no group.
// isAllowed reports whether the request may be sent to a URL now.
func (gs Groups) NewSelector(u *url.URL, table *upstream.Table, isAllowed func(*url.URL) bool) *Selector {
	named := origin.Of(u)
	group := gs[named]
	if group == nil {
		return nil
	}
	s := &Selector{table: table, relation: group.Relation, isAllowed: isAllowed}
	s.candidates = []Candidate{{selector: s, origin: named, url: u}}
	for _, o := range group.Origins {
		if o != named && !named.IsDowngrade(o) {
			moved := *u
			moved.Scheme, moved.Host = o.Scheme, o.Host
			s.candidates = append(s.candidates, Candidate{selector: s, origin: o, url: &moved})
		}
	}
	s.current = &s.candidates[0]
	return s
}

// Prefer makes the origin of u the first choice. With needsSameData, no fallback is chosen in its
// place. A nil s does nothing.
func (s *Selector) Prefer(u *url.URL, needsSameData bool) {
	if c := s.CandidateAt(u); c != nil {
		s.current, s.isPinned = c, needsSameData && s.relation != Replicas
	}
}

// MarkLeader records that the group has redirected the call to the origin that it now names.
func (s *Selector) MarkLeader() { s.candidates[0].isLeader = true }

// Relation returns that of the group.
func (s *Selector) Relation() Relation { return s.relation }

// CandidateAt returns the candidate at the origin of u. It returns nil if there is none, or s is nil.
func (s *Selector) CandidateAt(u *url.URL) *Candidate {
	if s == nil {
		return nil
	}
	o := origin.Of(u)
	for i := range s.candidates {
		if s.candidates[i].origin == o {
			return &s.candidates[i]
		}
	}
	return nil
}

// Next returns the URL for the next attempt, and whether that attempt probes a failing origin.
// canFailOver says that the call could still go elsewhere after an indeterminate attempt.
func (s *Selector) Next(canFailOver bool) (u *url.URL, isProbe bool) {
	if c := s.redirectTarget; c != nil && c.rank() <= healthy {
		s.current = c
		return c.url, false
	}
	best, bestRank := s.current, forbidden
	for c := range s.byPreference {
		rank := c.rank()
		isProbe = rank == failing && c.attemptCount() == 0 && s.table.TryProbe(c.origin, !canFailOver)
		if isProbe || rank == untried {
			best = c
			break
		}
		if rank < bestRank || rank == bestRank && rank != forbidden && c.hasFewerAttemptsThan(best) {
			best, bestRank = c, rank
		}
	}
	s.current = best
	return best.url, isProbe
}

// byPreference yields the current candidate, and then the others in order.
func (s *Selector) byPreference(yield func(*Candidate) bool) {
	if !yield(s.current) {
		return
	}
	for i := range s.candidates {
		if c := &s.candidates[i]; c != s.current && !yield(c) {
			return
		}
	}
}

// ShouldFailOver reports whether a call that is waiting should choose its origin again. isBlocked
// says that it waits for a circuit breaker or a rate limiter, although the origin may be healthy.
func (s *Selector) ShouldFailOver(isBlocked bool) bool {
	if s.current.rank() >= failing {
		return s.current.hasAlternative(func(c *Candidate) bool { return c.rank() <= healthy })
	}
	if isBlocked && s.current.HasUntriedAlternative() {
		s.current.failureCount++
		s.redirectTarget = nil // or Next would return the blocked origin again
		return true
	}
	return false
}

// SilenceThreshold returns the shortest time without a response that is abnormal at every origin of
// the group. An origin's own estimate would stay too low if its slow attempts were always canceled.
func (s *Selector) SilenceThreshold() (threshold time.Duration) {
	for i := range s.candidates {
		threshold = max(threshold, s.table.SilenceThreshold(s.candidates[i].origin))
	}
	return threshold
}
