package mysqltest

import (
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe/internal/mysqlserver"
)

func TestMissingServer(t *testing.T) {
	if os.Getenv("MYSQLTEST_CHILD") != "" {
		mysqlserver.Programs = nil
		URL(t)
		return
	}
	run := func(required string) (string, error) {
		child := exec.Command(os.Args[0], "-test.v", "-test.run=^TestMissingServer$")
		child.Env = append(os.Environ(), "MYSQLTEST_CHILD=1", "PATH=", "IDEM_REQUIRE_MYSQL="+required)
		out, err := child.CombinedOutput()
		assert.Contains(t, string(out), "MySQL is not installed")
		return string(out), err
	}

	out, err := run("")
	require.NoError(t, err)
	assert.Contains(t, out, "--- SKIP")
	out, err = run("1")
	require.Error(t, err)
	assert.Contains(t, out, "--- FAIL")
}
