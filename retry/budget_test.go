package retry_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/idemhttp/idem/retry"
)

// countImmediate returns how many calls of acquire succeed in a row, up to 100.
func countImmediate(acquire func(context.Context, int, time.Duration) bool) (count int) {
	for count < 100 && acquire(context.Background(), 0, 0) {
		count++
	}
	return count
}

func measure(f func()) time.Duration {
	start := time.Now()
	f()
	return time.Since(start)
}

func TestBudgetHoldsBetweenZeroAndMaxTokens(t *testing.T) {
	budget := retry.NewBudget(retry.BudgetConfig{InitialTokens: 2.5, MaxTokens: 4})
	assert.Equal(t, 2, countImmediate(budget.Acquire))
	budget.Deposit(0.5)
	assert.Equal(t, 1, countImmediate(budget.Acquire))
	budget.Deposit(-10)
	budget.Deposit(10)
	assert.Equal(t, 4, countImmediate(budget.Acquire))
}

func TestBudgetServesByPriorityAndThenByArrival(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		budget, served := retry.NewBudget(retry.BudgetConfig{MaxTokens: 1}), make(chan int)
		for index, priority := range []int{9, 1, 2, 1} {
			go func() {
				assert.True(t, budget.Acquire(t.Context(), priority, time.Hour))
				served <- index
			}()
			synctest.Wait()
		}
		for _, expected := range []int{1, 3, 2, 0} {
			assert.True(t, budget.HasWaiters())
			budget.Deposit(1)
			assert.Equal(t, expected, <-served)
		}
		assert.False(t, budget.HasWaiters())
	})
}

func TestBudgetWaitEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		budget := retry.NewBudget(retry.BudgetConfig{MaxTokens: 1})
		assert.Equal(t, time.Minute, measure(func() { assert.False(t, budget.Acquire(t.Context(), 0, time.Minute)) }))
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		assert.Equal(t, time.Second, measure(func() { assert.False(t, budget.Acquire(ctx, 0, time.Minute)) }))
		budget.Deposit(1)
		assert.Equal(t, 1, countImmediate(budget.Acquire), "no token goes to a waiter that has left")
	})
}

func TestBudgetRefills(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		budget := retry.NewBudget(retry.BudgetConfig{MaxTokens: 3, RefillInterval: time.Second})
		for range 2 {
			assert.InDelta(t, 1, measure(func() { assert.True(t, budget.Acquire(t.Context(), 0, time.Hour)) }).Seconds(), 1e-6)
		}
		time.Sleep(time.Minute)
		assert.Equal(t, 3, countImmediate(budget.Acquire))
	})
}
