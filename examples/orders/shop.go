package main

import (
	"context"
	"encoding/json"
	"net/http"
	"time"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/examples/internal/service"
	"github.com/idemhttp/idem/keys"
)

const schema = `
	CREATE TABLE orders (
		id         TEXT NOT NULL PRIMARY KEY,
		account    TEXT NOT NULL,
		created_at BIGINT NOT NULL,
		amount     BIGINT NOT NULL,
		state      TEXT NOT NULL,
		charge     TEXT NOT NULL DEFAULT ''
	);
	CREATE INDEX orders_of_account ON orders (account, created_at)`

const mysqlSchema = `
	CREATE TABLE IF NOT EXISTS orders (
		id         VARBINARY(255) NOT NULL PRIMARY KEY,
		account    VARBINARY(255) NOT NULL,
		created_at BIGINT NOT NULL,
		amount     BIGINT NOT NULL,
		state      VARBINARY(16) NOT NULL,
		charge     MEDIUMBLOB NOT NULL DEFAULT (''),
		INDEX orders_of_account (account, created_at)
	)`

type order struct {
	ID     string `json:"id"`
	Amount int64  `json:"amount"`
	State  string `json:"state"`            // pending, paid, declined or failed
	Charge string `json:"charge,omitempty"` // the provider's charge ID
}

type chargeRequest struct {
	Order  string `json:"order"`
	Amount int64  `json:"amount"`
}

type shop struct {
	store      service.PortableStore
	chargesURL string
}

func (s *shop) newHandler() http.Handler {
	deduplicate := s.store.Middleware(service.GetAccountID)
	mux := http.NewServeMux()
	mux.Handle("POST /orders", service.RequireAuthentication(deduplicate(http.HandlerFunc(s.postOrder))))
	mux.Handle("GET /orders", service.RequireAuthentication(http.HandlerFunc(s.getOrders)))
	return mux
}

func (s *shop) postOrder(w http.ResponseWriter, r *http.Request) {
	amount, ok := service.ReadAmount(w, r)
	if !ok {
		return
	}
	// The ID is in the charge's body, so a rerun after a database failover must produce the same one.
	// A key therefore cannot be used for a second order, even after its retention.
	account := service.GetAccountID(r)
	id := "or_" + keys.Derive(account, r.Header.Get("Idempotency-Key"))
	if err := s.createOrder(r.Context(), id, account, amount); err != nil {
		service.WriteDatabaseError(w, err)
		return
	}
	w.WriteHeader(http.StatusAccepted) // commits; handleChargeResponse sets the client's response
}

// createOrder inserts a pending order and enqueues its charge request in the same transaction.
func (s *shop) createOrder(ctx context.Context, id, account string, amount int64) error {
	body, err := json.Marshal(chargeRequest{Order: id, Amount: amount})
	if err != nil {
		return err
	}
	tx := dedupe.TxFrom(ctx)
	_, err = tx.ExecContext(ctx, s.store.Rebind(`INSERT INTO orders (id, account, created_at, amount, state) VALUES ($1, $2, $3, $4, 'pending')`),
		id, account, time.Now().UnixMicro(), amount)
	if err != nil {
		return err
	}
	_, err = tx.Await(ctx, dedupe.Call{
		URL:      s.chargesURL,
		Header:   http.Header{"Content-Type": {"application/json"}},
		Body:     body,
		OnAnswer: "charged",
		State:    []byte(id),
		Declines: []int{http.StatusPaymentRequired},
	})
	return err
}

// handleChargeResponse receives the provider's final response, possibly in another process.
func (s *shop) handleChargeResponse(ctx context.Context, tx *dedupe.Tx, call dedupe.Call, response dedupe.Answer) error {
	// The card was not charged unless the status is 2xx.
	o, status := order{ID: string(call.State), State: "failed"}, http.StatusFailedDependency
	var charge struct{ ID string }
	switch {
	case response.Applied() && json.Unmarshal(response.Body, &charge) == nil && charge.ID != "":
		o.State, o.Charge, status = "paid", charge.ID, http.StatusCreated
	case response.Applied(), response.Status == http.StatusUnauthorized:
		return dedupe.ErrAskAgain // a maintenance page, or an expired credential
	case response.Status == http.StatusPaymentRequired:
		o.State, status = "declined", http.StatusPaymentRequired
	}
	_, err := tx.ExecContext(ctx, s.store.Rebind(`UPDATE orders SET state = $1, charge = $2 WHERE id = $3`), o.State, o.Charge, o.ID)
	if err != nil {
		return err
	}
	err = tx.QueryRowContext(ctx, s.store.Rebind(`SELECT amount FROM orders WHERE id = $1`), o.ID).Scan(&o.Amount)
	if err != nil {
		return err
	}
	body, err := json.Marshal(o)
	if err != nil {
		return err
	}
	return tx.Respond(ctx, dedupe.Answer{Status: status, Header: http.Header{"Content-Type": {"application/json"}}, Body: body})
}

func (s *shop) getOrders(w http.ResponseWriter, r *http.Request) {
	orders, err := s.listOrders(r.Context(), service.GetAccountID(r))
	if err != nil {
		service.WriteDatabaseError(w, err)
		return
	}
	service.WriteJSON(w, http.StatusOK, orders)
}

func (s *shop) listOrders(ctx context.Context, account string) ([]order, error) {
	rows, err := s.store.ReadDB().QueryContext(ctx,
		s.store.Rebind(`SELECT id, amount, state, charge FROM orders WHERE account = $1 ORDER BY created_at, id`), account)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	orders := []order{}
	for rows.Next() {
		var o order
		if err := rows.Scan(&o.ID, &o.Amount, &o.State, &o.Charge); err != nil {
			return nil, err
		}
		orders = append(orders, o)
	}
	return orders, rows.Err()
}
