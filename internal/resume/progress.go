package resume

import (
	"errors"
	"fmt"
	"hash/maphash"
	"io"
	"math"
	"net/http"
	"time"

	"github.com/idemhttp/idem/internal/roundtrip"
)

const (
	// maxHashedLength is the number of bytes that are hashed of a body without a validator or
	// a modification time. A longer body with a strong validator is not hashed at all.
	maxHashedLength = 16 << 20
	// maxHashedRangeableLength replaces maxHashedLength if only a range request should be needed.
	maxHashedRangeableLength = 1 << 20
	// prefixTimeout limits the time in which a response without a length or a validator must
	// repeat the delivered bytes.
	prefixTimeout = 5 * time.Second
)

var (
	errVersionMismatch = errors.New("the new response does not continue the original response")
	errInvalidRange    = errors.New("invalid response to a range request")
	errRejected        = errors.New("the server rejected the repeated request")
	errUnverifiable    = errors.New("no range response is available, and the body is too long to compare with a full response")
)

// progress tracks the bytes of a body that have been delivered to the caller. It builds the
// request for the remainder, and verifies that a response continues those bytes.
type progress struct {
	version         version
	isWrite         bool
	isSingleBackend bool

	offset            int64         // number of bytes delivered
	lastRequestOffset int64         // offset at the previous buildRequest
	hash              *maphash.Hash // of the delivered bytes; nil until it is needed
	hashLimit         int64         // 0 until computeHashLimit is called; -1 disables hashing
	isRangeDisabled   bool          // by Options.DisableRange, or after a range request has failed
	useOriginalURL    bool          // value of Request.UseOriginalURL
}

func (p *progress) init(first *http.Response, opts Options) {
	p.version = parseVersion(first)
	p.isWrite, p.isSingleBackend, p.isRangeDisabled = opts.IsWrite, opts.IsSingleBackend, opts.DisableRange
}

// isFinite reports whether the body is known to end. Any other body may be a live stream,
// which can be idle for any duration.
func (p *progress) isFinite() bool {
	return p.version.length > 0 || p.version.strongValidator() != "" || p.isWrite && p.version.isJSON
}

// isTruncated reports whether fewer bytes have been delivered than the known length.
func (p *progress) isTruncated() bool { return p.offset < p.version.length }

// isComplete reports whether all bytes have been delivered and no trailer is expected.
func (p *progress) isComplete() bool {
	return p.version.length > 0 && p.offset == p.version.length && !p.version.hasTrailers
}

// exceedsOffset reports whether delivering byteCount more bytes would pass endOffset, which
// is 0 if unknown.
func (p *progress) exceedsOffset(endOffset int64, byteCount int) bool {
	return endOffset > 0 && p.offset+int64(byteCount) > endOffset
}

// recordBytes records that data is delivered to the caller. The last bytes of a body are
// not hashed, so a body that is delivered by one Read allocates no hash.
func (p *progress) recordBytes(data []byte, isLast bool) {
	p.offset += int64(len(data))
	if isLast || p.isComplete() {
		return
	}
	if p.hashLimit == 0 {
		p.hashLimit = p.computeHashLimit()
	}
	if p.isHashed() {
		_, _ = p.getOrCreateHash().Write(data)
	}
}

func (p *progress) getOrCreateHash() *maphash.Hash {
	if p.hash == nil {
		p.hash = new(maphash.Hash)
	}
	return p.hash
}

// computeHashLimit returns the maximum number of bytes to hash, or -1 for none.
func (p *progress) computeHashLimit() int64 {
	if p.isWrite {
		return math.MaxInt64
	}
	if p.canTrustValidator() || p.canRelyOnRange() {
		return -1
	}
	if _, hasAge := p.version.age(); !hasAge && p.version.strongValidator() == "" {
		return maxHashedLength
	}
	return math.MaxInt64
}

// canTrustValidator reports whether a full response with the same validator and length is
// accepted without a comparison of hashes.
func (p *progress) canTrustValidator() bool {
	return p.version.length > maxHashedLength && p.version.strongValidator() != ""
}

// canRelyOnRange reports whether the body is large and is expected to be resumable by a
// range request, which does not use the hash. If that request fails, so does Read. A 206 is
// excluded, because a signature may cover the caller's own Range header.
func (p *progress) canRelyOnRange() bool {
	v := &p.version
	return v.length > maxHashedRangeableLength && v.statusCode == http.StatusOK && v.acceptsRanges &&
		p.isSingleBackend && !p.isRangeDisabled && v.isRangeable()
}

// isHashed reports whether the hash covers all delivered bytes.
func (p *progress) isHashed() bool { return p.offset <= max(p.hashLimit, 0) }

// shouldUseRange reports whether the next request is a range request.
func (p *progress) shouldUseRange() bool {
	return !p.isRangeDisabled && !p.isWrite && p.offset > 0 && p.version.isRangeable()
}

// canResume reports whether a new response could be verified against the delivered bytes.
func (p *progress) canResume() bool {
	return p.isHashed() || p.shouldUseRange() || p.canTrustValidator()
}

// buildRequest returns the request for the remainder of the body after the error cause.
func (p *progress) buildRequest(cause error) (Request, error) {
	if !p.canResume() {
		return Request{}, errUnverifiable
	}
	request := Request{
		Cause:          cause,
		HasProgressed:  !p.isWrite && p.offset > p.lastRequestOffset,
		UseOriginalURL: p.useOriginalURL,
		IsComparable:   p.isHashed(),
	}
	p.lastRequestOffset = p.offset
	if p.shouldUseRange() {
		original, _ := p.version.byteRange()
		request.Range = fmt.Sprintf("bytes=%d-", original.first+p.offset)
		if p.version.statusCode == http.StatusPartialContent {
			request.Range += fmt.Sprint(original.last)
		}
		request.IfRange = p.version.strongValidator()
	}
	return request, nil
}

