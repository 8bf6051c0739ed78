package perf

import (
	"context"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptrace"
	"strconv"
	"syscall"
	"time"
)

// A server gives the response to an attempt that arrives at some time into the scenario.
type server func(now time.Duration, c *call) simulatedResponse

type serverFactory = func(*rand.Rand) server

type simulatedResponse struct {
	status     int // 0 for a failed dial
	latency    time.Duration
	retryAfter string
}

var (
	success     = simulatedResponse{status: http.StatusOK, latency: 20 * time.Millisecond}
	unavailable = failure(http.StatusServiceUnavailable)
	rateLimited = simulatedResponse{status: http.StatusTooManyRequests, latency: 5 * time.Millisecond, retryAfter: "1"}
	hang        = slowSuccess(24 * time.Hour)
)

func failure(status int) simulatedResponse {
	return simulatedResponse{status: status, latency: 5 * time.Millisecond}
}

func slowSuccess(latency time.Duration) simulatedResponse {
	return simulatedResponse{status: http.StatusOK, latency: latency}
}

func (r simulatedResponse) await(ctx context.Context) (*http.Response, error) {
	if trace := httptrace.ContextClientTrace(ctx); r.status == 0 && trace != nil {
		trace.GetConn("api.test:80")
	}
	select {
	case <-time.After(r.latency):
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if r.status == 0 {
		return nil, &net.OpError{Op: "dial", Net: "tcp", Err: syscall.ECONNREFUSED}
	}
	resp := &http.Response{StatusCode: r.status, Body: http.NoBody}
	if r.retryAfter != "" {
		resp.Header = http.Header{"Retry-After": {r.retryAfter}}
	}
	return resp, nil
}

func successUnless(hasFailed bool, failure simulatedResponse) simulatedResponse {
	if hasFailed {
		return failure
	}
	return success
}

func stateless(s server) serverFactory { return func(*rand.Rand) server { return s } }

func respondAlways(r simulatedResponse) serverFactory {
	return stateless(func(time.Duration, *call) simulatedResponse { return r })
}

func newOutageFactory(from, to time.Duration, failure simulatedResponse) serverFactory {
	return stateless(func(now time.Duration, _ *call) simulatedResponse {
		return successUnless(now >= from && now < to, failure)
	})
}

func failRandomly(probability float64, failure simulatedResponse) serverFactory {
	return func(random *rand.Rand) server {
		return func(time.Duration, *call) simulatedResponse {
			return successUnless(random.Float64() < probability, failure)
		}
	}
}

// failFaultyCalls gives failure to the calls marked as faulty, and leaves the rest to newServer.
func failFaultyCalls(failure simulatedResponse, newServer serverFactory) serverFactory {
	return func(random *rand.Rand) server {
		serve := newServer(random)
		return func(now time.Duration, c *call) simulatedResponse {
			if c.isFaulty {
				return failure
			}
			return serve(now, c)
		}
	}
}

// withModelLatency makes each success take 1 to 20 s, as a language model does.
func withModelLatency(newServer serverFactory) serverFactory {
	return func(random *rand.Rand) server {
		serve := newServer(random)
		return func(now time.Duration, c *call) simulatedResponse {
			r := serve(now, c)
			if r.status == http.StatusOK {
				r.latency = seconds(1 + 19*random.Float64())
			}
			return r
		}
	}
}

// A tokenBucket is a server's capacity.
type tokenBucket struct {
	tokens, burst, rate float64
	updatedAt           time.Duration
}

func newTokenBucket(burst, rate float64) *tokenBucket {
	return &tokenBucket{tokens: burst, burst: burst, rate: rate}
}

// take spends rejectionCost if there is no token.
func (b *tokenBucket) take(now time.Duration, rejectionCost float64) bool {
	b.tokens, b.updatedAt = min(b.burst, b.tokens+b.rate*(now-b.updatedAt).Seconds()), now
	if b.tokens < 1 {
		b.tokens = max(b.tokens-rejectionCost, -b.burst)
		return false
	}
	b.tokens--
	return true
}

func limitRate(rate, burst float64) serverFactory {
	return func(*rand.Rand) server {
		bucket := newTokenBucket(burst, rate)
		return func(now time.Duration, _ *call) simulatedResponse {
			return successUnless(!bucket.take(now, 0), rateLimited)
		}
	}
}

// limitEachMinute admits quota requests in each minute, and names the next minute in Retry-After.
func limitEachMinute(quota int) serverFactory {
	return func(*rand.Rand) server {
		countByMinute := map[time.Duration]int{}
		return func(now time.Duration, _ *call) simulatedResponse {
			countByMinute[now/time.Minute]++
			rejection := rateLimited
			rejection.retryAfter = strconv.Itoa(int((time.Minute-now%time.Minute)/time.Second) + 1)
			return successUnless(countByMinute[now/time.Minute] > quota, rejection)
		}
	}
}

// outageStart is when a server that is healthy at first goes down or pauses.
const outageStart = 5 * time.Second

// newFragileServer is down for 5 s, and spends 30% of a request's cost on rejecting one.
func newFragileServer(capacity, burst float64) serverFactory {
	return func(*rand.Rand) server {
		bucket := newTokenBucket(burst, capacity)
		return func(now time.Duration, _ *call) simulatedResponse {
			isDown := now >= outageStart && now < outageStart+5*time.Second
			return successUnless(isDown || !bucket.take(now, 0.3), unavailable)
		}
	}
}

// newQueueingServer serves requests in order, abandoned ones too, and pauses at outageStart.
func newQueueingServer(capacity float64, pause time.Duration) serverFactory {
	return func(*rand.Rand) server {
		var freeAt time.Duration
		return func(now time.Duration, _ *call) simulatedResponse {
			freeAt = max(freeAt, now)
			if freeAt >= outageStart && freeAt < outageStart+pause {
				freeAt = outageStart + pause
			}
			freeAt += seconds(1 / capacity)
			return slowSuccess(freeAt - now + success.latency)
		}
	}
}
