package fingerprint

import (
	"encoding/hex"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type stringBody string

func (b stringBody) Size() int64              { return int64(len(b)) }
func (b stringBody) NewReader() io.ReadSeeker { return strings.NewReader(string(b)) }

func hashRequest(t *testing.T, target string, body stringBody) Set {
	r := httptest.NewRequest(http.MethodPost, target, nil)
	set, err := HashExact(r, body)
	require.NoError(t, err)
	set, err = set.WithContent(r, body)
	require.NoError(t, err)
	return set
}

// The digests here were computed outside this package.
func TestStoredRequestDigests(t *testing.T) {
	set := hashRequest(t, "/charges?x=1", `{"amount":42}`)
	assert.Equal(t, "8adeafaabd9cdef9bfde286af2ccfde513448fc10658fdc903753f743542df8b", hex.EncodeToString(set.Exact))
	assert.Equal(t, "1817513d2927c555fa6767c6ba9d6d8c5d5c168336782596d6c9f41c520aa055", hex.EncodeToString(set.Content))
}

func TestMatchesIgnoresOnlyTheEncoding(t *testing.T) {
	stored := hashRequest(t, "/?a=1&b=2", `{"x":1,"y":2}`)
	assert.True(t, stored.Matches(hashRequest(t, "/?b=2&a=1", `{"y": 2, "x": 1}`)))
	assert.False(t, stored.Matches(hashRequest(t, "/?a=1&b=3", `{"x":1,"y":2}`)))
	assert.False(t, stored.Matches(hashRequest(t, "/?a=1&b=2", `{"x":1,"y":3}`)))
	assert.False(t, hashRequest(t, "/", "text").Matches(hashRequest(t, "/", "other text")))
	assert.False(t, Set{}.Matches(Set{}))
}

func TestDifferentSplitsGiveDifferentDigests(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		text := make([]byte, 2+random.IntN(20))
		for i := range text {
			text[i] = byte(random.IntN(3)) // looks like a length
		}
		splitIndexes := random.Perm(len(text) + 1)
		require.NotEqual(t, HashParts(text[:splitIndexes[0]], text[splitIndexes[0]:]), HashParts(text[:splitIndexes[1]], text[splitIndexes[1]:]))
	}
}

// The digest here was computed outside this package.
func TestStoredDigestOfAForm(t *testing.T) {
	d, err := hashContent("multipart/form-data; boundary=b", strings.NewReader("--b\r\nContent-Disposition: form-data; name=f\r\n\r\nx\r\n--b--"))
	require.NoError(t, err)
	assert.Equal(t, "c3fadb73831ba904d196f06a28460919f62f27e4246b72bf80d2b2e82b0beb4b", hex.EncodeToString(d[:]))
}
