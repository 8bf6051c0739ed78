package sdk_test

import (
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/examples/sdk"
	"github.com/idemhttp/idem/idemtest"
)

const origin = "https://ledger.example.com"

// A fakeLedger simulates examples/ledger. It issues token-1, token-2 and so on.
type fakeLedger struct {
	*idemtest.API
	lastIssued, lastRevoked atomic.Int64 // tokens numbered up to lastRevoked are rejected

	mu      sync.Mutex
	charges []sdk.Charge
}

func (l *fakeLedger) issueToken(context.Context) (string, time.Time, error) {
	return fmt.Sprint("token-", l.lastIssued.Add(1)), time.Time{}, nil
}

func (l *fakeLedger) authenticate(w http.ResponseWriter, r *http.Request) {
	var n int64
	if _, err := fmt.Sscanf(r.Header.Get("Authorization"), "Bearer token-%d", &n); err != nil || n <= l.lastRevoked.Load() {
		w.WriteHeader(http.StatusUnauthorized)
		return
	}
	l.ServeHTTP(w, r)
}

func (l *fakeLedger) handleCharges(w http.ResponseWriter, r *http.Request) {
	l.mu.Lock()
	defer l.mu.Unlock()
	c := sdk.Charge{ID: fmt.Sprint("ch_", len(l.charges)+1)}
	switch {
	case r.Method == http.MethodGet:
		_ = json.MarshalWrite(w, l.charges)
	case json.UnmarshalRead(r.Body, &c) != nil || c.Amount <= 0:
		http.Error(w, `{"detail": "Send a positive amount."}`, http.StatusBadRequest)
	default:
		l.charges = append(l.charges, c)
		_ = json.MarshalWrite(w, c)
	}
}

// runWithFakeClock runs test in a synctest bubble, with faults injected into the first requests.
func runWithFakeClock(t *testing.T, faults []idemtest.Fault, test func(*testing.T, *sdk.Client, *fakeLedger)) {
	synctest.Test(t, func(t *testing.T) {
		l := &fakeLedger{}
		l.API = idemtest.NewAPI(http.HandlerFunc(l.handleCharges))
		base := idemtest.InMemory(t, idemtest.Script(faults...).Handler(http.HandlerFunc(l.authenticate)))
		client, err := sdk.New(origin+"/", l.issueToken, idem.WithBase(base))
		require.NoError(t, err)
		test(t, client, l)
	})
}

func requireSDKError(t *testing.T, err error) *sdk.Error {
	t.Helper()
	var e *sdk.Error
	require.ErrorAs(t, err, &e)
	return e
}

func TestChargeIsAppliedOnceDespiteFaults(t *testing.T) {
	faults := []idemtest.Fault{idemtest.Status(http.StatusServiceUnavailable), idemtest.LoseReply(), idemtest.CutBody(5)}
	runWithFakeClock(t, faults, func(t *testing.T, client *sdk.Client, _ *fakeLedger) {
		charge, err := client.CreateCharge(t.Context(), sdk.ChargeParams{Amount: 42})
		require.NoError(t, err)
		charges, err := client.ListCharges(t.Context())
		require.NoError(t, err)

		assert.Equal(t, sdk.Charge{ID: "ch_1", Amount: 42}, charge)
		assert.Equal(t, []sdk.Charge{charge}, charges)
	})
}

func TestUnknownOutcomeIsResolvedByRetryWithErrorKey(t *testing.T) {
	runWithFakeClock(t, []idemtest.Fault{idemtest.Stall(time.Hour)}, func(t *testing.T, client *sdk.Client, l *fakeLedger) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := client.CreateCharge(ctx, sdk.ChargeParams{Amount: 42})
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.Equal(t, idem.Unknown, requireSDKError(t, err).Outcome)

		charge, err := client.CreateCharge(t.Context(), sdk.ChargeParams{Amount: 42, Key: requireSDKError(t, err).Key})

		require.NoError(t, err)
		assert.Equal(t, "ch_1", charge.ID)
		assert.Equal(t, 1, l.Effects())
	})
}

func TestRejectionIsNotApplied(t *testing.T) {
	for params, expected := range map[sdk.ChargeParams]idem.Outcome{
		{}:                               idem.NotApplied,
		{Key: "order-1", FirstRun: true}: idem.NotApplied,
	} {
		runWithFakeClock(t, nil, func(t *testing.T, client *sdk.Client, _ *fakeLedger) {
			_, err := client.CreateCharge(t.Context(), params)

			assert.Equal(t, &sdk.Problem{Status: http.StatusBadRequest, Detail: "Send a positive amount."}, requireSDKError(t, err).Err)
			assert.Equal(t, expected, requireSDKError(t, err).Outcome, "%+v", params)
			assert.ErrorContains(t, err, "outcome "+expected.String())
		})
	}
}

