// Package dedupe commits a server's writes exactly once, however often the request or
// message that causes them is delivered.
//
// The idempotency key, the handler's writes and the response commit in one
// database transaction. After a crash either all three exist or none does, so
// there is no partial state to time out or repair.
//
//	store, err := dedupe.Open(ctx, sqlite.File("shop.db"))
//	...
//	handler = store.Middleware(callerID)(handler)
//
// The handler writes through [TxFrom]. The guarantee covers those writes and
// nothing else: to call another service, put the call in the outbox with
// [Tx.Enqueue], or [Tx.Await] if the response depends on its result, and run
// [Store.Relay]. [Store.Send] does that for a program with no handlers. For
// queue messages and the batches of a bulk load, use [Store.Once].
// [Store.Settle] determines the final outcome of a key.
//
// Packages [github.com/idemhttp/idem/dedupe/sqlite],
// [github.com/idemhttp/idem/dedupe/postgres] and
// [github.com/idemhttp/idem/dedupe/mysql] supply the databases. A program
// links only the driver that it imports.
package dedupe
