package uploads

import (
	"crypto/sha256"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tus/tusd/v2/pkg/filestore"
	"github.com/tus/tusd/v2/pkg/handler"
	"github.com/tus/tusd/v2/pkg/memorylocker"
	"golang.org/x/exp/slog"

	"github.com/idemhttp/idem"
)

var protocols = []string{"HTTP1", "HTTP2"}

type middleware func(w http.ResponseWriter, r *http.Request, tusd http.Handler)

// A tusdServer is tusd's handler with a file store, behind a middleware that injects faults.
type tusdServer struct {
	*httptest.Server
	directory string
}

func startServer(t testing.TB, protocol string, intercept middleware) *tusdServer {
	directory, composer := t.TempDir(), handler.NewStoreComposer()
	filestore.New(directory).UseIn(composer)
	memorylocker.New().UseIn(composer)
	tusd, err := handler.NewHandler(handler.Config{BasePath: "/", StoreComposer: composer, Logger: slog.New(slog.NewTextHandler(io.Discard, nil))})
	require.NoError(t, err)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if (r.ProtoMajor == 2) != (protocol == "HTTP2") {
			t.Errorf("request protocol is %s, expected %s", r.Proto, protocol)
		}
		intercept(w, r, tusd)
	}))
	server.EnableHTTP2 = protocol == "HTTP2"
	server.StartTLS()
	t.Cleanup(server.Close)
	return &tusdServer{server, directory}
}

func (s *tusdServer) newClient(options ...idem.Option) *http.Client {
	return idem.NewClient(idem.NoKeys(), append(options, idem.WithTransportConfig(func(transport *http.Transport) {
		transport.TLSClientConfig = s.Client().Transport.(*http.Transport).TLSClientConfig.Clone()
	}))...)
}

func (s *tusdServer) getStoredPath(uploadURL string) string {
	return filepath.Join(s.directory, path.Base(uploadURL))
}

func (s *tusdServer) requireStored(t testing.TB, uploadURL string, file *os.File) {
	t.Helper()
	require.Equal(t, hashFile(t, file.Name()), hashFile(t, s.getStoredPath(uploadURL)))
}

// storePrefix lets tusd store the first byteCount bytes of a PATCH, and discards its response.
func storePrefix(r *http.Request, tusd http.Handler, byteCount int64) {
	r.Body = io.NopCloser(io.LimitReader(r.Body, byteCount))
	tusd.ServeHTTP(httptest.NewRecorder(), r)
}

func runOnEachProtocol(t *testing.T, test func(t *testing.T, protocol string)) {
	for _, protocol := range protocols {
		t.Run(protocol, func(t *testing.T) { test(t, protocol) })
	}
}

func createFile(t testing.TB, size int64) *os.File {
	file, err := os.Create(filepath.Join(t.TempDir(), "source"))
	require.NoError(t, err)
	t.Cleanup(func() { file.Close() })
	_, err = io.CopyN(file, rand.NewChaCha8([32]byte{}), size)
	require.NoError(t, err)
	return file
}

func hashFile(t testing.TB, name string) []byte {
	file, err := os.Open(name)
	require.NoError(t, err)
	defer file.Close()
	hash := sha256.New()
	_, err = io.Copy(hash, file)
	require.NoError(t, err)
	return hash.Sum(nil)
}
