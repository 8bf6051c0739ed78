package install

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A repository is a temporary git repository with .ci/pin-modules. Its module adapter
// requires server, and both require the root.
type repository struct {
	t         *testing.T
	directory string
}

var isolatedEnvironment = []string{
	"GOPROXY=off", "GIT_CONFIG_GLOBAL=" + os.DevNull, "TZ=Asia/Tokyo", "GIT_COMMITTER_DATE=2026-01-02T03:04:05+02:00",
	"GIT_AUTHOR_NAME=test", "GIT_AUTHOR_EMAIL=test@example.com", "GIT_COMMITTER_NAME=test", "GIT_COMMITTER_EMAIL=test@example.com",
}

func newPinnedRepository(t *testing.T) repository {
	script, err := os.ReadFile("../../.ci/pin-modules")
	require.NoError(t, err)
	r := repository{t, t.TempDir()}
	r.runGit("init", "--initial-branch=main")
	r.commitFiles(map[string]string{
		".ci/pin-modules":       string(script),
		"go.mod":                "module example.com/root\n",
		"server/go.mod":         "module example.com/root/server\n\nrequire example.com/root v0.0.0\n\nreplace example.com/root => ../\n",
		"server/adapter/go.mod": "module example.com/root/server/adapter\nrequire (\n\texample.com/root v0.0.0 // indirect\n\texample.com/root/server v0.0.0\n\texample.com/rootless v1.0.0\n)\n",
		"lab/go.mod":            "module example.com/root/lab\nrequire example.com/root v0.0.0\n",
	})
	r.requireStalePins()
	r.updatePins()
	return r
}

func (r repository) runGit(args ...string) string {
	return runCommand(r.t, r.directory, isolatedEnvironment, append([]string{"git"}, args...)...)
}

func (r repository) commitFiles(files map[string]string) {
	for name, content := range files {
		path := filepath.Join(r.directory, name)
		require.NoError(r.t, os.MkdirAll(filepath.Dir(path), 0o700))
		require.NoError(r.t, os.WriteFile(path, []byte(content), 0o600))
	}
	r.runGit("add", "--all")
	r.runGit("commit", "--message=change")
}

func (r repository) runScript(args ...string) (output string, err error) {
	cmd := exec.CommandContext(r.t.Context(), "bash", append([]string{filepath.Join(r.directory, ".ci/pin-modules")}, args...)...)
	cmd.Env = append(os.Environ(), isolatedEnvironment...)
	combined, err := cmd.CombinedOutput()
	return string(combined), err
}

func (r repository) requireCurrentPins() {
	output, err := r.runScript("--check")
	require.NoError(r.t, err, output)
}

func (r repository) requireStalePins() (output string) {
	output, err := r.runScript("--check")
	require.Error(r.t, err)
	require.Contains(r.t, output, "Run .ci/pin-modules")
	require.Empty(r.t, r.runGit("status", "--porcelain"))
	return output
}

func (r repository) updatePins() {
	output, err := r.runScript()
	require.NoError(r.t, err, output)
	r.commitFiles(nil)
	r.requireCurrentPins()
}

func TestCodeChangeMakesPinStale(t *testing.T) {
	for file, expectedPin := range map[string]string{
		"client.go":             "server/go.mod: example.com/root v",
		"internal/a/a.go":       "server/go.mod: example.com/root v",
		"go.mod":                "server/go.mod: example.com/root v",
		"server/sql/schema.sql": "server/adapter/go.mod: example.com/root/server v",
	} {
		t.Run(file, func(t *testing.T) {
			r := newPinnedRepository(t)
			r.commitFiles(map[string]string{file: "module example.com/root\ngo 1.27.0\n"})
			version := "v0.0.0-20260102010405-" + r.runGit("rev-parse", "HEAD")[:12]

			assert.Contains(t, r.requireStalePins(), expectedPin)
			r.updatePins()

			assert.Equal(t, "server/adapter/go.mod:2\nserver/go.mod:1", r.runGit("grep", "--count", version))
		})
	}
}

func TestOtherChangesKeepPinsCurrent(t *testing.T) {
	r := newPinnedRepository(t)

	r.commitFiles(map[string]string{
		"client_test.go": "x", "server/testdata/a": "x", "README.md": "x", "docs/a.png": "x", ".ci/run": "x", "go.work.sum": "x",
		"lab/a.go": "x", "server/adapter/a.go": "x",
	})

	r.requireCurrentPins()
}

func TestUnmergedCommitIsNotPinned(t *testing.T) {
	r := newPinnedRepository(t)
	r.runGit("switch", "--create", "feature")
	r.commitFiles(map[string]string{"client.go": "x"})

	output, err := r.runScript()

	require.Error(t, err)
	assert.Contains(t, output, "not on main")
	assert.Empty(t, r.runGit("status", "--porcelain"))
}

func TestPinOfRewrittenCommitIsStale(t *testing.T) {
	r := newPinnedRepository(t)

	r.runGit("switch", "--detach")
	r.runGit("reset", "--soft", r.runGit("commit-tree", "-m", "rewritten", "HEAD^{tree}"))

	r.requireStalePins()
}
