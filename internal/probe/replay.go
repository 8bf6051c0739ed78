package probe

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
)

const retryKeyCount = 3

// retryKeyOrder holds the key index of each request. Keys are interleaved so that neither a coarse
// clock nor a round-robin server ID can be detected as an identity field.
var retryKeyOrder = [...]int{0, 1, 1, 2, 0, 2}

// checkRetry verifies that a retry returns the original result. It also sets the identity fields,
// sequence field and processing time that the other checks use.
func (c *checker) checkRetry(ctx context.Context) (string, error) {
	var retryPairs [][2]response
	for _, i := range retryKeyOrder {
		if i == len(c.results) {
			if err := c.addFirstResult(ctx); err != nil {
				return "", err
			}
			continue
		}
		replayed, err := c.sendDuplicate(ctx, "a retry", c.results[i].key)
		if err != nil {
			return "", err
		}
		retryPairs = append(retryPairs, [2]response{c.results[i], replayed})
	}

	unstableFields := make(map[string]bool)
	c.replaysTimestamps = areDistinct(c.results[0].timestamps, c.results[1].timestamps, c.results[2].timestamps)
	for _, pair := range retryPairs {
		c.replaysTimestamps = c.replaysTimestamps && pair[0].timestamps == pair[1].timestamps
		for _, name := range c.diffFields(pair[0], pair[1]) {
			unstableFields[name] = true
		}
	}
	regeneratedFields := c.detectIdentityFields(unstableFields)
	maps.DeleteFunc(unstableFields, func(name string, _ bool) bool { return matchesFieldName(requestIDNamePattern, name) })

	switch {
	case len(c.identityFields) == 0 && len(regeneratedFields) > 0:
		return "", withDiagnosis(c.newDuplicateEffectError("a retry", regeneratedFields), IgnoresKeys)
	case len(unstableFields) > 0:
		return "", c.newFieldMismatchError("a retry", slices.Sorted(maps.Keys(unstableFields)))
	case len(c.identityFields) > 0:
		return fmt.Sprintf("results are identified by %s", c.formatFieldNames(c.identityFields)), nil
	case c.Effects != nil:
		return "all responses were equivalent", nil
	}
	return "", errors.New("no response field identifies a result: the API returns no ID, or deduplicates by body instead of by key")
}

func (c *checker) addFirstResult(ctx context.Context) error {
	resp, err := c.sendWrite(ctx, c.newKey(), c.Body)
	switch {
	case err != nil:
		return err
	case resp.hasReplayHeader():
		return newViolation("a new key returned a response that is marked as a replay: the API deduplicates by something other than %s", c.KeyHeader)
	case resp.isSuccess():
	case len(c.results) == 0:
		return resp.newUnexpectedStatusError("the first request")
	case resp.isRejection():
		return fmt.Errorf("the same body with a new key returned %v: choose a write that the API accepts more than once", resp)
	default:
		return resp.newUnexpectedStatusError("a new key")
	}

	if len(c.results) == 0 {
		c.processingTime, c.retention = resp.processingTime, resp.parseSecondsHeader("Idempotency-Retention")
	}
	c.processingTime = min(c.processingTime, resp.processingTime)
	c.results = append(c.results, resp)
	return nil
}

// detectIdentityFields examines the fields that are unique to each key. It appends those not in
// unstableFields to c.identityFields, and returns the others, except request IDs.
func (c *checker) detectIdentityFields(unstableFields map[string]bool) (regeneratedFields []string) {
	for _, name := range c.diffFields(c.results[0], c.results[1]) {
		first, second, third := c.results[0].fields[name], c.results[1].fields[name], c.results[2].fields[name]
		switch {
		case !areDistinct(first, second, third):
		case !unstableFields[name]:
			c.identityFields = append(c.identityFields, name)
			if c.Effects == nil && !matchesFieldName(requestIDNamePattern, name) && isNextInSequence(first, second) && isNextInSequence(second, third) {
				c.sequenceField = name
			}
		case !matchesFieldName(requestIDNamePattern, name):
			regeneratedFields = append(regeneratedFields, name)
		}
	}
	return regeneratedFields
}

// areDistinct reports whether x, y and z are non-empty and pairwise different.
func areDistinct(x, y, z string) bool {
	return x != "" && y != "" && z != "" && x != y && y != z && z != x
}
