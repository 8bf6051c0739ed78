package main

import (
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyIdemChargesEachOnce(t *testing.T) {
	var out strings.Builder
	results, err := compareStrategies(&out, strategies)
	require.NoError(t, err)
	assert.Positive(t, results[0].missing)
	assert.Positive(t, results[1].duplicated)
	assert.Regexp(t, `idem +1000 +0 +0 `, out.String())
}

func TestLostChargesFailTheRun(t *testing.T) {
	_, err := compareStrategies(io.Discard, strategies[:1])
	require.Error(t, err)
}
