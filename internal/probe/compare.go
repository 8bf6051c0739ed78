package probe

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// isIgnoredField reports whether the field name is excluded from comparisons, as metadata or by
// Target.Ignore.
func (c *checker) isIgnoredField(name string) bool {
	return matchesFieldName(metadataNamePattern, name) || slices.ContainsFunc(c.Ignore, func(ignoredName string) bool {
		return strings.HasPrefix(strings.ToLower(name)+".", strings.ToLower(strings.TrimSpace(ignoredName))+".")
	})
}

// diffFields returns the sorted names of the fields whose values differ in left and right.
func (c *checker) diffFields(left, right response) []string {
	union := maps.Clone(left.fields)
	maps.Copy(union, right.fields)
	maps.DeleteFunc(union, func(name, _ string) bool { return left.fields[name] == right.fields[name] || c.isIgnoredField(name) })
	return slices.Sorted(maps.Keys(union))
}

// diffReplayFields is diffFields without the request ID fields, which may differ in a replay unless
// they are identity fields.
func (c *checker) diffReplayFields(first, duplicate response) []string {
	return slices.DeleteFunc(c.diffFields(first, duplicate), func(name string) bool {
		return matchesFieldName(requestIDNamePattern, name) && !c.isIdentityField(name)
	})
}

func (c *checker) isIdentityField(name string) bool {
	_, found := slices.BinarySearch(c.identityFields, name)
	return found
}

// isResult reports whether resp is a success that contains every identity field.
func (c *checker) isResult(resp response) bool {
	return resp.isSuccess() && !slices.ContainsFunc(c.identityFields, func(name string) bool { return resp.fields[name] == "" })
}

func (c *checker) hasSameIdentity(left, right response) bool {
	return !slices.ContainsFunc(c.identityFields, func(name string) bool { return left.fields[name] != right.fields[name] })
}

// expectResult returns an error that names requestLabel unless isResult(resp) is true.
func (c *checker) expectResult(requestLabel string, resp response) error {
	switch {
	case !resp.isSuccess():
		return resp.newUnexpectedStatusError(requestLabel)
	case !c.isResult(resp):
		return fmt.Errorf("%s returned %v without %s", requestLabel, resp, c.formatFieldNames(c.identityFields))
	}
	return nil
}

// expectSameResult returns an error unless duplicate is a replay of first.
func (c *checker) expectSameResult(requestLabel string, first, duplicate response) error {
	if err := c.expectResult(requestLabel, duplicate); err != nil {
		return err
	}
	changedFields := c.diffReplayFields(first, duplicate)
	if !c.hasSameIdentity(first, duplicate) {
		return c.newDuplicateEffectError(requestLabel, slices.DeleteFunc(changedFields, func(name string) bool { return !c.isIdentityField(name) }))
	}
	if len(changedFields) > 0 {
		return c.newFieldMismatchError(requestLabel, changedFields)
	}
	// An ID derived from the key is identical for a duplicate effect, so timestamps are compared too.
	if c.replaysTimestamps && first.timestamps != duplicate.timestamps {
		return fmt.Errorf("%s returned different timestamps, unlike earlier retries: the write may have been applied again", requestLabel)
	}
	return nil
}

func (c *checker) newDuplicateEffectError(requestLabel string, changedFields []string) error {
	return newViolation("%s returned a second result that differs in %s", requestLabel, c.formatFieldNames(changedFields))
}

func (c *checker) newFieldMismatchError(requestLabel string, changedFields []string) error {
	return fmt.Errorf("%s differs in %s: if that does not indicate a duplicate effect, add the field to the ignore list", requestLabel, c.formatFieldNames(changedFields))
}

// expectNewResult returns an error unless resp is a result that differs from those of all earlier
// keys. It appends a new result to c.results.
func (c *checker) expectNewResult(requestLabel string, resp response) error {
	if err := c.expectResult(requestLabel, resp); err != nil {
		return err
	}
	if len(c.identityFields) > 0 && slices.ContainsFunc(c.results, func(earlier response) bool { return c.hasSameIdentity(earlier, resp) }) {
		return fmt.Errorf("%s has the same %s as another key's result", requestLabel, c.formatFieldNames(c.identityFields))
	}
	previous := c.results[len(c.results)-1]
	c.results = append(c.results, resp)
	// A duplicate effect that is not visible in any response still consumes a sequence number.
	if c.sequenceField != "" && !isNextInSequence(previous.fields[c.sequenceField], resp.fields[c.sequenceField]) {
		return fmt.Errorf("%s skipped a sequence number: a duplicate effect, a rollback or another client consumed it",
			c.formatFieldNames([]string{c.sequenceField}))
	}
	return nil
}

// isNextInSequence reports whether next equals previous with its numeric suffix incremented by 1.
func isNextInSequence(previous, next string) bool {
	prefix, number, ok := splitSequenceNumber(previous)
	nextPrefix, nextNumber, nextOK := splitSequenceNumber(next)
	return ok && nextOK && prefix == nextPrefix && nextNumber > number && nextNumber-number == 1
}

func splitSequenceNumber(value string) (prefix string, number uint64, ok bool) {
	value = strings.TrimSuffix(value, `"`)
	prefix = strings.TrimRight(value, "0123456789")
	number, err := strconv.ParseUint(value[len(prefix):], 10, 64)
	return prefix, number, err == nil
}
