package auth_test

import (
	"context"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/internal/auth"
)

// newCountingSource returns a source whose tokens are "1", "2" and so on. Each takes a second to
// fetch, and is valid for an hour.
func newCountingSource() *auth.Source {
	var fetchCount atomic.Int64
	return auth.NewSource(func(context.Context) (string, time.Time, error) {
		time.Sleep(time.Second)
		return strconv.FormatInt(fetchCount.Add(1), 10), time.Now().Add(time.Hour), nil
	})
}

func requireToken(t *testing.T, source *auth.Source, last *auth.Use, expected string) *auth.Use {
	t.Helper()
	use, err := source.Get(t.Context(), last, false)
	require.NoError(t, err)
	require.Equal(t, expected, use.Authorization())
	return use
}

func TestConcurrentCallsShareOneFetch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source := newCountingSource()
		var calls sync.WaitGroup
		for range 10 {
			calls.Go(func() {
				use, err := source.Get(t.Context(), nil, false)
				if assert.NoError(t, err) {
					assert.Equal(t, "1", use.Authorization())
				}
			})
		}
		calls.Wait()
	})
}

func TestExpiredTokenIsReplacedUnlessTheCallNeedsIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source := newCountingSource()
		first := requireToken(t, source, nil, "1")
		time.Sleep(time.Hour)
		requireToken(t, source, first, "2")
		use, err := source.Get(t.Context(), first, true)
		require.NoError(t, err)
		assert.Equal(t, "1", use.Authorization())
	})
}

func TestRejectedTokenIsRenewedOncePerCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source := newCountingSource()
		use := requireToken(t, source, nil, "1")
		use.Accept()
		require.True(t, use.Reject("GET /orders"))
		use = requireToken(t, source, use, "2")

		require.True(t, use.Reject("GET /orders"), "a new token may not have reached the server yet")
		assert.Positive(t, use.RetryDelay())
		time.Sleep(time.Minute)
		assert.False(t, requireToken(t, source, use, "2").Reject("GET /orders"))
	})
}

func TestFetchFailures(t *testing.T) {
	for expected, fetch := range map[string]auth.Fetch{
		assert.AnError.Error(): func(context.Context) (string, time.Time, error) { return "", time.Time{}, assert.AnError },
		"control character":    func(context.Context) (string, time.Time, error) { return "a\r\nb", time.Time{}, nil },
		"panicked":             func(context.Context) (string, time.Time, error) { panic("nil map") },
		"deadline exceeded": func(ctx context.Context) (string, time.Time, error) {
			<-ctx.Done()
			return "", time.Time{}, ctx.Err()
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			_, err := auth.NewSource(fetch).Get(t.Context(), nil, false)
			assert.ErrorContains(t, err, expected)
		})
	}
}
