package main

import (
	"bytes"
	"crypto/rand"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func generateRandomFile() []byte {
	file := make([]byte, 500_000)
	rand.Read(file)
	return file
}

func TestResumesAtTruncationOffset(t *testing.T) {
	file := generateRandomFile()
	flakyHandler := newFlakyHandler(file)
	ranges := make(chan string, 100)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ranges <- r.Header.Get("Range")
		flakyHandler.ServeHTTP(w, r)
	}))
	defer server.Close()

	var received, progressOutput bytes.Buffer
	require.NoError(t, downloadFile(&received, server.URL, &progressOutput))

	assert.True(t, bytes.Equal(file, received.Bytes()), "the file differs")
	require.Len(t, ranges, 5)
	for _, expected := range []string{"", "bytes=100000-", "bytes=200000-", "bytes=300000-", "bytes=400000-"} {
		assert.Equal(t, expected, <-ranges)
	}
	assert.Equal(t, 4, strings.Count(progressOutput.String(), "resuming"))
	assert.Contains(t, progressOutput.String(), "100%")
	assert.Contains(t, progressOutput.String(), "500000 bytes in 5 requests")
}

func TestFailsIfTheFileChanges(t *testing.T) {
	oldVersion, newVersion := newFlakyHandler(generateRandomFile()), newFlakyHandler(generateRandomFile())
	var changed atomic.Bool
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if changed.Swap(true) {
			newVersion.ServeHTTP(w, r)
		} else {
			oldVersion.ServeHTTP(w, r)
		}
	}))
	defer server.Close()

	var received bytes.Buffer
	require.Error(t, downloadFile(&received, server.URL, io.Discard))
	assert.Equal(t, 100_000, received.Len(), "no byte of the second version is delivered")
}
