package recipes

import (
	"bufio"
	"bytes"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"sync"
	"time"
)

const s3Secret = "secret"

// A fakeS3 stores one object. Like S3, it verifies each request's signature, and rejects an invalid
// one without reading the body.
type fakeS3 struct {
	mu     sync.Mutex
	object []byte
}

func (s *fakeS3) storedObject() []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.object
}

func (s *fakeS3) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if !hasValidSignature(r) {
		w.WriteHeader(http.StatusForbidden)
		_, _ = io.WriteString(w, "<Error><Code>SignatureDoesNotMatch</Code></Error>")
		return
	}
	if r.Method != http.MethodPut {
		object := s.storedObject()
		w.Header().Set("ETag", fmt.Sprintf(`"%x"`, sha256.Sum256(object)))
		http.ServeContent(w, r, "", time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC), bytes.NewReader(object))
		return
	}
	object, err := readChunks(r.Body)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.object = object
}

// readChunks decodes a streaming upload, in which each chunk follows a line with its size.
func readChunks(body io.Reader) ([]byte, error) {
	var object bytes.Buffer
	for chunks := bufio.NewReader(body); ; {
		var size int64
		var signature string
		if _, err := fmt.Fscanf(chunks, "%x;%s\n", &size, &signature); err != nil {
			return nil, err
		}
		if _, err := io.CopyN(&object, chunks, size); err != nil {
			return nil, err
		}
		if _, err := chunks.Discard(len("\r\n")); err != nil || size == 0 {
			return object.Bytes(), err
		}
	}
}

var signatureV4 = regexp.MustCompile(`Credential=[^/]+/([^,]+), ?SignedHeaders=([^,]+), ?Signature=(\w+)`)

// hasValidSignature verifies AWS Signature Version 4, for a request without a query string.
func hasValidSignature(r *http.Request) bool {
	match := signatureV4.FindStringSubmatch(r.Header.Get("Authorization"))
	if match == nil {
		return false
	}
	scope, signedHeaders, signature := match[1], match[2], match[3]
	header := r.Header.Clone()
	header.Set("Host", r.Host)
	canonical := []string{r.Method, r.URL.EscapedPath(), ""}
	for name := range strings.SplitSeq(signedHeaders, ";") {
		canonical = append(canonical, name+":"+header.Get(name))
	}
	canonical = append(canonical, "", signedHeaders, header.Get("X-Amz-Content-Sha256"))
	digest := sha256.Sum256([]byte(strings.Join(canonical, "\n")))
	stringToSign := fmt.Sprintf("AWS4-HMAC-SHA256\n%s\n%s\n%x", header.Get("X-Amz-Date"), scope, digest)

	sum := []byte("AWS4" + s3Secret)
	for _, part := range append(strings.Split(scope, "/"), stringToSign) {
		mac := hmac.New(sha256.New, sum)
		mac.Write([]byte(part))
		sum = mac.Sum(nil)
	}
	return signature == hex.EncodeToString(sum)
}
