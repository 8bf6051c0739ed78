package perf

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/go-retryablehttp"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/retryable"
)

// An exchange is a call that can be repeated.
type exchange func() (*http.Response, error)

// A feature is a benchmark case. size is that of a body, or the length of a host list.
type feature struct {
	name    string
	sizes   []int
	newCall func(b *testing.B, size int) exchange
}

var bodySizes = []int{300, 300_000, 3_000_000, 30_000_000}

func newFeatureClient(base *http.Transport, opts ...idem.Option) *http.Client {
	return idem.NewClient(idem.KeysHonoredBy("api.test"), append(opts, idem.WithBase(base), idem.WithBackoff(0, 0))...)
}

// newPostFactory returns the constructor of a POST whose context has opts.
func newPostFactory(wrap func(*bytes.Reader) io.Reader, opts ...idem.Option) func(*testing.B, int) exchange {
	return func(b *testing.B, size int) exchange {
		client, data := newFeatureClient(newPipeTransport(b, respondOK)), make([]byte, size)
		return func() (*http.Response, error) {
			req, _ := http.NewRequestWithContext(idem.NewContext(context.Background(), opts...), http.MethodPost, apiURL, wrap(bytes.NewReader(data)))
			return client.Do(req)
		}
	}
}

// newDownloadResponder responds to a GET with size bytes. If isFlaky, it truncates every second response.
func newDownloadResponder(size int, isFlaky bool, header string) responder {
	encoded := encodeResponse(header, make([]byte, size))
	var getCount atomic.Int64
	return func(isGet bool) ([]byte, bool) {
		switch {
		case !isGet:
			return smallResponse, false
		case isFlaky && getCount.Add(1)%2 == 1:
			return encoded[:len(encoded)-size/2], true
		default:
			return encoded, false
		}
	}
}

func newGetFactory(isFlaky bool, opts ...idem.Option) func(*testing.B, int) exchange {
	return func(b *testing.B, size int) exchange {
		client := newFeatureClient(newPipeTransport(b, newDownloadResponder(size, isFlaky, "")), opts...)
		return func() (*http.Response, error) { return client.Get(apiURL) }
	}
}

func keepReader(r *bytes.Reader) io.Reader { return r }

var features = []feature{
	{"without-idem", bodySizes, func(b *testing.B, size int) exchange {
		client, data := &http.Client{Transport: newPipeTransport(b, respondOK)}, make([]byte, size)
		return func() (*http.Response, error) { return client.Post(apiURL, "", bytes.NewReader(data)) }
	}},
	{"bytes", bodySizes, newPostFactory(keepReader)},
	{"seeker", bodySizes, newPostFactory(func(r *bytes.Reader) io.Reader { return io.NewSectionReader(r, 0, r.Size()) })},
	{"one-shot", bodySizes, newPostFactory(func(r *bytes.Reader) io.Reader { return io.LimitReader(r, r.Size()) })},
	{"named", bodySizes, newPostFactory(keepReader, idem.WithOperation("charge", "42"))},
	{"hook", bodySizes[:1], newPostFactory(keepReader, idem.WithBeforeAttempt(func(*http.Request) error { return nil }))},
	{"rule", bodySizes[:1], newPostFactory(keepReader, idem.WithRetryRule(func(idem.Attempt) (idem.Decision, error) { return idem.NoOpinion, nil }))},
	{"logger", bodySizes[:1], newPostFactory(keepReader, idem.WithLogger(slog.New(slog.NewJSONHandler(io.Discard, &slog.HandlerOptions{Level: slog.LevelDebug}))))},
	{"download", bodySizes, newGetFactory(false)},
	{"resumed", bodySizes, newGetFactory(true)},
	{"hedged", bodySizes[:1], newGetFactory(false, idem.WithHedging(time.Second))},
	{"update", bodySizes, func(b *testing.B, size int) exchange {
		client := newFeatureClient(newPipeTransport(b, newDownloadResponder(size, false, "Etag: \"1\"\r\n")))
		req, _ := http.NewRequest(http.MethodPut, apiURL, nil)
		return func() (*http.Response, error) {
			return idem.Update(client, req, func(current []byte) ([]byte, error) { return current, nil })
		}
	}},
	{"retryable", bodySizes, func(b *testing.B, size int) exchange {
		client, data := retryable.NewClient(idem.KeysHonoredBy("api.test"), idem.WithBase(newPipeTransport(b, respondOK)), retryable.WithCheckRetry(retryablehttp.DefaultRetryPolicy)), make([]byte, size)
		return func() (*http.Response, error) { return client.Post(apiURL, "", data) }
	}},
	{"hosts", []int{10, 100, 1000, 10_000}, func(b *testing.B, size int) exchange {
		hosts := []string{"api.test"}
		for i := range size {
			hosts = append(hosts, fmt.Sprintf("tenant%d.example.com", i))
		}
		client := idem.NewClient(idem.KeysHonoredBy(hosts...), idem.WithBase(newPipeTransport(b, respondOK)))
		return func() (*http.Response, error) { return client.Post(apiURL, "", nil) }
	}},
}

// BenchmarkFeatures times complete calls, including net/http, to show how each
// feature's cost grows.
func BenchmarkFeatures(b *testing.B) {
	for _, f := range features {
		for _, size := range f.sizes {
			b.Run(fmt.Sprint(f.name, "/", size), func(b *testing.B) {
				b.ReportAllocs()
				for call := f.newCall(b, size); b.Loop(); {
					resp, err := call()
					if err == nil {
						err = drainResponse(resp)
					}
					if err != nil {
						b.Fatal(err)
					}
				}
			})
		}
	}
}
