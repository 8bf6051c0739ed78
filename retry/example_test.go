package retry_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/idemhttp/idem/retry"
)

// A backoff and a budget retry any function. All calls to one dependency share the budget.
func Example() {
	policy := retry.Policy{InitialDelay: time.Millisecond, MaxDelay: 10 * time.Millisecond}
	budget := retry.NewBudget(retry.BudgetConfig{InitialTokens: 2, MaxTokens: 10})

	run := func(ctx context.Context, operation func() error) error {
		backoff := policy.NewBackoff()
		for attemptCount := 1; ; attemptCount++ {
			err := operation()
			if err == nil {
				budget.Deposit(0.1)
				return nil
			}
			delay, ok := backoff.Next()
			if !ok || !budget.Acquire(ctx, attemptCount, 0) || retry.Sleep(ctx, delay) != nil {
				return fmt.Errorf("attempt %d: %w", attemptCount, err)
			}
		}
	}

	fail := func() error { return errors.New("database is locked") }
	fmt.Println(run(context.Background(), fail))
	fmt.Println(run(context.Background(), fail))
	// Output:
	// attempt 3: database is locked
	// attempt 1: database is locked
}

func ExampleCircuitBreaker() {
	breaker := retry.NewCircuitBreaker(retry.BreakerConfig{
		FailureThreshold: 2, MinProbeInterval: time.Minute, MaxProbeInterval: time.Hour, IdleTimeout: time.Hour,
	})
	for range 3 {
		if breaker.Acquire(context.Background(), retry.AcquireRequest{}) == retry.Rejected {
			fmt.Println("rejected")
			continue
		}
		fmt.Println("failed")
		breaker.RecordFailure(retry.Failure{})
	}
	// Output:
	// failed
	// failed
	// rejected
}
