// Package auth caches an access token for any number of calls, and replaces it when it
// expires or a server rejects it.
package auth

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unicode"
)

// fetchTimeout keeps a fetch that hangs from blocking every later call.
const fetchTimeout = time.Minute

// A Fetch returns the value of an Authorization header, and when it expires, if ever.
type Fetch func(context.Context) (authorization string, expiresAt time.Time, err error)

// A token is the result of one fetch.
type token struct {
	once  sync.Once
	ready chan struct{} // closed when the next four fields are set

	value     string
	fetchedAt time.Time
	expiresAt time.Time // zero for never
	err       error

	wasAccepted atomic.Bool // by any server
}

// startFetch returns a token that fetch fills in after delay. The fetch outlives ctx, or callers
// with short deadlines would never get a token.
func startFetch(ctx context.Context, fetch Fetch, delay time.Duration) *token {
	t := &token{ready: make(chan struct{})}
	time.AfterFunc(delay, func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), fetchTimeout)
		defer cancel()
		context.AfterFunc(ctx, func() { t.complete("", time.Time{}, ctx.Err()) }) // fetch may ignore ctx
		defer func() {
			// No caller could recover it on this goroutine.
			if panicValue := recover(); panicValue != nil {
				t.complete("", time.Time{}, fmt.Errorf("the function panicked: %v", panicValue))
			}
		}()
		t.complete(fetch(ctx))
	})
	return t
}

func (t *token) complete(value string, expiresAt time.Time, err error) {
	value = strings.TrimSpace(value)
	if err == nil && (value == "" || strings.ContainsFunc(value, unicode.IsControl)) {
		err = errors.New("the Authorization value is empty or contains a control character")
	}
	t.once.Do(func() {
		t.value, t.fetchedAt, t.err = value, time.Now(), err
		// A token that arrives expired shows clock skew, so only a 401 invalidates it.
		if expiresAt.After(t.fetchedAt) {
			t.expiresAt = expiresAt.Round(0) // by the wall clock, which runs while the machine sleeps
		}
		close(t.ready)
	})
}

func (t *token) isReady() bool {
	select {
	case <-t.ready:
		return true
	default:
		return false
	}
}

// isExpired must be called only once t is ready.
func (t *token) isExpired() bool { return !t.expiresAt.IsZero() && !time.Now().Before(t.expiresAt) }
