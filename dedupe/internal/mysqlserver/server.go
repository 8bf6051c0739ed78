// Package mysqlserver runs temporary MySQL and MariaDB servers on loopback.
package mysqlserver

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/go-sql-driver/mysql"

	"github.com/idemhttp/idem/dedupe/internal/serverproc"
)

const userName = "admin"

// ErrNotInstalled means that the machine has no MySQL or MariaDB server.
var ErrNotInstalled = errors.New("MySQL is not installed: found no mysqld or mariadbd")

// Programs are the names and paths of the server, in the order of the search.
var Programs = []string{"mysqld", "mariadbd", "/usr/sbin/mysqld", "/usr/sbin/mariadbd", "/usr/libexec/mysqld"}

// A Server is a process with a data directory of its own.
type Server struct {
	// Admin has every privilege, and no default database.
	Admin *sql.DB

	directory, address, password string
	attr                         *syscall.SysProcAttr
	process                      *serverproc.Process
}

// Start runs a new, empty server.
func Start() (*Server, error) {
	program, err := findProgram()
	if err != nil {
		return nil, err
	}
	s := &Server{password: rand.Text()}
	s.directory, err = serverproc.MakeDirectory("mysqltest-")
	if err != nil {
		return nil, err
	}
	err = s.initialize(program)
	if err == nil {
		err = s.launch(program)
	}
	if err != nil {
		s.Stop()
		return nil, err
	}
	return s, nil
}

func findProgram() (string, error) {
	for _, name := range Programs {
		if path, err := exec.LookPath(name); err == nil {
			return filepath.EvalSymlinks(path)
		}
	}
	return "", ErrNotInstalled
}

// initialize creates the system tables. Neither program creates an account that can log in without a password over TCP.
func (s *Server) initialize(program string) (err error) {
	script := fmt.Sprintf("CREATE USER %[1]s IDENTIFIED BY '%[2]s';\nGRANT ALL ON *.* TO %[1]s WITH GRANT OPTION;\n",
		userName+"@'127.0.0.1'", s.password)
	if err := os.WriteFile(s.joinPath("init.sql"), []byte(script), 0o600); err != nil {
		return err
	}
	s.attr, err = serverproc.PrepareUnprivilegedUser(s.directory, s.joinPath("init.sql"))
	if err != nil {
		return err
	}
	cmd := s.newCommand(program, "--initialize")
	if strings.HasPrefix(filepath.Base(program), "mariadbd") {
		installer := filepath.Join(filepath.Dir(program), "..", "bin", "mariadb-install-db")
		cmd = s.newCommand(installer, "--skip-test-db", "--skip-name-resolve", "--innodb-flush-log-at-trx-commit=0")
	}
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", filepath.Base(cmd.Path), err, out)
	}
	return nil
}

func (s *Server) launch(program string) error {
	port, err := serverproc.FindFreePort()
	if err != nil {
		return err
	}
	s.address = "127.0.0.1:" + port
	config := s.buildConfig("")
	config.Logger = new(mysql.NopLogger) // a ping fails until the server is ready
	connector, err := mysql.NewConnector(config)
	if err != nil {
		return err
	}
	s.Admin = sql.OpenDB(connector)
	cmd := s.newCommand(program,
		"--bind-address=127.0.0.1", "--port="+port, "--skip-name-resolve", "--loose-mysqlx=OFF",
		"--socket="+s.joinPath("socket"), "--pid-file="+s.joinPath("pid"), "--init-file="+s.joinPath("init.sql"),
		"--character-set-server=utf8mb4", "--max-connections=500",
		"--performance-schema=OFF", "--innodb-file-per-table=OFF", // these two shorten startup and DDL
	)
	s.process, err = serverproc.Start(cmd, s.Admin.PingContext)
	return err
}

func (s *Server) newCommand(program string, args ...string) *exec.Cmd {
	// A starting server deletes the temporary tables in its tmpdir, so servers cannot share one.
	cmd := exec.Command(program, append([]string{"--no-defaults", "--datadir=" + s.joinPath("data"), "--tmpdir=" + s.directory}, args...)...)
	cmd.Dir, cmd.SysProcAttr = s.directory, s.attr
	return cmd
}

func (s *Server) joinPath(name string) string { return filepath.Join(s.directory, name) }

func (s *Server) buildConfig(database string) *mysql.Config {
	config := mysql.NewConfig()
	config.User, config.Passwd, config.Net, config.Addr, config.DBName = userName, s.password, "tcp", s.address, database
	return config
}

// DSN returns the data source name of a database, in the driver's format.
func (s *Server) DSN(database string) string { return s.buildConfig(database).FormatDSN() }

// URL returns the mysql:// URL of a database.
func (s *Server) URL(database string) string {
	return fmt.Sprintf("mysql://%s:%s@%s/%s", userName, s.password, s.address, database)
}

// DropDatabase ends the sessions that use the database, whose transactions would block it, and drops it.
func (s *Server) DropDatabase(ctx context.Context, name string) error {
	sessions, err := ListSessions(ctx, s.Admin, name)
	if err != nil {
		return err
	}
	for _, session := range sessions {
		_, _ = s.Admin.ExecContext(ctx, `KILL CONNECTION `+session.ID) // fails if the session has just ended
	}
	_, err = s.Admin.ExecContext(ctx, `DROP DATABASE `+name)
	return err
}

// Stop kills the server and removes its data directory.
func (s *Server) Stop() {
	if s.Admin != nil {
		_ = s.Admin.Close()
	}
	if s.process != nil {
		s.process.Stop(os.Kill)
	}
	_ = os.RemoveAll(s.directory)
}
