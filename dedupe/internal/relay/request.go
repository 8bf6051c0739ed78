package relay

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"net/http"
	"net/url"
)

// MaxBodyBytes limits the body of a call and of a stored response.
const MaxBodyBytes = 1 << 20

// A Request is the decoded HTTP request of a call.
type Request struct {
	Method, URL string
	Header      http.Header
	Body        []byte
	Declines    []int // the 4xx statuses that prove that no attempt was applied
}

// Build returns a new [http.Request], without an Idempotency-Key. Its error does not contain the URL.
func (r Request) Build(ctx context.Context) (*http.Request, error) {
	req, err := http.NewRequestWithContext(ctx, r.Method, r.URL, bytes.NewReader(r.Body))
	if err != nil {
		return nil, StripURL(err)
	}
	for name, values := range r.Header {
		for _, value := range values {
			req.Header.Add(name, value)
		}
	}
	req.Host = cmp.Or(req.Header.Get("Host"), req.Host)
	return req, nil
}

// StripURL unwraps a [url.Error], because the URL of a webhook often contains a secret.
func StripURL(err error) error {
	if urlError, ok := errors.AsType[*url.Error](err); ok {
		return urlError.Err
	}
	return err
}
