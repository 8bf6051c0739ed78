package auth

import (
	"context"
	"sync"
	"time"
)

const (
	// After a failed fetch, calls get its error for a delay that doubles between these limits.
	minFetchBackoff, maxFetchBackoff = 100 * time.Millisecond, 5 * time.Second

	// A 401 that a new token did not resolve has another cause. For deniedRouteTTL, its route
	// causes no renewal, and renewals for other routes are at least minRenewalInterval apart.
	deniedRouteTTL     = 5 * time.Second
	minRenewalInterval = time.Second
	maxDeniedRoutes    = 1024

	// A new token may take propagationTime to become valid at a server.
	propagationTime     = 2 * time.Second
	minPropagationDelay = 500 * time.Millisecond
)

// A Source caches the access token of one origin. It is safe for concurrent use.
type Source struct {
	fetch Fetch

	mu      sync.Mutex
	current *token // the last one fetched successfully, or nil
	// next is the fetch that is running or has failed, or nil.
	next         *token
	fetchBackoff time.Duration
	isRejected   bool // current got a 401, and is presumed revoked
	deniedRoutes map[string]time.Time
	lastDeniedAt time.Time
}

// NewSource returns a source that has fetched nothing yet.
func NewSource(fetch Fetch) *Source { return &Source{fetch: fetch} }

// A Use is a token as one attempt has it.
type Use struct {
	source *Source
	token  *token
	// isRenewal says that the call has had another token rejected since its last success.
	isRenewal bool
	// totalDelay is the sum of the call's earlier retry delays.
	totalDelay time.Duration
	// After a 401, either needsRenewal or retryDelay is set if the call is to be resent.
	needsRenewal bool
	retryDelay   time.Duration
}

type fetchingKey struct{ *Source }

// Get returns the token for an attempt, and fetches it if necessary. last is that of the call's
// previous attempt, or nil, and needsSameToken requests the same token unless it was rejected. Get returns
// nil to a request of the fetch itself, which would otherwise wait for its own result.
func (s *Source) Get(ctx context.Context, last *Use, needsSameToken bool) (*Use, error) {
	if ctx.Value(fetchingKey{s}) != nil {
		return nil, nil
	}
	if last == nil || last.source != s {
		last, needsSameToken = &Use{}, false
	}
	u := &Use{source: s, isRenewal: last.isRenewal || last.needsRenewal, totalDelay: last.totalDelay + last.retryDelay}
	switch {
	case last.needsRenewal:
		u.token = s.selectToken(ctx, last.token)
	case needsSameToken:
		u.token = last.token
	default:
		u.token = s.selectToken(ctx, nil)
	}
	select {
	case <-u.token.ready:
		return u, u.token.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// selectToken returns the cached token, unless that is rejected or expired. It then returns a
// fetch, which may have failed already.
func (s *Source) selectToken(ctx context.Context, rejected *token) *token {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.promoteNext()
	isUsable := s.current != nil && s.current != rejected && !s.current.isExpired()
	// If the renewal has failed, the old token is used again, since the 401 may have had another cause.
	hasFailed := s.next != nil && s.next.isReady()
	switch {
	case isUsable && (!s.isRejected || hasFailed):
		return s.current
	case s.next != nil && !hasFailed:
		return s.next
	case hasFailed && time.Since(s.next.fetchedAt) < s.fetchBackoff:
		return s.next
	}
	var delay time.Duration
	if s.current != nil && s.current == rejected && s.hasDeniedRoute() {
		delay = minRenewalInterval - time.Since(s.current.fetchedAt)
	}
	s.fetchBackoff = min(max(2*s.fetchBackoff, minFetchBackoff), maxFetchBackoff)
	s.next = startFetch(context.WithValue(ctx, fetchingKey{s}, true), s.fetch, delay)
	return s.next
}

// promoteNext makes a successful fetch the current token.
func (s *Source) promoteNext() {
	if s.next != nil && s.next.isReady() && s.next.err == nil {
		s.current, s.next, s.fetchBackoff, s.isRejected = s.next, nil, 0, false
	}
}

func (s *Source) hasDeniedRoute() bool { return time.Since(s.lastDeniedAt) < deniedRouteTTL }

// Authorization returns the value for that header.
func (u *Use) Authorization() string { return u.token.value }

// Accept records that a server has accepted the token.
func (u *Use) Accept() {
	u.isRenewal = false
	u.token.wasAccepted.Store(true)
}

// Reject records a 401 from route, which is a method and a path, and reports whether the call
// is to be resent after [Use.RetryDelay].
func (u *Use) Reject(route string) (shouldResend bool) {
	s := u.source
	s.mu.Lock()
	defer s.mu.Unlock()
	s.promoteNext()
	switch age := time.Since(u.token.fetchedAt); {
	case time.Since(s.deniedRoutes[route]) < deniedRouteTTL && (s.current == u.token || u.isRenewal):
		return false
	case age < propagationTime && !u.token.wasAccepted.Load() && u.totalDelay < propagationTime:
		u.retryDelay = min(max(age, minPropagationDelay), propagationTime-age)
	case u.isRenewal:
		s.recordDenied(route)
		return false
	default:
		u.needsRenewal = true
		// While some route is denied, a 401 is weak evidence, so other calls keep the token meanwhile.
		s.isRejected = s.isRejected || s.current == u.token && !s.hasDeniedRoute()
	}
	return true
}

func (s *Source) recordDenied(route string) {
	if s.deniedRoutes == nil || len(s.deniedRoutes) >= maxDeniedRoutes {
		s.deniedRoutes = map[string]time.Time{}
	}
	s.lastDeniedAt = time.Now()
	s.deniedRoutes[route] = s.lastDeniedAt
}

// RetryDelay returns how long a rejected token needs before it may have become valid, or 0.
func (u *Use) RetryDelay() time.Duration { return u.retryDelay }
