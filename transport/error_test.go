package transport

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"
)

// The behavior of the transport is tested in e2e.

func FuzzKeyInFlattenedError(f *testing.F) {
	f.Add("a\"b\n", "timeout")
	f.Add("key", `server said`+keyLabel+`"other"`)
	f.Add("a"+keyLabel+`"b"`, "")
	f.Add("a"+keyLabel, "")
	f.Fuzz(func(t *testing.T, key, cause string) {
		if key == "" {
			return
		}
		err := &Error{Report: Report{Key: key, Attempts: 1}, Err: errors.New(cause)}
		require.Equal(t, key, parseReport(errors.New(err.Error()+" (Client.Timeout exceeded)")).Key)
	})
}
