package main

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/idemhttp/idem/idemtest"
)

// newFlakyHandler serves file, and closes the connection after each fifth of it.
func newFlakyHandler(file []byte) http.Handler {
	// A strong ETag lets the client verify that all ranges belong to the same version.
	etag := fmt.Sprintf(`"%x"`, sha256.Sum256(file))
	truncate := idemtest.CutBody(int64(len(file) / 5))
	return idemtest.Script(truncate, truncate, truncate, truncate).Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("ETag", etag)
		http.ServeContent(w, r, "file.bin", time.Time{}, slowReader{bytes.NewReader(file)})
	}))
}

// A slowReader delays each Read, so that the progress bar is visible.
type slowReader struct{ io.ReadSeeker }

func (s slowReader) Read(p []byte) (int, error) {
	time.Sleep(3 * time.Millisecond)
	return s.ReadSeeker.Read(p)
}
