package keys

import (
	"fmt"
	"time"
)

// An ExpiredError stops a write whose idempotency key the server may no longer have.
type ExpiredError struct {
	// FirstSent is when the write was first sent.
	FirstSent time.Time
	// Retention is how long the contract says that the server stores a key.
	Retention time.Duration
}

func (e *ExpiredError) Error() string {
	return fmt.Sprintf("the key may have expired, or may expire before it is sent again: it was first sent at %s, and the server keeps keys for only %v",
		e.FirstSent.UTC().Format(time.RFC3339), e.Retention)
}
