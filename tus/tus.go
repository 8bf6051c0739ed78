// Package tus uploads a file to a tus 1.0 server through an idem client, and resumes after failures.
//
// After a failed PATCH it requests the server's offset and continues from there. To report progress,
// pass a context with [idem.WithUploadProgress]. Each PATCH holds the whole remainder of the source,
// so the position in a source of size bytes is size - total + sent.
package tus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/idemhttp/idem/retry"
)

var (
	// ErrSourceChanged means that the source differs from the one for which the upload was created.
	// Start a new upload, with a zero State.
	ErrSourceChanged = errors.New("tus: source has changed since the upload was created")
	// ErrUploadGone means that the server responded to the upload's URL with 404 or 410. Start a new
	// upload, with a zero State.
	ErrUploadGone = errors.New("tus: upload no longer exists on the server")
)

const (
	defaultStallTimeout = 30 * time.Second
	maxAttempts         = 10 // consecutive PATCH requests that do not advance the offset
	initialBackoff      = 40 * time.Millisecond
	maxRetryAfter       = 5 * time.Minute
)

// State identifies an upload, so that another process can resume it. It can be stored as JSON.
type State struct {
	// URL is the upload's URL. On many servers it is sufficient to read or write the upload.
	URL string `json:"url"`
	// SHA256 is the hexadecimal digest of the source.
	SHA256 string `json:"sha256"`
}

// Config holds the parameters of one upload. Only Endpoint is required.
type Config struct {
	// Endpoint is the URL at which the server creates uploads.
	Endpoint string
	// Header is added to each request to the origin of Endpoint, and is sent to no other origin.
	Header http.Header
	// Metadata is sent as Upload-Metadata. A key must be printable ASCII without spaces or commas.
	Metadata map[string]string
	// SaveState is called once a new upload is created, before any content is sent. An error from it
	// ends the upload.
	SaveState func(State) error
	// State resumes the upload that SaveState reported. The zero State creates a new upload.
	State State
	// StallTimeout cancels and retries a request that has made no progress for this long. It replaces
	// the client's [idem.WithAttemptTimeout]. Zero means 30 seconds.
	StallTimeout time.Duration
}

// Upload sends the size bytes of source, and returns the upload's URL once the server has stored them
// all. It also returns that URL with any error that follows the creation. client must be idem's, and
// ctx must not have [idem.WithOperation] or [idem.WithKey], since an upload is several writes.
//
// Upload fails after 10 consecutive PATCH requests that do not advance the offset. The creation and
// each offset request are retried under the client's own policy.
//
// With SaveState or State, Upload first reads the whole source to compute its SHA-256. If source has a
// Stat method, as a file does, a change of its size or modification time ends the upload. Any other
// source must not change during the call.
func Upload(ctx context.Context, client *http.Client, source io.ReaderAt, size int64, config Config) (string, error) {
	server, err := newProtocolClient(client, config)
	if err != nil {
		return "", err
	}
	content, err := newCheckedSource(source, size)
	if err != nil {
		return "", err
	}
	isResumed := config.State != State{}
	var digest string
	if isResumed || config.SaveState != nil {
		if digest, err = content.computeDigest(ctx); err != nil {
			return config.State.URL, err
		}
	}

	if isResumed {
		if config.State.URL == "" || config.State.SHA256 == "" {
			return "", errors.New("tus: State requires both URL and SHA256")
		}
		if digest != config.State.SHA256 {
			return config.State.URL, ErrSourceChanged
		}
		offset, err := server.fetchOffset(ctx, config.State.URL, size)
		if err != nil {
			return config.State.URL, err
		}
		return config.State.URL, sendRemainder(ctx, server, config.State.URL, content, offset)
	}

	uploadURL, err := server.createUpload(ctx, size, config.Metadata)
	if err != nil {
		return "", err
	}
	if config.SaveState != nil {
		if err := config.SaveState(State{URL: uploadURL, SHA256: digest}); err != nil {
			return uploadURL, fmt.Errorf("tus: SaveState: %w", err)
		}
	}
	return uploadURL, sendRemainder(ctx, server, uploadURL, content, 0)
}

// sendRemainder appends content from offset until the server has all of it.
func sendRemainder(ctx context.Context, server *protocolClient, uploadURL string, content *checkedSource, offset int64) error {
	// Progress is measured against maxOffset, so a server that keeps losing data cannot cause an endless loop.
	maxOffset, failureCount := offset, 0
	for offset < content.size {
		newOffset, appendErr := server.appendContent(ctx, uploadURL, content, offset)
		if appendErr != nil {
			if err := content.getError(); err != nil {
				return err
			}
			if ctx.Err() != nil || !isRetryable(appendErr) {
				return appendErr
			}
			if err := waitBeforeRetry(ctx, failureCount, appendErr); err != nil {
				return err
			}
			var err error
			if newOffset, err = server.fetchOffset(ctx, uploadURL, content.size); err != nil {
				return err
			}
			if newOffset == content.size && isCompletionFailure(appendErr) {
				return appendErr
			}
		}
		offset = newOffset
		if offset > maxOffset {
			maxOffset, failureCount = offset, 0
		} else if failureCount++; failureCount == maxAttempts {
			cause := cmp.Or(appendErr, errors.New("server accepted the PATCH without storing it"))
			return fmt.Errorf("tus: no progress beyond offset %d in %d attempts: %w", maxOffset, maxAttempts, cause)
		}
	}
	return nil
}

// waitBeforeRetry waits for an exponential backoff with jitter, or for the Retry-After delay of cause
// if that is longer.
func waitBeforeRetry(ctx context.Context, failureCount int, cause error) error {
	delay := retry.Random(nil).Jitter(initialBackoff << failureCount)
	if status, ok := errors.AsType[*StatusError](cause); ok {
		if status.retryAfter > maxRetryAfter {
			return fmt.Errorf("tus: Retry-After delay %s exceeds %s: %w", status.retryAfter, maxRetryAfter, cause)
		}
		delay = max(delay, status.retryAfter)
	}
	if retry.Sleep(ctx, delay) != nil {
		return fmt.Errorf("%w; last attempt: %w", context.Cause(ctx), cause)
	}
	return nil
}
