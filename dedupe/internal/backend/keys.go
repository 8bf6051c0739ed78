package backend

import (
	"context"
	"database/sql"
	"time"

	"github.com/idemhttp/idem/dedupe/internal/guard"
)

// A KeyClaimer starts transactions and inserts keys in them.
type KeyClaimer interface {
	// Begin starts a transaction that ends at ctx's deadline.
	Begin(ctx context.Context, isolation sql.IsolationLevel) (*guard.Tx, error)

	// Claim is Begin for a transaction that inserts key first. If key exists, it returns no
	// transaction, and the record as [RecordReader.Find] does. If another transaction holds
	// key, it returns neither.
	Claim(ctx context.Context, isolation sql.IsolationLevel, key *Key) (tx *guard.Tx, existing *Record, err error)

	// Insert inserts key unless it exists. It blocks while another transaction holds key.
	Insert(ctx context.Context, tx *guard.Tx, key *Key) (inserted bool, err error)

	// BuildSaveStatement returns the statement that stores response under key, for [guard.Tx.Commit].
	BuildSaveStatement(key *Key, response Response) guard.Statement
}

// A RecordReader reads the state of a key.
type RecordReader interface {
	// Read returns the record of id, for which [KeyClaimer.Insert] has found a row in tx, or nil.
	Read(ctx context.Context, tx *guard.Tx, id []byte) (*Record, error)

	// Find returns the committed record of id, or nil. It returns a record only when a
	// failover can no longer lose it, where the database can tell. It never waits for a handler.
	Find(ctx context.Context, id []byte) (*Record, error)

	// ReadExpiry returns the expiry time of id in Unix milliseconds, or 0 if it has none.
	ReadExpiry(ctx context.Context, tx *guard.Tx, id []byte) (int64, error)
}

// A PurgeStore deletes expired keys, and tracks which keys may have been deleted.
type PurgeStore interface {
	// DeleteExpired deletes up to limit expired keys, and raises the purge watermark to cover them.
	DeleteExpired(ctx context.Context, tx *guard.Tx, limit int) (keyCount int, err error)

	// ReadWatermark returns the purge watermark: the latest creation time of any
	// purged request key in Unix milliseconds, or 0 if there is none.
	ReadWatermark(ctx context.Context) (int64, error)

	// RaiseWatermark sets the purge watermark to createdAt, unless it is already later.
	RaiseWatermark(ctx context.Context, tx *guard.Tx, createdAt int64) error

	// Block marks the unused key id as settled. voided is true if it was void
	// already, or if no key that is younger than maxAge has been purged.
	Block(ctx context.Context, tx *guard.Tx, id []byte, maxAge time.Duration) (voided bool, err error)
}

// A CallerKeyStore erases or copies the keys of one caller.
type CallerKeyStore interface {
	// ListByCaller returns the ids of the keys of caller. It scans the table, since
	// an index would slow every request for a rare operation.
	ListByCaller(ctx context.Context, caller []byte) ([][]byte, error)

	// Erase clears the caller, the fingerprints and the response of id. It keeps the
	// expiry, so a key whose call is still pending cannot be mistaken for unused.
	Erase(ctx context.Context, tx *guard.Tx, id []byte) error

	// Export returns the row of id, or nil.
	Export(ctx context.Context, id []byte) (*KeyRow, error)

	// Import inserts a row from Export, unless its id exists.
	Import(ctx context.Context, tx *guard.Tx, row *KeyRow) error
}

// A DeferredResponseStore updates the keys whose response is supplied by an outbox
// call. Such a key does not expire, and its retention restarts when the wait ends.
type DeferredResponseStore interface {
	// SetAwaitedCall makes id await callID, unless id has a response.
	SetAwaitedCall(ctx context.Context, tx *guard.Tx, id []byte, callID string) error

	// LockAwaitedCall locks id and returns the call that it awaits, or "".
	LockAwaitedCall(ctx context.Context, tx *guard.Tx, id []byte) (callID string, err error)

	// ClearAwaitedCall ends the wait of id without a response, unless it awaits another call than callID.
	ClearAwaitedCall(ctx context.Context, tx *guard.Tx, id []byte, callID string) error

	// SetResponse stores the response of id and ends its wait.
	SetResponse(ctx context.Context, tx *guard.Tx, id []byte, response Response) error

	// ResetResponse clears the response of id if it has expectedStatus, where 0 means
	// no response, and returns the call ID of id, which defaults to newCallID. On any
	// other status it returns [sql.ErrNoRows], so only one concurrent caller succeeds.
	ResetResponse(ctx context.Context, tx *guard.Tx, id []byte, expectedStatus int, newCallID string) (callID string, err error)
}

// A Key holds the columns of a new key. A nil slice is stored as NULL.
type Key struct {
	ID                   []byte // a SHA-256 hash
	Fingerprint, Content []byte
	Caller               []byte        // nil unless the key is an HTTP request's
	Retention            time.Duration // zero means that the key never expires
}

// A Response is an HTTP response in its stored encoding.
type Response struct {
	Status int // zero if no response is stored
	Header string
	Body   []byte
}

// A Record is the state of an existing key.
type Record struct {
	Response
	Fingerprint, Content []byte
	Voided               bool   // settled, and proven unused
	Blocked              bool   // settled, but not proven unused
	AwaitedCallID        string // the outbox call that will supply the response, if any
}

// A KeyRow is a request key in transit between two databases. Nil stands for NULL.
type KeyRow struct {
	ID, Fingerprint, Content, Caller, Body []byte

	// CreatedAt is 0 for NULL, which SQLite's trigger would replace with the current time.
	CreatedAt         int64
	ExpiresAt, Status *int64
	Voided            *bool
	Header            *string
	AwaitedCallID     string // not imported
}
