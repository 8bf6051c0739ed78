//go:build linux

package proxies

import (
	"strconv"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
)

// When its backend closes the connection without a response, haproxy 2.6 resets the stream with
// REFUSED_STREAM, which RFC 9113 defines as unprocessed. It does so on any stream, including the
// first of a connection.
func TestHAProxySendsRefusedStreamForForwardedRequest(t *testing.T) {
	for _, c := range []struct {
		name                   string
		warmupCount, burstSize int
	}{
		{"first stream", 0, 1},
		{"first burst", 0, 8},
		{"after a response", 1, 1},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			p := startProxy(t, haproxy)
			var writes []*write
			for _, k := range writeKinds {
				client := p.newClient(t, http2)
				for range c.warmupCount {
					resp, err := client.Get(p.buildURL("/"))
					require.NoError(t, err)
					resp.Body.Close()
				}
				var burst sync.WaitGroup
				for range c.burstSize {
					w := &write{writeKind: k, operation: strconv.Itoa(len(writes)), fault: faultCloseAfterCommit}
					writes = append(writes, w)
					burst.Go(func() { w.send(t.Context(), client, p) })
				}
				burst.Wait()
			}

			effectCounts := auditWrites(t, p, writes)

			for _, w := range writes {
				assert.Equal(t, 1, effectCounts[w.operation], "%v", w.writeKind)
				if !w.keyed {
					assert.Equal(t, idem.Report{Attempts: 1, Outcome: idem.Unknown}, summarizeReport(w.report), "%v", w.writeKind)
				}
			}
		})
	}
}
