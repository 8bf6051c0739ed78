package relay

import (
	"iter"
	"math"
	"time"
)

// A leaseFunc leases up to limit calls of route, which count toward pool, and returns
// how many it got. It returns false to stop the allocation.
type leaseFunc func(route *routeState, limit int, pool pool) (count int, shouldContinue bool)

// An allocation holds the running totals of one transaction's lease queries.
type allocation struct {
	*scheduler
	lease       leaseFunc
	now         time.Time
	queryCounts [priorityCount]int
	isStopped   bool

	totalCount       int // of the relay's leases
	destinationCount int // of the current destination's leases
	quarantineCount  int // of those in poolQuarantine
}

// allocate calls lease, at most once for each due route that has capacity. It does not change
// s, because the transaction may roll back. Map order is random, so no destination starves.
func (s *scheduler) allocate(lease leaseFunc) {
	a := allocation{scheduler: s, lease: lease, now: time.Now(), totalCount: s.leaseCount}
	for _, d := range s.destinations {
		if a.isStopped {
			return
		}
		if a.queryCounts[d.priority] < maxQueriesPerPriority {
			a.allocateDestination(d)
		}
	}
}

// hasCapacity reports whether allocate would lease from any route.
func (s *scheduler) hasCapacity() (hasCapacity bool) {
	s.allocate(func(*routeState, int, pool) (int, bool) {
		hasCapacity = true
		return 0, false
	})
	return hasCapacity
}

func (a *allocation) allocateDestination(d *destination) {
	a.destinationCount, a.quarantineCount = d.leaseCount, d.leaseCounts[poolQuarantine]
	reserveSize := (a.concurrency + 1) / 2
	isStalled := !a.isConcurrencyExact && d.stalledCount >= reserveSize
	isPaused := a.now.Before(d.pausedUntil)
	switch {
	case isStalled && d.leaseCount >= a.concurrency:
		a.allocateRoutes(d.iterateResponsiveRoutes, poolReserve, reserveSize-d.leaseCounts[poolReserve], math.MaxInt)
		if !isPaused {
			a.allocateRoutes(d.iterateProbeRoutes, poolProbe, min(1+d.probeSuccessCount, reserveSize)-d.leaseCounts[poolProbe], 1)
		}
	case a.now.Before(d.pausedUntil.Add(halfOpenDuration)):
		if !isPaused {
			a.allocateRoutes(d.iterateProbeRoutes, poolShared, a.concurrency-a.destinationCount, 1)
		}
		a.allocateRoutes(d.iterateResponsiveRoutes, poolShared, a.concurrency-a.destinationCount, math.MaxInt)
	case isStalled:
		a.allocateRoutes(d.iterateDueRoutes, poolShared, a.concurrency-d.leaseCount, math.MaxInt)
	default:
		a.allocateRoutes(d.iterateDueRoutes, poolShared, a.concurrency+d.prefetchCount-d.leaseCount, math.MaxInt)
	}
}

// allocateRoutes leases up to capacity calls from routes, and up to maxPerRoute from each.
func (a *allocation) allocateRoutes(routes iter.Seq[*routeState], pool pool, capacity, maxPerRoute int) {
	for route := range routes {
		if capacity <= 0 || !a.canQuery(route.destination) {
			return
		}
		capacity -= a.leaseFromRoute(route, min(capacity, maxPerRoute), pool)
	}
}

func (a *allocation) canQuery(d *destination) bool {
	return !a.isStopped && a.queryCounts[d.priority] < maxQueriesPerPriority && a.computeGlobalCapacity(d) > 0
}

// leaseFromRoute leases up to limit calls of route, unless it is paused, and returns how many it got.
func (a *allocation) leaseFromRoute(route *routeState, limit int, pool pool) int {
	if pool == poolShared && route.destination.routeHealth[route.name] == healthTimedOut {
		pool, limit = poolQuarantine, min(limit, max(a.concurrency*3/4, 1)-a.quarantineCount)
	}
	if limit <= 0 || a.now.Before(route.pausedUntil) {
		return 0
	}
	count, shouldContinue := a.lease(route, min(limit, a.computeGlobalCapacity(route.destination)), pool)
	a.isStopped = !shouldContinue
	a.queryCounts[route.destination.priority]++
	a.destinationCount += count
	a.totalCount += count
	if pool == poolQuarantine {
		a.quarantineCount += count
	}
	return count
}

// computeGlobalCapacity returns how many more leases the relay's own limits allow for d.
func (a *allocation) computeGlobalCapacity(d *destination) int {
	softCapacity := max(softLeaseLimit, a.concurrency) - a.totalCount
	if d.priority == priorityHealthy {
		softCapacity += a.stalledCount
	}
	hardCapacity := max(d.priority.hardLeaseLimit(), 2*a.concurrency) - a.totalCount
	return min(max(softCapacity, 1-a.destinationCount), hardCapacity)
}
