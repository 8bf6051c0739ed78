package uploads

import (
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/tus"
)

const fileSize = 256 << 10

func TestUploadSurvivesOneFault(t *testing.T) {
	loseResponse := func(_ http.ResponseWriter, r *http.Request, tusd http.Handler) {
		tusd.ServeHTTP(httptest.NewRecorder(), r)
		panic(http.ErrAbortHandler)
	}
	for name, test := range map[string]struct {
		method       string
		stallTimeout time.Duration
		fault        middleware
	}{
		"lost creation response": {http.MethodPost, 0, loseResponse},
		"lost final response":    {http.MethodPatch, 0, loseResponse},
		"400 after stored bytes": {http.MethodPatch, 0, func(w http.ResponseWriter, r *http.Request, tusd http.Handler) {
			storePrefix(r, tusd, 1000)
			w.WriteHeader(http.StatusBadRequest)
		}},
		"stall": {http.MethodPatch, 500 * time.Millisecond, func(_ http.ResponseWriter, r *http.Request, tusd http.Handler) {
			body := r.Body
			storePrefix(r, tusd, 1000)
			_, _ = io.Copy(io.Discard, body) // HTTP/1.1 detects a disconnect only after the body
			<-r.Context().Done()
		}},
	} {
		t.Run(name, func(t *testing.T) {
			runOnEachProtocol(t, func(t *testing.T, protocol string) {
				var hasFailed, wasLocked atomic.Bool
				server := startServer(t, protocol, func(w http.ResponseWriter, r *http.Request, tusd http.Handler) {
					switch {
					case r.Method == test.method && !hasFailed.Swap(true):
						test.fault(w, r, tusd)
					case r.Method == http.MethodHead && !wasLocked.Swap(true):
						w.WriteHeader(http.StatusLocked)
					default:
						tusd.ServeHTTP(w, r)
					}
				})
				file := createFile(t, fileSize)
				uploadURL, err := tus.Upload(t.Context(), server.newClient(), file, fileSize, tus.Config{Endpoint: server.URL, StallTimeout: test.stallTimeout})
				require.NoError(t, err)
				require.True(t, hasFailed.Load())
				server.requireStored(t, uploadURL, file)
			})
		})
	}
}

func TestStoredStateResumesOnlyTheSameContent(t *testing.T) {
	runOnEachProtocol(t, func(t *testing.T, protocol string) {
		var patchCount atomic.Int32
		server := startServer(t, protocol, func(w http.ResponseWriter, r *http.Request, tusd http.Handler) {
			if r.Method == http.MethodPatch {
				if patchCount.Add(1) == 1 {
					storePrefix(r, tusd, 1000)
					w.WriteHeader(http.StatusUnauthorized)
					return
				}
				assert.Equal(t, "1000", r.Header.Get("Upload-Offset"))
			}
			tusd.ServeHTTP(w, r)
		})
		var state tus.State
		file := createFile(t, fileSize)
		_, err := tus.Upload(t.Context(), server.newClient(), file, fileSize, tus.Config{
			Endpoint: server.URL, SaveState: func(saved tus.State) error { state = saved; return nil },
		})
		require.Error(t, err)
		resumeUpload := func(file *os.File) error {
			_, err := tus.Upload(t.Context(), server.newClient(), file, fileSize, tus.Config{Endpoint: server.URL, State: state})
			return err
		}

		modifiedFile := createFile(t, fileSize)
		_, err = modifiedFile.WriteAt([]byte("modified"), fileSize/2)
		require.NoError(t, err)
		require.ErrorIs(t, resumeUpload(modifiedFile), tus.ErrSourceChanged)
		require.EqualValues(t, 1, patchCount.Load())

		require.NoError(t, resumeUpload(file))
		server.requireStored(t, state.URL, file)

		state.URL += "0"
		require.ErrorIs(t, resumeUpload(file), tus.ErrUploadGone)
	})
}

func TestFileModifiedDuringUploadIsNotAppended(t *testing.T) {
	runOnEachProtocol(t, func(t *testing.T, protocol string) {
		var hasFailed atomic.Bool
		file := createFile(t, fileSize)
		require.NoError(t, os.Chtimes(file.Name(), time.Time{}, time.Unix(1, 0)))
		server := startServer(t, protocol, func(w http.ResponseWriter, r *http.Request, tusd http.Handler) {
			if r.Method == http.MethodPatch && !hasFailed.Swap(true) {
				storePrefix(r, tusd, 1000)
				if _, err := file.WriteAt([]byte("modified"), 0); err != nil {
					t.Error(err)
				}
				panic(http.ErrAbortHandler)
			}
			tusd.ServeHTTP(w, r)
		})
		uploadURL, err := tus.Upload(t.Context(), server.newClient(), file, fileSize, tus.Config{Endpoint: server.URL})
		require.ErrorIs(t, err, tus.ErrSourceChanged)
		info, err := os.Stat(server.getStoredPath(uploadURL))
		require.NoError(t, err)
		require.EqualValues(t, 1000, info.Size())
	})
}

func TestCredentialsStayAtTheEndpointOrigin(t *testing.T) {
	runOnEachProtocol(t, func(t *testing.T, protocol string) {
		storage := startServer(t, protocol, func(w http.ResponseWriter, r *http.Request, tusd http.Handler) {
			if r.Method != http.MethodPost {
				assert.Empty(t, r.Header.Get("X-Api-Key")+r.Header.Get("Authorization")+r.URL.RawQuery)
			}
			tusd.ServeHTTP(w, r)
		})
		endpoint := startServer(t, protocol, func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
			assert.Equal(t, "secret", r.Header.Get("X-Api-Key"))
			assert.Equal(t, "secret", r.Header.Get("Authorization"))
			r.Host = storage.Listener.Addr().String()
			storage.Config.Handler.ServeHTTP(w, r)
		})
		client := endpoint.newClient(idem.WithBeforeAttempt(func(req *http.Request) error {
			req.Header.Set("Authorization", "secret")
			req.URL.RawQuery = "token=secret"
			return nil
		}))
		file := createFile(t, fileSize)
		uploadURL, err := tus.Upload(t.Context(), client, file, fileSize, tus.Config{Endpoint: endpoint.URL, Header: http.Header{"x-api-key": {"secret"}}})
		require.NoError(t, err)
		require.Contains(t, uploadURL, storage.URL)
		storage.requireStored(t, uploadURL, file)
	})
}

func TestEmptyFileIsCreatedWithItsMetadata(t *testing.T) {
	server := startServer(t, "HTTP1", func(w http.ResponseWriter, r *http.Request, tusd http.Handler) { tusd.ServeHTTP(w, r) })
	config := tus.Config{Endpoint: server.URL, Metadata: map[string]string{"filename": "é, b\n", "empty": ""}}
	uploadURL, err := tus.Upload(t.Context(), server.newClient(), createFile(t, 0), 0, config)
	require.NoError(t, err)
	info, err := os.ReadFile(server.getStoredPath(uploadURL) + ".info")
	require.NoError(t, err)
	require.Contains(t, string(info), `{"empty":"","filename":"é, b\n"}`)
}
