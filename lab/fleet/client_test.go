package fleet

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"
	"uuid"

	"github.com/hashicorp/go-retryablehttp"

	"github.com/idemhttp/idem"
)

const (
	idemLibrary      = "idem"
	retryableLibrary = "go-retryablehttp"

	callTimeout = 30 * time.Second
)

// A sendFunc executes one call, with an idempotency key and retries.
type sendFunc func(*http.Request) (*http.Response, error)

// clientFactories maps each library name to a constructor that uses the library's default settings.
var clientFactories = map[string]func(url string) sendFunc{
	idemLibrary: func(url string) sendFunc { return idem.NewClient(idem.KeysHonoredBy(url)).Do },
	retryableLibrary: func(string) sendFunc {
		retryClient := retryablehttp.NewClient()
		retryClient.Logger = nil
		client := retryClient.StandardClient()
		return func(req *http.Request) (*http.Response, error) {
			req.Header.Set(keyHeader, uuid.New().String())
			return client.Do(req)
		}
	},
}

// A schedule lists the calls of one client process.
type schedule struct {
	URL   string
	Start time.Time
	Calls []call
}

// A result is the outcome and timing of one call.
type result struct {
	Call       call
	OK         bool          // the final status was 200
	StartDelay time.Duration // actual start time minus scheduled start time
	Latency    time.Duration
}

// execute starts each call at its Offset, without waiting for earlier calls (open loop).
func (p schedule) execute(send sendFunc) []result {
	results := make([]result, len(p.Calls))
	var wg sync.WaitGroup
	for i, c := range p.Calls {
		scheduledTime := p.Start.Add(c.Offset)
		time.Sleep(time.Until(scheduledTime))
		wg.Go(func() {
			startTime := time.Now()
			ok := postPayment(send, fmt.Sprintf("%s/v1/orders/%d/pay", p.URL, c.Order))
			results[i] = result{Call: c, OK: ok, StartDelay: startTime.Sub(scheduledTime), Latency: time.Since(startTime)}
		})
	}
	wg.Wait()
	return results
}

// postPayment sends a POST to url and reports whether the final status was 200.
func postPayment(send sendFunc, url string) bool {
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url, strings.NewReader("{}"))
	if err != nil {
		panic(err)
	}
	resp, err := send(req)
	if err != nil {
		return false
	}
	defer resp.Body.Close()
	_, err = io.Copy(io.Discard, resp.Body)
	return err == nil && resp.StatusCode == http.StatusOK
}
