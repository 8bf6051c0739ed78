package main

import (
	"context"
	"encoding/json"
	"net/http"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/sqlite"
)

// Readers query only the prices table. load_id identifies the load that wrote each row.
const schema = `
	CREATE TABLE IF NOT EXISTS staging (load_id TEXT, sku TEXT, cents INTEGER, PRIMARY KEY (load_id, sku));
	CREATE TABLE IF NOT EXISTS prices  (load_id TEXT, sku TEXT PRIMARY KEY, cents INTEGER)`

type row struct {
	SKU   string `json:"sku"` // the natural key
	Cents int    `json:"cents"`
}

// A manifest holds the row count of a complete load.
type manifest struct {
	Rows int `json:"rows"`
}

type service struct {
	http.Handler
	store *dedupe.Store
}

func openService(ctx context.Context, file string) (*service, error) {
	store, err := dedupe.Open(ctx, sqlite.File(file))
	if err != nil {
		return nil, err
	}
	if _, err := store.DB().ExecContext(ctx, schema); err != nil {
		store.Close()
		return nil, err
	}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /loads/{load}/batches/{n}", stageBatch)
	mux.HandleFunc("POST /loads/{load}/swap", swapPrices)
	getFixedScope := func(*http.Request) string { return "loader" }
	return &service{Handler: store.Middleware(getFixedScope)(mux), store: store}, nil
}

// stageBatch stores a batch in the staging table. The idempotency key makes a rerun skip the
// handler, and the upsert prevents duplicate rows if the key has expired.
func stageBatch(w http.ResponseWriter, r *http.Request) {
	var rows []row
	if err := json.NewDecoder(r.Body).Decode(&rows); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	ctx := r.Context()
	for _, row := range rows {
		_, err := dedupe.TxFrom(ctx).ExecContext(ctx, `
			INSERT INTO staging (load_id, sku, cents) VALUES ($1, $2, $3)
			ON CONFLICT (load_id, sku) DO UPDATE SET cents = excluded.cents`,
			r.PathValue("load"), row.SKU, row.Cents)
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
	}
	w.WriteHeader(http.StatusNoContent)
}

// swapPrices replaces the prices with a complete load, in one transaction. An error response rolls
// the transaction back.
func swapPrices(w http.ResponseWriter, r *http.Request) {
	var expected manifest
	if err := json.NewDecoder(r.Body).Decode(&expected); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	ctx := r.Context()
	tx := dedupe.TxFrom(ctx)
	_, err := tx.ExecContext(ctx, `
		DELETE FROM prices;
		INSERT INTO prices SELECT load_id, sku, cents FROM staging WHERE load_id = $1;
		DELETE FROM staging WHERE load_id = $1`, r.PathValue("load"))
	var rowCount int
	if err == nil {
		err = tx.QueryRowContext(ctx, `SELECT count(*) FROM prices`).Scan(&rowCount)
	}
	switch {
	case err != nil:
		http.Error(w, err.Error(), http.StatusInternalServerError)
	case rowCount != expected.Rows:
		http.Error(w, "the staged row count differs from the manifest", http.StatusPreconditionFailed)
	default:
		w.WriteHeader(http.StatusNoContent)
	}
}

func (s *service) countRows(ctx context.Context) (stagedCount, liveCount int, err error) {
	err = s.store.ReadDB().QueryRowContext(ctx,
		`SELECT (SELECT count(*) FROM staging), (SELECT count(*) FROM prices)`).Scan(&stagedCount, &liveCount)
	return stagedCount, liveCount, err
}
