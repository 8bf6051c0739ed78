package keys_test

import (
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/google/uuid"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/keys"
)

// Users store derived keys, so these values must never change. They were computed from the documented
// format with Python's uuid.uuid5.
func TestDeriveGolden(t *testing.T) {
	assert.Equal(t, "1e2ae5c1-fdec-529d-aa90-f047495a8421", keys.Derive("charge", "42"))
	assert.Equal(t, "f281bd04-41b1-54df-8526-627b74173924", keys.Derive("order", "42", "pay"))
	assert.Equal(t, "4579d1eb-5b07-5f10-bae9-4556fff33666", keys.Derive("café", "1:a,"))
}

func TestDeriveHasNoCollisions(t *testing.T) {
	random, nameByKey := rand.New(rand.NewPCG(1, 1)), map[string]string{}
	for range 20_000 {
		var text strings.Builder
		for range random.IntN(8) {
			text.WriteByte("1:,a|"[random.IntN(5)])
		}
		key := keys.Derive(strings.Split(text.String(), "|")...)
		if previousName, seen := nameByKey[key]; seen {
			require.Equal(t, previousName, text.String())
		}
		nameByKey[key] = text.String()
	}
}

func TestRandom(t *testing.T) {
	assert.Regexp(t, `^[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$`, keys.Random())
	assert.NotEqual(t, keys.Random(), keys.Random()) //nolint:testifylint // each call returns a different value
}

func TestRandomIgnoresGlobalUUIDSource(t *testing.T) {
	t.Cleanup(func() { uuid.SetRand(nil) })

	uuid.SetRand(rand.NewChaCha8([32]byte{}))
	firstKey := keys.Random()
	uuid.SetRand(rand.NewChaCha8([32]byte{}))

	assert.NotEqual(t, firstKey, keys.Random())
}
