//go:build linux

package proxies

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"sync/atomic"
	"testing"
	"text/template"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
)

// Values of http.Response.Proto.
const (
	http1 = "HTTP/1.1"
	http2 = "HTTP/2.0"
)

const readyTimeout = 30 * time.Second

// A proxy is a running proxy process and its backend. The configuration template reads the exported
// fields.
type proxy struct {
	Addr, Dir, Socket string
	AsRoot            bool
	Generation        int // configuration version, sent in the Generation response header

	program   program
	process   *os.Process
	roots     *x509.CertPool
	killCount *atomic.Int64 // backend kills
}

func startProxy(t *testing.T, prog program) *proxy {
	path := prog.findExecutable(t)
	dir, err := os.MkdirTemp("", "proxy") // t.TempDir can exceed the length limit of a socket path
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	p := &proxy{
		Addr: findFreeAddr(t), Dir: dir, Socket: socketPath(dir), AsRoot: os.Geteuid() == 0,
		program:   prog,
		roots:     writeCertificate(t, filepath.Join(dir, "tls.pem")),
		killCount: superviseBackend(t, dir),
	}
	p.writeConfig(t)

	var log bytes.Buffer
	cmd := newCommand(t.Context(), path, prog.args...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, &log, &log
	require.NoError(t, cmd.Start())
	p.process = cmd.Process
	t.Cleanup(func() {
		_ = cmd.Wait() // always fails after SIGTERM
		if t.Failed() {
			t.Logf("start of the %s log:\n%.1000s", prog.name, log.String())
		}
	})
	require.True(t, p.waitUntilReady(t, readyTimeout), "%s did not start", prog.name)
	return p
}

func findFreeAddr(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	return listener.Addr().String()
}

// writeConfig increments p.Generation and atomically replaces proxy.conf.
func (p *proxy) writeConfig(t *testing.T) {
	p.Generation++
	var config bytes.Buffer
	require.NoError(t, template.Must(template.New("").Parse(p.program.config)).Execute(&config, p))
	tempPath := filepath.Join(p.Dir, "next.conf")
	require.NoError(t, os.WriteFile(tempPath, config.Bytes(), 0o600))
	require.NoError(t, os.Rename(tempPath, filepath.Join(p.Dir, "proxy.conf")))
}

// reload replaces the proxy's workers, and returns once a new worker has served a response.
func (p *proxy) reload(t *testing.T) {
	p.writeConfig(t)
	for range readyTimeout / time.Second { // haproxy ignores the signal while a reload is in progress
		require.NoError(t, p.process.Signal(p.program.reloadSignal))
		if p.waitUntilReady(t, time.Second) {
			return
		}
	}
	t.Fatalf("%s did not reload", p.program.name)
}

// waitUntilReady reports whether a health check succeeds through the current generation within
// timeout.
func (p *proxy) waitUntilReady(t *testing.T, timeout time.Duration) bool {
	base := p.newTransport(t, http1)
	base.DisableKeepAlives = true
	client := &http.Client{Transport: base, Timeout: timeout}
	for end := time.Now().Add(timeout); time.Now().Before(end); time.Sleep(5 * time.Millisecond) {
		resp, err := client.Get(p.buildURL("/"))
		if err != nil {
			continue
		}
		resp.Body.Close()
		if resp.StatusCode == http.StatusOK && resp.Header.Get("Generation") == strconv.Itoa(p.Generation) {
			return true
		}
	}
	return false
}

func (p *proxy) buildURL(path string) string { return "https://" + p.Addr + path }

func (p *proxy) newTransport(t *testing.T, protocol string) *http.Transport {
	base := &http.Transport{
		TLSClientConfig:     &tls.Config{RootCAs: p.roots},
		Protocols:           new(http.Protocols),
		MaxIdleConnsPerHost: workerCount,
	}
	base.Protocols.SetHTTP1(true)
	base.Protocols.SetHTTP2(protocol == http2)
	t.Cleanup(base.CloseIdleConnections)
	return base
}

// newClient returns a client that sends idempotency keys only to /keyed, so that keyed and unkeyed
// writes share connections.
func (p *proxy) newClient(t *testing.T, protocol string) *http.Client {
	return idem.NewClient(idem.KeysHonoredBy(p.buildURL("/keyed")), idem.WithBase(p.newTransport(t, protocol)))
}
