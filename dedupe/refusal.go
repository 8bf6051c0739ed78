package dedupe

import "context"

// A rejectionPolicy determines whether a 4xx response is stored, and whether the
// handler's writes commit with it.
type rejectionPolicy int

const (
	discardRejection rejectionPolicy = iota
	storeRejection
	commitRejection
)

// StoreRefusal stores the handler's 4xx response under the key: retries get a replay of
// it and do not run the handler. The handler's writes are still rolled back. It has no
// effect on other statuses, or without a key. ctx is the request's context.
func StoreRefusal(ctx context.Context) { TxFrom(ctx).setRejectionPolicy(storeRejection) }

// CommitRefusal is like [StoreRefusal], but the handler's writes commit with
// the 4xx, as to record a declined payment. They also commit if the request has no key.
// If one of its statements failed, nothing commits and the client gets 500.
func CommitRefusal(ctx context.Context) { TxFrom(ctx).setRejectionPolicy(commitRejection) }

func (tx *Tx) setRejectionPolicy(policy rejectionPolicy) {
	tx.mu.Lock()
	defer tx.mu.Unlock()
	tx.rejectionPolicy = policy
}

func (tx *Tx) getRejectionPolicy() rejectionPolicy {
	tx.mu.Lock()
	defer tx.mu.Unlock()
	return tx.rejectionPolicy
}
