package probe

import (
	"context"
	"fmt"
	"net/http"
	"time"
)

const (
	// maxRetriesPerRun limits the total retries of rate-limited and in-progress responses.
	maxRetriesPerRun = 10

	// maxRetriesPerRequest limits the retries of one request. The delays double, and their sum is
	// approximately Target.RetryTimeout.
	maxRetriesPerRequest = 6
)

// sendWithRetries sends a request, and retries it with exponential backoff while shouldRetry returns
// true. timedOut reports that shouldRetry was still true after maxRetriesPerRequest retries.
func (c *checker) sendWithRetries(ctx context.Context, key string, body []byte, shouldRetry func(response) bool) (resp response, timedOut bool, err error) {
	timeout := c.RetryTimeout + 2*c.processingTime
	for retryCount := 0; ; retryCount++ {
		resp, err = c.sender.send(ctx, key, body)
		if err != nil || !shouldRetry(resp) {
			return resp, false, err
		}
		delay := max(timeout<<retryCount/(1<<maxRetriesPerRequest-1), resp.parseRetryAfter())
		if retryCount == maxRetriesPerRequest || c.remainingRetries == 0 || delay > timeout {
			return resp, retryCount == maxRetriesPerRequest, nil
		}
		c.remainingRetries--
		if err := sleep(ctx, delay); err != nil {
			return resp, false, err
		}
	}
}

// sendWrite sends body with key, and retries only after status 429.
func (c *checker) sendWrite(ctx context.Context, key string, body []byte) (response, error) {
	resp, _, err := c.sendWithRetries(ctx, key, body, response.isRateLimited)
	return resp, err
}

// sendDuplicate sends Target.Body with a previously used key. It returns a successful response or an
// error.
func (c *checker) sendDuplicate(ctx context.Context, requestLabel, key string) (response, error) {
	resp, timedOut, err := c.sendWithRetries(ctx, key, c.Body, func(resp response) bool { return resp.isInProgress() || resp.isRateLimited() })
	switch {
	case err != nil, resp.isSuccess():
		return resp, err
	case resp.isInProgress() && timedOut:
		return resp, newViolation("%s returned %v instead of the original result for %v", requestLabel, resp, c.RetryTimeout)
	case resp.isInProgress():
		return resp, fmt.Errorf("%s returned %v until the retry or delay limit was reached", requestLabel, resp)
	case resp.isRejection():
		return resp, newViolation("%s returned %v instead of the original result", requestLabel, resp)
	case resp.hasReplayHeader():
		return resp, newViolation("%s returned a replayed %v instead of the original result", requestLabel, resp)
	}
	return resp, resp.newUnexpectedStatusError(requestLabel)
}

// expectReplay sends a duplicate of the request that returned first, and returns an error unless the
// result is the same.
func (c *checker) expectReplay(ctx context.Context, requestLabel string, first response) error {
	replayed, err := c.sendDuplicate(ctx, requestLabel, first.key)
	if err != nil {
		return err
	}
	return c.expectSameResult(requestLabel, first, replayed)
}

func (resp response) parseRetryAfter() time.Duration {
	if date, err := http.ParseTime(resp.header.Get("Retry-After")); err == nil {
		return time.Until(date)
	}
	return resp.parseSecondsHeader("Retry-After")
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return errInterrupted
	}
}
