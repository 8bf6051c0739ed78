package tus

import (
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/internal/origin"
)

const maxRedirects = 10

// A protocolClient sends the three requests of the tus protocol: POST, HEAD and PATCH.
type protocolClient struct {
	client       http.Client
	endpoint     *url.URL
	header       http.Header
	stallTimeout time.Duration
}

func newProtocolClient(client *http.Client, config Config) (*protocolClient, error) {
	if client == nil {
		return nil, errors.New("tus: client is nil")
	}
	if config.StallTimeout < 0 {
		return nil, fmt.Errorf("tus: StallTimeout %s is negative", config.StallTimeout)
	}
	// These errors do not quote Endpoint, which may contain a secret.
	endpoint, err := url.Parse(strings.TrimSpace(config.Endpoint))
	if err != nil || endpoint.Host == "" || endpoint.Scheme != "http" && endpoint.Scheme != "https" {
		return nil, errors.New("tus: Endpoint is not an absolute http or https URL")
	}
	if endpoint.User != nil {
		return nil, errors.New("tus: Endpoint contains credentials; set Authorization in Header instead")
	}
	c := &protocolClient{*client, endpoint, config.Header, cmp.Or(config.StallTimeout, defaultStallTimeout)}
	c.client.CheckRedirect = func(req *http.Request, via []*http.Request) error {
		// net/http would copy Config.Header to another origin, and would turn a POST into a GET.
		if len(via) >= maxRedirects || req.Method != via[0].Method || !origin.Of(via[0].URL).IsSameServer(origin.Of(req.URL)) {
			return http.ErrUseLastResponse
		}
		if client.CheckRedirect != nil {
			return client.CheckRedirect(req, via)
		}
		return nil
	}
	return c, nil
}

// createUpload creates an upload of size bytes without content, and returns its absolute URL.
func (c *protocolClient) createUpload(ctx context.Context, size int64, metadata map[string]string) (string, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, c.endpoint.String(), nil)
	if err != nil {
		return "", err
	}
	req.Header.Set("Upload-Length", strconv.FormatInt(size, 10))
	if len(metadata) > 0 {
		encoded, err := encodeMetadata(metadata)
		if err != nil {
			return "", err
		}
		req.Header.Set("Upload-Metadata", encoded)
	}
	// A repeated creation leaves only an incomplete upload, unless size is 0 and creation completes it.
	// tusd ignores idempotency keys, so a key does not make that case safe.
	retryOption := idem.WithSafeToRepeat()
	if size == 0 {
		retryOption = idem.WithRetryRule(stopUnlessNotApplied)
	}
	resp, err := c.sendRequest(req, retryOption)
	if err != nil {
		return "", err
	}
	location, err := resp.Location()
	if err != nil {
		return "", fmt.Errorf("tus: POST response has no valid Location: %w", err)
	}
	if location.Scheme != "https" && location.Scheme != c.endpoint.Scheme {
		return "", fmt.Errorf("tus: Location has scheme %q, but Endpoint has %q", location.Scheme, c.endpoint.Scheme)
	}
	return location.String(), nil
}

// stopUnlessNotApplied allows a retry only after attempts that provably had no effect.
func stopUnlessNotApplied(attempt idem.Attempt) (idem.Decision, error) {
	if attempt.Outcome != idem.NotApplied {
		return idem.Stop, nil
	}
	return idem.NoOpinion, nil
}

// fetchOffset returns the number of bytes that the server has stored.
func (c *protocolClient) fetchOffset(ctx context.Context, uploadURL string, size int64) (int64, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodHead, uploadURL, nil)
	if err != nil {
		return 0, err
	}
	resp, err := c.sendRequest(req, idem.WithRetryRule(retryLockedUpload))
	if err != nil {
		return 0, err
	}
	if length := resp.Header.Get("Upload-Length"); length != "" && length != strconv.FormatInt(size, 10) {
		return 0, fmt.Errorf("tus: Upload-Length is %q, but size is %d", length, size)
	}
	return parseOffset(resp.Header, size)
}

