package dedupe

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"
)

// A relayRegistry lists the running relays of a Store. Each may lease any call
// of its queue and kind, so the relays of one queue must have the same settings.
type relayRegistry struct {
	mu     sync.Mutex
	relays []relayRegistration
}

type relayRegistration struct {
	ctx          context.Context // once it is canceled, the relay starts no attempt
	queue        string
	client       *http.Client // as passed to Relay
	retention    time.Duration
	hasPublisher bool
}

// register lists added until its ctx is canceled, unless it conflicts with one that is running.
func (r *relayRegistry) register(added relayRegistration) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.relays = slices.DeleteFunc(r.relays, func(other relayRegistration) bool { return other.ctx.Err() != nil })
	for _, running := range r.relays {
		if err := added.checkCompatible(running); err != nil {
			return err
		}
	}
	r.relays = append(r.relays, added)
	return nil
}

func (r relayRegistration) checkCompatible(running relayRegistration) error {
	switch {
	case r.queue != running.queue:
		return nil
	case r.hasPublisher && running.hasPublisher: // functions cannot be compared
		return errors.New("a running relay of this store already has WithPublisher: use one function that routes by Call.Topic")
	case r.client == nil || running.client == nil:
		return nil
	case r.client != running.client:
		return errors.New("a running relay of this store has another client, and either could send any call: " +
			"use one client that adds credentials by origin, or WithQueue")
	case r.retention != running.retention:
		return fmt.Errorf("retention is %v, but a running relay of this store has %v, and either could send any call: use the shorter for both",
			r.retention, running.retention)
	}
	return nil
}
