package relay

import (
	"container/list"
	"maps"
	"time"
)

// A destination is a bulkhead: the routes of one receiver and response handler share its concurrency limit.
type destination struct {
	key       destinationKey
	priority  priority
	semaphore chan struct{} // has an element for each attempt in flight that is within the limit
	routes    map[Route]*routeState
	dueRoutes list.List // of *routeState, in round-robin order

	leaseCount    int
	leaseCounts   [poolCount]int // a lease beyond the limit leaves its pool when it stalls
	stalledCount  int
	prefetchCount int // how many calls to lease beyond the concurrency limit

	// routeHealth includes idle routes. urlBucketCount bounds its size.
	routeHealth       map[Route]health
	probeSuccessCount int // since the latest stall

	rateLimitedRouteCount int // since the latest success
	pausedUntil           time.Time
}

// A routeState exists while a route is due or has leases.
type routeState struct {
	name         Route
	destination  *destination
	dueElement   *list.Element // nil unless the database may have more due calls
	leaseCount   int
	stalledCount int

	isRateLimited bool // by its latest response
	pausedUntil   time.Time
}

// A pool is a part of a destination's capacity.
type pool int

const (
	// poolShared is the concurrency limit.
	poolShared pool = iota

	// poolQuarantine is the three quarters of the limit that routes with healthTimedOut may use.
	poolQuarantine

	// poolReserve is for responsive routes while stalled attempts exhaust a limit that is not exact.
	poolReserve

	// poolProbe is for the other routes at that time. It admits one attempt, and one more after each that does
	// not stall, as TCP slow start does. So a host that stalls for every URL gets one more attempt per stallThreshold.
	poolProbe

	poolCount
)

func (p pool) isWithinLimit() bool { return p == poolShared || p == poolQuarantine }

// A health classifies a route by its latest attempt.
type health int

const (
	healthUnknown     health = iota
	healthResponsive         // it ended within stallThreshold, and was not rate-limited
	healthRateLimited        // it got a 429
	healthSlow               // it stalled
	healthTimedOut           // it stalled, and ended without a response
)

func (h health) isDegraded() bool { return h > healthResponsive }

func (d *destination) setHealth(route Route, current health) {
	if current.isDegraded() && d.routeHealth[route] == healthResponsive {
		// The cause may cover the whole host, so the other responsive routes need a probe too.
		maps.DeleteFunc(d.routeHealth, func(_ Route, h health) bool { return h == healthResponsive })
	}
	d.routeHealth[route] = current
}

// recordStall updates the health of l's route when l has been held for stallThreshold.
func (d *destination) recordStall(l *Lease) {
	d.probeSuccessCount = 0
	if d.routeHealth[l.route.name] != healthTimedOut {
		d.setHealth(l.route.name, healthSlow)
	}
}

// recordHealth updates the health of a route from the result of one of its leases.
func (d *destination) recordHealth(result Result) {
	l := result.Lease
	switch {
	case result.Disposition == Unsent:
	case result.isRateLimited:
		d.setHealth(l.route.name, healthRateLimited)
	case !l.isStalled:
		d.setHealth(l.route.name, healthResponsive)
		if l.pool == poolProbe {
			d.probeSuccessCount++
		}
	case result.status == 0:
		d.setHealth(l.route.name, healthTimedOut)
	default:
		d.setHealth(l.route.name, healthSlow)
	}
}

// iterateDueRoutes yields the due routes in round-robin order, with the rate-limited ones last.
func (d *destination) iterateDueRoutes(yield func(*routeState) bool) {
	for _, isRateLimited := range [...]bool{false, true} {
		for element := d.dueRoutes.Front(); element != nil; element = element.Next() {
			route := element.Value.(*routeState)
			if route.isRateLimited == isRateLimited && !yield(route) {
				return
			}
		}
	}
}

// iterateResponsiveRoutes yields the due routes that are responsive and have no stalled attempt.
func (d *destination) iterateResponsiveRoutes(yield func(*routeState) bool) {
	for route := range d.iterateDueRoutes {
		if route.stalledCount == 0 && d.routeHealth[route.name] == healthResponsive && !yield(route) {
			return
		}
	}
}

// iterateProbeRoutes yields the other due routes that have no stalled attempt. Those of unknown health
// come first, in LIFO order, so that a new call does not wait behind a backlog of degraded URLs.
func (d *destination) iterateProbeRoutes(yield func(*routeState) bool) {
	for element := d.dueRoutes.Back(); element != nil; element = element.Prev() {
		route := element.Value.(*routeState)
		if route.stalledCount == 0 && d.routeHealth[route.name] == healthUnknown && !yield(route) {
			return
		}
	}
	for route := range d.iterateDueRoutes {
		if route.stalledCount == 0 && d.routeHealth[route.name].isDegraded() && !yield(route) {
			return
		}
	}
}
