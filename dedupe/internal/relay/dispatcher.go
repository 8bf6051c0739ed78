package relay

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"
)

// errCallLeasedTwice rolls back a transaction that has leased a call for which this relay already has a lease.
var errCallLeasedTwice = errors.New("the relay has leased a call that it has in flight")

// A dispatcher is a relay's event loop. In each iteration, one transaction records
// results, renews leases and acquires new ones. Each leased call then has a
// goroutine, which holds no database connection while its request is in flight.
type dispatcher struct {
	*Config
	sender       sender
	scheduler    *scheduler
	retentions   sharedRetentions
	polls        pollSchedule
	subscription subscription

	leases        map[*Lease]struct{}
	nextLeaseScan time.Time
	results       chan Result
	unrecorded    []Result

	loggedDependencies map[string]bool // the missing ones that were already logged
}

// Run sends calls until ctx is canceled. It then lets the attempts in flight finish
// within config.GracePeriod, records their results and releases the other calls.
func Run(ctx context.Context, config *Config) {
	sendCtx, cancelSends := context.WithCancel(context.WithoutCancel(ctx))
	defer cancelSends()
	context.AfterFunc(ctx, func() {
		select {
		case <-time.After(config.GracePeriod):
			cancelSends()
		case <-sendCtx.Done():
		}
	})
	d := &dispatcher{
		Config:       config,
		sender:       sender{Config: config, shutdown: ctx.Done()},
		scheduler:    newScheduler(config.Concurrency, config.IsConcurrencyExact),
		retentions:   newSharedRetentions(config),
		polls:        pollSchedule{minInterval: config.pollInterval()},
		subscription: config.Notifier.subscribe(),
		leases:       make(map[*Lease]struct{}),
		results:      make(chan Result, softLeaseLimit),

		loggedDependencies: make(map[string]bool),
	}
	defer config.Notifier.unsubscribe(d.subscription)
	ticker := time.NewTicker(d.tickInterval())
	defer ticker.Stop()

	shutdown := ctx.Done()
	for {
		isRunning := ctx.Err() == nil
		err := d.runIteration(sendCtx, isRunning)
		if !isRunning && len(d.leases) == 0 && (len(d.unrecorded) == 0 || sendCtx.Err() != nil) {
			return
		}
		results, notifications := d.results, d.subscription
		if err != nil {
			d.Logger().ErrorContext(ctx, "dedupe: updating the outbox failed", "error", err)
			results, notifications = nil, nil // do not use the database again before the next tick
		} else if isRunning && d.scheduler.hasCapacity() {
			d.subscription.signal()
		}
		select {
		case result := <-results:
			d.finishLease(result)
		case <-notifications:
		case <-ticker.C:
		case <-shutdown:
			shutdown = nil
		}
		for len(d.results) > 0 {
			d.finishLease(<-d.results)
		}
		// Canceled attempts end promptly, so one last transaction records them all.
		for sendCtx.Err() != nil && len(d.leases) > 0 {
			d.finishLease(<-d.results)
		}
	}
}

func (d *dispatcher) renewalInterval() time.Duration { return d.LeaseDuration() / 4 }

// tickInterval is half the shortest interval of any periodic work.
func (d *dispatcher) tickInterval() time.Duration {
	return min(d.renewalInterval(), d.pollInterval()) / 2
}

func (d *dispatcher) finishLease(result Result) {
	d.scheduler.recordResult(result)
	delete(d.leases, result.Lease)
	if result.Disposition != Handled {
		d.unrecorded = append(d.unrecorded, result)
	}
}

// scanLeases marks the stalled leases, and returns those to renew. It limits its own rate.
func (d *dispatcher) scanLeases(now time.Time) (expiring []*Lease) {
	if now.Before(d.nextLeaseScan) {
		return nil
	}
	d.nextLeaseScan = now.Add(d.tickInterval() / 2)
	for l := range d.leases {
		if !l.isStalled && now.Sub(l.acquiredAt) >= stallThreshold {
			d.scheduler.markStalled(l)
		}
		if now.Sub(l.renewedAt) > d.renewalInterval() {
			expiring = append(expiring, l)
		}
	}
	return expiring
}

// runIteration commits one transaction, if there is work for one, and starts the
// new attempts with ctx. It acquires leases only if isRunning.
func (d *dispatcher) runIteration(ctx context.Context, isRunning bool) error {
	for route := range d.Notifier.drainRoutes(d.subscription) {
		d.markDue(ctx, route)
	}
	start := time.Now()
	expiring := d.scanLeases(start)
	if len(d.unrecorded) == 0 && len(expiring) == 0 && (!isRunning || !d.polls.isDue() && !d.scheduler.hasCapacity()) {
		return nil
	}
	err := d.runTransaction(ctx, start, expiring, isRunning, true)
	if errors.Is(err, errCallLeasedTwice) {
		// A lock delayed a renewal until the lease expired. It can still be renewed, unless
		// another relay has leased the call since, and then the call is due like any other.
		err = d.runTransaction(ctx, start, slices.Collect(maps.Keys(d.leases)), isRunning, false)
	}
	return err
}

