package dedupe_test

import (
	"crypto/sha256"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
)

// This test is not parallel, since it counts the allocations of the process.
func TestLargeUploadsAreBufferedOnDisk(t *testing.T) {
	const uploadCount, size = 20, 20_000_000
	a, tempDirectory := newApp(t, newSQLite(t)), t.TempDir()
	t.Setenv("TMPDIR", tempDirectory)
	hashBody := func(r io.Reader) string {
		h := sha256.New()
		_, _ = io.Copy(h, r)
		return string(h.Sum(nil))
	}
	s := a.startServer(func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, hashBody(r.Body)) },
		dedupe.WithMaxRequestBytes(2*size))
	newForm := func() io.Reader {
		return io.MultiReader(strings.NewReader("--b\r\nContent-Disposition: form-data; name=f\r\n\r\n"),
			io.LimitReader(rand.NewChaCha8([32]byte{}), size), strings.NewReader("\r\n--b--\r\n"))
	}
	expected := hashBody(newForm())

	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	runConcurrently(uploadCount, func(i int) {
		req := s.newRequest("POST", "/", strconv.Itoa(i), "")
		req.Body, req.ContentLength = io.NopCloser(newForm()), -1
		req.Header.Set("Content-Type", "multipart/form-data; boundary=b")
		assert.Equal(t, expected, s.doRequest(req).body)
	})
	runtime.ReadMemStats(&after)
	allocated := after.TotalAlloc - before.TotalAlloc
	t.Logf("allocated %d MB in all", allocated/1e6)
	assert.Less(t, allocated, uint64(100e6))

	remainingFiles, err := os.ReadDir(tempDirectory)
	require.NoError(t, err)
	assert.Empty(t, remainingFiles)
}

func TestTempFileFailureReturns503(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("Windows ignores TMPDIR")
	}
	a := newApp(t, newSQLite(t))
	t.Setenv("TMPDIR", filepath.Join(t.TempDir(), "missing"))
	assertProblem(t, a.startServer(a.handleCreate).post("k", strings.Repeat("x", 300<<10)), http.StatusServiceUnavailable, "could not store")
	assert.Contains(t, a.log.String(), "missing")
}
