package classify_test

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"github.com/idemhttp/idem/classify"
)

func ExampleResponse() {
	var history classify.History
	for _, status := range []int{429, 502, 400} {
		c := classify.Response(&classify.Request{}, &http.Response{StatusCode: status})
		history.Record(c.Effect)
		fmt.Printf("%d: %s, retryable %t, outcome so far %v\n", status, c.Reason, c.IsRetryable, history.Outcome())
	}
	// Output:
	// 429: rate limited, retryable true, outcome so far not applied
	// 502: server error, retryable true, outcome so far unknown
	// 400: rejected, retryable false, outcome so far unknown
}

func ExampleError() {
	c := classify.Error(io.ErrUnexpectedEOF, classify.Failure{})
	fmt.Println(c.Reason, c.IsRetryable, c.Effect == classify.MaybeApplied)

	c = classify.Error(&net.DNSError{IsNotFound: true}, classify.Failure{SendState: classify.NotConnected})
	fmt.Println(c.Reason, c.IsRetryable, c.Effect == classify.MaybeApplied)
	// Output:
	// no response true true
	// permanent failure false false
}

func ExampleRetryAfter() {
	header := http.Header{}
	header.Set("X-RateLimit-Remaining-Tokens", "0")
	header.Set("X-RateLimit-Reset-Tokens", "6m0s")
	fmt.Println(classify.RetryAfter(http.StatusTooManyRequests, header, time.Now()))
	// Output: 6m0s true
}
