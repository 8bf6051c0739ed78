package transfer

import (
	"crypto/sha256"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
)

var fileSizeMiB = flag.Int64("mib", 32, "size of the file, in MiB")

// A testFile contains random bytes, so that a range at the wrong offset changes its checksum.
type testFile struct {
	path, checksum string
	size           int64
}

func newTestFile(tb testing.TB) testFile {
	f := testFile{path: filepath.Join(tb.TempDir(), "file.bin"), size: *fileSizeMiB << 20}
	out, err := os.Create(f.path)
	require.NoError(tb, err)
	f.checksum, err = computeChecksum(io.TeeReader(io.LimitReader(rand.NewChaCha8([32]byte{}), f.size), out))
	require.NoError(tb, err)
	require.NoError(tb, out.Close())
	// Backdate the file, because idem does not trust the validators of a recently modified one.
	require.NoError(tb, os.Chtimes(f.path, time.Time{}, time.Now().Add(-time.Hour)))
	return f
}

func computeChecksum(r io.Reader) (string, error) {
	h := sha256.New()
	_, err := io.Copy(h, r)
	return fmt.Sprintf("%x", h.Sum(nil)), err
}

func (f testFile) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("ETag", `"`+f.checksum+`"`)
	http.ServeFile(w, r, f.path)
}

// upload POSTs the open file. If withLength is true, net/http uses sendfile on cleartext HTTP/1.
func (f testFile) upload(tb testing.TB, client *http.Client, url string, withLength bool) *http.Response {
	body, err := os.Open(f.path)
	require.NoError(tb, err)
	req, err := http.NewRequestWithContext(tb.Context(), http.MethodPost, url, body)
	require.NoError(tb, err)
	if withLength {
		req.ContentLength = f.size
	}
	resp, err := client.Do(req)
	require.NoError(tb, err)
	return resp
}

// A protocol is cleartext HTTP/1.1 (1) or HTTP/2 over TLS (2).
type protocol int

var protocols = []protocol{1, 2}

func (p protocol) String() string { return fmt.Sprintf("http%d", int(p)) }

// A fixture is a server's URL, with an idem client and a net/http client for it.
type fixture struct {
	url                     string
	idemClient, plainClient *http.Client
}

func (p protocol) startServer(tb testing.TB, h http.Handler) fixture {
	server := httptest.NewUnstartedServer(h)
	tb.Cleanup(server.Close)
	var baseOption idem.Option
	if p == 2 {
		server.EnableHTTP2 = true
		server.StartTLS()
		baseOption = idem.WithBase(server.Client().Transport)
	} else {
		server.Start()
	}
	// A short backoff saves time, and starts each attempt while the previous one is still closing.
	client := idem.NewClient(idem.KeysHonoredBy(server.URL), baseOption, idem.WithBackoff(time.Millisecond, 10*time.Millisecond))
	return fixture{url: server.URL, idemClient: client, plainClient: server.Client()}
}
