//go:build linux

package proxies

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// If backendEnvVar is set, the test binary runs as a backend in the directory that it names.
const backendEnvVar = "IDEM_PROXIES_BACKEND"

func TestMain(m *testing.M) {
	if dir := os.Getenv(backendEnvVar); dir != "" {
		fmt.Fprintln(os.Stderr, serveBackend(dir))
		os.Exit(1)
	}
	m.Run()
}

func ledgerPath(dir string) string { return filepath.Join(dir, "ledger") }

// socketPath returns the backend's Unix socket. Unlike a TCP port, it cannot be bound by another
// program during a restart.
func socketPath(dir string) string { return filepath.Join(dir, "backend.sock") }

// newCommand returns a command that receives SIGTERM when ctx is done or the test binary exits.
func newCommand(ctx context.Context, path string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay = 5 * time.Second
	return cmd
}

// superviseBackend runs a backend in dir until the test ends, and restarts it after each kill. It
// returns the kill counter.
func superviseBackend(t *testing.T, dir string) *atomic.Int64 {
	executable, err := os.Executable()
	require.NoError(t, err)
	var killCount atomic.Int64
	var supervisor sync.WaitGroup
	t.Cleanup(supervisor.Wait)
	supervisor.Go(func() {
		for {
			cmd := newCommand(t.Context(), executable)
			cmd.Env = append(os.Environ(), backendEnvVar+"="+dir)
			out, err := cmd.CombinedOutput()
			if len(out) > 0 {
				t.Errorf("unexpected backend output: %s", out)
			}
			if t.Context().Err() != nil {
				return
			}
			if cmd.ProcessState == nil || cmd.ProcessState.Exited() {
				t.Errorf("the backend exited: %v", err)
				return
			}
			killCount.Add(1)
		}
	})
	return &killCount
}
