package probe

import (
	"context"
	"errors"
	"fmt"
)

const otherBodyRequestCount = 3

func (c *checker) checkOtherBody(ctx context.Context) (string, error) {
	if c.OtherBody == nil {
		return "", errors.New("skipped because no other body was specified")
	}
	const requestLabel = "the other body with a reused key"
	first := c.results[0]
	reusedKeyResponse, err := c.sendWrite(ctx, first.key, c.OtherBody)
	switch {
	case err != nil:
		return "", err
	case c.isResult(reusedKeyResponse) && c.hasSameIdentity(first, reusedKeyResponse):
		return "", withDiagnosis(newViolation("%s returned %v with the first result: the API does not compare bodies", requestLabel, reusedKeyResponse), IgnoresBodies)
	case c.isResult(reusedKeyResponse):
		return "", newViolation("%s returned %v with a second result", requestLabel, reusedKeyResponse)
	case !reusedKeyResponse.isRejection():
		return "", c.expectResult(requestLabel, reusedKeyResponse)
	}

	// The control request verifies that key reuse, not an invalid body, caused the rejection.
	const controlLabel = "the other body with a new key"
	newKeyResponse, err := c.sendWrite(ctx, c.newKey(), c.OtherBody)
	if err != nil {
		return "", err
	}
	if newKeyResponse.isRejection() {
		return "", fmt.Errorf("%s returned %v, so its rejection is inconclusive: specify a body that the API accepts", controlLabel, newKeyResponse)
	}
	if err := c.expectNewResult(controlLabel, newKeyResponse); err != nil {
		return "", err
	}
	if err := c.expectReplay(ctx, "a retry after the rejection", first); err != nil {
		return "", err
	}
	return fmt.Sprintf("rejected with %v, and accepted with a new key", reusedKeyResponse), nil
}
