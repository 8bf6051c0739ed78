package soak

import (
	"bufio"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/Shopify/toxiproxy/v2"
	"github.com/rs/zerolog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Toxiproxy enables each toxic per connection, with probability toxicity. A response has about 190
// bytes, of which about the last 50 are the body.
var toxics = []string{
	`{"name": "reset-request",     "stream": "upstream",   "toxicity": 0.03, "type": "reset_peer"}`,
	`{"name": "truncate-request",  "stream": "upstream",   "toxicity": 0.02, "type": "limit_data", "attributes": {"bytes": 240}}`,
	`{"name": "slow-request",      "stream": "upstream",   "toxicity": 0.10, "type": "latency",    "attributes": {"latency": 20, "jitter": 19}}`,
	`{"name": "reset-response",    "stream": "downstream", "toxicity": 0.03, "type": "reset_peer"}`,
	`{"name": "drop-response",     "stream": "downstream", "toxicity": 0.01, "type": "timeout",    "attributes": {"timeout": 200}}`,
	`{"name": "slow-response",     "stream": "downstream", "toxicity": 0.10, "type": "latency",    "attributes": {"latency": 20, "jitter": 19}}`,
	`{"name": "truncate-header",   "stream": "downstream", "toxicity": 0.02, "type": "limit_data", "attributes": {"bytes": 60}}`,
	`{"name": "truncate-body",     "stream": "downstream", "toxicity": 0.04, "type": "limit_data", "attributes": {"bytes": 170}}`,
	// Close every connection eventually; otherwise the pool would converge on fault-free
	// connections.
	`{"name": "byte-limit",        "stream": "downstream", "toxicity": 1,    "type": "limit_data", "attributes": {"bytes": 3000}}`,
}

const (
	upstreamEnvVar = "SOAK_UPSTREAM"
	outageDuration = 50 * time.Millisecond
)

// TestMain runs the test binary as the proxy if upstreamEnvVar is set. A separate process keeps the
// proxy out of the test's heap and goroutine measurements.
func TestMain(m *testing.M) {
	upstream := os.Getenv(upstreamEnvVar)
	if upstream == "" {
		os.Exit(m.Run())
	}
	if err := serveProxy(upstream); err != nil {
		log.Fatal(err)
	}
}

// serveProxy prints its listen address, and then stops for outageDuration for each line on stdin.
func serveProxy(upstream string) error {
	server := toxiproxy.NewServer(toxiproxy.NewMetricsContainer(nil), zerolog.Nop())
	p := toxiproxy.NewProxy(server, "ledger", "127.0.0.1:0", upstream)
	for _, toxic := range toxics {
		if _, err := p.Toxics.AddToxicJson(strings.NewReader(toxic)); err != nil {
			return err
		}
	}
	if err := p.Start(); err != nil {
		return err
	}
	fmt.Println(p.Listen)
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		p.Stop()
		time.Sleep(outageDuration)
		if err := p.Start(); err != nil {
			return err
		}
	}
	return nil
}

type proxy struct {
	addr    string
	cmd     *exec.Cmd
	control io.WriteCloser
}

func startProxy(t *testing.T, upstream string) *proxy {
	executable, err := os.Executable()
	require.NoError(t, err)
	p := &proxy{cmd: exec.CommandContext(t.Context(), executable)}
	p.cmd.Env = append(os.Environ(), upstreamEnvVar+"="+upstream)
	p.cmd.Stderr = t.Output()
	p.control, err = p.cmd.StdinPipe()
	require.NoError(t, err)
	out, err := p.cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, p.cmd.Start())
	t.Cleanup(func() { _ = p.cmd.Wait() }) // always fails after a kill
	_, err = fmt.Fscanln(out, &p.addr)
	require.NoError(t, err, "the proxy did not start")
	return p
}

// triggerOutage makes the proxy close every connection and stop listening for outageDuration.
func (p *proxy) triggerOutage(t *testing.T) {
	_, err := fmt.Fprintln(p.control)
	assert.NoError(t, err, "the proxy process exited")
}
