// Package fingerprint hashes HTTP requests, to distinguish a retry from a
// different request that reuses its idempotency key.
//
// The hashes are stored in users' databases, so the result for a given input
// must never change.
package fingerprint

import (
	"bytes"
	"crypto/sha256"
	"io"
	"net/http"
	"strings"
)

// A Set holds the fingerprints of one request.
type Set struct {
	Exact    []byte // hash of the method, the request target and the raw body
	Content  []byte // hash of the canonical form; nil if the request has none
	IsCustom bool   // Content comes from [Set.WithCustom]

	// rawQueryContent is Content without query canonicalization, which is what
	// earlier releases stored. It is compared but never stored, and may be nil.
	rawQueryContent []byte
}

// Matches reports whether the stored set s and incoming have a fingerprint in common.
func (s Set) Matches(incoming Set) bool {
	return s.Exact != nil && bytes.Equal(s.Exact, incoming.Exact) ||
		s.Content != nil && (bytes.Equal(s.Content, incoming.Content) || bytes.Equal(s.Content, incoming.rawQueryContent))
}

// A Body is a buffered request body.
type Body interface {
	// Size returns the length in bytes.
	Size() int64

	// NewReader returns a reader that is positioned at the first byte.
	NewReader() io.ReadSeeker
}

// HashExact returns a set with only the exact fingerprint. It reads body instead of r.Body.
func HashExact(r *http.Request, body Body) (Set, error) {
	h := sha256.New()
	writePart(h, []byte(r.Method))
	writePart(h, []byte(getRequestTarget(r)))
	writeLength(h, body.Size())
	if _, err := io.Copy(h, body.NewReader()); err != nil {
		return Set{}, err
	}
	return Set{Exact: h.Sum(nil)}, nil
}

// WithCustom returns s with a content fingerprint of r's method, its path and
// text, the result of a user-supplied function.
func (s Set) WithCustom(r *http.Request, text string) Set {
	path, _, _ := strings.Cut(getRequestTarget(r), "?")
	d := HashParts([]byte("custom"), []byte(r.Method), []byte(path), []byte(text))
	s.Content, s.IsCustom = d[:], true
	return s
}

// WithContent returns s with a content fingerprint of the canonical query and
// body. It returns s unchanged if r has no query and body has no canonical form.
// A malformed body is not an error: the handler decides whether to reject it.
func (s Set) WithContent(r *http.Request, body Body) (Set, error) {
	rawTarget := getRequestTarget(r)
	path, query, _ := strings.Cut(rawTarget, "?")
	canonicalTarget := rawTarget
	if canonical, ok := canonicalizeForm(query); ok && query != "" {
		canonicalTarget = path + "?" + canonical
	}

	label := "content"
	bodyDigest, err := hashContent(r.Header.Get("Content-Type"), body.NewReader())
	if err != nil {
		if query == "" {
			return s, nil
		}
		h := sha256.New()
		if _, err := io.Copy(h, body.NewReader()); err != nil {
			return Set{}, err
		}
		label, bodyDigest = "opaque body", sumDigest(h)
	}
	hashWithTarget := func(target string) []byte {
		d := HashParts([]byte(label), []byte(r.Method), []byte(target), bodyDigest[:])
		return d[:]
	}
	s.Content = hashWithTarget(canonicalTarget)
	if canonicalTarget != rawTarget {
		s.rawQueryContent = hashWithTarget(rawTarget)
	}
	return s, nil
}

// getRequestTarget returns the path and query as the client sent them. r.URL
// can be identical for two routes after [http.StripPrefix].
func getRequestTarget(r *http.Request) string {
	if strings.HasPrefix(r.RequestURI, "/") {
		return r.RequestURI
	}
	return r.URL.RequestURI()
}
