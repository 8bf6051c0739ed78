package idem

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/idemhttp/idem/classify"
	"github.com/idemhttp/idem/internal/operation"
	"github.com/idemhttp/idem/internal/origin"
	"github.com/idemhttp/idem/keys"
	"github.com/idemhttp/idem/retry"
	"github.com/idemhttp/idem/transport"
)

const (
	maxResourceSize = 32 << 20
	// maxUpdateRounds and maxUpdateWait limit writers that keep conflicting.
	maxUpdateRounds, maxUpdateWait = 100, time.Minute
	// maxOriginMismatches is the number of rounds whose GET and PUT may reach different origins.
	maxOriginMismatches = 3
)

var updatePolicy = retry.Policy{InitialDelay: 2 * time.Millisecond, MaxDelay: time.Second}

// Update changes a resource without losing another writer's change or applying its own twice. It GETs
// the resource, passes the body to change, and PUTs the result with If-Match. On 412 it starts again
// under a new key, for up to 100 rounds or a minute of waiting. So change may run several times, but
// only one result is stored.
//
// client must be idem's. req gives the context, the URL and the headers; its method and body are
// ignored. The resource needs a strong ETag, and a size of at most 32 MiB. The PUT can succeed only at
// the origin that responded to its GET, or at a replica of that origin.
//
// The result is that of the last PUT, with redirects followed, or an error if no PUT got a response.
// [Inspect] reports [Unknown] for a 412 that follows a 5xx, a 408, or a lost response to a PUT without a
// key, since Update's own write may have caused it. A rerun cannot know what an earlier run did, so a
// context with [WithOperation] or [WithKey] is rejected.
func Update(client *http.Client, req *http.Request, change func(current []byte) ([]byte, error)) (*http.Response, error) {
	ctx := req.Context()
	if req.Body != nil {
		req.Body.Close()
	}
	if operation.ScopeOf(ctx).Name != nil {
		err := errors.New("Update cannot be made safe to rerun, so it takes no WithOperation or WithKey")
		return nil, &transport.Error{Report: transport.Report{Reason: classify.ReasonInvalid}, Err: err}
	}

	template := req.Clone(ctx)
	var attemptCount, mismatchCount int
	backoff, remainingWait := updatePolicy.NewBackoff(), maxUpdateWait
	for round := 1; ; round++ {
		put, err := buildNextVersion(client, template, change)
		if err != nil {
			return nil, newUnappliedError(transport.Inspect(nil, err), attemptCount, err)
		}
		resp, isConflict, err := sendPut(client, put)
		if !isConflict {
			return resp, err
		}

		report := transport.Inspect(resp, nil)
		attemptCount += report.Attempts
		if resp.Request.Header.Get("If-Match") == operation.UnmatchableETag {
			mismatchCount++
		}
		if mismatchCount == maxOriginMismatches {
			resp.Body.Close()
			err := fmt.Errorf("the PUT is served by %s, but the GET is redirected to an origin that is not its replica", report.Origin)
			return nil, newUnappliedError(report, attemptCount, err)
		}
		delay, _ := backoff.Next()
		remainingWait -= delay
		deadline, hasDeadline := ctx.Deadline()
		if round == maxUpdateRounds || remainingWait < 0 || hasDeadline && time.Until(deadline) <= delay {
			return resp, nil
		}

		// A key of the caller's is valid for one round.
		maps.DeleteFunc(template.Header, func(_ string, values []string) bool {
			return report.Key != "" && slices.Equal(values, []string{report.Key})
		})
		_, _ = io.CopyN(io.Discard, resp.Body, max(min(resp.ContentLength, 4<<10), 0)) // so that the connection is reused
		resp.Body.Close()
		_ = retry.Sleep(ctx, delay) // the next GET reports an ended context
	}
}

// newUnappliedError returns the error of an Update that has changed nothing. last is the report of its
// last request, and attemptCount counts its PUTs.
func newUnappliedError(last transport.Report, attemptCount int, err error) error {
	last.Key, last.Read, last.Replayed, last.Attempts = "", false, false, attemptCount
	last.Outcome, last.Reason = classify.NotApplied, cmp.Or(last.Reason, classify.ReasonInvalid)
	return &transport.Error{Report: last, Err: fmt.Errorf("update: %w", err)}
}