func TestUnrecognizedKeyFailsBeforeSending(t *testing.T) {
	runWithFakeClock(t, nil, func(t *testing.T, client *sdk.Client, l *fakeLedger) {
		_, err := client.CreateCharge(t.Context(), sdk.ChargeParams{Amount: 42, Key: "order-1"})

		assert.Equal(t, idem.Unknown, requireSDKError(t, err).Outcome)
		assert.Zero(t, l.Effects())
	})
}

func TestUndecodableResponseIsApplied(t *testing.T) {
	runWithFakeClock(t, []idemtest.Fault{idemtest.StatusAfterEffect(http.StatusCreated)}, func(t *testing.T, client *sdk.Client, _ *fakeLedger) {
		_, err := client.CreateCharge(t.Context(), sdk.ChargeParams{Amount: 42})

		assert.Equal(t, idem.Applied, requireSDKError(t, err).Outcome)
	})
}

func TestListErrorOmitsOutcome(t *testing.T) {
	runWithFakeClock(t, []idemtest.Fault{idemtest.Status(http.StatusForbidden)}, func(t *testing.T, client *sdk.Client, _ *fakeLedger) {
		_, err := client.ListCharges(t.Context())

		assert.EqualError(t, err, `ledger: status 403: "Forbidden"`)
	})
}

func TestRevokedTokenIsRefreshedOnce(t *testing.T) {
	runWithFakeClock(t, nil, func(t *testing.T, client *sdk.Client, l *fakeLedger) {
		l.lastRevoked.Store(1)
		var wg sync.WaitGroup
		for range 100 {
			wg.Go(func() {
				_, err := client.CreateCharge(t.Context(), sdk.ChargeParams{Amount: 42})
				assert.NoError(t, err)
			})
		}
		wg.Wait()

		assert.Equal(t, 100, l.Effects())
		assert.EqualValues(t, 2, l.lastIssued.Load())
	})
}

func TestIndeterminateChargeIsNotRetriedWithNewToken(t *testing.T) {
	// A 401 for a new token is retried three times, in case the token is not yet valid.
	faults := append([]idemtest.Fault{idemtest.LoseReply()}, slices.Repeat([]idemtest.Fault{idemtest.Status(http.StatusUnauthorized)}, 4)...)
	runWithFakeClock(t, faults, func(t *testing.T, client *sdk.Client, _ *fakeLedger) {
		_, err := client.CreateCharge(t.Context(), sdk.ChargeParams{Amount: 42})

		assert.Equal(t, idem.Unknown, requireSDKError(t, err).Outcome)
		assert.Equal(t, idem.ReasonUnsafe, requireSDKError(t, err).Reason)
	})
}

func TestInvalidKeyFailsBeforeSending(t *testing.T) {
	runWithFakeClock(t, nil, func(t *testing.T, client *sdk.Client, _ *fakeLedger) {
		for _, key := range []string{" ", "a\r\nX-Admin: 1", strings.Repeat("k", 256)} {
			_, err := client.CreateCharge(t.Context(), sdk.ChargeParams{Amount: 42, Key: key})

			assert.Equal(t, idem.ReasonInvalid, requireSDKError(t, err).Reason)
			assert.Zero(t, requireSDKError(t, err).Attempts)
		}
	})
}

func TestConfigurationErrorsNameTheCause(t *testing.T) {
	errNoToken := errors.New("the vault is sealed")
	tokens := func(context.Context) (string, time.Time, error) { return "", time.Time{}, errNoToken }

	_, err := sdk.New(origin, nil)
	require.ErrorContains(t, err, "TokenSource")
	_, err = sdk.New("ledger.example.com", tokens)
	require.ErrorContains(t, err, "ledger.example.com")

	client, err := sdk.New(origin, tokens, idem.WithBase(idemtest.InMemory(t, http.NotFoundHandler())))
	require.NoError(t, err)
	_, err = client.CreateCharge(t.Context(), sdk.ChargeParams{Amount: 42})
	require.ErrorIs(t, err, errNoToken)
	assert.Equal(t, idem.NotApplied, requireSDKError(t, err).Outcome)
}
