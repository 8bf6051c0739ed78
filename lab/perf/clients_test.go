package perf

import (
	"math/rand/v2"
	"net/http"
	"sync"
	"time"
	"uuid"

	"github.com/PuerkitoBio/rehttp"
	"github.com/failsafe-go/failsafe-go"
	"github.com/failsafe-go/failsafe-go/budget"
	"github.com/failsafe-go/failsafe-go/circuitbreaker"
	"github.com/failsafe-go/failsafe-go/failsafehttp"
	"github.com/failsafe-go/failsafe-go/retrypolicy"
	"github.com/failsafe-go/failsafe-go/timeout"
	"github.com/hashicorp/go-retryablehttp"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/transport"
)

// A peer that has no default policy gets as many attempts as idem.
const maxAttempts = 10

// Where time is measured, peers have a timer for each attempt, as idem does. In load
// scenarios they have none, since idem's cancels nothing there.
const attemptTimeout, noTimeout = 30 * time.Second, 0

// A doFunc makes one call, with a key if it is a write.
type doFunc func(*http.Request) (*http.Response, error)

// A library makes a client on base, or on its own transport if base is nil.
type library struct {
	name      string
	newClient func(base http.RoundTripper) doFunc
}

var (
	libraries     = listLibraries(attemptTimeout)
	plainClient   = library{"net/http", func(base http.RoundTripper) doFunc { return (&http.Client{Transport: base}).Do }}
	loadLibraries = append(listLibraries(noTimeout), library{"failsafe-go, guarded", newGuardedFailsafe})
)

// newSeededClient is newClient, with idem's jitter drawn from source. Peers have no such setting.
func (l library) newSeededClient(base http.RoundTripper, source rand.Source) doFunc {
	if l.name != "idem" {
		return l.newClient(base)
	}
	var mu sync.Mutex
	random := rand.New(source)
	t, err := transport.New(transport.Config{Contract: loadContract, Base: base, Random: func() float64 {
		mu.Lock()
		defer mu.Unlock()
		return random.Float64()
	}})
	if err != nil {
		panic(err)
	}
	return (&http.Client{Transport: t}).Do
}

var loadContract = idem.KeysHonoredBy("api.test", "*.api.test")

// listLibraries returns the libraries to compare, starting with idem.
func listLibraries(timeoutDuration time.Duration) []library {
	return []library{
		{"idem", func(base http.RoundTripper) doFunc {
			if base == nil {
				return idem.NewClient(idem.KeysHonoredBy("127.0.0.1")).Do
			}
			return idem.NewClient(idem.KeysHonoredBy("api.test"), idem.WithBase(base)).Do
		}},
		{"go-retryablehttp", func(base http.RoundTripper) doFunc {
			client := retryablehttp.NewClient()
			client.Logger = nil
			client.HTTPClient.Timeout = timeoutDuration
			if base != nil {
				client.HTTPClient.Transport = base
			} else {
				client.HTTPClient.Transport.(*http.Transport).TLSClientConfig = http.DefaultTransport.(*http.Transport).TLSClientConfig.Clone()
			}
			return addKeyHeader(client.StandardClient())
		}},
		{"failsafe-go", func(base http.RoundTripper) doFunc {
			policies := []failsafe.Policy[*http.Response]{newFailsafeRetryBuilder().Build()}
			if timeoutDuration != noTimeout {
				policies = append(policies, timeout.New[*http.Response](timeoutDuration))
			}
			return addKeyHeader(&http.Client{Transport: failsafehttp.NewRoundTripper(base, policies...)})
		}},
		{"rehttp", func(base http.RoundTripper) doFunc {
			t := rehttp.NewTransport(base,
				rehttp.RetryAll(rehttp.RetryMaxRetries(maxAttempts-1),
					rehttp.RetryAny(rehttp.RetryTemporaryErr(), rehttp.RetryStatuses(429), rehttp.RetryStatusInterval(500, 600))),
				rehttp.ExpJitterDelay(200*time.Millisecond, 10*time.Second))
			t.PerAttemptTimeout = timeoutDuration
			return addKeyHeader(&http.Client{Transport: t})
		}},
	}
}

func newFailsafeRetryBuilder() retrypolicy.Builder[*http.Response] {
	return failsafehttp.NewRetryPolicyBuilder().WithMaxAttempts(maxAttempts).
		WithBackoff(100*time.Millisecond, 10*time.Second).WithJitterFactor(0.5).ReturnLastFailure()
}

// newGuardedFailsafe adds what failsafe-go offers against overload: its budget, and a breaker
// whose rejections are retried.
func newGuardedFailsafe(base http.RoundTripper) doFunc {
	breaker := circuitbreaker.NewBuilder[*http.Response]().
		HandleIf(func(resp *http.Response, err error) bool { return err != nil || resp.StatusCode >= 500 }).
		WithFailureRateThreshold(0.6, 20, 2*time.Second).WithDelay(time.Second).WithSuccessThreshold(3).Build()
	return addKeyHeader(&http.Client{Transport: failsafehttp.NewRoundTripper(base, newFailsafeRetryBuilder().WithBudget(budget.New()).Build(), breaker)})
}

// addKeyHeader adds a key in the cheapest way, on the caller's own request.
func addKeyHeader(client *http.Client) doFunc {
	return func(req *http.Request) (*http.Response, error) {
		if req.Method != http.MethodGet {
			req.Header.Set("Idempotency-Key", uuid.New().String())
		}
		return client.Do(req)
	}
}

type roundTripperFunc func(*http.Request) (*http.Response, error)

func (f roundTripperFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }
