package roundtrip

import (
	"cmp"
	"context"
	"net"
	"net/http"
	"net/url"
	"sync"
	"sync/atomic"
	"time"
)

// originalDefault is net/http's own transport, to distinguish it from a replacement.
var originalDefault, _ = http.DefaultTransport.(*http.Transport)

// A DefaultBase chooses the base transport when the user has set none. That is a connection pool of
// its own, unless the program has replaced http.DefaultTransport.
type DefaultBase struct {
	atCreation http.RoundTripper
	once       sync.Once
	pool       atomic.Pointer[http.Transport]
	isClosing  atomic.Bool
}

// NewDefaultBase records the current http.DefaultTransport.
func NewDefaultBase() *DefaultBase { return &DefaultBase{atCreation: http.DefaultTransport} }

// Select returns the base for u. With followsChanges it uses the current http.DefaultTransport, since
// tests often install a mock after the client is created.
func (d *DefaultBase) Select(u *url.URL, followsChanges bool) http.RoundTripper {
	current := d.getDefaultTransport(followsChanges)
	// A clone lacks the schemes added with RegisterProtocol.
	if !isOriginalDefault(current) || u.Scheme != "https" && u.Scheme != "http" {
		return current
	}
	d.once.Do(func() { d.pool.Store(cloneForAPITraffic(originalDefault, nil)) })
	return d.pool.Load()
}

// CloseIdle closes the idle connections of every base that Select may have returned.
func (d *DefaultBase) CloseIdle(followsChanges bool) {
	if d.isClosing.Swap(true) {
		return // the transport is itself http.DefaultTransport, so this is a recursive call
	}
	defer d.isClosing.Store(false)
	if pool := d.pool.Load(); pool != nil {
		pool.CloseIdleConnections()
	}
	if base := d.getDefaultTransport(followsChanges); !isOriginalDefault(base) {
		CloseIdle(base)
	}
}

func (d *DefaultBase) getDefaultTransport(followsChanges bool) http.RoundTripper {
	if followsChanges {
		return http.DefaultTransport
	}
	return d.atCreation
}

func isOriginalDefault(rt http.RoundTripper) bool {
	t, _ := rt.(*http.Transport)
	return t != nil && t == originalDefault
}

// NewConfiguredBase returns a connection pool like that of a DefaultBase, edited by configure.
func NewConfiguredBase(configure func(*http.Transport)) *http.Transport {
	current, _ := http.DefaultTransport.(*http.Transport)
	// originalDefault is nil if another package's initialization has replaced it.
	fallback := &http.Transport{Proxy: http.ProxyFromEnvironment, ForceAttemptHTTP2: true}
	return cloneForAPITraffic(cmp.Or(current, originalDefault, fallback), configure)
}

// keepAlive detects a dead peer in 30 s, where net/http's default takes over 2 minutes.
var keepAlive = net.KeepAliveConfig{Enable: true, Idle: 15 * time.Second, Interval: 5 * time.Second, Count: 3}

// cloneForAPITraffic copies t, with an idle pool that holds a burst of calls to one host,
// probes that find dead connections, and a proxy's status in its errors. configure, if not nil, can
// change the pool's limits, and the dialer that it sets gets the probes.
func cloneForAPITraffic(t *http.Transport, configure func(*http.Transport)) *http.Transport {
	t = t.Clone()
	t.MaxIdleConnsPerHost = cmp.Or(t.MaxIdleConnsPerHost, 512)
	if t.MaxIdleConns != 0 {
		t.MaxIdleConns = max(t.MaxIdleConns, 1024)
	}
	t.HTTP2 = cmp.Or(t.HTTP2, &http.HTTP2Config{})
	t.HTTP2.SendPingTimeout = cmp.Or(t.HTTP2.SendPingTimeout, 15*time.Second)
	if configure != nil {
		configure(t)
	}
	if dial := t.DialContext; dial != nil {
		t.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := dial(ctx, network, address)
			if tcp, ok := conn.(*net.TCPConn); ok {
				_ = tcp.SetKeepAliveConfig(keepAlive) // where that is unsupported, the dialer's setting stays
			}
			return conn, err
		}
	}
	if t.OnProxyConnectResponse == nil {
		t.OnProxyConnectResponse = func(_ context.Context, _ *url.URL, _ *http.Request, resp *http.Response) error {
			if resp.StatusCode != http.StatusOK {
				return tunnelError(resp.StatusCode)
			}
			return nil
		}
	}
	return t
}
