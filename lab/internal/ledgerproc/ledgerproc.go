// Package ledgerproc runs examples/ledger, or an example with the same flags, as a child process,
// for tests that kill it or inject network faults.
package ledgerproc

import (
	"bufio"
	"encoding/json"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const startTimeout = time.Minute

// A Binary is the path of a built ledger.
type Binary string

// Build compiles the ledger of this checkout into the test's temporary directory.
func Build(tb testing.TB) Binary {
	tb.Helper()
	return BuildExample(tb, "ledger")
}

// BuildExample is like [Build] for examples/name.
func BuildExample(tb testing.TB, name string) Binary {
	tb.Helper()
	root, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "github.com/idemhttp/idem").Output()
	require.NoError(tb, err)
	path := filepath.Join(tb.TempDir(), name+".exe") // Windows requires the suffix
	build := exec.Command("go", "build", "-o", path, ".")
	build.Dir = filepath.Join(strings.TrimSpace(string(root)), "examples", name)
	out, err := build.CombinedOutput()
	require.NoError(tb, err, "%s", out)
	return Binary(path)
}

// A Process is a running ledger. Call its methods from the test's goroutine.
type Process struct {
	// Addr is the loopback host and port. It does not change on restart.
	Addr string

	tb     testing.TB
	binary Binary
	flags  []string
	cmd    *exec.Cmd
}

// Start runs a ledger on db, a file path or a database URL, until the test ends. It returns once
// the ledger is listening. The ledger's stderr goes to the test output.
func (b Binary) Start(tb testing.TB, db string, flags ...string) *Process {
	tb.Helper()
	p := &Process{tb: tb, binary: b, flags: append([]string{"-db", db}, flags...)}
	tb.Cleanup(p.kill)
	p.Addr = p.startProcess("127.0.0.1:0")
	return p
}

// Crash kills the ledger with SIGKILL and starts it again.
func (p *Process) Crash() {
	p.tb.Helper()
	p.kill()
	p.startProcess(p.Addr)
}

// Signal sends sig to the ledger. If sig terminates it, call Crash to restart it.
func (p *Process) Signal(sig os.Signal) {
	p.tb.Helper()
	require.NoError(p.tb, p.cmd.Process.Signal(sig))
}

func (p *Process) startProcess(addr string) (listenAddr string) {
	p.tb.Helper()
	cmd := exec.Command(string(p.binary), append([]string{"-addr", addr}, p.flags...)...)
	cmd.Stderr = p.tb.Output()
	out, err := cmd.StdoutPipe()
	require.NoError(p.tb, err)
	require.NoError(p.tb, cmd.Start())
	p.cmd = cmd

	defer time.AfterFunc(startTimeout, func() { _ = cmd.Process.Kill() }).Stop()
	line, err := bufio.NewReader(out).ReadString('\n')
	require.NoError(p.tb, err, "the ledger did not start")
	return strings.TrimSpace(strings.TrimPrefix(line, "listening on http://"))
}

func (p *Process) kill() {
	if p.cmd != nil {
		_ = p.cmd.Process.Kill()
		_ = p.cmd.Wait() // always fails after a kill
		p.cmd = nil
	}
}

// ChargesURL returns the URL of the charges endpoint.
func (p *Process) ChargesURL() string { return "http://" + p.Addr + "/charges" }

// A Charge is a ledger entry. A receipt has the same JSON form.
type Charge struct {
	ID     string `json:"id"`
	Amount int64  `json:"amount"`
}

// Charges returns the charges of the account that token identifies.
func (p *Process) Charges(token string) []Charge {
	p.tb.Helper()
	return List[Charge](p, "/charges", token)
}

// List returns the JSON array that p serves at path for a bearer token.
func List[T any](p *Process, path, token string) (list []T) {
	p.tb.Helper()
	req, err := http.NewRequestWithContext(p.tb.Context(), http.MethodGet, "http://"+p.Addr+path, nil)
	require.NoError(p.tb, err)
	req.Header.Set("Authorization", "Bearer "+token)
	req.Close = true
	resp, err := http.DefaultClient.Do(req)
	require.NoError(p.tb, err)
	defer resp.Body.Close()
	require.Equal(p.tb, http.StatusOK, resp.StatusCode)
	require.NoError(p.tb, json.NewDecoder(resp.Body).Decode(&list))
	return list
}
