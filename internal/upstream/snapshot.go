package upstream

import (
	"math"
	"time"
)

// A HostState is a view of one host. See idem.HostState.
type HostState struct {
	Down, Limited bool
	Pace          float64
	Waiting       int
}

// Snapshot returns the state of each host that has failed recently or has waiting calls.
func (t *Table) Snapshot() map[string]HostState {
	t.mu.RLock()
	defer t.mu.RUnlock()
	states := map[string]HostState{}
	for key, e := range t.entries {
		if key.kind != originEntry {
			continue
		}
		d := e.origin.findDegraded()
		if d == nil && e.waitingCount == 0 {
			continue
		}
		state := states[key.origin.Host] // http and https share a name
		state.Waiting += e.waitingCount
		if d != nil {
			d.addTo(&state)
		}
		states[key.origin.Host] = state
	}
	return states
}

func (d *degradedState) addTo(state *HostState) {
	state.Down = state.Down || d.failoverBreaker.IsOpen()
	d.mu.Lock()
	defer d.mu.Unlock()
	state.Limited = state.Limited || time.Now().Before(d.limitedUntil)
	state.Pace += d.attemptRate.perSecond()
}

// rateTimeConstant is the time in which the weight of an event in a rateMeter falls to 1/e.
const rateTimeConstant = 2 * time.Second

// A rateMeter is an exponentially weighted rate of events.
type rateMeter struct {
	rate      float64
	updatedAt time.Time
}

func (m *rateMeter) add() {
	m.rate, m.updatedAt = m.perSecond()+1/rateTimeConstant.Seconds(), time.Now()
}

func (m *rateMeter) perSecond() float64 {
	return m.rate * math.Exp(-time.Since(m.updatedAt).Seconds()/rateTimeConstant.Seconds())
}
