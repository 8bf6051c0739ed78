package probe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"
)

const (
	concurrentRounds   = 3
	duplicatesPerRound = 5

	// releaseDelay gives the server time to start reading every duplicate before the last bytes are
	// sent.
	releaseDelay = 20 * time.Millisecond

	// barrierTimeout limits the wait for all duplicates to start. It prevents a deadlock with a server
	// that accepts one connection at a time.
	barrierTimeout = 2 * time.Second
)

func (c *checker) checkConcurrent(ctx context.Context) (string, error) {
	for range concurrentRounds {
		if err := c.runConcurrentRound(ctx); err != nil {
			return "", err
		}
	}
	return fmt.Sprintf("%d rounds of %d concurrent requests returned one result each", concurrentRounds, duplicatesPerRound), nil
}

func (c *checker) runConcurrentRound(ctx context.Context) error {
	const requestLabel = "a concurrent duplicate"
	key := c.newKey()
	responses, inconclusiveErr := c.sendConcurrently(ctx, key)

	var results []response
	admittedCount := 0
	for _, resp := range responses {
		switch {
		case c.isResult(resp):
			results = append(results, resp)
			admittedCount++
		case resp.isInProgress():
			admittedCount++
		case !resp.isRateLimited():
			inconclusiveErr = cmp.Or(inconclusiveErr, c.expectResult(requestLabel, resp))
		}
	}
	// Two distinct results are a violation, regardless of errors in the other duplicates.
	if i := slices.IndexFunc(results, func(resp response) bool { return !c.hasSameIdentity(results[0], resp) }); i >= 0 {
		return c.expectSameResult(requestLabel, results[0], results[i])
	}
	if inconclusiveErr != nil {
		return inconclusiveErr
	}
	if admittedCount < 2 {
		return errors.New("a rate limit prevented the duplicates from running concurrently")
	}

	const followUpLabel = "a retry after the concurrent duplicates"
	finalResponse, err := c.sendDuplicate(ctx, followUpLabel, key)
	if err != nil {
		return err
	}
	for _, result := range results {
		if err := c.expectSameResult(followUpLabel, result, finalResponse); err != nil {
			return err
		}
	}
	return c.expectNewResult(followUpLabel, finalResponse)
}

// sendConcurrently sends each duplicate except for its last byte, then sends all last bytes
// simultaneously. It returns the responses received, and the first error of any duplicate.
func (c *checker) sendConcurrently(ctx context.Context, key string) ([]response, error) {
	var (
		responses = make([]response, duplicatesPerRound)
		errs      = make([]error, duplicatesPerRound)
		release   = make(chan struct{})
		wg        sync.WaitGroup
	)
	barrierCtx, cancel := context.WithTimeout(ctx, barrierTimeout)
	defer cancel()
	started := make(chan struct{}, duplicatesPerRound)
	for i := range duplicatesPerRound {
		wg.Go(func() {
			pending, err := c.sender.startRequest(ctx, key, c.Body)
			started <- struct{}{}
			if err != nil {
				errs[i] = err
				return
			}
			select {
			case <-release:
				pending.sendLastByte()
			case <-ctx.Done():
			}
			responses[i], errs[i] = pending.receiveResponse(ctx)
		})
	}
	for range duplicatesPerRound {
		select {
		case <-started:
		case <-barrierCtx.Done():
		}
	}
	if sleep(ctx, releaseDelay) == nil {
		close(release)
	}
	wg.Wait()
	return slices.DeleteFunc(responses, func(resp response) bool { return resp.status == 0 }), cmp.Or(errs...)
}
