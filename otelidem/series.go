package otelidem

import (
	"sync"

	"go.opentelemetry.io/otel/metric"
)

const (
	maxServers      = 100
	maxCacheEntries = 10_000
)

// A seriesCache limits the cardinality of the server attributes to maxServers. It also caches
// attribute sets, because building one costs more than recording a value. It is safe for concurrent
// use.
type seriesCache struct {
	mu      sync.Mutex
	servers map[serverAddress]bool
	options map[metricLabels]metric.MeasurementOption
}

func newSeriesCache() *seriesCache {
	return &seriesCache{servers: map[serverAddress]bool{}, options: map[metricLabels]metric.MeasurementOption{}}
}

// getAttributeOption returns the measurement option for l. Servers beyond the first maxServers are
// replaced by otherValue.
func (c *seriesCache) getAttributeOption(l metricLabels) metric.MeasurementOption {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.servers[l.server] {
		if len(c.servers) < maxServers {
			c.servers[l.server] = true
		} else {
			l.server = serverAddress{address: otherValue}
		}
	}
	option, ok := c.options[l]
	if !ok {
		option = metric.WithAttributes(l.toAttributes()...)
		if len(c.options) < maxCacheEntries {
			c.options[l] = option
		}
	}
	return option
}