// runTransaction records results, renews expiring, acquires leases and starts their attempts.
// If rejectsOwnCalls, it returns errCallLeasedTwice instead of repeating an attempt that has no recorded result.
func (d *dispatcher) runTransaction(ctx context.Context, start time.Time, expiring []*Lease, isRunning, rejectsOwnCalls bool) error {
	var deferred, deadLetters []Result
	var grants []grant
	shouldRenewRetention := isRunning && d.retentions.isRenewalDue()
	// Canceling a commit would make the outcome of its calls unknown.
	err := d.Store.RunTransaction(context.WithoutCancel(ctx), func(ctx context.Context, tx Tx) (err error) {
		if shouldRenewRetention {
			if err := d.retentions.renew(ctx, tx); err != nil {
				return err
			}
		}
		deferred, deadLetters, err = tx.RecordResults(ctx, d.unrecorded)
		if err != nil {
			return err
		}
		if err := tx.RenewLeases(ctx, expiring); err != nil || !isRunning {
			return err
		}
		if err := d.pollIfDue(ctx, tx); err != nil {
			return err
		}
		grants, err = d.acquireLeases(ctx, tx)
		if err == nil && rejectsOwnCalls && d.containsOwnCall(grants, deferred) {
			return errCallLeasedTwice
		}
		return err
	})
	if err != nil {
		return err
	}

	if shouldRenewRetention {
		d.retentions.scheduleRenewal()
	}
	d.unrecorded = deferred
	for _, l := range expiring {
		l.renewedAt = start
	}
	d.scheduler.recordGrants(grants)
	for _, g := range grants {
		for _, l := range g.leases {
			l.acquiredAt, l.renewedAt = time.Now(), start
			d.leases[l] = struct{}{}
			go func() { d.results <- d.sender.deliver(ctx, l) }()
		}
	}
	for _, result := range deadLetters {
		d.sender.runHooks(ctx, d.DeadLetterHooks, result.buildAttempt(d.Queue, errors.New(result.LastError)))
	}
	return nil
}

func (d *dispatcher) acquireLeases(ctx context.Context, tx Tx) (grants []grant, err error) {
	d.scheduler.allocate(func(route *routeState, limit int, pool pool) (int, bool) {
		retention := d.retentions.minByKind[route.destination.key.callKind()]
		var leases []*Lease
		leases, err = tx.AcquireLeases(ctx, route.name, limit, computeRetryWindow(retention))
		if err != nil {
			return 0, false
		}
		grants = append(grants, grant{route, limit, pool, leases})
		return len(leases), true
	})
	return grants, err
}

// containsOwnCall reports whether grants has a call that is in flight, or whose result is in deferred.
func (d *dispatcher) containsOwnCall(grants []grant, deferred []Result) bool {
	grantedIDs := make(map[string]bool)
	for _, g := range grants {
		for _, l := range g.leases {
			if l.MayHaveApplied { // true for every call whose previous lease has no result
				grantedIDs[l.ID] = true
			}
		}
	}
	if len(grantedIDs) == 0 {
		return false
	}
	for l := range d.leases {
		if grantedIDs[l.ID] {
			return true
		}
	}
	return slices.ContainsFunc(deferred, func(result Result) bool { return grantedIDs[result.Lease.ID] })
}

// pollIfDue reads the shared retentions and finds the routes that have due calls.
func (d *dispatcher) pollIfDue(ctx context.Context, tx Tx) error {
	if !d.polls.isDue() {
		return nil
	}
	if err := d.retentions.load(ctx, tx); err != nil {
		return err
	}
	start := time.Now()
	routes, err := tx.ListDueRoutes(ctx)
	if err != nil {
		return err
	}
	for _, route := range routes {
		d.markDue(ctx, route)
	}
	d.polls.recordPoll(start)
	return nil
}

// markDue passes route to the scheduler if this relay can send its calls.
func (d *dispatcher) markDue(ctx context.Context, route Route) {
	key, queue := route.parse()
	if queue != d.Queue {
		return
	}
	missing := d.findMissingDependency(key)
	switch {
	case missing == "":
		d.scheduler.markDue(key, route)
	case !d.loggedDependencies[missing]:
		d.loggedDependencies[missing] = true
		d.Logger().WarnContext(ctx, "dedupe: some calls are left for another relay", "missing", missing)
	}
}

// findMissingDependency names what the relay would need to send calls to key, or returns "".
func (d *dispatcher) findMissingDependency(key destinationKey) string {
	switch {
	case key.callKind() == topicCall && !d.HasPublisher:
		return "a publisher"
	case key.callKind() == httpCall && d.Client == nil:
		return "an HTTP client"
	case key.handler != "" && !d.Store.HasResponseHandler(key.handler):
		return "the answer function " + key.handler
	}
	return ""
}

// A pollSchedule limits polling to about a tenth of the time, because the query's
// cost grows with the number of routes.
type pollSchedule struct {
	minInterval  time.Duration
	next         time.Time
	lastDuration time.Duration
}

func (p *pollSchedule) isDue() bool { return !time.Now().Before(p.next) }

// recordPoll schedules the next poll from the shorter of the last two durations. A single
// poll may have waited for a lock or for the network, which does not predict the next.
func (p *pollSchedule) recordPoll(start time.Time) {
	duration := time.Since(start)
	p.next = start.Add(max(p.minInterval, 10*min(duration, p.lastDuration)))
	p.lastDuration = duration
}
