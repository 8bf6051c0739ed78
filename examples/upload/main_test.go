package main

import (
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestDemoSurvivesDisconnects(t *testing.T) {
	var output strings.Builder
	require.NoError(t, runDemo(&output))
	require.Contains(t, output.String(), "100%")
	require.Contains(t, output.String(), "6 disconnects")
	digests := regexp.MustCompile(`sha256 \w+`).FindAllString(output.String(), -1)
	require.Len(t, digests, 2)
	require.Equal(t, digests[0], digests[1])
}

func TestSecondRunResumesOnlyAnUnchangedFile(t *testing.T) {
	for content, expectedCreations := range map[string]int32{"0123456789": 1, "abcdefghij": 2} {
		handler := &faultyHandler{maxBytesPerRequest: 4}
		var creationCount, patchCount atomic.Int32
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Method == http.MethodPost {
				creationCount.Add(1)
			}
			if r.Method == http.MethodPatch && patchCount.Add(1) == 2 {
				w.WriteHeader(http.StatusUnauthorized)
				return
			}
			handler.ServeHTTP(w, r)
		}))
		t.Cleanup(server.Close)
		path, stateDirectory := filepath.Join(t.TempDir(), "file"), filepath.Join(t.TempDir(), "state")
		require.NoError(t, os.WriteFile(path, []byte("0123456789"), 0o600))
		require.ErrorContains(t, uploadFile(t.Context(), server.URL, path, stateDirectory, &strings.Builder{}), "401")

		require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
		require.NoError(t, uploadFile(t.Context(), server.URL, path, stateDirectory, &strings.Builder{}))
		received, _ := handler.getResult()
		require.Equal(t, content, string(received))
		require.Equal(t, expectedCreations, creationCount.Load())
		stateFiles, err := os.ReadDir(stateDirectory)
		require.NoError(t, err)
		require.Empty(t, stateFiles)
	}
}

func TestFileWithLongestNameIsUploaded(t *testing.T) {
	server := httptest.NewServer(&faultyHandler{maxBytesPerRequest: 4})
	t.Cleanup(server.Close)
	path := filepath.Join(t.TempDir(), strings.Repeat("é", 127))
	require.NoError(t, os.WriteFile(path, []byte("data"), 0o600))
	require.NoError(t, uploadFile(t.Context(), server.URL, path, t.TempDir(), &strings.Builder{}))
}
