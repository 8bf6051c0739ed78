package probe

import (
	"context"
	"fmt"
	"time"
)

const disconnectRequestCount = 3

func (c *checker) checkDisconnect(ctx context.Context) (string, error) {
	const requestLabel = "the retry after the disconnect"
	key := c.newKey()
	originalResponse, err := c.sendAndHalfClose(ctx, key)
	if err != nil {
		return "", err
	}
	result, err := c.sendDuplicate(ctx, requestLabel, key)
	if err != nil {
		return "", err
	}
	hasOriginalResult := len(c.identityFields) > 0 && c.isResult(originalResponse)
	if hasOriginalResult {
		if err := c.expectSameResult(requestLabel, originalResponse, result); err != nil {
			return "", err
		}
	}
	if err := c.expectNewResult(requestLabel, result); err != nil {
		return "", err
	}
	if err := c.expectReplay(ctx, "a second retry after the disconnect", result); err != nil {
		return "", err
	}

	// A successful retry may itself be a duplicate effect, so a pass requires further evidence.
	switch {
	case hasOriginalResult:
		return "the retry returned the result of the disconnected request", nil
	case result.hasReplayHeader():
		return "the retry returned a result that is marked as a replay", nil
	case c.sequenceField != "":
		return fmt.Sprintf("the retry returned a result, and %s skipped no sequence number", c.formatFieldNames([]string{c.sequenceField})), nil
	case c.Effects != nil:
		return "the retry returned a result", nil
	}
	return "", fmt.Errorf("the retry returned a result, but the outcome of the disconnected request is unknown: verify that the API recorded exactly one write with the key %s", key)
}

// sendAndHalfClose sends a request and half-closes the connection after half of the estimated
// processing time. Servers treat that as a client disconnect, but many still respond. It returns that
// response, or the zero response if there is none.
func (c *checker) sendAndHalfClose(ctx context.Context, key string) (response, error) {
	pending, err := c.sender.startRequest(ctx, key, c.Body)
	if err != nil {
		return response{}, err
	}
	pending.sendLastByte()
	if err := sleep(ctx, c.processingTime/2); err != nil {
		pending.conn.Close()
		return response{}, err
	}
	_ = pending.conn.CloseWrite() // fails only if the connection is already closed
	pending.timeout = min(pending.timeout, 5*time.Second+2*c.processingTime)
	originalResponse, _ := pending.receiveResponse(ctx) // the server need not respond after a disconnect
	return originalResponse, nil
}
