package dedupe

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"

	"github.com/idemhttp/idem/dedupe/internal/fingerprint"
)

// A request is an HTTP request that has been validated and buffered.
type request struct {
	*http.Request
	scope string
	body  bufferedBody
	claim *claim // nil without a key
}

func isSafeMethod(method string) bool {
	switch method {
	case http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace, "QUERY":
		return true
	}
	return false
}

// prepareRequest validates r, buffers its body and computes its claim. It runs before a
// database connection is acquired, so that a slow upload holds none.
func (m *middleware) prepareRequest(w http.ResponseWriter, r *request) *problem {
	if r.scope == "" {
		return problemNoCaller
	}

	var key string
	if values := r.Header.Values(m.keyHeader); len(values) > 0 {
		var err error
		key, err = parseKey(values)
		if err != nil {
			return newProblem(http.StatusBadRequest, m.keyHeader+" is malformed", err.Error())
		}
	} else if !m.optionalKey {
		return newProblem(http.StatusBadRequest, m.keyHeader+" is missing",
			"Send a unique value, such as a UUID, in the "+m.keyHeader+" header, and the same one with every retry.")
	}

	if rejection := r.readBody(w, m.maxRequestBytes); rejection != nil || key == "" {
		return rejection
	}
	originalBody := r.getOriginalBody()
	if originalBody == nil {
		return problemRolledBack.withDetail("The server read the request body before its idempotency middleware could.")
	}
	prints, err := r.computeFingerprints(originalBody, m.fingerprint)
	if err != nil {
		return problemBufferFailed.withCause(err)
	}
	r.claim = &claim{id: requestID(r.scope, key), retention: m.retention, caller: callerID(r.scope), fingerprints: prints}
	return nil
}

func (r *request) readBody(w http.ResponseWriter, limit int64) *problem {
	if r.Body == nil {
		return nil
	}
	if r.ContentLength > limit {
		return newTooLargeProblem(limit)
	}
	err := r.body.readFrom(http.MaxBytesReader(w, r.Body, limit))
	if exceeded, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return newTooLargeProblem(exceeded.Limit)
	}
	if _, ok := errors.AsType[*os.PathError](err); ok {
		return problemBufferFailed.withCause(err)
	}
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return newProblem(http.StatusRequestTimeout, "The request body is incomplete", "It did not arrive in time.")
	case err != nil:
		return newProblem(http.StatusBadRequest, "The request body is incomplete", "It ended early or is badly encoded.")
	}
	return nil
}

func newTooLargeProblem(limit int64) *problem {
	return newProblem(http.StatusRequestEntityTooLarge, "The request body is too large", fmt.Sprintf("The limit is %d bytes.", limit))
}

// getOriginalBody returns the body that the client sent, or nil if it cannot be
// recovered. Outer middleware may have consumed it, as CSRF checks do with forms, and
// all such requests would otherwise have the same fingerprint.
func (r *request) getOriginalBody() *bufferedBody {
	switch {
	case r.MultipartForm != nil:
		return nil
	case r.body.size == 0 && len(r.PostForm) > 0:
		form := []byte(r.PostForm.Encode())
		return &bufferedBody{size: int64(len(form)), memory: form}
	case r.body.size == 0 && r.ContentLength > 0:
		return nil
	}
	return &r.body
}

// computeFingerprints hashes r with the body b. custom is the function of [WithFingerprint], or nil.
func (r *request) computeFingerprints(b *bufferedBody, custom func(*http.Request) (string, error)) (fingerprint.Set, error) {
	set, err := fingerprint.HashExact(r.Request, b)
	if err != nil {
		return set, err
	}
	if custom == nil {
		return set.WithContent(r.Request, b)
	}
	r.withClone(r.Context(), func(clone *http.Request) {
		if text, err := custom(clone); err == nil {
			set = set.WithCustom(r.Request, text)
		}
	})
	return set, nil
}

// withClone calls use with a clone of the request whose body is unread.
func (r *request) withClone(ctx context.Context, use func(*http.Request)) {
	clone := r.Clone(ctx)
	clone.Body = io.NopCloser(r.body.NewReader())
	defer func() {
		// The server removes temporary files only for the original request.
		if clone.MultipartForm != nil && r.MultipartForm == nil {
			_ = clone.MultipartForm.RemoveAll()
		}
	}()
	use(clone)
}
