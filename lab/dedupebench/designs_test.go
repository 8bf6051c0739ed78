package dedupebench

import (
	"bytes"
	"context"
	"crypto/sha256"
	"database/sql"
	"io"
	"net/http"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/postgres"
)

// Every design executes insertEffectSQL, or its MySQL form, once and responds with responseBody.
const insertEffectSQL = `INSERT INTO effects (body) VALUES ($1)`

var responseBody = bytes.Repeat([]byte("x"), 256)

// newWriteHandler returns a handler that calls write and responds 201 if it succeeds.
func newWriteHandler(b *testing.B, write func(r *http.Request, body []byte) error) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if assert.NoError(b, err) && assert.NoError(b, write(r, body)) {
			w.Header().Set("Content-Type", "application/json")
			w.WriteHeader(http.StatusCreated)
			_, _ = w.Write(responseBody)
		}
	})
}

func commitEffect(ctx context.Context, db *sql.DB, queries statements, body []byte) error {
	tx, err := db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	if _, err := tx.ExecContext(ctx, queries.insertEffect, string(body)); err != nil {
		_ = tx.Rollback()
		return err
	}
	return tx.Commit()
}

// newBaselineHandler commits the write without deduplication.
func newBaselineHandler(b *testing.B, queries statements, store *dedupe.Store) http.Handler {
	return newWriteHandler(b, func(r *http.Request, body []byte) error { return commitEffect(r.Context(), store.DB(), queries, body) })
}

func getFixedScope(*http.Request) string { return "bench" }

func newOneCommitHandler(b *testing.B, queries statements, store *dedupe.Store) http.Handler {
	return store.Middleware(getFixedScope)(newWriteHandler(b, func(r *http.Request, body []byte) error {
		_, err := dedupe.TxFrom(r.Context()).ExecContext(r.Context(), queries.insertEffect, string(body))
		return err
	}))
}

func newBaselinePgxHandler(b *testing.B, pool *pgxpool.Pool) http.Handler {
	return newWriteHandler(b, func(r *http.Request, body []byte) error {
		return pgx.BeginFunc(r.Context(), pool, func(tx pgx.Tx) error {
			_, err := tx.Exec(r.Context(), insertEffectSQL, string(body))
			return err
		})
	})
}

func newOneCommitPgxHandler(b *testing.B, store *dedupe.Store) http.Handler {
	return store.Middleware(getFixedScope)(newWriteHandler(b, func(r *http.Request, body []byte) error {
		_, err := postgres.TxFrom(r.Context()).Exec(r.Context(), insertEffectSQL, string(body))
		return err
	}))
}

// newThreeCommitHandler claims the key, executes the write and stores the response in three
// separate transactions. It implements only the code path for a new key.
func newThreeCommitHandler(b *testing.B, queries statements, store *dedupe.Store) http.Handler {
	claimKey, err := store.DB().Prepare(queries.claimKey)
	require.NoError(b, err)
	saveResponse, err := store.DB().Prepare(queries.saveResponse)
	require.NoError(b, err)

	return newWriteHandler(b, func(r *http.Request, body []byte) error {
		ctx := r.Context()
		id, fingerprint := sha256.Sum256([]byte(r.Header.Get("Idempotency-Key"))), sha256.Sum256(body)
		if _, err := claimKey.ExecContext(ctx, id[:], fingerprint[:], time.Now().Add(24*time.Hour).UnixMilli()); err != nil {
			return err
		}
		if err := commitEffect(ctx, store.DB(), queries, body); err != nil {
			return err
		}
		_, err := saveResponse.ExecContext(ctx, "Content-Type=application%2Fjson", responseBody, id[:])
		return err
	})
}
