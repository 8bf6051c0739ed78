// Package backend defines the interface between package dedupe and the database
// packages, so that dedupe itself imports no driver and contains no SQL.
//
// In each interface, a method without a tx parameter uses its own connection.
package backend

import (
	"context"
	"database/sql"

	"github.com/idemhttp/idem/dedupe/internal/guard"
)

// A Backend is an open database.
type Backend struct {
	// Writer runs transactions. Reader may be the same pool.
	Writer *guard.DB
	Reader *sql.DB

	Schema Schema

	// These access the idempotency keys, which include inbox claims.
	Keys     KeyClaimer
	Records  RecordReader
	Deferred DeferredResponseStore
	Purges   PurgeStore
	KeyAdmin CallerKeyStore

	// These access the outbox.
	Calls      CallWriter
	Sequences  SequenceStore
	Leases     LeaseStore
	Retentions RetentionStore
	Inspector  CallInspector
	Editor     CallEditor
	Planner    Planner

	// Size returns the maximum number of connections of Writer, or 0 for no limit.
	Size func() int

	// Reap terminates the transactions of any process that are past their deadline.
	// It limits its own rate. It is nil if the database needs no such statement.
	Reap func(context.Context) error

	// Close releases what was opened for this Backend.
	Close func() error
}

// A Schema manages the tables.
type Schema interface {
	// Migrate applies the migrations that the database lacks. Several processes may call it at once.
	Migrate(ctx context.Context) error

	// CheckVersion returns an error unless the database has exactly the latest migration. It only reads.
	CheckVersion(ctx context.Context) error

	// ReadCallIDSecret returns the random value that a migration stored for deriving call IDs.
	ReadCallIDSecret(ctx context.Context) ([]byte, error)

	// PrepareStatements prepares the statements of every request. Call it once the tables exist.
	PrepareStatements(ctx context.Context) error
}
