package upstream

import (
	"errors"
	"time"
)

// A Kind is the reason for an attempt.
type Kind uint8

const (
	// FirstAttempt passes the circuit breaker.
	FirstAttempt Kind = iota
	// Retry follows a failure, and takes a token from the retry budget.
	Retry
	// FreeRetry takes no token. It polls, fails over to a healthy origin, or follows an unprocessed
	// request, a rejected access token or a default timeout.
	FreeRetry
	// Hedge is for idem.WithHedging. It takes a token from the retry budget, and never waits for one.
	Hedge
	// TimeoutHedge is a hedge after the default timeout. It waits for a budget of its own.
	TimeoutHedge
)

// Request holds the parameters of [Table.Acquire] for one attempt.
type Request struct {
	Route       Route
	ThrottleKey string
	Kind        Kind
	// Priority orders the retries that wait for a token, from 1, which is served first.
	Priority int

	// Delay is the call's own backoff, which is waited out first.
	Delay time.Duration
	// IsServerDelay says that the server asked for Delay, so the retry has a last chance without a
	// token from a fixed budget.
	IsServerDelay bool
	// ThrottledDelay is when a retry proceeds without a token from its route's budget. It includes Delay.
	ThrottledDelay time.Duration
	// MaxWait limits the wait for the backoff, the breaker and the budget. MaxLimiterWait limits
	// the whole wait if the rate limiter is part of it.
	MaxWait, MaxLimiterWait time.Duration
	// MaxProbeInterval and Timeout are as in retry.AcquireRequest.
	MaxProbeInterval, Timeout time.Duration
	// HeldBytes is the size of the request and the response that the call holds while it waits.
	HeldBytes int64

	// IsUnthrottled waits only for Delay. IsFailFast is rejected where it would wait longer.
	IsUnthrottled, IsFailFast bool

	// OnQueue, if set, is called when the call starts to wait beyond Delay, and its result when that ends.
	OnQueue func() (dequeued func())
	// ShouldFailOver, if set, is polled during a wait, and ends it with [ErrFailOver].
	// isBlocked says that the call waits for its route's circuit breaker or for its rate limiter.
	ShouldFailOver func(isBlocked bool) bool
}

// ErrFailOver ends a wait because the call should choose another origin.
var ErrFailOver = errors.New("another origin is healthier")
