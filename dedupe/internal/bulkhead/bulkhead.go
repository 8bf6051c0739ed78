// Package bulkhead limits how many database connections one tenant can use.
package bulkhead

import (
	"cmp"
	"context"
	"math"
	"sync"

	"golang.org/x/sync/semaphore"
)

// defaultPoolSize is assumed for an unlimited pool. It is below PostgreSQL's
// default max_connections of 100.
const defaultPoolSize = 64

// A Bulkhead limits each tenant to a part of a connection pool.
type Bulkhead struct {
	getLimit func() int // for each tenant

	mu      sync.Mutex
	tenants map[string]*tenant // only tenants with an unreleased Permit
}

type tenant struct {
	semaphore      *semaphore.Weighted
	referenceCount int
}

// New returns a Bulkhead that limits each tenant to three quarters of a pool, which reserves
// the rest for other tenants, replays and reads. getPoolSize returns the maximum number of
// connections, or 0 for no limit.
func New(getPoolSize func() int) *Bulkhead {
	getLimit := func() int { return computeTenantLimit(getPoolSize()) }
	return &Bulkhead{getLimit: getLimit, tenants: make(map[string]*tenant)}
}

func computeTenantLimit(poolSize int) int { return max(cmp.Or(poolSize, defaultPoolSize)*3/4, 1) }

// NewWithReserve returns a Bulkhead that admits a tenant to all connections but one. It
// imposes no limit on a pool that has none. Nor does it on a pool of up to 4 connections,
// where one tenant of a Bulkhead from [New] could otherwise hold every permit.
func NewWithReserve(getPoolSize func() int) *Bulkhead {
	getLimit := func() int {
		if poolSize := getPoolSize(); poolSize-1 > computeTenantLimit(poolSize) {
			return poolSize - 1
		}
		return math.MaxInt
	}
	return &Bulkhead{getLimit: getLimit, tenants: make(map[string]*tenant)}
}

// A Permit is one request's reference to its tenant's semaphore.
type Permit struct {
	bulkhead *Bulkhead
	tenantID string
	tenant   *tenant

	stopAutoRelease func() bool // nil until the permit is acquired
}

// NewPermit returns a permit that is not yet acquired. The caller must call
// [Permit.Release] exactly once, even if it never acquires the permit.
func (b *Bulkhead) NewPermit(tenantID string) *Permit {
	b.mu.Lock()
	defer b.mu.Unlock()
	t := b.tenants[tenantID]
	if t == nil {
		t = &tenant{semaphore: semaphore.NewWeighted(int64(b.getLimit()))}
		b.tenants[tenantID] = t
	}
	t.referenceCount++
	return &Permit{bulkhead: b, tenantID: tenantID, tenant: t}
}

// TryAcquire is [Permit.Acquire] without blocking. It reports whether it succeeded.
func (p *Permit) TryAcquire(ctx context.Context) bool {
	if !p.tenant.semaphore.TryAcquire(1) {
		return false
	}
	p.stopAutoRelease = context.AfterFunc(ctx, p.releaseSemaphore)
	return true
}

// Acquire blocks until the tenant is below its limit, or returns ctx's error.
// The permit expires with ctx, because a hung handler loses its connection then.
func (p *Permit) Acquire(ctx context.Context) error {
	if err := p.tenant.semaphore.Acquire(ctx, 1); err != nil {
		return err
	}
	p.stopAutoRelease = context.AfterFunc(ctx, p.releaseSemaphore)
	return nil
}

// Release releases the permit, unless it has expired, and evicts an idle tenant.
func (p *Permit) Release() {
	if p.stopAutoRelease != nil && p.stopAutoRelease() {
		p.releaseSemaphore()
	}
	p.bulkhead.mu.Lock()
	defer p.bulkhead.mu.Unlock()
	p.tenant.referenceCount--
	if p.tenant.referenceCount == 0 {
		delete(p.bulkhead.tenants, p.tenantID)
	}
}

func (p *Permit) releaseSemaphore() { p.tenant.semaphore.Release(1) }
