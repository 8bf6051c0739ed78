package main

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"net/http"
	"time"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/examples/internal/service"
)

const schema = `
	CREATE TABLE charges (
		account    TEXT NOT NULL,
		created_at BIGINT NOT NULL,
		id         TEXT NOT NULL,
		amount     BIGINT NOT NULL,
		PRIMARY KEY (account, created_at, id)
	)`

const mysqlSchema = `
	CREATE TABLE IF NOT EXISTS charges (
		account    VARBINARY(255) NOT NULL,
		created_at BIGINT NOT NULL,
		id         VARBINARY(255) NOT NULL,
		amount     BIGINT NOT NULL,
		PRIMARY KEY (account, created_at, id)
	)`

type charge struct {
	ID     string `json:"id"`
	Amount int64  `json:"amount"`
}

type ledger struct {
	store   service.PortableStore
	webhook string
}

func (l *ledger) newHandler() http.Handler {
	deduplicate := l.store.Middleware(service.GetAccountID)
	mux := http.NewServeMux()
	mux.Handle("POST /charges", service.RequireAuthentication(deduplicate(http.HandlerFunc(l.postCharge))))
	mux.Handle("GET /charges", service.RequireAuthentication(http.HandlerFunc(l.getCharges)))
	return mux
}

func (l *ledger) postCharge(w http.ResponseWriter, r *http.Request) {
	amount, ok := service.ReadAmount(w, r)
	if !ok {
		return
	}
	c := charge{ID: "ch_" + rand.Text(), Amount: amount}
	if err := l.insertCharge(r.Context(), service.GetAccountID(r), c); err != nil {
		service.WriteDatabaseError(w, err)
		return
	}
	service.WriteJSON(w, http.StatusCreated, c)
}

// insertCharge inserts c and enqueues its receipt in the request's transaction.
func (l *ledger) insertCharge(ctx context.Context, account string, c charge) error {
	tx := dedupe.TxFrom(ctx)
	_, err := tx.ExecContext(ctx, l.store.Rebind(`INSERT INTO charges (account, created_at, id, amount) VALUES ($1, $2, $3, $4)`),
		account, time.Now().UnixMicro(), c.ID, c.Amount)
	if err != nil || l.webhook == "" {
		return err
	}
	receipt, err := json.Marshal(c)
	if err != nil {
		return err
	}
	_, err = tx.Enqueue(ctx, dedupe.Call{
		URL:    l.webhook,
		Header: http.Header{"Content-Type": {"application/json"}},
		Body:   receipt,
	})
	return err
}

func (l *ledger) getCharges(w http.ResponseWriter, r *http.Request) {
	charges, err := l.listCharges(r.Context(), service.GetAccountID(r))
	if err != nil {
		service.WriteDatabaseError(w, err)
		return
	}
	service.WriteJSON(w, http.StatusOK, charges)
}

func (l *ledger) listCharges(ctx context.Context, account string) ([]charge, error) {
	rows, err := l.store.ReadDB().QueryContext(ctx,
		l.store.Rebind(`SELECT id, amount FROM charges WHERE account = $1 ORDER BY created_at, id`), account)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	charges := []charge{}
	for rows.Next() {
		var c charge
		if err := rows.Scan(&c.ID, &c.Amount); err != nil {
			return nil, err
		}
		charges = append(charges, c)
	}
	return charges, rows.Err()
}
