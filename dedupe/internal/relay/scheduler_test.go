package relay

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// markURLsDue marks count routes due. format has one %d, and gives "host path".
func markURLsDue(s *scheduler, format string, count int) {
	for i := range count {
		route := Route(fmt.Sprintf(format, i))
		key, _ := route.parse()
		s.markDue(key, route)
	}
}

// runTransaction leases what s allocates, from routes that each have backlogSize calls to one URL.
func runTransaction(s *scheduler, backlogSize int) (leases []*Lease) {
	var grants []grant
	s.allocate(func(route *routeState, limit int, pool pool) (int, bool) {
		g := grant{route: route, limit: limit, pool: pool}
		for range min(limit, backlogSize) {
			g.leases = append(g.leases, &Lease{URL: string(route.name)})
		}
		grants, leases = append(grants, g), append(leases, g.leases...)
		return len(g.leases), true
	})
	s.recordGrants(grants)
	return leases
}

func leaseUntilFull(s *scheduler, backlogSize int) (leases []*Lease) {
	for s.hasCapacity() {
		leases = append(leases, runTransaction(s, backlogSize)...)
	}
	return leases
}

func markAllStalled(s *scheduler, leases []*Lease) {
	for _, l := range leases {
		s.markStalled(l)
	}
}

func TestIdleDestinationGetsOneLeaseAboveTheSoftLimit(t *testing.T) {
	s := newScheduler(16, false)
	markURLsDue(s, "a%d", softLeaseLimit/16)
	assert.Len(t, leaseUntilFull(s, 100), softLeaseLimit)
	markURLsDue(s, "b%d", 10)
	assert.Len(t, leaseUntilFull(s, 100), 10)
	markURLsDue(s, "c%d", 10_000)
	leaseUntilFull(s, 100)
	assert.Equal(t, 8192, s.leaseCount)
}

func TestHealthyDestinationKeepsItsConcurrencyBesideStalledOnes(t *testing.T) {
	s := newScheduler(16, false)
	markURLsDue(s, "stalled%d", 2100)
	markAllStalled(s, leaseUntilFull(s, 100))
	markURLsDue(s, "healthy%d", 1)
	leases := leaseUntilFull(s, 100)
	require.Len(t, leases, 1)
	s.recordResult(Result{Lease: leases[0], Disposition: Delivered})
	assert.Len(t, leaseUntilFull(s, 100), 16+prefetchPerDelivery)
}

func TestNewDestinationIsLeasedInTheNextTransaction(t *testing.T) {
	s := newScheduler(16, false)
	markURLsDue(s, "failing%d", 10_000)
	for range 40 {
		for _, l := range runTransaction(s, 1) {
			s.recordResult(Result{Lease: l, Disposition: Rescheduled})
		}
	}
	markURLsDue(s, "failing%d", 10_000)
	markURLsDue(s, "new%d", 1)
	assert.LessOrEqual(t, len(runTransaction(s, 1)), 2*maxQueriesPerPriority+1)
	assert.Equal(t, 1, s.destinations[destinationKey{receiver: "new0"}].leaseCount)
}

func TestRateLimitOnSeveralURLsPausesTheirHost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScheduler(16, false)
		markURLsDue(s, "host %d", 100)
		for i, l := range leaseUntilFull(s, 1) {
			s.recordResult(Result{Lease: l, Disposition: Rescheduled, isRateLimited: true, RetryDelay: time.Minute})
			assert.Equal(t, i+1 < minRoutesToPauseDestination, s.hasCapacity())
		}
		time.Sleep(maxPause)
		leases := leaseUntilFull(s, 1)
		require.Len(t, leases, 16)
		for _, l := range leases {
			assert.False(t, l.route.isRateLimited)
		}
	})
}
