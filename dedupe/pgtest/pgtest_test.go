package pgtest

import (
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe/internal/pgserver"
)

func TestMain(m *testing.M) { Main(m) }

func TestMissingServer(t *testing.T) {
	if os.Getenv("PGTEST_CHILD") != "" {
		pgserver.Installations = nil
		URL(t)
		return
	}
	run := func(required string) (string, error) {
		child := exec.Command(os.Args[0], "-test.v", "-test.run=^TestMissingServer$")
		child.Env = append(os.Environ(), "PGTEST_CHILD=1", "PATH=", "IDEM_REQUIRE_POSTGRES="+required)
		out, err := child.CombinedOutput()
		assert.Contains(t, string(out), "PostgreSQL is not installed")
		return string(out), err
	}

	out, err := run("")
	require.NoError(t, err)
	assert.Contains(t, out, "--- SKIP")
	out, err = run("1")
	require.Error(t, err)
	assert.Contains(t, out, "--- FAIL")
}
