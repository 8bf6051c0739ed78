package fingerprint

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json/jsontext"
	"errors"
	"hash"
	"io"
	"mime"
	"mime/multipart"
	"net/url"
	"slices"
	"strings"
)

// maxJSONTokenBytes bounds the memory for a JSON body, since the decoder buffers each token.
const maxJSONTokenBytes = 1 << 20

// maxJSONDepth bounds the nesting of arrays and objects, and so the recursion that hashes them.
const maxJSONDepth = 100

// maxFieldCount bounds the multipart parts, form fields or JSON object members that are
// buffered for sorting.
const maxFieldCount = 20_000

var errNoCanonicalForm = errors.New("fingerprint: the body has no canonical form")

// hashContent hashes the canonical form of a JSON, form or multipart body, which is
// independent of how a client encodes it. It returns an error for any other body, and
// for a malformed one.
func hashContent(contentType string, body io.ReadSeeker) (Digest, error) {
	mediaType, params, _ := mime.ParseMediaType(contentType)
	switch {
	case strings.HasPrefix(mediaType, "multipart/"):
		return hashMultipart(multipart.NewReader(body, params["boundary"]))
	case strings.HasSuffix(mediaType, "/json"), strings.HasSuffix(mediaType, "+json"), mediaType == "":
		return hashJSON(body)
	case mediaType == "application/x-www-form-urlencoded":
		if d, err := hashJSON(body); err == nil { // curl -d sends JSON with this content type
			return d, nil
		}
		if _, err := body.Seek(0, io.SeekStart); err != nil {
			return Digest{}, err
		}
		return hashForm(body)
	}
	return Digest{}, errNoCanonicalForm
}

// hashMultipart ignores the boundary, and the order of differently named fields.
func hashMultipart(parts *multipart.Reader) (Digest, error) {
	type field struct {
		name string
		sum  Digest
	}
	var fields []field
	buffer := make([]byte, 32<<10)
	for {
		part, err := parts.NextRawPart()
		if err == io.EOF { // a wrapped EOF means that the body is truncated
			break
		}
		if err != nil || len(fields) == maxFieldCount {
			return Digest{}, cmp.Or(err, errNoCanonicalForm)
		}
		h := sha256.New()
		writePart(h, []byte(url.Values(part.Header).Encode()))
		if _, err := io.CopyBuffer(h, part, buffer); err != nil {
			return Digest{}, err
		}
		fields = append(fields, field{part.FormName(), sumDigest(h)})
	}
	slices.SortStableFunc(fields, func(a, b field) int { return cmp.Compare(a.name, b.name) })
	h := sha256.New()
	writePart(h, []byte("multipart"))
	for _, f := range fields {
		h.Write(f.sum[:])
	}
	return sumDigest(h), nil
}

// hashJSON ignores spacing, escapes and the order of an object's members.
// Numbers count as written: 1.0 is not 1, and no digit is rounded away.
func hashJSON(body io.Reader) (Digest, error) {
	j := &jsonHasher{source: io.LimitedReader{R: body}}
	j.decoder = jsontext.NewDecoder(&j.source)
	h := sha256.New()
	writePart(h, []byte("json"))
	if err := j.hashValue(h); err != nil {
		return Digest{}, err
	}
	if _, err := j.readToken(); !errors.Is(err, io.EOF) || j.source.N == 0 {
		return Digest{}, errNoCanonicalForm
	}
	return sumDigest(h), nil
}

type jsonHasher struct {
	source              io.LimitedReader
	decoder             *jsontext.Decoder
	bufferedMemberCount int // members of all unclosed objects
}

func (j *jsonHasher) readToken() (jsontext.Token, error) {
	j.source.N = maxJSONTokenBytes
	token, err := j.decoder.ReadToken()
	if err == nil && j.source.N == 0 && token.Kind() == '0' {
		err = errNoCanonicalForm // the number may be truncated
	}
	return token, err
}

func (j *jsonHasher) hashValue(h hash.Hash) error {
	token, err := j.readToken()
	if err != nil {
		return err
	}
	if j.decoder.StackDepth() > maxJSONDepth {
		return errNoCanonicalForm
	}
	kind := token.Kind()
	writePart(h, append([]byte{byte(kind)}, token.String()...))
	switch kind {
	case '[':
		for j.decoder.PeekKind() != ']' {
			if err := j.hashValue(h); err != nil {
				return err
			}
		}
	case '{':
		if err := j.hashMembers(h); err != nil {
			return err
		}
	default:
		return nil
	}
	return j.hashValue(h) // the closing bracket
}

// hashMembers keeps the order of names that differ only in case, since encoding/json takes the
// last of them.
func (j *jsonHasher) hashMembers(h hash.Hash) error {
	type member struct{ foldedName, sum Digest }
	var members []member
	scratch := sha256.New()
	for j.decoder.PeekKind() != '}' {
		token, err := j.readToken()
		j.bufferedMemberCount++
		if err != nil || j.bufferedMemberCount > maxFieldCount {
			return cmp.Or(err, errNoCanonicalForm)
		}
		name := token.String()
		scratch.Reset()
		writePart(scratch, []byte(`"`+name)) // as for any string
		if err := j.hashValue(scratch); err != nil {
			return err
		}
		members = append(members, member{sha256.Sum256([]byte(strings.ToLower(strings.ToUpper(name)))), sumDigest(scratch)})
	}
	j.bufferedMemberCount -= len(members)
	slices.SortStableFunc(members, func(a, b member) int { return bytes.Compare(a.foldedName[:], b.foldedName[:]) })
	for _, m := range members {
		writePart(h, m.sum[:])
	}
	return nil
}
