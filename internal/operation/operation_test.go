package operation

import (
	"math/rand/v2"
	"net/http"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/classify"
	"github.com/idemhttp/idem/keys"
)

// Whatever hooks do, a write that may have been applied is repeated only where its key is stored.
func TestIndeterminateWriteStaysAtItsKeyStore(t *testing.T) {
	settings := &Settings{Journal: new(Journal), Contract: keys.Join(
		keys.Custom(keys.API{Hosts: []string{"a.test", "b.test"}}),
		keys.Custom(keys.API{Hosts: []string{"tokens.test"}, PerCredential: true}),
	)}
	hosts := []string{"a.test", "b.test", "tokens.test", "outside.test"}
	random := rand.New(rand.NewPCG(1, 1))
	var repeatCount int
	for range 5000 {
		original, _ := http.NewRequest(http.MethodPost, "https://"+hosts[random.IntN(4)], nil)
		var op Operation
		op.Init(original, nil, settings)
		var boundLookup string // how a server would look up the first indeterminate attempt
		for range 6 {
			req := original.Clone(t.Context())
			keyHeader := op.SetKeyForHooks(req)
			req.URL.Host = hosts[random.IntN(4)]
			req.Header.Set("Authorization", strconv.Itoa(random.IntN(2)))
			require.NoError(t, op.CheckKeyAfterHooks(req, keyHeader))
			params, err := op.Admit(req, false)
			if err != nil {
				require.NotEmpty(t, boundLookup, "rejected without a cause: %v", err)
				continue
			}

			lookup := req.URL.Host + " " + req.Header.Get(keys.DefaultHeader)
			if req.URL.Host == "tokens.test" {
				lookup += req.Header.Get("Authorization")
			}
			if boundLookup != "" {
				repeatCount++
				require.Equal(t, boundLookup, lookup)
				require.NotEmpty(t, params.Key)
			}
			effect := []classify.Effect{classify.NoEffect, classify.MaybeApplied}[random.IntN(2)]
			op.RecordSend(&params, time.Now())
			op.RecordResult(effect, false)
			if effect == classify.MaybeApplied {
				boundLookup = lookup
			}
			require.Equal(t, boundLookup == "", op.State().Outcome == classify.NotApplied)
		}
	}
	require.Greater(t, repeatCount, 1000)
}
