package relay

import "time"

const (
	// With softLeaseLimit leases held, only an idle destination gets another. Stalled
	// attempts do not count toward it for a healthy destination.
	softLeaseLimit = 1024

	// maxQueriesPerPriority bounds a transaction, so that thousands of destinations
	// of one priority cannot delay those of another.
	maxQueriesPerPriority = 128

	// A destination that accepts small calls leases more than it can send at once,
	// so that one commit serves many.
	prefetchPerDelivery  = 4
	maxPrefetchCount     = 256
	maxPrefetchBodyBytes = 16 << 10

	// stallThreshold is the age at which a lease counts as stalled.
	stallThreshold = 2 * time.Second

	// maxPause limits how long a 429 pauses a route, since it may concern only some of its calls.
	maxPause = 5 * time.Second

	// When this many routes are rate-limited with no success in between, the
	// limit is assumed to cover their destination, which is paused too, except for its responsive routes.
	minRoutesToPauseDestination = 4

	// For halfOpenDuration after a destination's pause, each lease query of a route that is
	// not responsive gets one call. That finds the routes that the limit does not cover.
	halfOpenDuration = 2 * time.Second

	// maxCachedPriorities bounds the memory for idle destinations.
	maxCachedPriorities = 100_000
)

// A priority classifies a destination by its latest result.
type priority int

const (
	priorityUntried priority = iota
	priorityNew              // untried, and first due in the current transaction
	priorityHealthy
	priorityFailing
	priorityCount
)

// hardLeaseLimit returns the number of held leases at which a destination gets no more.
// The limits differ so that each priority has capacity that the lower ones cannot use.
func (p priority) hardLeaseLimit() int {
	switch p {
	case priorityFailing:
		return 4 * softLeaseLimit
	case priorityHealthy:
		return 9 * softLeaseLimit
	default:
		return 8 * softLeaseLimit
	}
}

// A scheduler decides which routes a relay leases calls from, and how many. Only
// the dispatcher's goroutine uses it.
type scheduler struct {
	concurrency        int
	isConcurrencyExact bool
	destinations       map[destinationKey]*destination // those with a routeState

	idlePriorities map[destinationKey]priority

	leaseCount, stalledCount int
}

func newScheduler(concurrency int, isConcurrencyExact bool) *scheduler {
	return &scheduler{
		concurrency:        concurrency,
		isConcurrencyExact: isConcurrencyExact,
		destinations:       make(map[destinationKey]*destination),
		idlePriorities:     make(map[destinationKey]priority),
	}
}

// markDue records that the route name, of the destination key, may have due calls.
func (s *scheduler) markDue(key destinationKey, name Route) {
	d := s.destinations[key]
	if d == nil {
		d = &destination{
			key: key, priority: priorityNew, semaphore: make(chan struct{}, s.concurrency),
			routes: make(map[Route]*routeState), routeHealth: make(map[Route]health),
		}
		if cached, isCached := s.idlePriorities[key]; isCached {
			d.priority = cached
		}
		s.destinations[key] = d
	}
	route := d.routes[name]
	if route == nil {
		route = &routeState{name: name, destination: d}
		d.routes[name] = route
	}
	if route.dueElement == nil {
		route.dueElement = d.dueRoutes.PushBack(route)
	}
}

// A grant is the result of one lease query.
type grant struct {
	route  *routeState
	limit  int
	pool   pool
	leases []*Lease
}

// recordGrants applies the lease queries of a committed transaction.
func (s *scheduler) recordGrants(grants []grant) {
	for _, g := range grants {
		route, d := g.route, g.route.destination
		if len(g.leases) == g.limit {
			d.dueRoutes.MoveToBack(route.dueElement)
		} else {
			d.dueRoutes.Remove(route.dueElement)
			route.dueElement = nil
		}
		for _, l := range g.leases {
			l.route, l.pool = route, g.pool
		}
		d.prefetchCount = 0
		d.leaseCounts[g.pool] += len(g.leases)
		s.addLeaseCount(route, len(g.leases))
	}
	for _, d := range s.destinations {
		if d.priority == priorityNew {
			d.priority = priorityUntried
		}
	}
}

// markStalled records that l has been held for stallThreshold.
func (s *scheduler) markStalled(l *Lease) {
	d := l.route.destination
	l.isStalled = true
	s.addStalledCount(l, 1)
	d.recordStall(l)
	if !l.pool.isWithinLimit() {
		d.leaseCounts[l.pool]--
	}
}

// recordResult ends a lease, and updates the health, the priority, the prefetch count and the pauses.
func (s *scheduler) recordResult(result Result) {
	l := result.Lease
	route, d := l.route, l.route.destination
	if l.isStalled {
		s.addStalledCount(l, -1)
	}
	if !l.isStalled || l.pool.isWithinLimit() {
		d.leaseCounts[l.pool]--
	}
	d.recordHealth(result)
	switch result.Disposition {
	case Delivered, Handled:
		d.priority, d.rateLimitedRouteCount, route.isRateLimited = priorityHealthy, 0, false
	case Rescheduled, DeadLettered:
		d.priority = priorityFailing
	case Unsent:
		s.markDue(d.key, route.name)
	}
	if result.Disposition == Delivered && l.BodySize <= maxPrefetchBodyBytes {
		d.prefetchCount = min(d.prefetchCount+prefetchPerDelivery, maxPrefetchCount)
	}
	if result.isRateLimited {
		s.pauseRoute(route, min(result.RetryDelay, maxPause))
	}
	s.addLeaseCount(route, -1)
}

func (s *scheduler) pauseRoute(route *routeState, duration time.Duration) {
	d, now := route.destination, time.Now()
	if !now.Before(route.pausedUntil) {
		d.rateLimitedRouteCount++
	}
	d.prefetchCount, route.isRateLimited, route.pausedUntil = 0, true, now.Add(duration)
	if d.rateLimitedRouteCount >= minRoutesToPauseDestination {
		d.pausedUntil = route.pausedUntil
	}
	s.markDue(d.key, route.name) // an idle route would be evicted with its pause
}

func (s *scheduler) addStalledCount(l *Lease, delta int) {
	s.stalledCount += delta
	l.route.destination.stalledCount += delta
	l.route.stalledCount += delta
}

// addLeaseCount also evicts route, and then its destination, if it is idle.
func (s *scheduler) addLeaseCount(route *routeState, delta int) {
	d := route.destination
	s.leaseCount += delta
	d.leaseCount += delta
	route.leaseCount += delta
	if route.leaseCount == 0 && route.dueElement == nil {
		delete(d.routes, route.name)
	}
	if len(d.routes) > 0 {
		return
	}
	delete(s.destinations, d.key)
	if len(s.idlePriorities) == maxCachedPriorities {
		clear(s.idlePriorities)
	}
	s.idlePriorities[d.key] = d.priority
}
