package fleet

import (
	"encoding/json"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
)

const libraryEnvVar = "FLEET_LIBRARY"

// TestMain runs the test binary as a client process if libraryEnvVar is set.
func TestMain(m *testing.M) {
	library := os.Getenv(libraryEnvVar)
	if library == "" {
		os.Exit(m.Run())
	}
	if err := runClientProcess(library); err != nil {
		log.Fatal(err)
	}
}

// runClientProcess prints "ready", reads a schedule from stdin, executes it and prints the results.
func runClientProcess(library string) error {
	newClient, ok := clientFactories[library]
	if !ok {
		return fmt.Errorf("unknown library %q", library)
	}
	out := json.NewEncoder(os.Stdout)
	if err := out.Encode("ready"); err != nil {
		return err
	}
	var p schedule
	if err := json.NewDecoder(os.Stdin).Decode(&p); err != nil {
		return fmt.Errorf("reading the schedule: %w", err)
	}
	// Exit with the parent process: stdin closes even if it receives SIGKILL.
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(1)
	}()
	return out.Encode(p.execute(newClient(p.URL)))
}

// A process is the parent's handle to a client process.
type process struct {
	cmd     *exec.Cmd
	stdin   io.WriteCloser
	decoder *json.Decoder
}

// startProcess returns once the process is ready. It is killed when the test ends.
func startProcess(t *testing.T, library string) *process {
	executable, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), executable)
	cmd.Env = append(os.Environ(), libraryEnvVar+"="+library)
	cmd.Stderr = t.Output()
	stdin, err := cmd.StdinPipe()
	require.NoError(t, err)
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // fails after a kill, or if waitForResults has already called Wait

	p := &process{cmd: cmd, stdin: stdin, decoder: json.NewDecoder(stdout)}
	var ready string
	require.NoError(t, p.decoder.Decode(&ready), "the client process did not start")
	return p
}

func (p *process) sendSchedule(t *testing.T, clientSchedule schedule) {
	require.NoError(t, json.NewEncoder(p.stdin).Encode(clientSchedule), "the client process exited early")
}

// waitForResults returns the results of the schedule after the process exits.
func (p *process) waitForResults(t *testing.T) []result {
	var results []result
	require.NoError(t, p.decoder.Decode(&results), "the client process exited early")
	require.NoError(t, p.cmd.Wait())
	return results
}
