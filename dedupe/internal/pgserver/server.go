// Package pgserver runs temporary PostgreSQL servers on loopback.
package pgserver

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/idemhttp/idem/dedupe/internal/serverproc"
)

const (
	operationTimeout = time.Minute
	passwordFile     = "password" // in the server's directory
)

// ErrNotInstalled means that the machine has no PostgreSQL server.
var ErrNotInstalled = errors.New("PostgreSQL is not installed: found no initdb")

// Installations are the glob patterns of the initdb paths to search after PATH.
var Installations = []string{"/usr/lib/postgresql/*/bin/initdb", "/usr/pgsql-*/bin/initdb"}

// A Server is a PostgreSQL process with a data directory of its own.
type Server struct {
	binDirectory, dir string
	password          string
	port              string
	attr              *syscall.SysProcAttr
	process           *serverproc.Process
}

// Start runs a new, empty server.
func Start() (*Server, error) {
	initdb, err := findInitdb()
	if err != nil {
		return nil, err
	}
	s := &Server{binDirectory: filepath.Dir(initdb), password: rand.Text()}
	return s.start("initdb", "--username=postgres", "--auth=password", "--pwfile="+passwordFile, "--encoding=UTF8", "--locale=C")
}

// StartStandby starts a streaming replica of s.
func (s *Server) StartStandby() (*Server, error) {
	standby := &Server{binDirectory: s.binDirectory, password: s.password}
	return standby.start("pg_basebackup", "--dbname="+s.URL("postgres"), "--write-recovery-conf", "--checkpoint=fast")
}

// start initializes the data directory by running program, and launches the server on it.
func (s *Server) start(program string, args ...string) (_ *Server, err error) {
	s.dir, err = serverproc.MakeDirectory("pgtest-")
	if err != nil {
		return nil, err
	}
	err = s.initialize(program, args)
	if err == nil {
		err = s.launch()
	}
	if err != nil {
		s.Stop()
		return nil, err
	}
	return s, nil
}

func findInitdb() (string, error) {
	if path, err := exec.LookPath("initdb"); err == nil {
		return filepath.EvalSymlinks(path)
	}
	for _, pattern := range Installations {
		if found, _ := filepath.Glob(pattern); len(found) > 0 {
			return slices.Max(found), nil
		}
	}
	return "", ErrNotInstalled
}

func (s *Server) initialize(program string, args []string) (err error) {
	password := filepath.Join(s.dir, passwordFile)
	if err := os.WriteFile(password, []byte(s.password), 0o600); err != nil {
		return err
	}
	s.attr, err = serverproc.PrepareUnprivilegedUser(s.dir, password)
	if err != nil {
		return err
	}
	if out, err := s.newCommand(program, append(args, "--no-sync")...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", program, err, out)
	}
	return nil
}

func (s *Server) launch() (err error) {
	s.port, err = serverproc.FindFreePort()
	if err != nil {
		return err
	}
	cmd := s.newCommand("postgres", "-h", "127.0.0.1", "-p", s.port, "-k", "", "-N", "300")
	s.process, err = serverproc.Start(cmd, func(ctx context.Context) error { return s.Exec(ctx, "SELECT 1") })
	return err
}

func (s *Server) newCommand(name string, args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(s.binDirectory, name), append([]string{"-D", filepath.Join(s.dir, "data")}, args...)...)
	cmd.Dir, cmd.SysProcAttr = s.dir, s.attr
	return cmd
}

// URL returns the postgres:// URL of a database.
func (s *Server) URL(database string) string {
	return fmt.Sprintf("postgres://postgres:%s@127.0.0.1:%s/%s?sslmode=disable", s.password, s.port, database)
}

// Exec runs a statement as the superuser.
func (s *Server) Exec(ctx context.Context, statement string) error {
	ctx, cancel := context.WithTimeout(ctx, operationTimeout)
	defer cancel()
	conn, err := pgx.Connect(ctx, s.URL("postgres"))
	if err != nil {
		return err
	}
	_, err = conn.Exec(ctx, statement)
	return errors.Join(err, conn.Close(ctx))
}

// Stop shuts down the server immediately, as in a crash, and removes its data directory.
func (s *Server) Stop() {
	if s.process != nil {
		s.process.Stop(syscall.SIGQUIT) // ends the server and its children without a checkpoint
	}
	_ = os.RemoveAll(s.dir)
}
