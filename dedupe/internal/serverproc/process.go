// Package serverproc runs the processes of temporary database servers.
package serverproc

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"time"
)

const startTimeout = 2 * time.Minute

// MakeDirectory creates a temporary directory that an unprivileged user can reach.
func MakeDirectory(prefix string) (string, error) {
	parent := os.TempDir()
	if os.Geteuid() == 0 {
		parent = "/tmp" // the server runs as a user who may have no access to root's TMPDIR
	}
	return os.MkdirTemp(parent, prefix)
}

// FindFreePort returns an unused TCP port of 127.0.0.1.
func FindFreePort() (string, error) {
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return "", err
	}
	return strconv.Itoa(l.Addr().(*net.TCPAddr).Port), l.Close()
}

// A Process is a running server.
type Process struct {
	process *os.Process
	exited  chan struct{}
}

// Start runs cmd, with its log in cmd.Dir, and waits until ping succeeds. If it
// returns a process together with an error, the caller must still stop it.
func Start(cmd *exec.Cmd, ping func(context.Context) error) (*Process, error) {
	log, err := os.Create(filepath.Join(cmd.Dir, "log"))
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Stderr = log
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	p := &Process{cmd.Process, make(chan struct{})}
	ctx, cancel := context.WithTimeout(context.Background(), startTimeout)
	go func() {
		_ = cmd.Wait() // the server's log has the cause
		cancel()
		close(p.exited)
	}()

	for err = ping(ctx); err != nil; err = ping(ctx) {
		if ctx.Err() != nil {
			out, _ := os.ReadFile(log.Name())
			return p, fmt.Errorf("%s did not start: %w\n%s", filepath.Base(cmd.Path), err, out)
		}
		time.Sleep(20 * time.Millisecond)
	}
	return p, nil
}

// Stop sends signal to the process, and waits until it has exited.
func (p *Process) Stop(signal os.Signal) {
	if p.process.Signal(signal) != nil {
		_ = p.process.Kill()
	}
	<-p.exited
}
