package idemtest_test

import (
	"fmt"
	"io"
	"net/http"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/idemtest"
)

func TestInMemoryUsesHTTP2WhenForced(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		transport := idemtest.InMemory(t, http.NotFoundHandler())
		transport.ForceAttemptHTTP2 = true

		resp, err := (&http.Client{Transport: transport}).Get("https://api.example.com/")
		require.NoError(t, err)
		defer resp.Body.Close()
		assert.Equal(t, "HTTP/2.0", resp.Proto)
	})
}

func TestInMemoryServesAnyOriginOverHTTP1ByDefault(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := &http.Client{Transport: idemtest.InMemory(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprint(w, r.Proto, " ", r.Host, " ", r.TLS != nil)
		}))}
		for url, expected := range map[string]string{
			"http://a.test/":       "HTTP/1.1 a.test false",
			"https://a.test/":      "HTTP/1.1 a.test true",
			"http://b.test:443/":   "HTTP/1.1 b.test:443 false",
			"https://b.test:8443/": "HTTP/1.1 b.test:8443 true",
		} {
			resp, err := client.Get(url)
			require.NoError(t, err)
			body, err := io.ReadAll(resp.Body)
			resp.Body.Close()
			require.NoError(t, err)
			assert.Equal(t, expected, string(body))
		}
	})
}

func TestInMemoryCancelsAndAwaitsHandlersAtCleanup(t *testing.T) {
	for _, useHTTP2 := range []bool{false, true} {
		var returned atomic.Bool
		synctest.Test(t, func(t *testing.T) {
			transport := idemtest.InMemory(t, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				<-r.Context().Done()
				time.Sleep(time.Minute)
				returned.Store(true)
			}))
			transport.ForceAttemptHTTP2 = useHTTP2
			go func() { _, _ = (&http.Client{Transport: transport}).Get("https://a.test/") }()
			synctest.Wait()
		})
		assert.True(t, returned.Load(), "useHTTP2=%v", useHTTP2)
	}
}
