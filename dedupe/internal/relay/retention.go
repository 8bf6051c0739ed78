package relay

import (
	"context"
	"crypto/sha256"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"
)

// HeartbeatInterval is the longest interval between calls of [Tx.RenewRetention],
// which also serve as the relay's heartbeat.
const HeartbeatInterval = 10 * time.Second

// maxCachedEndpoints bounds the memory of a [retentionCache].
const maxCachedEndpoints = 10_000

// computeRetryWindow returns how long after a call's first attempt the relay may
// still send it. The remaining tenth of retention allows for latency and clock drift.
func computeRetryWindow(retention time.Duration) time.Duration { return retention - retention/10 }

// sharedRetentions tracks the shortest retention among a queue's relays in all
// processes. Any of them may lease a call, so with a longer one a retry could follow the key's expiry.
type sharedRetentions struct {
	kinds     []CallKind // that this relay sends
	minByKind map[CallKind]time.Duration

	renewalInterval time.Duration
	nextRenewal     time.Time
}

func newSharedRetentions(config *Config) sharedRetentions {
	r := sharedRetentions{minByKind: make(map[CallKind]time.Duration), renewalInterval: min(config.Retention/4, HeartbeatInterval)}
	if config.Client != nil {
		r.kinds = append(r.kinds, httpCall)
	}
	if config.HasPublisher {
		r.kinds = append(r.kinds, topicCall)
	}
	return r
}

// load reads the shortest retention for each of r.kinds.
func (r *sharedRetentions) load(ctx context.Context, tx Tx) error {
	for _, kind := range r.kinds {
		retention, err := tx.ReadMinRetention(ctx, kind)
		if err != nil {
			return err
		}
		r.minByKind[kind] = retention
	}
	return nil
}

func (r *sharedRetentions) isRenewalDue() bool { return !time.Now().Before(r.nextRenewal) }

// renew stores the relay's own retention for each of r.kinds.
func (r *sharedRetentions) renew(ctx context.Context, tx Tx) error {
	for _, kind := range r.kinds {
		if err := tx.RenewRetention(ctx, kind); err != nil {
			return err
		}
	}
	return nil
}

// scheduleRenewal is called once the transaction of renew has committed.
func (r *sharedRetentions) scheduleRenewal() { r.nextRenewal = time.Now().Add(r.renewalInterval) }

// A retentionCache holds the latest Idempotency-Retention of each endpoint, for
// the attempts whose response is lost.
type retentionCache struct {
	mu         sync.Mutex
	byEndpoint map[endpointHash]time.Duration
}

type endpointHash [sha256.Size]byte

// hashEndpoint identifies the method and the URL of l, without its query.
func hashEndpoint(l *Lease) endpointHash {
	url, _, _ := strings.Cut(l.URL, "?")
	return sha256.Sum256([]byte(l.Method + " " + url))
}

// record caches the retention in the header of a response for l, if it is a positive number of seconds.
func (c *retentionCache) record(l *Lease, header http.Header) {
	seconds, err := strconv.ParseUint(strings.TrimSpace(header.Get("Idempotency-Retention")), 10, 32)
	if err != nil || seconds == 0 {
		return
	}
	endpoint := hashEndpoint(l)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byEndpoint == nil {
		c.byEndpoint = make(map[endpointHash]time.Duration)
	}
	if _, isCached := c.byEndpoint[endpoint]; !isCached && len(c.byEndpoint) == maxCachedEndpoints {
		for evicted := range c.byEndpoint { // map order makes this random eviction
			delete(c.byEndpoint, evicted)
			break
		}
	}
	c.byEndpoint[endpoint] = time.Duration(seconds) * time.Second
}

func (c *retentionCache) get(l *Lease) (retention time.Duration, isCached bool) {
	endpoint := hashEndpoint(l)
	c.mu.Lock()
	defer c.mu.Unlock()
	retention, isCached = c.byEndpoint[endpoint]
	return retention, isCached
}
