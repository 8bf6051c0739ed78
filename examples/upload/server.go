package main

import (
	"bytes"
	"io"
	"net/http"
	"strconv"
	"sync"
)

// A faultyHandler is a tus server for one upload. It closes the connection of each PATCH that is longer
// than maxBytesPerRequest, after it has stored that many bytes.
type faultyHandler struct {
	maxBytesPerRequest int64

	mutex           sync.Mutex
	content         bytes.Buffer
	disconnectCount int
}

func (h *faultyHandler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	w.Header().Set("Tus-Resumable", "1.0.0")
	switch r.Method {
	case http.MethodPost:
		h.content.Reset()
		w.Header().Set("Location", "/files/1")
		w.WriteHeader(http.StatusCreated)
	case http.MethodHead:
		w.Header().Set("Upload-Offset", strconv.Itoa(h.content.Len()))
	case http.MethodPatch:
		if r.Header.Get("Upload-Offset") != strconv.Itoa(h.content.Len()) {
			w.WriteHeader(http.StatusConflict)
			return
		}
		if _, err := io.CopyN(&h.content, r.Body, min(r.ContentLength, h.maxBytesPerRequest)); err != nil || r.ContentLength > h.maxBytesPerRequest {
			h.disconnectCount++
			panic(http.ErrAbortHandler)
		}
		w.Header().Set("Upload-Offset", strconv.Itoa(h.content.Len()))
		w.WriteHeader(http.StatusNoContent)
	default:
		w.WriteHeader(http.StatusMethodNotAllowed)
	}
}

func (h *faultyHandler) getResult() (content []byte, disconnectCount int) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	return bytes.Clone(h.content.Bytes()), h.disconnectCount
}
