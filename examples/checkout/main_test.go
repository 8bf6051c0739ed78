package main

import (
	"bytes"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const killAfterEnvVar = "CHECKOUT_KILL_AFTER"

// TestMain runs the test binary as the worker when runWorker starts it.
func TestMain(m *testing.M) {
	if isWorker() {
		runWorkerMain(killAfterWriter(os.Getenv(killAfterEnvVar)))
		return
	}
	_ = os.Setenv("GORACE", "atexit_sleep_ms=0") // otherwise each worker takes one second to exit under -race
	os.Exit(m.Run())
}

// A killAfterWriter writes to stdout, and kills the process after the output line of the step that
// it names.
type killAfterWriter string

func (step killAfterWriter) Write(line []byte) (int, error) {
	n, err := os.Stdout.Write(line)
	if bytes.HasPrefix(line, []byte(step+" ")) {
		process, _ := os.FindProcess(os.Getpid())
		_ = process.Kill()
		time.Sleep(time.Minute)
	}
	return n, err
}

func TestRerunAfterKill(t *testing.T) {
	for i, c := range []struct {
		step            string
		expectedEffects effectCounts
	}{{"order", effectCounts{1, 0, 0}}, {"pay", effectCounts{1, 1, 0}}, {"mail", effectCounts{1, 1, 1}}} {
		t.Run("before the response to "+c.step, func(t *testing.T) {
			s := newShop()
			reportedIDs := runUntilKilled(t, s, c.step)
			assert.Len(t, reportedIDs, i)
			assert.Equal(t, c.expectedEffects, s.countEffects())
			assertRerunCompletes(t, s, reportedIDs, i+1)
		})
		t.Run("after "+c.step, func(t *testing.T) {
			s := newShop()
			t.Setenv(killAfterEnvVar, c.step)
			reportedIDs := runUntilKilled(t, s, "")
			assert.Len(t, reportedIDs, i+1)
			assert.Equal(t, c.expectedEffects, s.countEffects())
			assertRerunCompletes(t, s, reportedIDs, i+1)
		})
	}
}

// runUntilKilled runs a worker, requires that it is killed, and returns the IDs that it printed.
func runUntilKilled(t *testing.T, s shop, killAtStep string) (ids []string) {
	var out strings.Builder
	var exitErr *exec.ExitError
	require.ErrorAs(t, runWorker(s, "cart-42", killAtStep, &out), &exitErr)
	if runtime.GOOS != "windows" {
		require.EqualError(t, exitErr, "signal: killed")
	}
	for line := range strings.Lines(out.String()) {
		ids = append(ids, strings.Fields(line)[1])
	}
	return ids
}

func assertRerunCompletes(t *testing.T, s shop, earlierIDs []string, expectedReplays int) {
	t.Setenv(killAfterEnvVar, "")
	var out strings.Builder
	require.NoError(t, runWorker(s, "cart-42", "", &out))
	assert.Equal(t, effectCounts{1, 1, 1}, s.countEffects())
	assert.Equal(t, expectedReplays, strings.Count(out.String(), "replayed=true"))
	for _, id := range earlierIDs {
		assert.Contains(t, out.String(), id)
	}
}

func TestDifferentCartIsNotDeduplicated(t *testing.T) {
	s := newShop()
	require.NoError(t, runWorker(s, "cart-1", "", io.Discard))
	require.NoError(t, runWorker(s, "cart-2", "", io.Discard))
	assert.Equal(t, effectCounts{2, 2, 2}, s.countEffects())
}
