package soak

import (
	"context"
	"encoding/json"
	"fmt"
	"hash/crc64"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"time"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/lab/internal/ledgerproc"
)

const token = "soak"

type policy int

const (
	defaultPolicy policy = iota
	oneAttempt
	twoAttempts
	shortTimeout
	shortDeadline
	policyCount
)

func (p policy) String() string {
	return [...]string{"defaults", "one attempt", "two attempts", "short timeout", "short deadline"}[p]
}

// selectPolicy assigns one operation in twenty to each non-default policy.
func selectPolicy(amount int) policy {
	if p := policy(amount % 20); p < policyCount {
		return p
	}
	return defaultPolicy
}

func (p policy) apply(ctx context.Context) (context.Context, context.CancelFunc) {
	switch p {
	case oneAttempt:
		ctx = idem.NewContext(ctx, idem.WithMaxAttempts(1))
	case twoAttempts:
		ctx = idem.NewContext(ctx, idem.WithMaxAttempts(2), idem.WithBackoff(time.Millisecond, time.Millisecond))
	case shortTimeout:
		ctx = idem.NewContext(ctx, idem.WithMaxAttempts(3), idem.WithAttemptTimeout(10*time.Millisecond))
	case shortDeadline:
		// The timeout ranges from 1 µs to 65 ms, to cancel calls before, during and after the send.
		return context.WithTimeout(ctx, time.Microsecond<<rand.N(17))
	default:
	}
	return context.WithCancel(ctx)
}

// A result is the client's report of one operation. It contains no pointers, so storing results
// retains no additional heap memory.
type result struct {
	outcome           idem.Outcome
	attempts          int
	replayed, resumed bool
	receipt           uint64 // digest of the charge that was read, or 0
}

var crcTable = crc64.MakeTable(crc64.ECMA)

func computeDigest(c ledgerproc.Charge) uint64 {
	return crc64.Checksum(fmt.Append(nil, c), crcTable)
}

// createCharge executes the operation that amount identifies.
func createCharge(ctx context.Context, client *http.Client, url string, amount int) (r result, err error) {
	ctx, cancel := selectPolicy(amount).apply(ctx)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url, strings.NewReader(fmt.Sprintf(`{"amount": %d}`, amount)))
	if err != nil {
		return r, err
	}
	req.Header.Set("Authorization", "Bearer "+token)

	resp, callErr := client.Do(req)
	attemptsBeforeBody := idem.Inspect(resp, callErr).Attempts
	if callErr == nil {
		body, readErr := io.ReadAll(resp.Body)
		resp.Body.Close()
		if readErr == nil && resp.StatusCode == http.StatusCreated {
			var receipt ledgerproc.Charge
			if err := json.Unmarshal(body, &receipt); err != nil {
				return r, fmt.Errorf("a corrupt response body was read without error: %q: %w", body, err)
			}
			r.receipt = computeDigest(receipt)
		}
	}
	report := idem.Inspect(resp, callErr)
	r.outcome, r.attempts, r.replayed = report.Outcome, report.Attempts, report.Replayed
	r.resumed = r.receipt != 0 && report.Attempts > attemptsBeforeBody
	return r, nil
}
