package dedupe

import (
	"sync"

	"github.com/idemhttp/idem/dedupe/internal/relay"
)

// watchers signal the goroutines that wait for a key's response, so that they need
// not poll for one that this process commits.
type watchers struct {
	channels sync.Map // digest to chan struct{}
}

// watch returns a channel that the next call of wake for key closes.
func (w *watchers) watch(key digest) <-chan struct{} {
	channel, _ := w.channels.LoadOrStore(key, make(chan struct{}))
	return channel.(chan struct{})
}

func (w *watchers) wake(key digest) {
	if channel, isWatched := w.channels.LoadAndDelete(key); isWatched {
		close(channel.(chan struct{}))
	}
}

// notifyOnCommit tells this process's relays, once tx commits, that route has a due call.
func (tx *Tx) notifyOnCommit(route relay.Route) {
	tx.mu.Lock()
	defer tx.mu.Unlock()
	if tx.dueRoutes == nil {
		tx.dueRoutes = make(relay.RouteSet)
	}
	tx.dueRoutes[route] = struct{}{}
}
