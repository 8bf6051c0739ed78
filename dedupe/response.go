package dedupe

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"strings"
	"time"

	"github.com/idemhttp/idem/dedupe/internal/rpcstatus"
)

var (
	errResponseTooLarge = errors.New("dedupe: the response is too large")

	// Frameworks write the response for a returned error after their middleware has
	// finished, so an empty response does not imply success.
	errNoStatus = errors.New("dedupe: the handler wrote no status and no body, so it was rolled back: " +
		"call WriteHeader, and have a framework write to the ResponseWriter that the middleware passes on")
)

// A responseBuffer buffers the response until the commit. For that reason it has no
// Flush, Hijack or Unwrap. It implements the Buffer of package adapter.
type responseBuffer struct {
	controller *http.ResponseController // of the underlying writer
	tx         *Tx

	outerHeader   http.Header // the header that outer middleware set
	mutableHeader http.Header // the header that the handler modifies
	maxBodyBytes  int64

	header http.Header // snapshot of mutableHeader at WriteHeader; nil before
	status int
	body   []byte
	err    error

	effectiveStatus int // status or, after finalize, the HTTP equivalent of an RPC error

	isWithheld bool // the framework sends the status and the body
	isSent     bool
}

func newResponseBuffer(w http.ResponseWriter, tx *Tx, limit int64) *responseBuffer {
	return &responseBuffer{controller: http.NewResponseController(w), tx: tx, outerHeader: w.Header(), mutableHeader: w.Header().Clone(), maxBodyBytes: limit}
}

// These methods of [http.ResponseController] send nothing, so they pass through.

func (r *responseBuffer) SetReadDeadline(t time.Time) error  { return r.controller.SetReadDeadline(t) }
func (r *responseBuffer) SetWriteDeadline(t time.Time) error { return r.controller.SetWriteDeadline(t) }
func (r *responseBuffer) EnableFullDuplex() error            { return r.controller.EnableFullDuplex() }

func (r *responseBuffer) Header() http.Header { return r.mutableHeader }

func (r *responseBuffer) WriteHeader(status int) {
	informational := status/100 == 1 && status != http.StatusSwitchingProtocols
	// Unlike net/http, let an error status replace one that may commit. It comes from a
	// handler that failed partway, or from panic recovery, and must cause a rollback.
	lateError := r.isSuccess() && status >= http.StatusBadRequest || r.isClientError() && status >= http.StatusInternalServerError
	if informational || r.header != nil && !lateError {
		return
	}
	r.status, r.effectiveStatus, r.header, r.body = status, status, r.mutableHeader.Clone(), nil
}

func (r *responseBuffer) Write(p []byte) (int, error) {
	if r.header == nil {
		r.WriteHeader(http.StatusOK)
	}
	if r.err == nil && int64(len(r.body)+len(p)) > r.maxBodyBytes {
		r.err = fmt.Errorf("%w: the body is over the limit of %d bytes", errResponseTooLarge, r.maxBodyBytes)
	}
	if r.err != nil {
		return 0, r.err
	}
	r.body = append(r.body, p...)
	return len(p), nil
}

func (r *responseBuffer) Withhold(expectedStatus int) {
	if r.header != nil {
		r.mutableHeader = r.outerHeader.Clone() // the handler's fields describe the discarded response
	}
	r.header, r.isWithheld = nil, true
	r.WriteHeader(max(expectedStatus, http.StatusBadRequest))
}

func (r *responseBuffer) StoresRefusal() bool { return r.tx.getRejectionPolicy() != discardRejection }

// finalize completes the response after the handler has returned.
func (r *responseBuffer) finalize() error {
	if r.header == nil && rpcstatus.FindGRPCStatus(r.mutableHeader) != "" {
		r.WriteHeader(http.StatusOK) // a trailers-only gRPC response relies on the implicit 200
	}
	if r.header == nil {
		return errNoStatus
	}
	r.header.Del("Content-Length") // an incorrect value would corrupt every replay
	for _, declared := range r.header.Values("Trailer") {
		for name := range strings.SplitSeq(declared, ",") {
			name = http.CanonicalHeaderKey(strings.TrimSpace(name))
			delete(r.header, name)
			r.header[http.TrailerPrefix+name] = r.mutableHeader[name]
		}
	}
	for name, values := range r.mutableHeader {
		if strings.HasPrefix(name, http.TrailerPrefix) {
			r.header[name] = values
		}
	}
	if r.err == nil {
		r.effectiveStatus, r.err = rpcstatus.Resolve(r.status, r.header, r.body)
	}
	return r.err
}

func (r *responseBuffer) isSuccess() bool { return isSuccess(r.effectiveStatus) }

// isClientError reports whether the response is a 4xx that can be stored.
func (r *responseBuffer) isClientError() bool { return r.effectiveStatus/100 == 4 && !r.isWithheld }

// isSuccess reports whether status commits the transaction. 307 and 308 make the client
// resend the request to another URL, so its key must remain unused.
func isSuccess(status int) bool {
	return status/100 == 2 || status >= http.StatusMovedPermanently && status <= http.StatusSeeOther
}

func (r *responseBuffer) send(w http.ResponseWriter) {
	clear(w.Header())
	r.isSent = true
	if r.isWithheld {
		maps.Copy(w.Header(), r.header)
	} else {
		writeResponse(w, r.status, r.header, r.body)
	}
}

func writeResponse(w http.ResponseWriter, status int, header http.Header, body []byte) {
	maps.Copy(w.Header(), header)
	w.WriteHeader(status)
	if len(body) > 0 { // even an empty Write would keep gin's outer middleware from changing the response
		_, _ = w.Write(body) // a disconnected client gets the replay when it retries
	}
}
