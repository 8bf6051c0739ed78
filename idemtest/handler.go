package idemtest

import (
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
)

// Handler returns h with the faults injected, for use in a real server.
func (f *Faults) Handler(h http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fault := f.nextFault()
		switch fault.kind {
		case faultNone:
			h.ServeHTTP(w, r)
			return
		case faultTruncateBody, faultStallBody:
			writer := &truncatingWriter{ResponseWriter: w, remainingBytes: fault.byteLimit}
			h.ServeHTTP(writer, r)
			if !writer.truncated {
				return
			}
			_ = http.NewResponseController(w).Flush()
			if fault.kind == faultStallBody {
				drainAndClose(r.Body)
				<-r.Context().Done()
			}
			panic(http.ErrAbortHandler)
		case faultTruncateUpload:
			fault.readPartialUpload(r)
			panic(http.ErrAbortHandler)
		case faultRejectUpload:
			_ = http.NewResponseController(w).EnableFullDuplex() // otherwise net/http drains the request body first
			if r.ProtoMajor == 1 {
				w.Header().Set("Connection", "close")
			}
			fault.writeStatusResponse(w)
			return
		default:
		}

		recorder := httptest.NewRecorder()
		if !fault.skipHandler {
			h.ServeHTTP(recorder, r)
		}
		// net/http detects a client disconnect only after the request body is read.
		drainAndClose(r.Body)
		switch {
		case fault.kind == faultStatus:
			fault.writeStatusResponse(w)
		case fault.kind == faultStallResponse && fault.waitForDelay(r):
			writeRecordedResponse(w, recorder)
		default:
			panic(http.ErrAbortHandler)
		}
	})
}

func (f Fault) writeStatusResponse(w http.ResponseWriter) {
	maps.Copy(w.Header(), f.header.Clone())
	w.WriteHeader(f.status)
	_, _ = io.WriteString(w, http.StatusText(f.status))
}

func writeRecordedResponse(w http.ResponseWriter, recorder *httptest.ResponseRecorder) {
	maps.Copy(w.Header(), recorder.Header().Clone())
	w.WriteHeader(recorder.Code)
	_, _ = w.Write(recorder.Body.Bytes())
}

func drainAndClose(body io.ReadCloser) {
	if body != nil {
		_, _ = io.Copy(io.Discard, body)
		_ = body.Close()
	}
}

// A truncatingWriter writes up to remainingBytes of a response body, then returns io.ErrClosedPipe.
type truncatingWriter struct {
	http.ResponseWriter
	remainingBytes int64
	truncated      bool
}

func (w *truncatingWriter) Write(p []byte) (int, error) {
	n, err := w.ResponseWriter.Write(p[:min(int64(len(p)), w.remainingBytes)])
	w.remainingBytes -= int64(n)
	if err == nil && n < len(p) {
		w.truncated, err = true, io.ErrClosedPipe
	}
	return n, err
}

func (w *truncatingWriter) Flush() { _ = http.NewResponseController(w.ResponseWriter).Flush() }

func (w *truncatingWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
