package replay

import (
	"bytes"
	"io"
	"math/rand/v2"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"
)

func TestVerifierFailsBeforeEndOfChangedBody(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		original := bytes.Repeat([]byte("a"), 1+random.IntN(50))
		modified := bytes.Repeat([]byte("a"), random.IntN(51))
		if len(modified) == len(original) {
			modified[random.IntN(len(modified))] = 'b'
		}
		var v verifier
		_, err := io.ReadAll(v.wrapReader(io.NopCloser(bytes.NewReader(original))))
		require.NoError(t, err)
		actual, err := io.ReadAll(v.wrapReader(io.NopCloser(iotest.HalfReader(bytes.NewReader(modified)))))
		require.ErrorIs(t, err, errBodyChanged)
		require.True(t, len(actual) < len(original) || bytes.Equal(actual, original), "the server must not receive Content-Length bytes that differ from the original")
	}
}