// adjustStrategy changes the next request after verifyPart has returned err, and reports
// whether another request could succeed. A rejection may mean that the URL from a redirect
// has expired, or that a signature covers the Range header.
func (p *progress) adjustStrategy(err error, wasRedirected bool) (canRetry bool) {
	isRejected := errors.Is(err, errRejected)
	switch {
	case isRejected && wasRedirected && !p.useOriginalURL:
		p.useOriginalURL = true
	case errors.Is(err, errInvalidRange), isRejected && p.shouldUseRange():
		p.isRangeDisabled = true
	case isRejected, errors.Is(err, errVersionMismatch), errors.Is(err, errUnverifiable):
		return false
	}
	return true
}

// verifyPart checks that part has the same version as the delivered bytes, and reads it up
// to the first undelivered byte. It returns the offset in the assembled body at which part
// ends, or 0 if that is unknown.
func (p *progress) verifyPart(part Part) (endOffset int64, err error) {
	expected, actual := &p.version, parseVersion(part.Response)
	status, isRangeRequest := actual.statusCode, p.shouldUseRange()
	switch {
	case part.IsFromOtherBackend && !p.isHashed():
		return 0, errVersionMismatch
	case part.IsFromOtherBackend && isRangeRequest:
		return 0, errInvalidRange // the next request fetches the full body, which can be compared
	case isRangeRequest && status == http.StatusPartialContent:
		return p.verifyPartialResponse(part, &actual)
	case isRangeRequest && (status == http.StatusRequestedRangeNotSatisfiable || status == http.StatusOK && status != expected.statusCode):
		return 0, errInvalidRange
	case status/100 == 3, status/100 == 4 && status != http.StatusTooManyRequests:
		return 0, fmt.Errorf("%w with status %d", errRejected, status)
	case status != expected.statusCode:
		return 0, fmt.Errorf("%w: status is %d, expected %d", errVersionMismatch, status, expected.statusCode)
	case isRangeRequest && !expected.hasConflictingValidator(&actual) && expected.hasConflictingLength(&actual):
		return 0, errInvalidRange // partial content with status 200
	}
	return p.verifyFullResponse(part, &actual)
}

// verifyFullResponse implements verifyPart for a response that starts at the same byte as the first.
func (p *progress) verifyFullResponse(part Part, actual *version) (endOffset int64, err error) {
	expected := &p.version
	validator := expected.strongValidator()
	switch {
	case part.Body == nil, !expected.isConsistentWith(actual),
		expected.length == 0 && isCloseDelimited(part.Response),
		!p.isHashed() && (actual.strongValidator() != validator || actual.length != expected.length):
		return 0, errVersionMismatch
	case !p.isHashed() && !p.canTrustValidator():
		return 0, errUnverifiable
	}

	if expected.length == 0 && validator == "" {
		// A live stream would never repeat the delivered bytes.
		timer := time.AfterFunc(prefixTimeout, func() { part.Body.Abort(errVersionMismatch) })
		defer timer.Stop()
	}
	var prefixHash maphash.Hash
	prefixHash.SetSeed(p.getOrCreateHash().Seed())
	_, err = io.CopyN(&prefixHash, part.Body, p.offset)
	switch {
	case roundtrip.IsEOF(err):
		return 0, errVersionMismatch
	case err != nil:
		return 0, err
	case p.isHashed() && prefixHash.Sum64() != p.hash.Sum64():
		return 0, errVersionMismatch
	}
	if !p.isWrite && validator == "" && actual.strongValidator() != "" && actual.length == expected.length {
		// The delivered bytes are a prefix of this version, so later requests can use its validator.
		p.version = *actual
	}
	return p.version.length, nil
}

// verifyPartialResponse implements verifyPart for a 206. It accepts any single range that
// RFC 9110, section 15.3.7, allows: a response to If-Range must repeat the ETag, but may
// omit Last-Modified and Content-Encoding.
func (p *progress) verifyPartialResponse(part Part, actual *version) (endOffset int64, err error) {
	expected := &p.version
	if expected.hasConflictingValidator(actual) && expected.etag != actual.etag {
		return 0, errVersionMismatch
	}
	original, _ := expected.byteRange()
	received, isValidRange := actual.byteRange()
	nextByte := original.first + p.offset

	isValidatorMissing := actual.etag == "" && expected.etag != "" && actual.lastModified != expected.strongValidator()
	isSameRepresentation := !isValidatorMissing && !expected.hasConflictingValidator(actual) &&
		(actual.contentEncoding == "" || actual.contentEncoding == expected.contentEncoding) &&
		(original.size < 0 || received.size < 0 || received.size == original.size)
	containsNextByte := received.first <= nextByte && nextByte <= received.last
	isLengthConsistent := actual.length == 0 || actual.length == received.length()
	// Without a known end, a short range could not be distinguished from the end of the body.
	isEndValid := original.last >= 0 && received.last <= original.last || original.last < 0 && received.size >= 0
	if part.Body == nil || !isValidRange || !isSameRepresentation || !containsNextByte || !isLengthConsistent || !isEndValid {
		return 0, errInvalidRange
	}

	_, err = io.CopyN(io.Discard, part.Body, nextByte-received.first)
	if roundtrip.IsEOF(err) {
		return 0, errInvalidRange
	}
	if err != nil {
		return 0, err
	}
	if original.last < 0 {
		p.version.length = received.size
	}
	return received.last + 1 - original.first, nil
}