// buildNextVersion fetches the resource, and returns the PUT that would change it.
func buildNextVersion(client *http.Client, template *http.Request, change func([]byte) ([]byte, error)) (*http.Request, error) {
	get, err := newRequestFrom(template, http.MethodGet, nil, func(s *operation.Scope) { s.NeedsOneBackend = true })
	if err != nil {
		return nil, err
	}
	// Compression and caches give ETags that If-Match would reject.
	get.Header.Set("Accept-Encoding", "identity")
	get.Header.Set("Cache-Control", "no-cache")
	resp, err := client.Do(get)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	current, err := readResource(resp)
	if err != nil {
		return nil, err
	}
	next, err := change(current)
	if err != nil {
		return nil, err
	}

	// An entity tag may be a version counter, which another origin's resource could match by chance.
	var issuer origin.Origin
	if u, err := url.Parse(Inspect(resp, nil).Origin); err == nil {
		issuer = origin.Of(u)
	}
	put, err := newRequestFrom(template, http.MethodPut, bytes.NewReader(next), func(s *operation.Scope) { s.ETagOrigin = issuer })
	if err != nil {
		return nil, err
	}
	put.Header.Set("If-Match", resp.Header.Get("ETag"))
	if put.Header.Get("Content-Type") == "" {
		put.Header["Content-Type"] = resp.Header.Values("Content-Type")
	}
	return put, nil
}

func readResource(resp *http.Response) ([]byte, error) {
	if resp.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("the GET returned status %d", resp.StatusCode)
	}
	if etag := resp.Header.Get("ETag"); etag == "" || etag == "*" || strings.HasPrefix(etag, "W/") {
		return nil, errors.New("the resource has no strong ETag")
	}
	content, err := io.ReadAll(http.MaxBytesReader(nil, resp.Body, maxResourceSize))
	if _, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return nil, errors.New("the resource is larger than 32 MiB")
	}
	return content, err
}

// newRequestFrom returns a request with the URL and the headers of template, apart from its idempotency key.
func newRequestFrom(template *http.Request, method string, body io.Reader, editScope func(*operation.Scope)) (*http.Request, error) {
	ctx := NewContext(template.Context(), newScopeOption("Update", nil, editScope))
	req, err := http.NewRequestWithContext(ctx, method, template.URL.String(), body)
	if err != nil {
		return nil, err
	}
	req.Host = template.Host
	for name, values := range template.Header {
		if canonicalName := http.CanonicalHeaderKey(name); !strings.HasSuffix(canonicalName, keys.DefaultHeader) {
			req.Header[canonicalName] = slices.Clone(values)
		}
	}
	return req, nil
}

// sendPut sends put. isConflict says that it got a 412 which its own earlier attempt cannot have caused.
func sendPut(client *http.Client, put *http.Request) (resp *http.Response, isConflict bool, err error) {
	var hadServerFailure bool
	ctx := NewContext(put.Context(), WithBeforeAttempt(removeIfMatchAfterRedirect), WithObserver(func(a Attempt) {
		hadServerFailure = hadServerFailure || a.Err == nil && classify.IsServerFailure(a.Response.StatusCode)
	}))
	resp, err = client.Do(put.WithContext(ctx))
	if err != nil {
		return resp, false, err
	}
	report := transport.Inspect(resp, nil)
	if resp.Request.Method != http.MethodPut && !followsSeeOther(resp) {
		resp.Body.Close()
		return nil, false, &transport.Error{Report: report, Err: errors.New("update: a redirect turned the PUT into a GET")}
	}
	// A server that honors the key would have replayed a success, but may not have stored an error
	// that followed the write.
	hadNoEffect := report.Outcome == classify.NotApplied || report.AlwaysKeyed && !hadServerFailure
	return resp, resp.StatusCode == http.StatusPreconditionFailed && hadNoEffect, nil
}

// removeIfMatchAfterRedirect removes If-Match from the GET that a 303 leads to.
func removeIfMatchAfterRedirect(req *http.Request) error {
	if req.Method != http.MethodPut {
		req.Header.Del("If-Match")
	}
	return nil
}

// followsSeeOther reports whether a 303 turned the PUT behind resp into a GET. That is how a server
// points to the result, whereas 301 and 302 say that the resource has moved.
func followsSeeOther(resp *http.Response) bool {
	for resp != nil && resp.Request != nil && resp.Request.Method != http.MethodPut {
		resp = resp.Request.Response
	}
	return resp != nil && resp.StatusCode == http.StatusSeeOther
}
