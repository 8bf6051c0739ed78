package install

import (
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var runInstall = flag.Bool("install", false, "install from git into an empty module cache, which takes a minute or two")

const modulePath = "github.com/idemhttp/idem"

func runCommand(t *testing.T, dir string, env []string, command ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), command[0], command[1:]...)
	cmd.Dir, cmd.Env = dir, append(append(os.Environ(), "GOWORK=off"), env...)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	require.NoError(t, err, "%v: %s", command, &stderr)
	return strings.TrimSpace(string(out))
}

func TestInstallFromGit(t *testing.T) {
	if !*runInstall {
		t.Skip("needs -install")
	}
	root, commit := runCommand(t, ".", nil, "git", "rev-parse", "--show-toplevel"), runCommand(t, ".", nil, "git", "rev-parse", "HEAD")
	// Third-party modules come from the local module cache, used as a file:// GOPROXY.
	for _, dir := range []string{".", "dedupe", "otelidem", "dedupe/oteldedupe", "dedupe/dedupegin", "dedupe/dedupeecho", "dedupe/dedupegrpc"} {
		runCommand(t, filepath.Join(root, dir), nil, "go", "mod", "download")
	}
	binDirectory := t.TempDir()
	env := []string{
		"GOPROXY=file://" + filepath.ToSlash(runCommand(t, ".", nil, "go", "env", "GOMODCACHE")) + "/cache/download",
		"GOPRIVATE=" + modulePath, "GOSUMDB=off", "GOMODCACHE=" + t.TempDir(), "GOFLAGS=-modcacherw -trimpath", "GOBIN=" + binDirectory,
		"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://" + root + ".insteadOf", "GIT_CONFIG_VALUE_0=https://" + modulePath,
	}

	for _, c := range []struct{ program, getPath, expectedOutput, excludedDependency string }{
		{"telemetry", modulePath + "/otelidem", "applied 2 spans", "testify"}, // uses the client version that otelidem's go.mod pins
		{"client", modulePath, "applied 2 1", "hashicorp"},
		{"server", modulePath + "/dedupe", "true false", "pgx"},
		{"metrics", modulePath + "/dedupe/oteldedupe", "dedupe.outbox.attempt.duration", "testify"},
		{"gin", modulePath + "/dedupe/dedupegin", "201 order 1\n201 order 1\n402 declined\n201 order 2", "testify"},
		{"echo", modulePath + "/dedupe/dedupeecho", "201 order 1\n201 order 1\n402 declined\n201 order 2", "testify"},
		{"grpc", modulePath + "/dedupe/dedupegrpc", "order 1\norder 1\nOutOfRange\norder 2", "testify"},
	} {
		dir := t.TempDir()
		require.NoError(t, os.CopyFS(dir, os.DirFS(filepath.Join("testdata", c.program))))
		runCommand(t, dir, env, "go", "mod", "init", "example.com/"+c.program)
		runCommand(t, dir, env, "go", "get", c.getPath+"@"+commit)
		assert.Equal(t, c.expectedOutput, runCommand(t, dir, env, "go", "run", "-mod=mod", "."))
		assert.NotContains(t, runCommand(t, dir, env, "go", "list", "-deps", "."), c.excludedDependency, "linked packages")
	}

	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS("testdata/client")))
	runCommand(t, dir, env, "go", "mod", "init", "example.com/checkout")
	runCommand(t, dir, env, "go", "mod", "edit", "-require", modulePath+"@v0.0.0", "-replace", modulePath+"="+root)
	assert.Equal(t, "applied 2 1", runCommand(t, dir, env, "go", "run", "-mod=mod", "."), "from a checkout")

	runCommand(t, binDirectory, env, "go", "install", modulePath+"/cmd/idemcheck@"+commit)
	assert.Contains(t, runCommand(t, binDirectory, env, filepath.Join(binDirectory, "idemcheck"), "-h"), "--other-data")
	runCommand(t, binDirectory, env, "go", "install", modulePath+"/dedupe/cmd/dedupectl@"+commit)
	assert.Contains(t, runCommand(t, binDirectory, env, filepath.Join(binDirectory, "dedupectl"), "-h"), "-receiver-asked")
}