// retryLockedUpload retries a 423, which means that an interrupted PATCH still holds the upload's lock.
func retryLockedUpload(attempt idem.Attempt) (idem.Decision, error) {
	if attempt.Response != nil && attempt.Response.StatusCode == http.StatusLocked {
		return idem.Retry, nil
	}
	return idem.NoOpinion, nil
}

// appendContent sends content from offset to its end, and returns the new offset. It makes one
// attempt, because a retry at the old offset would get 409.
func (c *protocolClient) appendContent(ctx context.Context, uploadURL string, content *checkedSource, offset int64) (int64, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPatch, uploadURL, nil)
	if err != nil {
		return 0, err
	}
	openBody := func() io.ReadCloser { return requestBody{io.NewSectionReader(content, offset, content.size-offset)} }
	req.Body, req.ContentLength = openBody(), content.size-offset
	req.GetBody = func() (io.ReadCloser, error) { return openBody(), nil }
	req.Header.Set("Content-Type", "application/offset+octet-stream")
	req.Header.Set("Upload-Offset", strconv.FormatInt(offset, 10))
	resp, err := c.sendRequest(req, idem.WithMaxAttempts(1))
	if err != nil {
		return 0, err
	}
	return parseOffset(resp.Header, content.size)
}

// sendRequest adds the common headers, and returns a 2xx response with its body closed, or an error.
func (c *protocolClient) sendRequest(req *http.Request, retryOption idem.Option) (*http.Response, error) {
	req.Header.Set("Tus-Resumable", "1.0.0")
	options := []idem.Option{retryOption, idem.WithAttemptTimeout(c.stallTimeout)}
	if origin.Of(c.endpoint).IsSameServer(origin.Of(req.URL)) {
		protocolHeader := req.Header
		req.Header = http.Header{}
		for name, values := range c.header {
			req.Header[http.CanonicalHeaderKey(name)] = slices.Clone(values)
		}
		maps.Copy(req.Header, protocolHeader)
	} else {
		// This hook runs last, and discards any credentials that the caller's hooks have added.
		options = append(options, idem.WithBeforeAttempt(func(attempt *http.Request) (err error) {
			target := req.URL
			if attempt.Response != nil { // a redirect has its own query
				if target, err = attempt.Response.Location(); err != nil {
					return err
				}
			}
			attempt.Header, attempt.URL.RawQuery, attempt.URL.User = req.Header.Clone(), target.RawQuery, target.User
			return nil
		}))
	}
	resp, err := c.client.Do(req.WithContext(idem.NewContext(req.Context(), options...)))
	if err != nil {
		return nil, fmt.Errorf("tus: %w", err)
	}
	defer resp.Body.Close()
	if resp.StatusCode/100 != 2 {
		return nil, newStatusError(req.Method, resp)
	}
	return resp, nil
}

func parseOffset(header http.Header, size int64) (int64, error) {
	text := header.Get("Upload-Offset")
	offset, err := strconv.ParseInt(text, 10, 64)
	if err != nil || offset < 0 || offset > size {
		return 0, fmt.Errorf("tus: Upload-Offset %q is not an integer from 0 to %d", text, size)
	}
	return offset, nil
}

func encodeMetadata(metadata map[string]string) (string, error) {
	var pairs []string
	for _, key := range slices.Sorted(maps.Keys(metadata)) {
		if key == "" || strings.ContainsFunc(key, func(r rune) bool { return r <= ' ' || r > '~' || r == ',' }) {
			return "", fmt.Errorf("tus: Metadata key %q must be printable ASCII without spaces or commas", key)
		}
		pairs = append(pairs, strings.TrimSpace(key+" "+base64.StdEncoding.EncodeToString([]byte(metadata[key]))))
	}
	return strings.Join(pairs, ","), nil
}
