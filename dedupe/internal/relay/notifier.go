package relay

import (
	"maps"
	"sync"
)

// A RouteSet is a set of routes.
type RouteSet map[Route]struct{}

// A Notifier tells the relays of this process which routes have new due calls,
// so that they need not wait for a poll. The zero value is ready to use.
type Notifier struct {
	mu      sync.Mutex
	pending map[subscription]RouteSet
}

// A subscription is a channel with a buffer of 1 that signals one dispatcher.
type subscription chan struct{}

func (s subscription) signal() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Notify passes routes to every running relay.
func (n *Notifier) Notify(routes RouteSet) {
	if len(routes) == 0 {
		return
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	for subscriber, pending := range n.pending {
		maps.Copy(pending, routes)
		subscriber.signal()
	}
}

func (n *Notifier) subscribe() subscription {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.pending == nil {
		n.pending = make(map[subscription]RouteSet)
	}
	subscriber := make(subscription, 1)
	n.pending[subscriber] = make(RouteSet)
	return subscriber
}

func (n *Notifier) unsubscribe(subscriber subscription) {
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.pending, subscriber)
}

// drainRoutes returns the routes that were notified since its last call for subscriber.
func (n *Notifier) drainRoutes(subscriber subscription) RouteSet {
	n.mu.Lock()
	defer n.mu.Unlock()
	routes := n.pending[subscriber]
	n.pending[subscriber] = make(RouteSet)
	return routes
}
