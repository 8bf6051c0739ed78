//go:build linux

package proxies

import (
	"bytes"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

const fileSize = 1 << 20

// replaceFile atomically replaces the file that nginx serves with fileSize repetitions of letter.
func replaceFile(t *testing.T, p *proxy, letter string, modTime time.Time) {
	tempPath := filepath.Join(p.Dir, "next")
	require.NoError(t, os.WriteFile(tempPath, []byte(strings.Repeat(letter, fileSize)), 0o600))
	require.NoError(t, os.Chtimes(tempPath, modTime, modTime))
	require.NoError(t, os.Rename(tempPath, filepath.Join(p.Dir, "download")))
}

// startDownload requests a file of "a" bytes whose Last-Modified is exactly age before the
// response's Date. The response body is truncated at fileSize/2.
func startDownload(t *testing.T, p *proxy, protocol string, age time.Duration) (resp *http.Response, modTime time.Time) {
	for range 10 {
		modTime = time.Now().Add(-age)
		replaceFile(t, p, "a", modTime)
		truncatingTransport := idemtest.Script(idemtest.CutBody(fileSize / 2)).Transport(p.newTransport(t, protocol))
		resp, err := idem.NewClient(idem.NoKeys(), idem.WithBase(truncatingTransport)).Get(p.buildURL("/download"))
		require.NoError(t, err)
		t.Cleanup(func() { resp.Body.Close() })
		require.Equal(t, protocol, resp.Proto)
		if resp.Header.Get("Date") == modTime.Add(age).UTC().Format(http.TimeFormat) {
			return resp, modTime
		}
	}
	t.Fatal("nginx did not respond in the same second as the file's modification")
	return nil, modTime
}

// nginx derives the ETag from the file's size and its modification time in seconds, so two versions
// written in the same second have the same ETag.
func TestNginxDownloadIsTruncated(t *testing.T) {
	p := startProxy(t, nginx)
	for _, protocol := range []string{http1, http2} {
		name := strings.ReplaceAll(protocol, "/", "")
		t.Run(name+"/replaced in the same second", func(t *testing.T) {
			resp, modTime := startDownload(t, p, protocol, 0)
			replaceFile(t, p, "b", modTime)

			actual, err := io.ReadAll(resp.Body)

			assert.Zero(t, bytes.Count(actual, []byte("b")), "bytes of the second version")
			require.Error(t, err)
			headResponse, err := (&http.Client{Transport: p.newTransport(t, protocol)}).Head(p.buildURL("/download"))
			require.NoError(t, err)
			defer headResponse.Body.Close()
			require.NotEmpty(t, headResponse.Header.Get("ETag"))
			assert.Equal(t, resp.Header.Get("ETag"), headResponse.Header.Get("ETag"))
		})
		for _, age := range []time.Duration{0, time.Hour} {
			t.Run(name+"/unchanged for "+age.String(), func(t *testing.T) {
				resp, _ := startDownload(t, p, protocol, age)

				actual, err := io.ReadAll(resp.Body)

				require.NoError(t, err)
				assert.True(t, bytes.Equal(bytes.Repeat([]byte("a"), fileSize), actual), "content differs; received %d bytes", len(actual))
				assert.Equal(t, 2, idem.Inspect(resp, nil).Attempts)
			})
		}
	}
}
